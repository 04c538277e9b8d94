"""A sliding layer's cache as a ring, for LiteRT-LM, which allocates each cache whole. Position p lies in slot p mod R.

LiteRT-LM rewinds a chat by moving a counter, and does not know that a ring has since overwritten that part. So a state
of its own notes the lap in which each slot was written, and a call that would read a wrong slot is refused.
"""

import numpy as np

from converters.graph import DType, Tensor, constant, ops
from converters.layers.kv_cache import KeysValues, write_cache, write_indices
from converters.layers.live_attention import count_columns, round_up
from converters.layers.masks import BLOCKED
from converters.layers.refusal import zero_or_failure
from converters.specs.parts import KEY_AXIS, VALUE_AXIS

LAPS_AXIS = 2
LAPS_CHANNELS = 4  # in another shape, LiteRT-LM fails to clear them on a GPU

_REWIND = 128  # tokens that can always be taken back, as for drafts and stop strings
_MASK_AXIS = 3


def ring_length(window: int, widest_call: int) -> int:
    """A call writes before it attends, padding included, so the ring holds a whole call beside the window."""
    return round_up(window + widest_call + _REWIND)


class Ring:
    """The rings of one length, during a call with these `positions`.

    `mask` is the sliding layers' mask over the whole context, and `laps` is [1, 1, R / 4, 4].
    """

    def __init__(self, positions: Tensor, mask: Tensor, laps: Tensor) -> None:
        self.length = laps.shape[LAPS_AXIS] * LAPS_CHANNELS
        self._tokens = positions.shape[0]
        first = ops.narrow(positions, 0, 0, 1)
        self._first_slot = ops.sub(first, ops.mul(ops.floor_div(first, self.length), self.length))

        # For each slot, the last position that lies in it once this call has written. That is negative if none does.
        slots = constant(np.arange(self.length), DType.INT32)
        lap = ops.floor_div(ops.sub(ops.add(first, self.length + self._tokens - 1), slots), self.length)  # from 1
        held = ops.add(ops.mul(ops.sub(lap, 1), self.length), slots)
        row_of_call = ops.sub(held, first)
        is_new = ops.clamp(ops.add(row_of_call, 1), 0, 1)
        self._sources = ops.add(slots, ops.mul(is_new, ops.sub(ops.add(row_of_call, self.length), slots)))

        columns = ops.minimum(ops.maximum(held, 0), ops.sub(count_columns(mask), 1))
        wanted = self._as_row(lap)
        is_empty = ops.one_minus(ops.minimum(wanted, 1))  # YNNPACK loses the rank of a cast that is reshaped and scaled
        mask = ops.minimum(ops.gather(mask, columns, _MASK_AXIS), ops.mul(is_empty, BLOCKED))

        found = self._as_row(laps)
        written = ops.add(found, ops.mul(self._as_row(is_new), ops.sub(wanted, found)))
        is_read = ops.relu(ops.add(ops.narrow(mask, 2, 0, 1), 1))  # the first row sees the furthest back
        self.is_lost = ops.minimum(ops.greatest(ops.mul(is_read, ops.absolute(ops.sub(written, wanted)))), 1)
        kept = ops.mul(written, ops.one_minus(self.is_lost))  # what is computed from a wrong slot is lost too
        self.laps = ops.reshape(kept, laps.shape)
        self.mask = ops.add(mask, zero_or_failure(self.is_lost))

    def write(self, cache: KeysValues, new: KeysValues) -> KeysValues:
        """Return the ring with the new keys and values in it. Several tokens may pass its end."""
        if self._tokens == 1:
            return write_cache(cache, new, write_indices(self._first_slot))
        keys = ops.gather(ops.concat([cache.keys, new.keys], KEY_AXIS), self._sources, KEY_AXIS)
        values = ops.gather(ops.concat([cache.values, new.values], VALUE_AXIS), self._sources, VALUE_AXIS)
        return KeysValues(keys, values)

    def _as_row(self, by_slot: Tensor) -> Tensor:
        return ops.reshape(ops.cast(by_slot, DType.FLOAT32), [1, 1, 1, self.length])
