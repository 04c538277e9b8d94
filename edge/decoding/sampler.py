"""Chooses a token from logits.

As in transformers, bias, penalties and bans apply first, and then temperature, top-k, top-p and min-p. Where only
those last four apply, a GPU makes the same draw itself.
"""

import hashlib
import math
import secrets
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from edge.decoding.bans import TokenBans
from edge.decoding.options import Options
from edge.decoding.request import Constraint
from edge.decoding.results import Logprob
from edge.errors import BackendError, UsageError
from edge.executor import DeviceLogits, Logits
from edge.executor.device_sampler import MOST_TOP_K, DrawSettings

_BLOCK = 512  # tokens whose weights are summed together


class Sampler:
    """Chooses the tokens of one reply. A draw depends on the seed and the position, and on no earlier draw."""

    def __init__(
        self,
        options: Options,
        prompt: Sequence[int],
        constraint: Constraint | None = None,
        end_tokens: Collection[int] = (),
    ) -> None:
        self._options = options
        self._bans = TokenBans(options, prompt, end_tokens) if TokenBans.needed(options) else None
        self._constraint = constraint
        self._distribution = _Distribution(options)
        self.constraint_s = 0.0
        self._seed = secrets.randbits(64) if options.seed is None else options.seed
        self._position = len(prompt)
        self._seen = set(prompt) if options.repetition_penalty != 1 else set()
        self._counts: Counter[int] = Counter()
        self._bias_ids = np.array(list(options.logit_bias), np.intp)
        self._biases = np.array(list(options.logit_bias.values())).clip(max=1e30)
        penalised = options.presence_penalty or options.frequency_penalty or options.repetition_penalty != 1
        self._adjusts = bool(options.logit_bias or penalised or self._bans or constraint)

    def sample(self, logits: Logits, drafts: Sequence[int] = ()) -> int:
        """Choose the next token. The first of `drafts` that passes typical acceptance takes the place of a draw."""
        scores = self._adjusted(logits)
        best = int(scores.argmax())
        if not math.isfinite(scores.item(best)):
            if np.isfinite(logits).all():
                among = " among those that the grammar allows" if self._constraint else ""
                raise UsageError(f"logit_bias, the bans and the penalties leave no token to choose{among}")
            raise BackendError("the model gave logits that are not numbers: its weights may be damaged")
        if self._options.temperature == 0:
            return best
        if drafts and (passing := typical(scores, drafts, self._options)):
            return passing[0]
        return self._distribution.draw(scores, scores[best], _uniform_numbers(self._seed, self._position))

    def sample_on_device(self, logits: DeviceLogits) -> int | None:
        """Choose the next token on the GPU. Returns None if that takes the logits themselves."""
        options = self._options
        if self._adjusts:
            return None
        if options.temperature == 0:
            draw = logits.draw(DrawSettings(top_k=1))
            return draw.token if draw else None
        top_k = options.top_k if options.top_k < logits.vocabulary_size else 0
        if top_k > MOST_TOP_K:
            return None
        settings = DrawSettings(_inverse_temperature(options), top_k, options.min_p)
        random = _uniform_numbers(self._seed, self._position)
        while draw := logits.draw(settings._replace(fraction=next(random))):
            if not draw.likelier or draw.likelier < options.top_p * draw.whole:
                return draw.token
            settings = settings._replace(floor=draw.weight)  # top-p by rejection, as in `_Distribution`
        return None

    def accept(self, token: int) -> None:
        """Take note of the reply's next token, for the penalties, the bans and the constraint."""
        self._position += 1
        self._seen.add(token)
        self._counts[token] += 1
        if self._bans:
            self._bans.accept(token)
        if self._constraint:
            started = time.perf_counter()
            self._constraint.accept(token)
            self.constraint_s += time.perf_counter() - started

    def _adjusted(self, logits: Logits) -> Logits:
        """The scores to choose from. The logits are copied only if something changes them."""
        if not self._adjusts:
            return logits
        options = self._options
        scores = logits.copy()
        with np.errstate(over="ignore"):
            scores[self._bias_ids] += self._biases
            if (penalty := options.repetition_penalty) != 1:
                seen = np.fromiter(self._seen, np.intp)
                scores[seen] *= np.where(scores[seen] > 0, 1 / penalty, penalty)
            if options.presence_penalty or options.frequency_penalty:
                ids = np.fromiter(self._counts, np.intp)
                counts = np.fromiter(self._counts.values(), float)
                scores[ids] -= options.presence_penalty + options.frequency_penalty * counts
        if self._bans:
            self._bans.restrict(scores)
        if self._constraint:
            started = time.perf_counter()
            self._constraint.restrict(scores)
            self.constraint_s += time.perf_counter() - started
        return scores


def typical(scores: Logits, tokens: Sequence[int], options: Options) -> list[int]:
    """The `tokens` that typical acceptance takes.

    Their probability is above the posterior threshold or, where the model is unsure, above a lower bar.
    """
    if not tokens or not options.temperature or (threshold := options.posterior_threshold) is None:
        return []
    with np.errstate(over="ignore"):
        weights = np.exp((scores.astype(np.float64) - scores.max()) / options.temperature)
    chances = weights / weights.sum()
    possible = chances[chances > 0]
    entropy = -float(possible @ np.log(possible))
    bar = min(threshold, math.sqrt(threshold) * math.exp(-entropy))
    return [token for token in tokens if chances[token] > bar]


def log_softmax(logits: Logits) -> Logits:
    shifted: Logits = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def log_probability(logits: Logits, token: int, alternatives: int) -> Logprob:
    """The token's log-probability and those of the likeliest `alternatives`, before any option changes them."""
    shifted = log_softmax(logits)
    count = min(alternatives, len(logits))
    top = np.argpartition(shifted, -count)[-count:].tolist() if count else []
    ranked = sorted(((index, float(shifted[index])) for index in top), key=lambda pair: (-pair[1], pair[0]))
    return Logprob(token, float(shifted[token]), dict(ranked))


def _inverse_temperature(options: Options) -> float:
    return 1 / min(max(options.temperature, 1e-30), 1e30)


def _uniform_numbers(seed: int, position: int) -> Iterator[float]:
    """Uniform in [0, 1), and the same for the same seed and position."""
    digest = f"{seed:x} {position}".encode()
    while True:
        digest = hashlib.blake2b(digest, digest_size=16).digest()
        yield (int.from_bytes(digest[:8], "little") >> 11) / (1 << 53)


class _Distribution:
    """Draws a token after temperature, top-k, top-p and min-p, in a few passes over the vocabulary and with no sort.

    The model's weights have just pushed everything else out of the processor's cache, so each NumPy call here costs
    several times what it would in a loop. That is why there are few. The weights' array is kept from one draw to the
    next, as a fresh one of this size costs more in page faults than in use.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        self._inverse_temperature = np.float32(_inverse_temperature(options))
        self._weights = np.zeros((0, _BLOCK), np.float32)
        self._front = np.zeros(0, np.float32)  # the part of the weights that has a token

    def draw(self, scores: Logits, best: np.float32, random: Iterator[float]) -> int:
        """`best` is the highest score."""
        if not 0 < self._options.top_k < len(scores):
            return self._draw(scores, best, random)
        ids = _highest(scores, self._options.top_k)
        return int(ids[self._draw(scores[ids], best, random)])

    def _draw(self, scores: Logits, best: np.float32, random: Iterator[float]) -> int:
        """Top-p by rejection: if the tokens likelier than the drawn one hold top-p already, draw among those."""
        options = self._options
        weights = self._weigh(scores, best)
        totals = _cumulative(np.einsum("bt->b", weights))  # three times as fast as `sum`
        whole = totals.item(-1)
        if options.min_p:
            weights *= weights >= options.min_p
            totals = _cumulative(np.einsum("bt->b", weights))
        floor = np.float32(0)  # only the tokens that weigh more are still in the draw
        while True:
            block, fraction = _locate(totals, next(random))
            row = weights[block]
            place = _locate(_cumulative(row * (row > floor)), fraction)[0]
            floor = row[place]
            if floor == 1 or floor > (1 - options.top_p) * whole:
                return block * _BLOCK + place
            totals = _cumulative(np.einsum("bt,bt->b", weights, weights > floor))
            if totals.item(-1) < options.top_p * whole:
                return block * _BLOCK + place

    def _weigh(self, scores: Logits, best: np.float32) -> Logits:
        """The unnormalised probabilities, in rows of `_BLOCK`. The greatest is 1, and the last row is padded with 0."""
        if len(self._front) != len(scores):
            self._weights = np.zeros((-(-len(scores) // _BLOCK), _BLOCK), np.float32)
            self._front = self._weights.reshape(-1)[: len(scores)]
        front = np.subtract(scores, best, out=self._front)
        if self._inverse_temperature != 1:
            with np.errstate(over="ignore"):
                front *= self._inverse_temperature
        np.exp(front, out=front)
        return self._weights


def _highest(scores: Logits, count: int) -> NDArray[np.intp]:
    """The ids of that many highest scores, and of any that tie with the last."""
    if count > (blocks := len(scores) // _BLOCK):
        return _reaching(scores, scores, count)
    block_maxima = np.maximum.reduce(scores[: blocks * _BLOCK].reshape(blocks, _BLOCK), 1)
    ids = _reaching(scores, block_maxima, count)  # at least `count` of them
    near = scores[ids]
    return ids.take(_reaching(near, near, count))


def _reaching(scores: Logits, values: Logits, rank: int) -> NDArray[np.intp]:
    """The indices of the scores that reach the value of that rank."""
    ranked = values.copy()
    ranked.partition(-rank)
    ids: NDArray[np.intp] = (scores >= ranked[-rank]).nonzero()[0]
    return ids


def _cumulative(weights: Logits) -> NDArray[np.float64]:
    return weights.astype(np.float64).cumsum()


def _locate(totals: NDArray[np.float64], fraction: float) -> tuple[int, float]:
    """The index at which the running total passes `fraction` of the whole, and how far into that entry."""
    target = min(fraction * totals.item(-1), math.nextafter(totals.item(-1), 0))
    index = int(totals.searchsorted(target, "right"))
    before = totals.item(index - 1) if index else 0.0
    return index, (target - before) / (totals.item(index) - before)
