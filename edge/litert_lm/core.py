"""A conversation or a session in LiteRT-LM.

LiteRT-LM keeps a chat's history itself, and can only add to it. While the history here is that one, each turn goes to
the same conversation, as in an app. When it is not, a new conversation is opened with the history, which is also what
an app must do after a cancel, an error, or a reply that a limit has cut short.
"""

import copy
import functools
import itertools
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from edge.decoding.options import Options
from edge.decoding.stream import Recorder, ReplySource, Stream
from edge.errors import BackendError, TemplateError, UsageError
from edge.executor import Token, ids_of
from edge.litert_lm.messages import message_json, start_of_turn, turn_json
from edge.litert_lm.model import LiteRtLmModel
from edge.litert_lm.process import Json, WorkerProcess
from edge.litert_lm.rounds import LiteRtLmRound
from edge.litert_lm.settings import seeded
from edge.lora import AdapterSource
from edge.prompt.content import text_of
from edge.prompt.messages import ChatMessage
from edge.prompt.text_processor import TextProcessor
from edge.runtime import Defaults, Responder, lacking
from edge.templates.chat_template import Message
from edge.text.history import with_mapping_result
from edge.text.turns import fit_turns

if TYPE_CHECKING:
    from edge.tools.toolbox import Toolbox

_CONVERSATION_IDS = itertools.count()
_MEDIA_NAMES = {"image": "pictures", "audio": "audio"}


@dataclass
class _OpenConversation:
    """A conversation in the worker, which is closed when nothing refers to this."""

    process: WorkerProcess
    settings: Json
    drops_thoughts: bool
    id: int = field(default_factory=_CONVERSATION_IDS.__next__)
    last_round: LiteRtLmRound | None = None
    last_prompt: list[Message] = field(default_factory=list)  # that round's messages, as LiteRT-LM got them

    def __post_init__(self) -> None:
        weakref.finalize(self, self.process.notify, "close", conversation=self.id)

    def holds(self, history: Sequence[Message]) -> bool:
        """Whether it can go on from this history."""
        last = self.last_round
        if not (history and last and last.ended_turn and history[:-1] == self.last_prompt):
            return False
        reply = history[-1]
        if reply.get("reasoning_content") and self.drops_thoughts and not last.can_drop_thought:
            return False  # the bundle would refuse the next question
        if _last_turn_has_thought(history) and not (self.drops_thoughts or last.calls):
            return False  # the thought would stay in the cache
        return bool(reply["content"] == last.answer and len(reply.get("tool_calls", ())) == len(last.calls))


def _last_turn_has_thought(history: Sequence[Message]) -> bool:
    start = max((index for index, message in enumerate(history) if message["role"] == "user"), default=0)
    return any(message.get("reasoning_content") for message in history[start:])


def _media_in(messages: Sequence[Message]) -> set[str]:
    contents = (message["content"] for message in messages if isinstance(message["content"], list))
    return {part["type"] for content in contents for part in content} & _MEDIA_NAMES.keys()


class LiteRtLmCore:
    """The `Core` of the runtime litert-lm."""

    def __init__(self, model: LiteRtLmModel, defaults: Defaults) -> None:
        self.defaults = defaults
        self._model = model
        self._adapter = model.adapters.base
        self._conversation: _OpenConversation | None = None
        self._stream: Stream | None = None

    @property
    def text(self) -> TextProcessor:
        return self._model.text

    def set_lora(self, lora: AdapterSource | None, scale: float) -> None:
        """The adapter is among a conversation's settings, so the next turn opens a new one."""
        adapter = self._model.adapters.get(lora, scale)
        self.end_reply()
        self._adapter = adapter

    def _adapter_settings(self, options: Options) -> Json:
        """LiteRT-LM verifies drafts with the base model, so a chat with an adapter must have none."""
        model = self._model
        is_adapted = self._adapter is not model.adapters.base
        if is_adapted and options.speculate == "mtp":
            raise lacking("speculate='mtp' with an adapter")
        return {
            "lora_path": self._adapter.path if self._adapter else None,
            "speculates": model.translator.speculates(options) and not is_adapted,
        }

    def responder(self, options: Options, toolbox: "Toolbox | None", *, drops_oldest: bool) -> Responder:
        self._model.translator.check(options)
        assert not drops_oldest  # the engine has refused it
        calls = self.text.markup.calls
        if toolbox:
            if not (calls and self._model.metadata.kind in calls.kinds):
                raise UsageError("LiteRT-LM cannot read this model's tool calls: leave the tools out, or use another")
            toolbox.check_schemas()
        return functools.partial(self._begin_round, toolbox.schemas if toolbox else [])

    def _begin_round(
        self, tools: Sequence[Any], messages: list[ChatMessage], options: Options, cancelled: threading.Event
    ) -> LiteRtLmRound:
        model = self._model
        self._check_messages(messages, options)
        markup = self.text.markup
        parsed = [with_mapping_result(markup, message) for message in messages]
        fitted = fit_turns(markup, parsed, tools, options.template_variables)
        start = start_of_turn(fitted)
        message = turn_json(fitted[start:])
        settings = model.translator.for_conversation(options, tools) | self._adapter_settings(options)
        conversation = self._conversation_with(fitted[:start], settings)
        process = conversation.process
        try:
            fed = process.call("render", conversation=conversation.id, message=message)
        except BackendError as error:
            if process.is_running:
                raise TemplateError(str(error)) from error
            raise
        start_token = self.text.start_token
        opening = [] if fed["position"] or start_token is None else [start_token]
        arguments = {"conversation": conversation.id, "message": message}
        prompt_ids = opening + fed["ids"]
        arguments["settings"] = model.translator.for_message(options, fed["position"] + len(prompt_ids))
        new_round = LiteRtLmRound(model, process, ("send", arguments), prompt_ids, fed["position"], options, cancelled)
        new_round.messages = copy.deepcopy(messages)
        conversation.last_round = new_round
        conversation.last_prompt = copy.deepcopy(fitted)
        return new_round

    def _check_messages(self, messages: Sequence[ChatMessage], options: Options) -> None:
        self.text.check_length(sum(len(text_of(message["content"])) for message in messages), len(messages))
        kinds = _media_in(messages)
        for kind in sorted(kinds - set(self._model.modalities)):
            raise UsageError(f"this model takes no {_MEDIA_NAMES[kind]}: use one that has an encoder for that")
        if options.max_context is not None and kinds:  # it counts their rows only as it replies
            raise lacking("max_context in a chat with pictures or clips")

    def _conversation_with(self, history: Sequence[Message], settings: Json) -> _OpenConversation:
        """The open conversation if it has this history and these settings, and else a new one."""
        process = self._model.process()
        current = self._conversation
        if current and current.process is process and current.settings == settings and current.holds(history):
            return current
        del current  # so that LiteRT-LM frees the old cache before it makes the new one
        self._conversation = None
        process = self._model.process_for_new_chat()
        # To drop the first turn's thought, LiteRT-LM reads the opening history again without its media, and fails.
        drops_thoughts = self._model.metadata.drops_thoughts and not _media_in(history)
        conversation = _OpenConversation(process, settings, drops_thoughts)
        seeded_settings = {**settings, "sampler": seeded(settings["sampler"]), "drops_thoughts": drops_thoughts}
        earlier = list(map(message_json, history))
        process.call("open", conversation=conversation.id, history=earlier, settings=seeded_settings)
        self._conversation = conversation
        return conversation

    def completion(self, sequence: list[Token], options: Options, echo: str) -> ReplySource:
        """LiteRT-LM's sessions take text, so each completion feeds the session's whole text again."""
        model = self._model
        model.translator.check(options, in_chat=False)
        ids = ids_of(sequence)
        opening = ids[:1] if ids[0] == self.text.start_token else []  # LiteRT-LM adds it
        text = self.text.tokenizer.decode(ids[len(opening) :], keep_special=True)
        if not text:
            raise lacking("an empty prompt")
        fed = opening + model.tokenize(text)
        arguments = {
            "text": text,
            "sampler": seeded(model.translator.sampler(options)),
            "max_tokens": model.translator.max_tokens(options, len(fed)),
            **self._adapter_settings(options),
        }
        process = model.process_for_new_chat()
        source = LiteRtLmRound(model, process, ("complete", arguments), fed, 0, options, threading.Event())
        source.echo = echo if options.echo else ""
        return source

    def start_stream(self, source: ReplySource, recorder: Recorder) -> Stream:
        self._stream = Stream(source, recorder, self._model.load_s)
        return self._stream

    def end_reply(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None

    def cancel(self) -> None:
        if stream := self._stream:
            stream.cancel()

    def reset(self) -> None:
        self.end_reply()
        self._conversation = None

    def fork(self) -> "LiteRtLmCore":
        self.end_reply()
        fork = LiteRtLmCore(self._model, self.defaults)
        fork._adapter = self._adapter
        return fork
