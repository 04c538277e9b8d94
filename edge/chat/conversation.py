"""A chat: messages go through the model's template, and only what is new is prefilled."""

import contextlib
import copy
import dataclasses
import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edge import disk_cache
from edge.chat.tool_loop import History, ToolLoop, prompt_of
from edge.decoding.logits import LogitsSource
from edge.decoding.options import Options, integer
from edge.decoding.results import Reply, Score
from edge.decoding.stream import OnPiece, PieceBuffer, Recorder, Stream
from edge.errors import ContextError, SavedChatError, TemplateError, UsageError
from edge.executor import Snapshot
from edge.lora import AdapterSource
from edge.prompt.content import Content, normalised, text_of
from edge.prompt.messages import ChatMessage, extended, history_of, instructions
from edge.session_core import SessionCore
from edge.storage.files import user_path

if TYPE_CHECKING:
    from edge.chat import serialization
    from edge.tools.toolbox import Toolbox


class Conversation:
    """Get one from `Engine.conversation`.

    A reply that is cancelled or abandoned stays in the history as far as it was given. A message that is refused,
    or whose reply fails before its first token, changes nothing.
    """

    def __init__(
        self,
        turns: SessionCore,
        system: str | None,
        messages: Iterable[Mapping[str, Any]],
        toolbox: "Toolbox | None",
        drops_oldest: bool,
    ) -> None:
        self._turns = turns
        self._toolbox = toolbox
        markup = turns.model.markup
        if toolbox and not markup.calls:
            shown = markup.reads_tools or markup.reads_system_tools
            problem = "has a format of tool calls that edge-lm does not know" if shown else "ignores tools"
            raise TemplateError(f"this model's chat template {problem}: leave them out, or use another model")
        earlier = history_of(messages)
        if system is not None:
            if earlier and earlier[0]["role"] == "system":
                raise UsageError("messages already begins with a system message, so leave out `system`")
            earlier.insert(0, {"role": "system", "content": normalised(system)})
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

    def stream(self, content: Content, **options: Any) -> Stream:
        """Add the user's message, and generate the reply piece by piece.

        The message is text, or a list of texts, token ids, pictures and clips. The results of tool calls are sent as
        whole messages: `[{"role": "tool", "tool_call_id": call.id, "content": result}, ...]`.
        """
        turns, history = self._turns, self._history
        turns.settle()
        earlier, position = history.messages, history.position
        messages, chosen = extended(earlier, content), turns.options.overridden(options)

        def undo() -> None:
            history.messages, history.position = earlier, position

        echo = text_of(messages[-1]["content"])
        exchange = ToolLoop(turns.model, turns.feeder(chosen), history, messages, chosen, self._toolbox, echo)
        self._outcomes = []
        return turns.follow(exchange, Recorder(lambda _: None, undo))

    def send(
        self,
        content: Content,
        *,
        on_piece: OnPiece | None = None,
        batch_tokens: int | None = None,
        batch_seconds: float | None = None,
        **options: Any,
    ) -> Reply:
        """Like `stream`, but returns the whole reply. `on_piece` gets it meanwhile, in batches if asked."""
        return PieceBuffer(on_piece, batch_tokens, batch_seconds).drain(self.stream(content, **options))

    def candidates(self, content: Content, n: int, **options: Any) -> list[Reply]:
        """Add the user's message, and generate `n` replies to it at once. The chat goes on from the first.

        With a seed, the reply at index i is drawn with seed + i. Tool calls are returned and not run.
        """
        turns = self._turns
        turns.settle()
        messages, outcomes = extended(self._history.messages, content), []
        toolbox = self._toolbox and self._toolbox.manual()

        def begin(feeder: LogitsSource, chosen: Options) -> ToolLoop:
            outcomes.append(dataclasses.replace(self._history))
            return ToolLoop(
                turns.model, feeder, outcomes[-1], messages, chosen, toolbox, text_of(messages[-1]["content"])
            )

        replies = turns.candidates(n, turns.options.overridden(options), begin)
        self._outcomes, self._history = outcomes, outcomes[0]
        return replies

    def choose(self, index: int) -> None:
        """Go on from that one of the last `candidates` instead."""
        outcomes = [outcome.messages for outcome in self._outcomes]
        self._history = self._outcomes[self._turns.choose(index, outcomes, self._history.messages)]

    def score(self, content: Content, reply: Content) -> Score:
        """How likely the model finds it that its reply to the message begins so. The chat stays as it is."""
        turns = self._turns
        turns.settle()
        messages = extended(self._history.messages, content)
        return turns.score(prompt_of(turns.model, self._toolbox, turns.options, messages), reply)

    def rewind(self, keep: int) -> None:
        """Keep that many messages. As in a slice, a negative number takes that many off the end."""
        self._turns.settle()
        length = len(self._history.messages)
        if integer(-length)("keep", keep) > length:
            raise UsageError(f"keep must be at most {length}, the number of messages, not {keep}")
        if len(kept := self._history.messages[:keep]) < length:
            self._history = History(kept, self._length_of(kept), self._history.drops_oldest)

    def fork(self) -> "Conversation":
        """A copy with its own cache. Neither affects the other from here on."""
        fork = copy.copy(self)
        fork._turns, fork._outcomes = self._turns.fork(), []
        fork._history = dataclasses.replace(self._history, messages=self.messages)
        return fork

    def set_lora(self, lora: AdapterSource | None, scale: float = 1.0) -> None:
        """Go on with another adapter or none. The next reply prefills the history again."""
        self._turns.adapt(lora, scale)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the history and the filled part of the cache to a file, for `Engine.restore`.

        Only its owner can read the file. It may replace an earlier saved chat, but no file of another kind.
        """
        self._save(user_path("path", path), with_cache=True)

    def _save(self, path: Path, *, with_cache: bool) -> None:
        """Without its cache the file is small and quick to write, and the chat is prefilled when it is restored."""
        from edge.chat import serialization

        self._turns.settle()
        history = self._history
        tools = self._toolbox.schemas if self._toolbox else []
        snapshot = self._turns.executor.snapshot() if with_cache else Snapshot([], {})
        chat = serialization.SavedChat(self._computed(), history.messages, history.position, tools, snapshot)
        serialization.write(path, chat, inputs={"the model's bundle": self._turns.model.path})

    def cancel(self) -> None:
        """End the current reply within one step. Any thread may call this."""
        self._turns.cancel()

    def reset(self) -> None:
        """Forget all but the system messages at the front, and give up the cache."""
        self._turns.reset()
        self._history = History(instructions(self._history.messages), drops_oldest=self._history.drops_oldest)

    def _length_of(self, messages: list[ChatMessage]) -> int:
        """Up to where the next reply would begin."""
        # Some templates refuse a history that has no user's message, and one that was given may not fit.
        with contextlib.suppress(TemplateError, ContextError):
            return len(prompt_of(self._turns.model, self._toolbox, self._turns.options, messages)) if messages else 0
        return 0

    def _computed(self) -> "serialization.Computed":
        from edge.chat import serialization

        model, adapter = self._turns.model, self._turns.executor.adapter
        sources = (entry.source for entry in disk_cache.entries() if entry.path == model.path)
        converted = next((hashlib.sha256(os.fsencode(source)).hexdigest() for source in sources), None)
        return serialization.Computed(model.bundle.digest, converted, adapter.key if adapter else None)

    def _resume(self, chat: "serialization.SavedChat", path: Path, any_model: bool) -> None:
        """Take the cache of the saved chat whose messages this one has."""
        then, now = chat.computed, self._computed()
        # A later edge-lm converts a checkpoint to other bytes. Its chats stay usable, though their caches do not.
        same_model = then.bundle == now.bundle or (now.converted and then.converted == now.converted)
        if not (any_model or (same_model and then.adapter == now.adapter)):
            other = "adapter or scale: give the same lora" if same_model else "model: load that one"
            raise SavedChatError(f"{path} was saved with another {other}, or take only its messages with --any-model")
        self._history.position = chat.position
        fits = len(chat.snapshot.tokens) < self._turns.model.decoder.context
        if fits and (then.bundle, then.adapter) == (now.bundle, now.adapter):
            try:
                self._turns.executor.load(chat.snapshot)
            except (LookupError, ValueError) as error:
                raise SavedChatError(f"{path} is damaged (its cache has another shape): use another copy") from error
