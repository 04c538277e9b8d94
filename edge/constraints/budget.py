"""Follows the free text of a reply, to know where its thought ends and its calls begin, and to limit the thought."""

import copy

from edge.decoding.output import Detokenizer
from edge.text.reply_parser import ReplyParser
from edge.text.tokenizer import Tokenizer


class ThinkingBudget:
    """Counts the tokens of a reply's thought, and forces its `end_marker` once `budget` of them are spent.

    It has a parser of its own, because it looks ahead of the reply. That parser also tells `GrammarConstraint` where
    the reply stands, so it is used even when `budget` is None, which means no limit. `previous` is the prompt's last
    token. An instance never changes: each `after_` method returns a new one.
    """

    def __init__(
        self, parser: ReplyParser, tokenizer: Tokenizer, previous: int, budget: int | None, end_marker: str
    ) -> None:
        self.parser = parser
        self.end_marker = end_marker
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer)
        self._previous = previous
        self._tokens_left = budget
        self._forced: list[int] = []  # the rest of an end marker that has begun to be forced

    def forced_tokens(self) -> list[int]:
        """The tokens that must come next to close the thought. There are none while the budget lasts."""
        if self._forced:
            return self._forced
        is_spent = self._tokens_left is not None and self._tokens_left <= 0
        if not (is_spent and self.parser.thinking):
            return []
        held = self.parser.held
        marker_has_begun = held and self.end_marker.startswith(held)
        closing = self.end_marker.removeprefix(held) if marker_has_begun else f"\n{self.end_marker}"
        return self._tokenizer.encode_after(self._previous, closing)

    def after_token(self, token: int) -> "ThinkingBudget":
        """The state after one more token. Only a token that the model chose within its thought is counted."""
        forced = self.forced_tokens()
        detokenizer = copy.copy(self._detokenizer)
        budget = self.after_text(detokenizer.push(token))
        budget._detokenizer = detokenizer
        budget._previous = token
        budget._forced = forced[1:]
        if self._tokens_left is not None and self.parser.thinking and not forced:
            budget._tokens_left = self._tokens_left - 1
        return budget

    def after_text(self, text: str) -> "ThinkingBudget":
        """The state after the parser has read `text`, which is not counted."""
        budget = copy.copy(self)
        budget.parser = self.parser.fork()
        budget.parser.push(text)
        return budget

    def after_call(self) -> "ThinkingBudget":
        """The state after the open tool call has ended, when the parser looks for the next."""
        budget = copy.copy(self)
        budget.parser = self.parser.fork(past_call=True)
        return budget
