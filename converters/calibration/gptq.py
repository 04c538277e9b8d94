"""Rounding to int4 in which each input's weights make up for the errors of those before it (GPTQ)."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from converters import quantize
from converters.weights import Floats, Weight

_LONGEST_ROW = 8  # a longer row of inputs is scaled down to this many times the median
_LEAST_DAMPING = 0.01
_DAMPING = 0.4  # the share of each input's own variance that is added, with as many tokens as inputs
_PANEL = 64  # inputs that take the errors of all earlier panels in one product


class Rounded(NamedTuple):
    """A matrix in int4."""

    levels: NDArray[np.int8]  # [outputs, inputs]
    scales: Floats  # [outputs, blocks]

    def values(self) -> Floats:
        """Dequantise the matrix."""
        blocks = self.levels.reshape(*self.scales.shape, -1) * self.scales[..., None]
        return np.asarray(blocks.reshape(self.levels.shape), np.float32)


class Moments:
    """The sum of x xᵀ over a layer's inputs, which says how an error in its weights shows in its output."""

    def __init__(self, inputs: int) -> None:
        self._sum = np.zeros((inputs, inputs), np.float32)
        self._count = 0

    def add(self, rows: Floats) -> None:
        """Add some tokens' inputs, with their lengths capped.

        Attention sinks are up to thousands of times the size of other tokens, and must not outvote them all.
        """
        lengths = np.sqrt(np.einsum("ti,ti->t", rows, rows))
        longest = max(_LONGEST_ROW * float(np.median(lengths)), 1e-20)
        rows = rows * (longest / np.maximum(lengths, longest))[:, None]
        self._sum += rows.T @ rows
        self._count += len(rows)

    def factorize(self) -> tuple[NDArray[np.intp], Floats]:
        """Order the inputs from strongest to weakest, and find the upper triangle U with U Uᵀ the damped sum."""
        variances = np.diag(self._sum)
        rising = np.argsort(variances, kind="stable")
        matrix = self._sum[rising][:, rising] / max(float(variances.mean()), 1e-30)
        # With few tokens for each input, much of the correlation is chance, and compensating for that does harm.
        damping = _LEAST_DAMPING + _DAMPING * len(matrix) / self._count
        np.fill_diagonal(matrix, np.diag(matrix) * (1 + damping) + _LEAST_DAMPING / 10)
        return rising[::-1], np.ascontiguousarray(np.linalg.cholesky(matrix)[::-1, ::-1], np.float32)


def round_together(
    weights: Sequence[Weight], moments: Moments, encoding: quantize.Int4
) -> Iterator[tuple[Weight, Rounded]]:
    """Round layers that read the same input, as one matrix."""
    stacked = gptq_round(np.concatenate([weight.read() for weight in weights]), moments, encoding)
    first = 0
    for weight in weights:
        rows = slice(first, first + weight.shape[0])
        first = rows.stop
        yield weight, Rounded(stacked.levels[rows], stacked.scales[rows])


def gptq_round(matrix: Floats, moments: Moments, encoding: quantize.Int4) -> Rounded:
    """Round a matrix so that its output changes the least on the inputs that `moments` has seen.

    The output's error is |Uᵀ E|² for errors E. Its row k has inputs up to k only, so each is chosen in turn.
    """
    order, triangle = moments.factorize()
    diagonal = np.diag(triangle)
    scales = encoding.scales(matrix, np.square(diagonal)[np.argsort(order)])
    steps = np.ascontiguousarray(scales.T)
    block = matrix.shape[1] // len(steps)
    shares = np.ascontiguousarray((triangle / diagonal).T)
    errors = matrix.T[order]  # a row holds its weights until it is rounded
    levels = np.empty(errors.shape, np.int8)
    for first in range(0, len(order), _PANEL):
        panel = slice(first, first + _PANEL)
        targets = errors[panel] + shares[panel, :first] @ errors[:first]
        for k, target in enumerate(targets, first):
            step = steps[order[k] // block]
            level = np.rint((target + shares[k, first:k] @ errors[first:k]) / step).clip(*quantize.LEVELS)
            levels[order[k]] = level
            errors[k] -= level * step
    return Rounded(np.ascontiguousarray(levels.T), scales)
