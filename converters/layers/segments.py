"""Cuts a call's tokens into the segments that a scan takes at once, and makes the masks over a segment's tokens."""

import functools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from converters.graph import DType, Tensor, constant, ops
from converters.specs import SEGMENT


class Masks:
    """Patterns of ones and zeros over the pairs of a segment's tokens. Each is [1, 1, T, T], and is made once.

    They are constants for `size` tokens. With `positions`, they are cut at run time to as many as those, up to `size`.
    """

    def __init__(self, size: int, positions: Tensor | None = None) -> None:
        self._size = size
        self._positions = positions
        self._row, self._column = np.indices((size, size))

    @functools.cached_property
    def diagonal(self) -> Tensor:
        return self._mask(self._column == self._row)

    @functools.cached_property
    def causal(self) -> Tensor:
        """The diagonal and all below it."""
        return self._mask(self._column <= self._row)

    @functools.cached_property
    def below_diagonal(self) -> Tensor:
        return self._mask(self._column < self._row)

    @functools.cached_property
    def corners(self) -> list[Tensor]:
        """For blocks of 2, 4, 8 and so on along the diagonal: each block's lower left quarter."""
        corners = []
        for level in range((self._size - 1).bit_length()):
            row_half = self._row >> level
            column_half = self._column >> level
            corners.append(self._mask((column_half % 2 == 0) & (row_half == column_half + 1)))
        return corners

    def _mask(self, pattern: NDArray[np.bool_]) -> Tensor:
        if self._positions is None:
            return constant(pattern[None, None])
        rows = ops.fully_connected(self._one_hot, constant(pattern.T))
        return ops.matmul(rows, self._one_hot, transpose_b=True)

    @functools.cached_property
    def _one_hot(self) -> Tensor:
        """The identity's first T rows, as [1, 1, T, size]. With more tokens than `size`, a CPU fails the call here."""
        assert self._positions
        row = ops.reshape(ops.cast(ops.minimum(self._positions, 1), DType.FLOAT32), [1, 1, 1, -1])
        indices = ops.reshape(ops.cast(ops.indices(row, 3), DType.INT32), [-1])
        return ops.reshape(ops.lookup(constant(np.eye(self._size)), indices), [1, 1, -1, self._size])


class Segments:
    """The segments of one signature, whose layers share the masks.

    A signature that is resized gives its `positions`. It has one segment, so it takes no more than SEGMENT tokens.
    """

    def __init__(self, positions: Tensor | None = None) -> None:
        self._resized_masks = Masks(SEGMENT, positions) if positions else None
        self._fixed_masks = functools.cache(Masks)

    def cut(self, *tensors: Tensor) -> Iterator[tuple[Masks, list[Tensor]]]:
        """Yield each segment's masks, with its part of each of the tensors, which are [1, heads, T, width]."""
        tokens = tensors[0].shape[2]
        if self._resized_masks or tokens <= SEGMENT:
            yield self._resized_masks or self._fixed_masks(tokens), list(tensors)
            return
        for start in range(0, tokens, SEGMENT):
            size = min(SEGMENT, tokens - start)
            yield self._fixed_masks(size), [ops.narrow(tensor, 2, start, size) for tensor in tensors]
