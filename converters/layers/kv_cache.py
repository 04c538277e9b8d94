"""A layer's keys and values, and how new ones enter the cache."""

from typing import NamedTuple

from converters import specs
from converters.graph import DType, Tensor, constant, ops, placeholder
from converters.specs.parts import KEY_AXIS, VALUE_AXIS


class KeysValues(NamedTuple):
    keys: Tensor  # [1, G, S, d]
    values: Tensor  # [1, G, d, S]


def cache_inputs(spec: specs.Attention, length: int, sequences: int = 1) -> KeysValues:
    """Make the placeholders for a layer's keys and values."""
    keys = placeholder([sequences, spec.kv_heads, length, spec.head_size])
    values = placeholder([sequences, spec.kv_heads, spec.head_size, length])
    return KeysValues(keys, values)


def write_indices(positions: Tensor) -> KeysValues:
    """Compute the indices at which a call's keys and values enter a cache."""
    first = ops.narrow(positions, 0, 0, 1)
    zero = constant([0], DType.INT32)

    def start_on(position_axis: int) -> Tensor:
        return ops.concat([first if axis == position_axis else zero for axis in range(4)], 0)

    return KeysValues(start_on(KEY_AXIS), start_on(VALUE_AXIS))


def write_cache(cache: KeysValues, new: KeysValues, indices: KeysValues) -> KeysValues:
    """Return the cache with the new keys and values in it."""
    keys = ops.update_slice(cache.keys, new.keys, indices.keys)
    values = ops.update_slice(cache.values, new.values, indices.values)
    return KeysValues(keys, values)


def split_sequences(new: KeysValues) -> KeysValues:
    """Give each of a batch's T tokens a sequence of its own: [T, G, 1, d] and [T, G, d, 1]."""
    return KeysValues(ops.transpose(new.keys, [2, 1, 0, 3]), ops.transpose(new.values, [3, 1, 2, 0]))
