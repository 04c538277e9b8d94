"""A layer's keys and values, and how new ones enter the cache.

In an int8 cache, each head of each token has one scale for its key and one for its value. Their logarithms are two
more rows of the values, so a layer has two tensors either way.
"""

import math
from typing import NamedTuple, Protocol

from converters.graph import DType, Tensor, constant, ops, placeholder
from converters.specs.parts import KEY_AXIS, VALUE_AXIS

_SCALE_ROWS = 2
_LEVELS = 127
_LOG_STEP = math.log(2) / 8  # an int8 of such steps covers peaks from 2e-5 to 60,000


class KeysValues(NamedTuple):
    keys: Tensor  # [1, G, S, d]
    values: Tensor  # [1, G, d, S]


class CacheLayout(Protocol):
    """What decides a cache's shape and type, of the fields of `specs.Attention`."""

    @property
    def kv_heads(self) -> int: ...
    @property
    def head_size(self) -> int: ...
    @property
    def int8_cache(self) -> bool: ...


class CacheReader:
    """A cache's keys and values as floats. Those of an int8 cache lack their scales, which go on the few scores."""

    def __init__(self, cache: KeysValues) -> None:
        self.keys = cache.keys
        self.values = cache.values
        self._head_size = cache.keys.shape[3]
        self._scales: list[Tensor] = []  # [1, G, 1, S], of the keys and of the values
        if cache.keys.dtype == DType.INT8:
            self.keys = ops.dequantize(cache.keys)
            self.values = ops.dequantize(cache.values)
            # Each row is cut out first: YNNPACK reads on into the next row where it broadcasts a slice.
            logarithms = [ops.narrow(self.values, 2, self._head_size + row, 1) for row in range(_SCALE_ROWS)]
            # If only a product read the keys, XNNPACK would repack their integers instead, which it does one at a time.
            first_key = ops.narrow(self.keys, KEY_AXIS, 0, 1)
            zero = ops.mul(ops.greatest(first_key, 3), 0)  # a reduction, since a slice must not be broadcast
            logarithms[0] = ops.add(logarithms[0], zero)
            self._scales = [_scales_from(row) for row in logarithms]

    def scale_scores(self, scores: Tensor) -> Tensor:
        """Finish [1, G, R, S], the product with `keys`."""
        return ops.mul(scores, self._scales[0]) if self._scales else scores

    def scale_weights(self, weights: Tensor) -> Tensor:
        """Prepare [1, G, R, S] for the product with `values`."""
        return ops.mul(weights, self._scales[1]) if self._scales else weights

    def trim(self, mixed: Tensor) -> Tensor:
        """Finish that product, as [1, G, R, d]."""
        return ops.narrow(mixed, 3, 0, self._head_size) if self._scales else mixed


def cache_inputs(spec: CacheLayout, length: int, sequences: int = 1) -> KeysValues:
    """Make the placeholders for a layer's keys and values."""
    dtype = DType.INT8 if spec.int8_cache else DType.FLOAT32
    value_rows = spec.head_size + _SCALE_ROWS if spec.int8_cache else spec.head_size
    keys = placeholder([sequences, spec.kv_heads, length, spec.head_size], dtype)
    values = placeholder([sequences, spec.kv_heads, value_rows, length], dtype)
    return KeysValues(keys, values)


def to_int8(new: KeysValues) -> KeysValues:
    """Round new keys and values, as an int8 cache holds them."""
    key_logarithms = _logarithm_of_peak(new.keys, 3)
    value_logarithms = _logarithm_of_peak(new.values, 2)
    keys = ops.div(new.keys, _scales_from(key_logarithms))
    values = ops.div(new.values, _scales_from(value_logarithms))
    values = ops.concat([values, ops.transpose(key_logarithms, [0, 1, 3, 2]), value_logarithms], 2)
    return KeysValues(ops.quantize(keys), ops.quantize(values))


def _logarithm_of_peak(x: Tensor, axis: int) -> Tensor:
    """In whole steps, rounded up."""
    peak = ops.maximum(ops.greatest(ops.absolute(x), axis), math.exp(-_LEVELS * _LOG_STEP))
    steps = ops.floor(ops.mul(ops.log(peak), 1 / _LOG_STEP))
    return ops.minimum(ops.add(steps, 1), _LEVELS)


def _scales_from(logarithms: Tensor) -> Tensor:
    return ops.mul(ops.exp(ops.mul(logarithms, _LOG_STEP)), 1 / _LEVELS)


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
