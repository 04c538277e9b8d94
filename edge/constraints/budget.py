"""Follows the free text of a reply, to know where its thought ends and its calls begin, and to limit the thought."""

import copy

from edge.decoding.output import Detokenizer
from edge.text.reply_parser import ReplyParser
from edge.text.tokenizer import Tokenizer


class ThinkingBudget:
    """A value: `after` gives a new one. It has a parser of its own, as it looks ahead of the reply.

    Once `budget` tokens have gone into thought, the marker `end` is due. `previous` is the prompt's last token.
    """

    def __init__(self, parser: ReplyParser, tokenizer: Tokenizer, previous: int, budget: int | None, end: str) -> None:
        self.parser, self.end = parser, end
        self._tokenizer, self._previous, self._left = tokenizer, previous, budget
        self._detokenizer = Detokenizer(tokenizer)
        self._closing: list[int] = []

    def due(self) -> list[int]:
        """The tokens that must come next."""
        if self._closing or self._left is None or self._left > 0 or not self.parser.thinking:
            return self._closing
        begun = self.parser.held
        closing = self.end.removeprefix(begun) if begun and self.end.startswith(begun) else f"\n{self.end}"
        return self._tokenizer.encode_after(self._previous, closing)

    def after(self, token: int) -> "ThinkingBudget":
        detokenizer, due = copy.copy(self._detokenizer), self.due()
        reading = self.after_text(detokenizer.push(token))
        reading._detokenizer, reading._previous, reading._closing = detokenizer, token, due[1:]
        if self._left is not None and self.parser.thinking and not due:
            reading._left = self._left - 1
        return reading

    def after_text(self, text: str) -> "ThinkingBudget":
        reading = copy.copy(self)
        reading.parser = self.parser.fork()
        reading.parser.push(text)
        return reading

    def after_call(self) -> "ThinkingBudget":
        reading = copy.copy(self)
        reading.parser = self.parser.fork(past_call=True)
        return reading
