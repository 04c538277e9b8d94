"""Keeps recurrent states right in LiteRT-LM, which starts again or rewinds by moving a counter and tells no graph.

A call at position 0 begins from zeros. A state of its own notes the position that comes next, and a call that begins
anywhere else is refused.
"""

from converters.graph import DType, Tensor, constant, ops
from converters.layers.recurrent import Chunk
from converters.layers.refusal import zero_or_failure

NOTE_SHAPE = (1, 1, 1, 4)  # with other than four channels, LiteRT-LM fails to clear it on a GPU

_BASE = 128  # a position is noted as four digits, since float16 counts only to 2,048


class StateGuard:
    """The guard during a call with these `positions`. `note` is its state."""

    def __init__(self, positions: Tensor, chunk: Chunk, note: Tensor) -> None:
        first = ops.narrow(positions, 0, 0, 1)
        goes_on = ops.cast(ops.reshape(ops.minimum(first, 1), [1, 1, 1, 1]), DType.FLOAT32)
        mismatch = ops.greatest(ops.absolute(ops.sub(note, _digits(first))))
        self.is_lost = ops.mul(ops.minimum(mismatch, 1), goes_on)
        following = _digits(ops.add(first, chunk.real_count or positions.shape[0]))
        self.note = ops.mul(following, ops.one_minus(self.is_lost))  # with zeros, only a new start is accepted
        self._kept = ops.add(goes_on, zero_or_failure(self.is_lost))

    def read(self, state: Tensor) -> Tensor:
        """The state that the call begins from."""
        return ops.mul(state, self._kept)


def _digits(position: Tensor) -> Tensor:
    places = constant([_BASE**power for power in range(NOTE_SHAPE[-1])], DType.INT32)
    repeated = ops.add(constant([0] * NOTE_SHAPE[-1], DType.INT32), position)
    shifted = ops.floor_div(repeated, places)
    digits = ops.sub(shifted, ops.mul(ops.floor_div(shifted, _BASE), _BASE))
    return ops.cast(ops.reshape(digits, NOTE_SHAPE), DType.FLOAT32)
