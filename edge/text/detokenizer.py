"""Token ids to text, a token at a time."""

from collections.abc import Sequence

from edge.text.tokenizer import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CONTEXT = 4  # enough tokens to hold the last character whole


class Detokenizer:
    """Gives out whole characters only. Special tokens are spelled out.

    Each token is decoded behind the ones before it, because some decoders drop a space at the start. `before` are the
    ids that the text continues.
    """

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._pending: list[int] = []
        last = [token for token in before[-_CONTEXT:] if token not in tokenizer.special_ids]
        # The tail of an earlier character would spoil the bytes that follow it.
        tails = (last[start:] for start in range(len(last)))
        self._remember(next((tail for tail in tails if not tokenizer.decode(tail).startswith(_UNFINISHED)), last))

    def push(self, token: int) -> str:
        if (spelling := self._tokenizer.spelling(token)) is None:
            return ""
        if token in self._tokenizer.special_ids:
            text = self.flush() + spelling
            self._remember([token])
            return text
        self._pending = [*self._pending, token]  # a new list, so that a shallow copy is independent
        text = self._pending_text()
        if text.endswith(_UNFINISHED):
            return ""
        self._remember(self._pending)
        self._pending = []
        return text

    def flush(self) -> str:
        """What is held back, with U+FFFD for a character that never finished."""
        text, self._pending = self._pending_text(), []
        return text

    def _remember(self, context: list[int]) -> None:
        self._context = context
        self._context_text = self._tokenizer.decode(context, keep_special=True)

    def _pending_text(self) -> str:
        text = self._tokenizer.decode(self._context + self._pending, keep_special=True)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        return self._tokenizer.decode(self._pending)  # a byte-fallback decoder spoils a whole run for one bad byte
