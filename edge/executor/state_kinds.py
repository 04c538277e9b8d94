"""The kinds of tensor that a decoder carries from one call to the next.

A kind says how large the tensor is, which part of it is a checkpoint of a sequence, and whether it can be rewound.
`KVCache` stores, copies and clears tensors through these methods alone. A new kind needs a class here, and a case in
`TensorMap._kind`. One that cannot be rewound goes back to an earlier copy, in `checkpoints.py`.
"""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class StateKind:
    """One state tensor. `shape` is for one sequence, and a batch stacks its sequences on the first axis.

    The methods here treat the tensor as a whole, which suits every kind that cannot be cut by position.
    """

    shape: tuple[int, ...]
    dtype: str
    # The shape in which a graph with a fixed batch takes all its sequences, which it may fold into the heads' axis.
    batch_shape: tuple[int, ...] | None = field(default=None, kw_only=True)

    grows: ClassVar[bool] = False  # whether its size follows the number of tokens
    can_rewind: ClassVar[bool] = False  # whether it can forget its last tokens and keep the earlier ones

    def shape_for(self, length: int, rows: int = 1) -> tuple[int, ...]:
        """With room for `length` tokens in each of `rows` sequences."""
        return (rows * self.shape[0], *self.shape[1:])

    def nbytes_for(self, length: int, rows: int = 1) -> int:
        return math.prod(self.shape_for(length, rows)) * np.dtype(self.dtype).itemsize

    def as_declared(self, array: NDArray[Any], rows: int) -> NDArray[Any]:
        """A view of `rows` sequences in the shape that the graph takes."""
        return array.reshape(self.batch_shape) if self.batch_shape and rows > 1 else array

    def checkpoint(self, array: NDArray[Any], row: int, start: int, count: int) -> NDArray[Any]:
        """A copy of what `array` holds of one sequence's `count` tokens from `start`."""
        return array[self._row(row)].copy()

    def restore(self, array: NDArray[Any], saved: NDArray[Any], row: int, start: int) -> None:
        """The reverse of `checkpoint`."""
        array[self._row(row)] = saved

    def carry_over(self, old: NDArray[Any], new: NDArray[Any], count: int) -> None:
        """Move the first `count` tokens of every sequence when the cache is resized. A whole tensor stays in place."""

    def _row(self, row: int) -> slice:
        return slice(row * self.shape[0], (row + 1) * self.shape[0])


@dataclass(frozen=True)
class GrowingCache(StateKind):
    """Keys or values with an entry for each token along `axis`. To rewind it, the mask hides the later entries."""

    axis: int

    grows = True
    can_rewind = True

    def shape_for(self, length: int, rows: int = 1) -> tuple[int, ...]:
        shape = list(super().shape_for(length, rows))
        shape[self.axis] = length
        return tuple(shape)

    def checkpoint(self, array: NDArray[Any], row: int, start: int, count: int) -> NDArray[Any]:
        return array[self._entries(self._row(row), start, count)].copy()

    def restore(self, array: NDArray[Any], saved: NDArray[Any], row: int, start: int) -> None:
        array[self._entries(self._row(row), start, saved.shape[self.axis])] = saved

    def carry_over(self, old: NDArray[Any], new: NDArray[Any], count: int) -> None:
        filled = self._entries(slice(None), 0, count)
        new[filled] = old[filled]  # the two share memory, and NumPy copes with the overlap

    def _entries(self, rows: slice, start: int, count: int) -> tuple[slice, ...]:
        axes_between = [slice(None)] * (self.axis - 1)
        return (rows, *axes_between, slice(start, start + count))


class FixedCache(StateKind):
    """Keys or values for the whole context, in another converter's layout. It can be rewound, but is copied whole."""

    can_rewind = True


class RingBuffer(StateKind):
    """Keys or values of a sliding window. Each token overwrites the oldest, so an earlier state cannot be recovered."""


class RecurrentState(StateKind):
    """The state of a convolution or of linear attention, in which all the tokens so far are mixed."""
