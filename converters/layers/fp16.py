"""Forms of the computations that stay right in float16, which ends at 65,504 and counts exactly only to 2,048.

Each gives what the plain form gives in float32, with more ops.
"""

import numpy as np
from numpy.typing import NDArray

from converters.graph import DType, Tensor, constant, ops

_NORM_PEAK = 128.0  # its square fits, and beside it a norm's epsilon is lost in float32's rounding
FINE = 64  # positions for each row of the coarse table
_SPARE_ROWS = 4  # the cache's stored length is a prime above the context


def shrunk(x: Tensor) -> Tensor:
    """For a norm, which ignores its input's scale: each row is scaled down as far as its squares need."""
    return ops.mul(x, ops.div(constant([_NORM_PEAK]), ops.maximum(ops.greatest(ops.absolute(x)), _NORM_PEAK)))


class Waves:
    """Cosines and sines of position times frequency. No angle is ever held: each is a sum of two from tables."""

    def __init__(self, positions: Tensor, context: int) -> None:
        self._rows = context // FINE + _SPARE_ROWS
        self._coarse = ops.floor_div(positions, FINE)
        self._fine = ops.sub(positions, ops.mul(self._coarse, FINE))

    def at(self, frequencies: NDArray[np.float64]) -> tuple[Tensor, Tensor]:
        """Both are [1, 1, T, frequencies]."""
        cos_a, sin_a = _looked_up(self._coarse, np.arange(self._rows)[:, None] * FINE * frequencies)
        cos_b, sin_b = _looked_up(self._fine, np.arange(FINE)[:, None] * frequencies)
        cos = ops.sub(ops.mul(cos_a, cos_b), ops.mul(sin_a, sin_b))
        return cos, ops.add(ops.mul(sin_a, cos_b), ops.mul(cos_a, sin_b))


def _looked_up(rows: Tensor, radians: NDArray[np.float64]) -> list[Tensor]:
    shape = [1, 1, -1, radians.shape[1]]
    return [ops.reshape(ops.lookup(constant(wave(radians)), rows), shape) for wave in (np.cos, np.sin)]


def before(mask: Tensor, oldest: Tensor) -> Tensor:
    """[1, 1, T, S]: 1 in each column before a row's `oldest`, else 0. Those rise by one from row to row.

    It counts the columns from the first row's oldest only, and no further than T, so every count is small.
    """
    start = ops.maximum(ops.narrow(oldest, 0, 0, 1), 0)
    counts = ops.running_sum(_marked(mask, oldest, start), 3)
    limits = ops.cast(ops.maximum(ops.sub(oldest, start), -1), DType.FLOAT32)
    return ops.clamp(ops.sub(ops.reshape(ops.add(limits, 1), [1, 1, -1, 1]), counts), 0, 1)


def longer_than(mask: Tensor, positions: Tensor, length: int) -> Tensor:
    """[1, 1, 1, 1]: whether the mask has more columns. If not, a mark put at `length` cannot follow the one before."""
    zero = ops.mul(ops.narrow(positions, 0, 0, 1), 0)
    last, following = (_marked(mask, zero, ops.add(zero, column)) for column in (length - 1, length))
    return ops.greatest(ops.relu(ops.sub(following, last)))


def _marked(mask: Tensor, like: Tensor, start: Tensor) -> Tensor:
    """[1, 1, 1, S]: zeros, but from column `start` a one for each entry of `like`."""
    zeros = ops.mul(ops.narrow(ops.narrow(mask, 2, 0, 1), 0, 0, 1), 0)
    ones = ops.reshape(ops.cast(ops.add(ops.mul(like, 0), 1), DType.FLOAT32), [1, 1, 1, -1])
    zero = constant([0], DType.INT32)
    return ops.update_slice(zeros, ones, ops.concat([zero, zero, zero, start], 0))
