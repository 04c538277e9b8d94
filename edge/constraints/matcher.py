"""Follows a text through a grammar, also past llguidance's limits on the work for one token."""

from collections.abc import Sequence
from functools import cached_property

import llguidance
import numpy as np
from numpy.typing import NDArray

from edge.errors import UsageError
from edge.executor import Logits
from edge.grammars.compiler import CATCH_UP_LIMITS, LIMITS, bytes_in, is_over_limit, pack_grammar, shorten_error

_LIKELIEST = 256  # tokens that are tried where llguidance cannot try all


class TokenIndex:
    """The bytes of each token, and the tokens of some kinds."""

    def __init__(self, tokens: Sequence[bytes]) -> None:
        self.tokens = tokens

    @cached_property
    def in_order(self) -> list[int]:
        """All tokens, sorted by their bytes."""
        return sorted(range(len(self.tokens)), key=self.tokens.__getitem__)

    @cached_property
    def single_bytes(self) -> list[int]:
        return [token for token, text in enumerate(self.tokens) if len(text) == 1]

    @cached_property
    def quoting(self) -> list[int]:
        return [token for token, text in enumerate(self.tokens) if b'"' in text]

    @cached_property
    def listing(self) -> list[int]:
        """The tokens that could both open an array or an object and reach its second part."""
        return [token for token, text in enumerate(self.tokens) if b"," in text and (b"[" in text or b"{" in text)]


class CompiledGrammar:
    """A grammar, compiled for some tokens. Raises UsageError if llguidance refuses it.

    All matchers that it begins share one lexer, which grows as they go. If that gives up, it does so for all of them.
    """

    def __init__(self, lark: str, tokenizer: llguidance.LLTokenizer, index: TokenIndex) -> None:
        self.index = index
        self._tokenizer = tokenizer
        self._packed = pack_grammar(lark)
        self._start = self._compile(LIMITS)
        trial = self.begin()
        trial.compute_bitmask()
        if trial.is_stopped() and not is_over_limit(trial) and not _check(trial).is_accepting():
            raise UsageError("no text can begin to follow the grammar: correct it")

    def begin(self) -> llguidance.LLMatcher:
        return self._start.deep_copy()

    def begin_afresh(self) -> llguidance.LLMatcher:
        """Begin with a new lexer, which later matchers will share."""
        self._start = self._compile(CATCH_UP_LIMITS)
        return self.begin()

    def _compile(self, limits: llguidance.LLParserLimits) -> llguidance.LLMatcher:
        return _check(llguidance.LLMatcher(self._tokenizer, self._packed, log_level=0, limits=limits))


class Matcher:
    """Follows one text through a grammar.

    llguidance gives up for good if its lexer has too many states, or if it takes too much work to try all tokens. To
    follow one text takes little of either, so a new lexer catches up with the text and goes on. If that cannot try
    all tokens either, only the likeliest ones and the single bytes are tried from then on.
    """

    def __init__(self, grammar: CompiledGrammar) -> None:
        self._grammar = grammar
        self._index = grammar.index
        self._native = grammar.begin()
        self._tokens: list[int] = []
        self._tries_all = True

    def is_accepting(self) -> bool:
        """Whether the text is complete."""
        return self._native.is_accepting()

    def is_stopped(self) -> bool:
        """Whether nothing can be added to the text."""
        return self._native.is_stopped()

    def can_take(self, tokens: Sequence[int]) -> bool:
        """Whether the grammar allows all of the tokens next."""
        count = self._native.validate_tokens(list(tokens))
        if self._renew_if_over_limit():
            count = self._native.validate_tokens(list(tokens))
        _check(self._native)
        return count == len(tokens)

    def consume(self, tokens: Sequence[int]) -> bool:
        """Add tokens to the text. Returns False if one is not allowed."""
        count = self._native.try_consume_tokens(list(tokens))
        if self._renew_if_over_limit():
            count = self._native.try_consume_tokens(list(tokens))
        _check(self._native)
        self._tokens += tokens[:count]
        return count == len(tokens)

    def allowed(self, scores: Logits) -> NDArray[np.uint8]:
        """A bit for each token, which is set if the token may come next."""
        if self._tries_all and (mask := self._mask()) is not None:
            return np.frombuffer(mask, np.uint8)
        self._tries_all = False
        likeliest = np.argsort(-scores, kind="stable")[:_LIKELIEST].tolist()
        allowed = np.zeros(len(self._index.tokens), np.uint8)
        for token in {*likeliest, *self._index.single_bytes}:
            allowed[token] = self.can_take([token])
        return np.packbits(allowed, bitorder="little")

    def bytes_after(self, data: bytes) -> list[int]:
        """The bytes that could follow `data`, for a matcher whose tokens are bytes. The text stays as it is."""
        self.consume(data)
        following = bytes_in(self.allowed(np.zeros(0, np.float32)).tobytes())
        self._native.rollback(len(data))
        del self._tokens[-len(data) :]
        return following

    def _mask(self) -> bytes | None:
        """llguidance's mask for all tokens, or None if that is over its limits even for a new lexer."""
        for _ in range(2):
            mask = self._native.compute_bitmask()
            if not self._renew_if_over_limit():
                _check(self._native)
                return mask
        return None

    def _renew_if_over_limit(self) -> bool:
        if not is_over_limit(self._native):
            return False
        self._native = self._grammar.begin_afresh()
        self._native.consume_tokens(self._tokens)
        return True


def _check(native: llguidance.LLMatcher) -> llguidance.LLMatcher:
    """Return the matcher, or raise if llguidance has given up on it."""
    if native.is_error():
        reason = shorten_error(native.get_error())
        raise UsageError(f"the grammar cannot be enforced, so correct or simplify it: {reason}")
    return native
