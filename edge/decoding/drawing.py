"""A random token, after temperature, top-k, top-p and min-p, in a few passes over the vocabulary and with no sort.

The model's weights have pushed everything else out of the processor's cache, so each call here costs several times what
it would in a loop. That is why there are few, and why none goes through NumPy's Python layer.
"""

import hashlib
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from edge.decoding.options import Options
from edge.executor import Logits

_RUN = 512  # tokens whose weights are summed together


def fractions(seed: int, position: int) -> Iterator[float]:
    """Uniform in [0, 1), and the same for the same seed and position."""
    digest = f"{seed:x} {position}".encode()
    while True:
        digest = hashlib.blake2b(digest, digest_size=16).digest()
        yield (int.from_bytes(digest[:8], "little") >> 11) / (1 << 53)


class Drawer:
    """Keeps its arrays from one draw to the next, as fresh ones of this size cost more in page faults than in use."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._sharpness = np.float32(1 / min(max(options.temperature, 1e-30), 1e30))
        self._weights = self._spare = np.zeros((0, _RUN), np.float32)
        self._front = np.zeros(0, np.float32)  # the part of the weights that has a token

    def draw(self, scores: Logits, best: np.float32, random: Iterator[float]) -> int:
        """`best` is the highest score."""
        if not 0 < self._options.top_k < len(scores):
            return self._draw(scores, best, random)
        ids = _highest(scores, self._options.top_k)
        return int(ids[self._draw(scores[ids], best, random)])

    def _draw(self, scores: Logits, best: np.float32, random: Iterator[float]) -> int:
        """A token is outside the nucleus if likelier ones hold top-p already. Then one of those is drawn instead."""
        options, weights = self._options, self._weigh(scores, best)
        totals = _running(np.add.reduce(weights, 1))
        whole = totals.item(-1)
        if options.min_p:
            weights *= weights >= options.min_p
            totals = _running(np.add.reduce(weights, 1))
        while True:
            run, fraction = _locate(totals, next(random))
            place = _locate(_running(weights[run]), fraction)[0]
            weight = weights.item(run, place)
            if weight == 1 or weight > (1 - options.top_p) * whole:
                return run * _RUN + place
            weights = np.multiply(weights, weights > weight, out=self._spare)
            totals = _running(np.add.reduce(weights, 1))
            if totals.item(-1) < options.top_p * whole:
                return run * _RUN + place

    def _weigh(self, scores: Logits, best: np.float32) -> Logits:
        """[runs, tokens], of which the greatest is 1, with zeros after the last."""
        if len(self._front) != len(scores):
            self._weights, self._spare = np.zeros((2, -(-len(scores) // _RUN), _RUN), np.float32)
            self._front = self._weights.reshape(-1)[: len(scores)]
        front = np.subtract(scores, best, out=self._front)
        if self._sharpness != 1:
            with np.errstate(over="ignore"):
                front *= self._sharpness
        np.exp(front, out=front)
        return self._weights


def _highest(scores: Logits, count: int) -> NDArray[np.intp]:
    """The ids of that many highest scores, and of any that tie with the last."""
    if count > (runs := len(scores) // _RUN):
        return _reaching(scores, scores, count)
    ids = _reaching(scores, np.maximum.reduce(scores[: runs * _RUN].reshape(runs, _RUN), 1), count)  # at least as many
    near = scores[ids]
    return ids.take(_reaching(near, near, count))


def _reaching(scores: Logits, values: Logits, rank: int) -> NDArray[np.intp]:
    """The indices of the scores that reach the value of that rank."""
    ranked = values.copy()
    ranked.partition(-rank)
    ids: NDArray[np.intp] = (scores >= ranked[-rank]).nonzero()[0]
    return ids


def _running(weights: Logits) -> NDArray[np.float64]:
    return weights.astype(np.float64).cumsum()


def _locate(totals: NDArray[np.float64], fraction: float) -> tuple[int, float]:
    """The index at which the running total passes `fraction` of the whole, and how far into that entry."""
    target = min(fraction * totals.item(-1), math.nextafter(totals.item(-1), 0))
    index = int(totals.searchsorted(target, "right"))
    before = totals.item(index - 1) if index else 0.0
    return index, (target - before) / (totals.item(index) - before)
