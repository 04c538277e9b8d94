"""Forms of the computations that stay right in float16, which ends at 65,504 and counts exactly only to 2,048.

Each gives what the plain form gives in float32, with more ops.
"""

import numpy as np
from numpy.typing import NDArray

from converters.graph import DType, Tensor, constant, ops

_NORM_PEAK = 128.0  # its square fits, and beside it a norm's epsilon is negligible
FINE = 64  # how many positions each row of the coarse table covers
_SPARE_ROWS = 4  # of the coarse table, because the cache's stored length is a prime above the context


def shrink_rows(x: Tensor, headroom: int) -> Tensor:
    """Scale each row down until the squares of `headroom` times its entries fit. A norm ignores its input's scale."""
    limit = _NORM_PEAK / headroom
    peak = ops.maximum(ops.greatest(ops.absolute(x)), limit)
    return ops.mul(x, ops.div(constant([limit]), peak))


class AngleTables:
    """Gives the cosines and sines of position times frequency, without ever holding such an angle.

    Each angle is the sum of a coarse one and a fine one, whose cosines and sines come from tables.
    """

    def __init__(self, positions: Tensor, context: int) -> None:
        self._coarse_rows = context // FINE + _SPARE_ROWS
        self._coarse = ops.floor_div(positions, FINE)
        self._fine = ops.sub(positions, ops.mul(self._coarse, FINE))

    def look_up(self, frequencies: NDArray[np.float64]) -> tuple[Tensor, Tensor]:
        """Return the cosines and the sines, each [1, 1, T, frequencies]."""
        cos_a, sin_a = _cos_sin(self._coarse, np.arange(self._coarse_rows)[:, None] * FINE * frequencies)
        cos_b, sin_b = _cos_sin(self._fine, np.arange(FINE)[:, None] * frequencies)
        cos = ops.sub(ops.mul(cos_a, cos_b), ops.mul(sin_a, sin_b))
        sin = ops.add(ops.mul(sin_a, cos_b), ops.mul(cos_a, sin_b))
        return cos, sin


def _cos_sin(rows: Tensor, radians: NDArray[np.float64]) -> tuple[Tensor, Tensor]:
    """Look `rows` up in the tables of the cosines and the sines of `radians`."""
    shape = [1, 1, -1, radians.shape[1]]
    cos = ops.reshape(ops.lookup(constant(np.cos(radians)), rows), shape)
    sin = ops.reshape(ops.lookup(constant(np.sin(radians)), rows), shape)
    return cos, sin


def columns_before(mask: Tensor, oldest: Tensor) -> Tensor:
    """Return [1, 1, T, S], with 1 in each column before a row's `oldest`. That must rise by one from row to row.

    It counts the columns from the first row's oldest only, and no further than T, so every count is small.
    """
    start = ops.maximum(ops.narrow(oldest, 0, 0, 1), 0)
    counts = ops.running_sum(_mark_columns(mask, oldest, start), 3)
    limits = ops.cast(ops.maximum(ops.sub(oldest, start), -1), DType.FLOAT32)
    limits = ops.reshape(ops.add(limits, 1), [1, 1, -1, 1])
    return ops.clamp(ops.sub(limits, counts), 0, 1)


def longer_than(mask: Tensor, positions: Tensor, length: int) -> Tensor:
    """Return [1, 1, 1, 1], which is 1 if the mask has more than `length` columns.

    If it has not, a mark that is put at column `length` cannot land after one that is put at the column before.
    """
    zero = ops.mul(ops.narrow(positions, 0, 0, 1), 0)
    last = _mark_columns(mask, zero, ops.add(zero, length - 1))
    following = _mark_columns(mask, zero, ops.add(zero, length))
    return ops.greatest(ops.relu(ops.sub(following, last)))


def _mark_columns(mask: Tensor, like: Tensor, start: Tensor) -> Tensor:
    """Return [1, 1, 1, S]: zeros, but from column `start` a one for each entry of `like`."""
    first_row = ops.narrow(ops.narrow(mask, 2, 0, 1), 0, 0, 1)
    zeros = ops.mul(first_row, 0)
    ones = ops.cast(ops.add(ops.mul(like, 0), 1), DType.FLOAT32)
    ones = ops.reshape(ones, [1, 1, 1, -1])
    zero = constant([0], DType.INT32)
    return ops.update_slice(zeros, ones, ops.concat([zero, zero, zero, start], 0))
