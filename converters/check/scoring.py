"""Reduces two streams of logits to a few figures, and sets the limits that a correct bundle stays within."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from converters.check.passages import Logits
from converters.check.report import Scores

# Limits on the mean KL. docs/convert/checking-a-bundle.md has the measurements that these come from.
_FLOAT_LIMIT = 1e-5
_OTHERS_FLOAT_LIMIT = 1e-3  # Google's exporter leaves out Gemma 4's cap on the logits
_INT8_LIMIT = 0.08
_INT4_LIMIT = 0.6


def default_limit(quantization: str, *, ours: bool) -> float:
    """The highest mean KL that passes. `ours` says whether edge-lm converted the bundle."""
    if quantization == "none":
        return _FLOAT_LIMIT if ours else _OTHERS_FLOAT_LIMIT
    return _INT4_LIMIT if quantization.endswith(("int4", "int2")) else _INT8_LIMIT


class ScoreTotals:
    """Collects the KL divergence, the top-1 agreement and the loss at each position."""

    def __init__(self) -> None:
        self._divergences: list[float] = []
        self._agreed = 0
        self._losses: list[tuple[float, float]] = []  # of the bundle and of the reference

    def add(self, expected: Logits, actual: Logits, following: Sequence[int]) -> None:
        """Add a run of positions. `following` has the token after each position, and may lack the last."""
        with np.errstate(all="ignore"):
            for row in range(len(expected)):  # one at a time, since they are widened to float64
                p = _log_softmax(expected[row])
                q = _log_softmax(actual[row])
                self._divergences.append(float(np.sum(np.exp(p) * (p - q), where=p != -np.inf)))
                self._agreed += int(p.argmax() == q.argmax())
                if row < len(following):
                    self._losses.append((-q[following[row]], -p[following[row]]))

    def scores(self, windows: int, quantization: str, max_kl: float) -> Scores:
        divergences = np.maximum(self._divergences, 0)  # rounding can leave one just below
        with np.errstate(all="ignore"):
            perplexity, reference_perplexity = np.exp(np.mean(self._losses, axis=0))
        return Scores(
            positions=len(divergences),
            windows=windows,
            mean_kl=_finite(divergences.mean()),
            worst_kl=_finite(divergences.max()),
            top1_agreement=self._agreed / len(divergences),
            perplexity=_finite(perplexity),
            reference_perplexity=_finite(reference_perplexity),
            quantization=quantization,
            max_kl=max_kl,
        )


def _log_softmax(logits: Logits) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    result: NDArray[np.float64] = shifted - np.log(np.exp(shifted).sum())
    return result


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
