"""Keeps an answer from repeating an item of a set, which no grammar can do.

A token is forbidden if it completes a repeat, or if the grammar then leaves no way on but to a repeat. The second rule
keeps a reply from getting stuck: after `["red", "green"` with only these two colours, no comma is allowed.
"""

import bisect
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from edge.constraints.matcher import CompiledGrammar, Matcher, TokenIndex
from edge.constraints.partial_json import SPACES, PartialJson
from edge.errors import UsageError
from edge.executor import Logits
from edge.grammars.compiler import byte_tokenizer
from edge.grammars.sets import Place

_MOST_TRIES = 2_000  # states in which a way to a new item is looked for


def compile_for_bytes(lark: str) -> CompiledGrammar:
    """The grammar for tokens that are the bytes."""
    return CompiledGrammar(lark, byte_tokenizer(), TokenIndex([bytes([byte]) for byte in range(256)]))


class DistinctMatcher(Matcher):
    """A matcher that also forbids repeats in the sets within `outside`. It looks ahead in the grammar `in_bytes`."""

    def __init__(self, grammar: CompiledGrammar, in_bytes: CompiledGrammar, outside: Place) -> None:
        super().__init__(grammar)
        self._scout = Matcher(in_bytes)
        self._json = PartialJson.start(outside)

    def consume(self, tokens: Sequence[int]) -> bool:
        if not super().consume(tokens):
            return False
        data = b"".join(self._index.tokens[token] for token in tokens)
        after = self._json.after(data)
        if after is None:
            return False
        self._json = after
        return self._scout.consume(data)

    def allowed(self, scores: Logits) -> NDArray[np.uint8]:
        allowed = np.unpackbits(super().allowed(scores), bitorder="little")
        verdicts: dict[PartialJson, bool] = {}  # many tokens differ only in their white space
        for token in self._doubtful(allowed):
            data = self._index.tokens[token]
            after = self._json.after(data)
            if after is None:
                allowed[token] = 0
            elif after.may_repeat():
                if after not in verdicts:
                    verdicts[after] = self._has_way_on(data, after)
                allowed[token] = verdicts[after]
        if not allowed.any() and not self.is_accepting():
            raise UsageError("json_schema asks for more distinct items or keys than there are: correct it")
        return np.packbits(allowed, bitorder="little")

    def _doubtful(self, allowed: NDArray[np.uint8]) -> list[int]:
        """Those of the allowed tokens that could lead to a repeat."""
        index = self._index
        if not self._json.is_watched:
            tokens = index.listing
        elif self._json.within != "string":
            tokens = np.flatnonzero(allowed[: len(index.tokens) - 1]).tolist()  # the last token is the end
        else:
            tokens = [*index.quoting, *self._following_a_string(allowed)]
        return [token for token in tokens if allowed[token]]

    def _following_a_string(self, allowed: NDArray[np.uint8]) -> Iterator[int]:
        """The allowed tokens that keep the open string on the way to a repeat.

        The tokens are taken in order, so all that begin with the same harmless bytes are passed over at once.
        """
        if not self._json.may_repeat():
            return
        tokens, in_order = self._index.tokens, self._index.in_order
        position = 0
        while position < len(in_order):
            token = in_order[position]
            position += 1
            if not allowed[token]:
                continue
            harmless = self._harmless_start(tokens[token])
            if harmless is None:
                yield token
            else:
                position = bisect.bisect_left(in_order, harmless + b"\xff", position, key=tokens.__getitem__)

    def _harmless_start(self, data: bytes) -> bytes | None:
        """The shortest start of `data` after which nothing may repeat, if it has one."""
        for length in range(1, len(data) + 1):
            after = self._json.after(data[:length])
            if after is not None and not after.may_repeat():
                return data[:length]
        return None

    def _has_way_on(self, data: bytes, after: PartialJson) -> bool:
        """Whether, after `data`, the grammar allows some text that is not a repeat."""
        pending = deque([(data, after)])
        seen = {after}
        while pending and len(seen) < _MOST_TRIES:
            path, state = pending.pop()
            for byte in self._scout.bytes_after(path):
                if state.within != "string" and byte in SPACES:
                    continue
                following = state.after(bytes([byte]))
                if following is None or following in seen:
                    continue
                if not following.may_repeat():
                    return True
                seen.add(following)
                step = (path + bytes([byte]), following)
                if following.escape:  # most escapes only lead where a plain character does, so they wait
                    pending.appendleft(step)
                else:
                    pending.append(step)
        return False
