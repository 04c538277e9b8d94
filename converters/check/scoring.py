"""Reduces two streams of logits to a few figures, and sets the limits that a correct bundle stays within."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from converters.check.passages import Logits
from converters.check.report import Scores, WorstPosition

Detokenize = Callable[[Sequence[int]], str]

# Limits on the mean KL. docs/convert/checking-a-bundle.md has the measurements that these come from.
_FLOAT_LIMIT = 1e-5
_OTHERS_FLOAT_LIMIT = 1e-3  # Google's exporter leaves out Gemma 4's cap on the logits
_QUANTIZED_LIMIT = 0.3  # one for every type of weight, so that a truer bundle never fails where another passes
_MEANINGS = {  # each holds up to that mean KL
    1e-4: "replies are the source's",
    0.02: "replies are as good as the source's, though a long one takes other words",
    0.1: "replies are nearly as good as the source's; try the model on your task",
    _QUANTIZED_LIMIT: "replies are noticeably worse than the source's; try the model on your task before you ship it",
    math.inf: "expect wrong answers, and broken formats such as JSON and tool calls",
}
_SHOWN_TOKENS = 12


def default_limit(quantization: str, *, ours: bool) -> float:
    """The highest mean KL that passes. `ours` says whether edge-lm converted the bundle.

    A float bundle has no rounding to excuse a difference, which can then only be a fault.
    """
    if quantization == "none":
        return _FLOAT_LIMIT if ours else _OTHERS_FLOAT_LIMIT
    return _QUANTIZED_LIMIT


def meaning_of(mean_kl: float | None) -> str:
    return next(meaning for limit, meaning in _MEANINGS.items() if (math.inf if mean_kl is None else mean_kl) <= limit)


class _Departure(NamedTuple):
    divergence: float
    position: int
    before: Sequence[int]
    expected: int
    found: int


class ScoreTotals:
    """Collects the KL divergence, the top-1 agreement and the loss at each position."""

    def __init__(self) -> None:
        self._divergences: list[float] = []
        self._agreed = 0
        self._losses: list[tuple[float, float]] = []  # of the bundle and of the reference
        self._worst: _Departure | None = None

    def add(self, expected: Logits, actual: Logits, ids: Sequence[int], start: int) -> None:
        """Add the logits that follow each of a passage's `ids`, from the one at `start` on."""
        following = ids[start + 1 :]
        with np.errstate(all="ignore"):
            for row in range(len(expected)):  # one at a time, since they are widened to float64
                p = _log_softmax(expected[row])
                q = _log_softmax(actual[row])
                divergence = float(np.sum(np.exp(p) * (p - q), where=p != -np.inf))
                if divergence > (self._worst.divergence if self._worst else -math.inf):
                    before = ids[: start + row + 1][-_SHOWN_TOKENS:]
                    self._worst = _Departure(
                        divergence, len(self._divergences), before, int(p.argmax()), int(q.argmax())
                    )
                self._divergences.append(divergence)
                self._agreed += int(p.argmax() == q.argmax())
                if row < len(following):
                    self._losses.append((-q[following[row]], -p[following[row]]))

    def scores(self, windows: int, quantization: str, max_kl: float, detokenize: Detokenize) -> Scores:
        divergences = np.maximum(self._divergences, 0)  # rounding can leave one just below
        with np.errstate(all="ignore"):
            perplexity, reference_perplexity = np.exp(np.mean(self._losses, axis=0))
        worst = None
        if departure := self._worst:
            expected = detokenize([departure.expected])
            found = detokenize([departure.found])
            worst = WorstPosition(departure.position, detokenize(departure.before), expected, found)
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
            meaning=meaning_of(_finite(divergences.mean())),
            worst=worst,
        )


def _log_softmax(logits: Logits) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    result: NDArray[np.float64] = shifted - np.log(np.exp(shifted).sum())
    return result


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
