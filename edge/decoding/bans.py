"""The tokens that the generation options forbid at each step of a reply."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from edge.decoding.options import Options
from edge.executor import Logits


class TokenBans:
    """Applies `suppress_tokens`, `begin_suppress_tokens`, `min_tokens` and `no_repeat_ngram_size` to one reply."""

    def __init__(self, options: Options, prompt: Sequence[int], end_tokens: Collection[int]) -> None:
        self._options = options
        self._end_tokens = end_tokens
        self._generated = 0
        self._recent: tuple[int, ...] = ()  # the last tokens, one fewer than an n-gram has
        self._followers: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        if options.no_repeat_ngram_size:
            for token in prompt:
                self._record_ngram(token)

    @staticmethod
    def needed(options: Options) -> bool:
        suppresses = options.suppress_tokens or options.begin_suppress_tokens
        return bool(suppresses or options.min_tokens or options.no_repeat_ngram_size)

    def restrict(self, scores: Logits) -> None:
        """Set the forbidden tokens' scores to -inf."""
        banned = [*self._options.suppress_tokens, *self._followers.get(self._recent, ())]
        if self._generated == 0:
            banned += self._options.begin_suppress_tokens
        if self._generated < self._options.min_tokens:
            banned += self._end_tokens
        scores[[token for token in banned if token < len(scores)]] = -np.inf

    def accept(self, token: int) -> None:
        self._generated += 1
        if self._options.no_repeat_ngram_size:
            self._record_ngram(token)

    def _record_ngram(self, token: int) -> None:
        ngram = (*self._recent, token)
        if len(ngram) < self._options.no_repeat_ngram_size:
            self._recent = ngram
        else:
            self._followers[self._recent].add(token)
            self._recent = ngram[1:]
