"""What the scheduler needs to know to generate one reply."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from edge.decoding.options import Options
from edge.executor import Logits, Token
from edge.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from edge.text.reply_parser import ReplyParser

StopSequence = tuple[int, ...]


class Constraint(Protocol):
    """Forbids some tokens, given those that came before. A grammar is one."""

    def restrict(self, scores: Logits) -> None:
        """Set the forbidden tokens' scores to -inf."""

    def accept(self, token: int) -> None:
        """Take note of the token that was chosen."""


@dataclass(frozen=True)
class Request:
    """It serves one reply only, as its constraint and parser have state. For text, `build_request` makes it."""

    prompt: Sequence[Token]  # the whole context; what the cache already holds of it is reused
    options: Options
    end_tokens: Collection[int]
    room: int  # how many tokens the context has left
    negative: Sequence[Token] = ()  # for guidance, a whole context in place of the prompt
    constraint: Constraint | None = None
    is_complete: Callable[[], bool] | None = None  # whether the constraint's text is whole, which ends the reply

    # How the tokens become text. Without a tokenizer they have none, as in speech.
    tokenizer: Tokenizer | None = None
    preceding: Sequence[int] = ()  # the ids that the text goes on from, which decide whether it may begin with a space
    hidden_tokens: Collection[int] = ()  # special tokens that have no text
    stop_sequences: Collection[StopSequence] = ()  # the bundle's end markers that take several tokens
    parser: "ReplyParser | None" = None  # takes reasoning and tool calls out of the text
    echo: str = ""  # given out before the reply
