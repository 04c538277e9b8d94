"""A chat: messages go through the model's template, and only what is new is prefilled."""

import contextlib
import copy
import dataclasses
import hashlib
import os
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edge import disk_cache
from edge.arguments import integer
from edge.chat.history import History
from edge.chat.tool_loop import ToolLoop
from edge.decoding.group import SequenceGroup
from edge.decoding.options import Options
from edge.decoding.results import Reply, Score
from edge.decoding.stream import OnPiece, PieceBuffer, Recorder, Stream
from edge.errors import ContextError, SavedChatError, TemplateError, UsageError
from edge.executor import Snapshot, Token
from edge.lora import AdapterSource
from edge.prompt.content import Content, normalise_content
from edge.prompt.messages import ChatMessage, ends_with_start, extend_history, history_of, instructions, ready_for_reply
from edge.rounds import ChatRenderer
from edge.runtime import Core, in_turn
from edge.session_core import SessionCore, own_core
from edge.storage.files import user_path

if TYPE_CHECKING:
    from edge.chat import serialization
    from edge.tools.toolbox import Toolbox

_NOTHING: Any = object()


class Conversation:
    """A chat with the model. Get one from `Engine.conversation`.

    A reply that is cancelled or abandoned stays in the history as far as it was given. A message that is refused,
    or whose reply fails before its first token, changes nothing.
    """

    def __init__(
        self,
        core: Core,
        system: str | None,
        messages: Iterable[Mapping[str, Any]],
        toolbox: "Toolbox | None",
        drops_oldest: bool,
    ) -> None:
        self._core = core
        self._turn = threading.RLock()
        self._toolbox = toolbox
        markup = core.text.markup
        if toolbox and not markup.calls:
            shown = markup.reads_tools or markup.reads_system_tools
            problem = "has a format of tool calls that edge-lm does not know" if shown else "ignores tools"
            raise TemplateError(f"this model's chat template {problem}: leave them out, or use another model")
        earlier = history_of(messages)
        if system is not None:
            if earlier and earlier[0]["role"] == "system":
                raise UsageError("messages already begins with a system message, so leave out `system`")
            earlier.insert(0, {"role": "system", "content": normalise_content(system)})
        self._history = History(earlier, drops_oldest=drops_oldest)
        self._outcomes: list[History] = []

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the history, as `Engine.conversation` takes it."""
        return copy.deepcopy(self._history.messages)

    @property
    def position(self) -> int:
        """How many tokens of the context the last prompt and its reply took."""
        return self._history.position

    @in_turn
    def stream(self, content: Content = _NOTHING, **options: Any) -> Stream:
        """Add the user's message, and generate the reply piece by piece.

        The message is text, or a list of texts, token ids, pictures and clips. The results of tool calls are sent as
        whole messages: `[{"role": "tool", "tool_call_id": call.id, "content": result}, ...]`.

        Whole messages may end with the start of the assistant's reply, which the model continues. With no `content`, it
        goes on from the history as that stands.
        """
        core = self._core
        core.end_reply()
        history = self._history
        messages = self._extended(content)
        chosen = self._options(options)
        recorder = _recorder(history)
        responder = core.responder(chosen, self._toolbox, drops_oldest=history.drops_oldest)
        tool_loop = ToolLoop(responder, history, messages, chosen, self._toolbox)
        self._outcomes = []
        return core.start_stream(tool_loop, recorder)

    @in_turn
    def send(
        self,
        content: Content = _NOTHING,
        *,
        on_piece: OnPiece | None = None,
        batch_tokens: int | None = None,
        batch_seconds: float | None = None,
        **options: Any,
    ) -> Reply:
        """Like `stream`, but returns the whole reply. `on_piece` gets it meanwhile, in batches if asked."""
        return PieceBuffer(on_piece, batch_tokens, batch_seconds).drain(self.stream(content, **options))

    @in_turn
    def candidates(self, content: Content, n: int, **options: Any) -> list[Reply]:
        """Add the user's message, and generate `n` replies to it at once. The chat goes on from the first.

        With a seed, the reply at index i is drawn with seed + i. Tool calls are returned and not run.
        """
        self._core.end_reply()
        before = self._history
        try:
            return [stream.reply for stream in self.stream_candidates(content, n, **options)]
        except BaseException:
            self._history = before
            raise

    @in_turn
    def stream_candidates(self, content: Content, n: int, **options: Any) -> list[Stream]:
        """Like `candidates`, but returns a stream for each. They advance together, whichever is read."""
        core = own_core(self._core, "candidates")
        core.end_reply()
        messages = self._extended(content)
        toolbox = self._toolbox and self._toolbox.manual()
        outcomes: list[History] = []

        def begin(group: SequenceGroup, chosen: Options) -> tuple[ToolLoop, Recorder]:
            history = dataclasses.replace(self._history)
            outcomes.append(history)
            recorder = _recorder(history)
            responder = core.responder(chosen, toolbox, drops_oldest=history.drops_oldest, group=group)
            return ToolLoop(responder, history, messages, chosen, toolbox), recorder

        streams = core.start_candidates(n, self._options(options), begin)
        self._outcomes = outcomes
        self._history = outcomes[0]
        return streams

    @in_turn
    def choose(self, index: int) -> None:
        """Go on from that one of the last `candidates` instead."""
        outcomes = [outcome.messages for outcome in self._outcomes]
        core = own_core(self._core, "candidates")
        self._history = self._outcomes[core.choose(index, outcomes, self._history.messages)]

    @in_turn
    def score(self, content: Content, reply: Content) -> Score:
        """How likely the model finds it that its reply to the message begins so. The chat stays as it is."""
        core = own_core(self._core, "score")
        core.end_reply()
        messages = self._extended(content)
        return core.score(self._prompt(core, messages), reply)

    @in_turn
    def rewind(self, keep: int) -> None:
        """Keep that many messages. As in a slice, a negative number takes that many off the end."""
        self._core.end_reply()
        length = len(self._history.messages)
        if integer(-length)("keep", keep) > length:
            raise UsageError(f"keep must be at most {length}, the number of messages, not {keep}")
        if len(kept := self._history.messages[:keep]) < length:
            self._history = History(kept, self._length_of(kept), self._history.drops_oldest)

    @in_turn
    def fork(self) -> "Conversation":
        """A copy with its own cache. Neither affects the other from here on."""
        fork = copy.copy(self)
        fork._core = self._core.fork()
        fork._turn = threading.RLock()
        fork._outcomes = []
        fork._history = dataclasses.replace(self._history, messages=self.messages)
        return fork

    @in_turn
    def set_lora(self, lora: AdapterSource | None, scale: float = 1.0) -> None:
        """Go on with another adapter or none. The next reply prefills the history again."""
        self._core.set_lora(lora, scale)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the history and the filled part of the cache to a file, for `Engine.restore`.

        Only its owner can read the file. It may replace an earlier saved chat, but no file of another kind.
        """
        self._save(user_path("path", path), with_cache=True)

    @in_turn
    def _save(self, path: Path, *, with_cache: bool) -> None:
        """Without its cache the file is small and quick to write, and the chat is prefilled when it is restored."""
        from edge.chat import serialization

        core = own_core(self._core, "saved chats")
        core.end_reply()
        history = self._history
        tools = self._toolbox.schemas if self._toolbox else []
        snapshot = core.executor.snapshot() if with_cache else Snapshot([], {})
        chat = serialization.SavedChat(_computed(core), history.messages, history.position, tools, snapshot)
        serialization.write(path, chat, inputs={"the model's bundle": core.model.path})

    def cancel(self) -> None:
        """End the current reply within one step. Any thread may call this."""
        self._core.cancel()

    @in_turn
    def reset(self) -> None:
        """Forget all but the system messages at the front, and give up the cache."""
        self._core.reset()
        self._history = History(instructions(self._history.messages), drops_oldest=self._history.drops_oldest)

    def _extended(self, content: Content) -> list[ChatMessage]:
        """The history with `content` added, for a reply to follow."""
        messages = self._history.messages
        if content is not _NOTHING:
            messages = extend_history(messages, content)
        messages = ready_for_reply(messages, self._core.text.markup.thought)
        if ends_with_start(messages):
            own_core(self._core, "a chat that ends with the start of a reply")
        return messages

    def _options(self, given: Mapping[str, Any]) -> Options:
        options = self._core.defaults.options.overridden(given)
        if options.thinking and not self._core.text.markup.thinks:
            raise UsageError("this model has no thinking mode: leave out thinking and thinking_budget, or use another")
        return options

    def _prompt(self, core: SessionCore, messages: list[ChatMessage], *, may_continue: bool = True) -> list[Token]:
        renderer = ChatRenderer(core.model, self._toolbox, core.defaults.options)
        return renderer.prompt(messages, may_continue=may_continue)

    def _length_of(self, messages: list[ChatMessage]) -> int:
        """How many tokens the messages take, up to where the next reply would begin. LiteRT-LM tells only then."""
        if not (messages and isinstance(self._core, SessionCore)):
            return 0
        # Some templates refuse a history that has no user's message, and one that was given may not fit.
        with contextlib.suppress(TemplateError, ContextError):
            return len(self._prompt(self._core, messages, may_continue=False))
        return 0

    def _resume(self, chat: "serialization.SavedChat", path: Path, any_model: bool) -> None:
        """Take the cache of the saved chat whose messages this one has."""
        core = own_core(self._core, "saved chats")
        then = chat.computed
        now = _computed(core)
        # A later edge-lm converts a checkpoint to other bytes. Its chats stay usable, though their caches do not.
        same_model = then.bundle == now.bundle or (now.converted and then.converted == now.converted)
        if not (any_model or (same_model and then.adapter == now.adapter)):
            other = "adapter or scale: give the same lora" if same_model else "model: load that one"
            raise SavedChatError(f"{path} was saved with another {other}, or take only its messages with --any-model")
        self._history.position = chat.position
        fits = len(chat.snapshot.tokens) < core.model.context
        if fits and (then.bundle, then.adapter) == (now.bundle, now.adapter):
            try:
                core.executor.load(chat.snapshot)
            except (LookupError, ValueError) as error:
                raise SavedChatError(f"{path} is damaged (its cache has another shape): use another copy") from error


def _recorder(history: History) -> Recorder:
    """Can put the history back as it is now. A `ToolLoop` adds the reply to it itself."""
    before = dataclasses.replace(history)

    def undo() -> None:
        history.messages = before.messages
        history.position = before.position

    return Recorder(undo=undo)


def _computed(core: SessionCore) -> "serialization.Computed":
    """What identifies the bundle and the adapter that the cache was computed with."""
    from edge.chat import serialization

    model = core.model
    adapter = core.executor.adapter
    sources = (entry.source for entry in disk_cache.entries() if entry.path == model.path)
    converted = next((hashlib.sha256(os.fsencode(source)).hexdigest() for source in sources), None)
    return serialization.Computed(model.bundle.digest, converted, adapter.key if adapter else None)
