"""What conversations and sessions need of a runtime. edge-lm's own is in session_core.py, and LiteRT-LM in litert_lm/.

The history, the running of tools and the streams lie above this, and are the same in both.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

from edge.decoding.options import Options
from edge.decoding.results import FinishReason, Piece, Stats
from edge.decoding.stream import Recorder, ReplySource, Stream
from edge.errors import UsageError
from edge.executor import Token
from edge.lora import AdapterSource
from edge.prompt.messages import ChatMessage
from edge.prompt.text_processor import TextProcessor

if TYPE_CHECKING:
    from edge.text.tool_parser import ParsedCall
    from edge.tools.toolbox import Toolbox

Method = TypeVar("Method", bound=Callable[..., Any])


class Round(Protocol):
    """One generation in a chat: from a prompt to the model's answer, or to its tool calls."""

    messages: list[ChatMessage]  # those that it answers, less any that were dropped to make room
    options: Options
    prompt_ids: list[int]

    @property
    def prompt_length(self) -> int:
        """How many tokens of the context lie before the reply."""

    @property
    def generated(self) -> int:
        """How many tokens have been read of the reply."""

    @property
    def finish_reason(self) -> FinishReason: ...

    @property
    def ended_turn(self) -> bool:
        """Whether the model itself ended the reply, and no limit or stop string did."""

    @property
    def calls(self) -> "Sequence[ParsedCall]": ...

    def next_piece(self) -> Piece | None: ...

    def stats(self, load_s: float) -> Stats: ...

    def abort(self) -> None: ...


# Begins a round. Setting the event, from any thread, cancels it.
Responder = Callable[[list[ChatMessage], Options, threading.Event], Round]


@dataclass
class Defaults:
    """An engine's generation options. All its sessions and conversations hold this object, so a change reaches them."""

    options: Options


class Core(Protocol):
    """One KV cache in a runtime, and one reply at a time."""

    defaults: Defaults

    @property
    def text(self) -> TextProcessor: ...

    def responder(self, options: Options, toolbox: "Toolbox | None", *, drops_oldest: bool) -> Responder:
        """What begins each round of one reply in a chat."""

    def completion(self, sequence: list[Token], options: Options, echo: str) -> ReplySource:
        """The continuation of plain tokens."""

    def start_stream(self, source: ReplySource, recorder: Recorder) -> Stream:
        """Make `source` the current reply."""

    def end_reply(self) -> None:
        """End a reply that the caller left unfinished."""

    def set_lora(self, lora: AdapterSource | None, scale: float) -> None:
        """Go on with another adapter, or with none."""

    def cancel(self) -> None: ...

    def reset(self) -> None: ...

    def fork(self) -> "Core": ...


def in_turn(method: Method) -> Method:
    """Make threads take turns at a method of a conversation or a session, which has an RLock called `_turn`."""

    @functools.wraps(method)
    def locked(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        with self._turn:
            return method(self, *arguments, **keywords)

    return cast(Method, locked)


def lacking(feature: str) -> UsageError:
    """The error for something that only edge-lm's own runtime does."""
    return UsageError(f"LiteRT-LM has no counterpart of {feature}: do without it, or use the runtime edge")
