"""From logits to a token: bias, penalties and bans, then temperature, top-k, top-p and min-p, as in transformers."""

import math
import secrets
import time
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Protocol

import numpy as np

from edge.decoding.bans import TokenBans
from edge.decoding.drawing import Drawer, fractions
from edge.decoding.options import Options
from edge.decoding.results import Logprob
from edge.errors import BackendError, UsageError
from edge.executor import Logits


class Constraint(Protocol):
    """Rules that forbid some tokens, given those that came before."""

    def restrict(self, scores: Logits) -> None:
        """Set the forbidden tokens' scores to -inf."""

    def accept(self, token: int) -> None: ...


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
        self._drawer = Drawer(options)
        self.constraint_s = 0.0
        self._seed = secrets.randbits(64) if options.seed is None else options.seed
        self._position = len(prompt)
        self._seen = set(prompt) if options.repetition_penalty != 1 else set()
        self._counts: Counter[int] = Counter()
        self._bias_ids = np.array(list(options.logit_bias), np.intp)
        self._biases = np.array(list(options.logit_bias.values())).clip(max=1e30)

    def choose(self, logits: Logits, offered: Sequence[int] = ()) -> int:
        """The first of the `offered` drafts that is typical takes the place of a draw."""
        scores = self._adjusted(logits)
        best = int(scores.argmax())
        if not math.isfinite(scores.item(best)):
            if np.isfinite(logits).all():
                among = " among those that the grammar allows" if self._constraint else ""
                raise UsageError(f"logit_bias, the bans and the penalties leave no token to choose{among}")
            raise BackendError("the model gave logits that are not numbers: its weights may be damaged")
        if self._options.temperature == 0:
            return best
        if offered and (passing := typical(scores, offered, self._options)):
            return passing[0]
        return self._drawer.draw(scores, scores[best], fractions(self._seed, self._position))

    def accept(self, token: int) -> None:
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
        options = self._options
        counted = options.presence_penalty or options.frequency_penalty
        if not (options.logit_bias or counted or options.repetition_penalty != 1 or self._bans or self._constraint):
            return logits
        scores = logits.copy()
        with np.errstate(over="ignore"):
            scores[self._bias_ids] += self._biases
            if (penalty := options.repetition_penalty) != 1:
                seen = np.fromiter(self._seen, np.intp)
                scores[seen] *= np.where(scores[seen] > 0, 1 / penalty, penalty)
            if counted:
                ids, counts = np.fromiter(self._counts, np.intp), np.fromiter(self._counts.values(), float)
                scores[ids] -= options.presence_penalty + options.frequency_penalty * counts
        if self._bans:
            self._bans.restrict(scores)
        if self._constraint:
            started = time.perf_counter()
            self._constraint.restrict(scores)
            self.constraint_s += time.perf_counter() - started
        return scores


def typical(scores: Logits, tokens: Sequence[int], options: Options) -> list[int]:
    """Those whose probability is above the posterior threshold or, where the model is unsure, a lower bar."""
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
    """Under the model's own distribution, before any option changes it."""
    shifted = log_softmax(logits)
    count = min(alternatives, len(logits))
    top = np.argpartition(shifted, -count)[-count:].tolist() if count else []
    ranked = sorted(((index, float(shifted[index])) for index in top), key=lambda pair: (-pair[1], pair[0]))
    return Logprob(token, float(shifted[token]), dict(ranked))
