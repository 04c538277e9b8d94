"""The entry point: a loaded model, from which sessions and conversations come."""

import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from edge import resolve
from edge.arguments import integer, one_of, switch
from edge.backends import choice
from edge.batching import reply_to_each
from edge.bundle.metadata import Task
from edge.chat.conversation import Conversation
from edge.decoding.options import EXAGGERATION, GUIDANCE_WEIGHT, Options
from edge.decoding.results import Reply
from edge.decoding.stream import Stream
from edge.errors import UsageError
from edge.executor import EngineConfig
from edge.lora import AdapterReader, AdapterSource
from edge.media.inputs import Audio, File
from edge.model import LoadedModel
from edge.prompt.content import Content
from edge.prompt.messages import has_messages
from edge.runtime import Core, Defaults, lacking
from edge.session import Session
from edge.session_core import SessionCore, own_core
from edge.settings import BATCH_CACHE_MB, PREFIX_CACHE_MB, EngineSettings
from edge.storage.files import user_path

if TYPE_CHECKING:
    from edge.litert_lm.model import LiteRtLmModel
    from edge.speech.spoken import Speech
    from edge.speech.transcript import Transcript

_ADAPTER_READER = AdapterReader(
    resolve.open_adapter, resolve.adapt_chat, resolve.checkpoint_files, resolve.encode_adapter
)


class Engine:
    """Loads `model`: a bundle, or a checkpoint folder or Hub id, converted into the cache whenever it changes.

    `runtime` is "edge", or "litert-lm" for the engine that phones run, which refuses whatever it has no counterpart of.
    `backend` is "cpu", "gpu" or "tflite", and each encoder has its own. `activation_data_type` is "fp32" or "fp16", on
    a GPU. `context` lowers the bundle's token limit, `prefill_chunk_size` limits the tokens of one call, and a cache
    that can grow does so by `cache_increment` tokens. `prefix_cache_mb` is the memory for what finished conversations
    have computed, and `batch_cache_mb` that for the caches of the replies that run beside the oldest. `draft_model` is
    a smaller model with the same tokenizer, to speculate with. `options` are generation options, which override the
    bundle's and are overridden by those of a call.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        runtime: str = "edge",
        backend: str = "cpu",
        vision_backend: str | None = None,
        audio_backend: str | None = None,
        activation_data_type: str | None = None,
        threads: int | None = None,
        context: int | None = None,
        prefill_chunk_size: int | None = None,
        cache_increment: int | None = None,
        prefix_cache_mb: float = PREFIX_CACHE_MB,
        batch_cache_mb: float = BATCH_CACHE_MB,
        draft_model: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        self._settings = EngineSettings(
            backend=backend,
            vision_backend=vision_backend,
            audio_backend=audio_backend,
            activation_data_type=activation_data_type,
            threads=threads,
            context=context,
            prefill_chunk_size=prefill_chunk_size,
            cache_increment=cache_increment,
            prefix_cache_mb=prefix_cache_mb,
            batch_cache_mb=batch_cache_mb,
        )
        config = self._config = self._settings.checked()
        Options().overridden(options)  # a mistake shows before a download begins
        self._runtime = str(one_of(choice.RUNTIMES)("runtime", runtime))
        self._model: LoadedModel | LiteRtLmModel | None
        if runtime == "edge":
            path = resolve.resolve_model(model)
            draft_path = None if draft_model is None else resolve.resolve_model(draft_model)
            self._model = LoadedModel(path, config, _ADAPTER_READER, draft_path)
        else:
            if draft_model is not None:
                raise lacking("draft_model")
            if prefix_cache_mb not in (0, PREFIX_CACHE_MB):
                raise lacking("prefix_cache_mb")
            if batch_cache_mb not in (0, BATCH_CACHE_MB):
                raise lacking("batch_cache_mb")
            self._model = _load_in_litert_lm(model, config, options)
        self._defaults = Defaults(self._model.options.overridden(options))
        self._updating = threading.Lock()

    @property
    def runtime(self) -> str:
        return self._runtime

    @property
    def path(self) -> Path:
        """The bundle's file."""
        return self._loaded().path

    @property
    def context(self) -> int:
        """The most tokens that a session or a conversation can hold."""
        return self._loaded().context

    @property
    def vocabulary_size(self) -> int:
        """The width of the logits."""
        return self._loaded().vocabulary_size

    @property
    def threads(self) -> int:
        return self._config.threads

    def update(self, **changes: Any) -> None:
        """Change settings of the live engine. Its conversations and sessions keep what they have computed.

        `changes` are generation options, which hold from the next reply on, and `threads`, `prefill_chunk_size`,
        `cache_increment`, `prefix_cache_mb` and `batch_cache_mb`, which hold at once. None restores a default. If one
        is refused, none is changed.
        """
        with self._updating:
            model = self._loaded()
            settings, options = self._settings.updated(changes)
            config = settings.checked()
            defaults = self._defaults.options.updated(options, model.options)
            if not isinstance(model, LoadedModel):
                if changed := sorted(changes.keys() - options.keys()):
                    raise lacking(f"a change of {changed[0]} on a live engine")
                model.translator.check(defaults)
            elif config != self._config:
                model.reconfigure(config)
            self._settings = settings
            self._config = config
            self._defaults.options = defaults

    def session(
        self, *, lora: AdapterSource | None = None, lora_scale: float = 1.0, cache_salt: str | None = None
    ) -> Session:
        """A new sequence of plain tokens. The settings are as for `conversation`."""
        return Session(self._new_core(lora, lora_scale, cache_salt))

    def conversation(
        self,
        *,
        system: str | None = None,
        messages: Iterable[Mapping[str, Any]] = (),
        tools: Iterable[Callable[..., Any] | Mapping[str, Any]] | None = None,
        automatic_tool_calling: bool = True,
        max_tool_rounds: int = 8,
        drop_oldest: bool = False,
        lora: AdapterSource | None = None,
        lora_scale: float = 1.0,
        cache_salt: str | None = None,
    ) -> Conversation:
        """A new chat, or one that goes on from `messages`.

        `tools` are functions and OpenAI-style schemas. With `automatic_tool_calling`, the functions that the model
        calls are run and it goes on from their results, up to `max_tool_rounds` times in one reply. With
        `drop_oldest`, a full context loses its oldest turns and raises no error. `lora` is a PEFT adapter, or a
        file that `edge adapter` wrote. Only conversations and sessions with the same `cache_salt` reuse what another
        has computed.
        """
        automatic = switch("automatic_tool_calling", automatic_tool_calling)
        rounds = integer(0)("max_tool_rounds", max_tool_rounds)
        toolbox = None
        if tools is not None:
            from edge.tools.toolbox import Toolbox

            toolbox = Toolbox(tools, rounds if automatic else 0, cache_salt)
        core = self._new_core(lora, lora_scale, cache_salt)
        drops = switch("drop_oldest", drop_oldest)
        if drops:
            own_core(core, "drop_oldest")
        return Conversation(core, system, messages, toolbox if toolbox and toolbox.schemas else None, drops)

    def batch_send(
        self,
        prompts: Iterable[Content],
        *,
        system: str | None = None,
        lora: AdapterSource | None = None,
        lora_scale: float = 1.0,
        cache_salt: str | None = None,
        **options: Any,
    ) -> list[Reply]:
        """Send each prompt to a new conversation, and generate the replies together. Each is as it would be alone.

        A prompt is what `Conversation.send` takes, or the list of a whole chat's messages.
        """
        new_chat = functools.partial(
            self.conversation, system=system, lora=lora, lora_scale=lora_scale, cache_salt=cache_salt
        )

        def begin(prompt: Any) -> Stream:
            if isinstance(prompt, list | tuple) and has_messages(prompt):
                return new_chat(messages=prompt).stream(**options)
            return new_chat().stream(prompt, **options)

        return reply_to_each(prompts, begin, self._batch_size())

    def batch_generate(
        self,
        prompts: Iterable[Content],
        *,
        lora: AdapterSource | None = None,
        lora_scale: float = 1.0,
        cache_salt: str | None = None,
        **options: Any,
    ) -> list[Reply]:
        """Like `batch_send`, but each prompt is continued in a new session, with no chat template."""

        def begin(prompt: Content) -> Stream:
            return self.session(lora=lora, lora_scale=lora_scale, cache_salt=cache_salt).stream(prompt, **options)

        return reply_to_each(prompts, begin, self._batch_size())

    def restore(self, path: str | os.PathLike[str], *, any_model: bool = False, **settings: Any) -> Conversation:
        """The chat that `Conversation.save` wrote, with nothing to prefill again.

        `settings` are those of `conversation`, but for its messages. Give the same `lora`, any `cache_salt`, and any
        functions among the `tools`, again. With `any_model`, a chat from another model or adapter is not refused, and
        is prefilled.
        """
        from edge.chat import serialization

        if given := sorted(settings.keys() & {"system", "messages"}):
            raise UsageError(f"a saved chat has its own messages, so leave out `{given[0]}`")
        file = user_path("path", path)
        chat = serialization.read(file)
        conversation = self.conversation(messages=chat.messages, **{"tools": chat.tools or None, **settings})
        conversation._resume(chat, file, switch("any_model", any_model))
        return conversation

    def transcribe(
        self, audio: Audio | File, *, language: str | None = None, translate: bool | None = None
    ) -> "Transcript":
        """The words of a clip of any length, with their times. None leaves a choice to the model."""
        from edge.speech.transcriber import transcribe

        return transcribe(self._open("transcribe"), audio, language=language, translate=translate)

    def speak(self, text: str, **settings: Any) -> "Speech":
        """The whole of `stream_speech`, joined."""
        from edge.speech.spoken import join_speech

        return join_speech(list(self.stream_speech(text, **settings)))

    def stream_speech(
        self,
        text: str,
        *,
        voice: str | os.PathLike[str] | None = None,
        exaggeration: float = EXAGGERATION,
        guidance_weight: float = GUIDANCE_WEIGHT,
        speech_tokens: Iterable[int] = (),
        **options: Any,
    ) -> Iterator["Speech"]:
        """The sound of `text`, a few sentences at a time.

        `voice` is a file that Chatterbox's own package saved. `exaggeration` is how much feeling there is, and
        `guidance_weight` how closely the speech keeps to the text. The speech begins with `speech_tokens`, which are
        the first `token_ids` of an earlier one. `options` are the generation options that concern sampling, and
        `ignore_eos`.
        """
        from edge.speech.synthesizer import Synthesizer

        synthesizer = Synthesizer(self._open("speak"), self._defaults.options, options)
        return synthesizer.speak(text, synthesizer.voice(voice), exaggeration, guidance_weight, speech_tokens)

    def tokenize(self, text: str) -> list[int]:
        """The ids of `text`, with no start token added."""
        if not isinstance(text, str):
            raise UsageError(f"text must be a string, not {type(text).__name__}")
        return self._loaded().tokenize(text)

    def detokenize(self, token_ids: Iterable[int]) -> str:
        """The text of the ids, with special tokens spelled out."""
        if isinstance(token_ids, str | bytes) or not isinstance(token_ids, Iterable):
            raise UsageError(f"token_ids must be a list of whole numbers, not {type(token_ids).__name__}")
        text = self._loaded().text
        ids = [integer(0)("each of token_ids", token) for token in token_ids]
        text.check_ids(ids, "token_ids")
        return text.tokenizer.decode(ids, keep_special=True)

    def warm_up(self) -> None:
        """Run each graph once, so that the first reply does not wait for weights to be read from the disk."""
        model = self._loaded()
        if not isinstance(model, LoadedModel):
            model.warm_up()
            return
        for task in _WARM_UPS.keys() & model.tasks:
            _WARM_UPS[task](self)

    def release(self) -> None:
        """Free the compiled graphs and the prefix cache. All goes on working, and loads again what it needs."""
        self._loaded().release()

    def close(self) -> None:
        """Free the graphs. The engine's sessions and conversations stop working."""
        model = self._model
        self._model = None
        if model:
            model.close()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _new_core(self, lora: AdapterSource | None, scale: float, cache_salt: str | None) -> Core:
        model = self._loaded()
        core: Core
        if isinstance(model, LoadedModel):
            core = SessionCore(model, self._defaults, cache_salt)
        else:
            from edge.litert_lm.core import LiteRtLmCore

            if cache_salt is not None:
                raise lacking("cache_salt")
            core = LiteRtLmCore(model, self._defaults)
        core.set_lora(lora, scale)
        return core

    def _batch_size(self) -> int:
        model = self._loaded()
        return model.scheduler.batch_size if isinstance(model, LoadedModel) else 1

    def _loaded(self) -> "LoadedModel | LiteRtLmModel":
        if self._model is None:
            raise UsageError("the engine is closed")
        return self._model

    def _open(self, feature: str = "this") -> LoadedModel:
        """The model in edge-lm's own runtime, for a `feature` that only it has."""
        model = self._loaded()
        if not isinstance(model, LoadedModel):
            raise lacking(feature)
        return model


def _load_in_litert_lm(
    model: str | os.PathLike[str], config: EngineConfig, options: Mapping[str, Any]
) -> "LiteRtLmModel":
    from edge.litert_lm.model import LiteRtLmModel, engine_settings

    engine_settings(config)  # a mistake shows before a download begins
    loaded = LiteRtLmModel(resolve.resolve_model(model), config, _ADAPTER_READER)
    try:
        loaded.translator.check(loaded.options.overridden(options))
    except UsageError:
        loaded.close()
        raise
    return loaded


def _warm_up_completion(engine: Engine) -> None:
    session = engine.session()
    session.prefill([0] * min(16, engine.context - 1))
    session.logits([0])


def _warm_up_transcription(engine: Engine) -> None:
    pulse = np.sin(np.arange(8000.0)) * np.hanning(8000)  # a steady tone would never reach the model
    engine.transcribe(Audio(pulse, sample_rate=16_000))


def _warm_up_speech(engine: Engine) -> None:
    engine.speak("Ready.", speech_tokens=[0], max_tokens=2)


# A chat runs the same graphs as a completion.
_WARM_UPS: dict[Task, Callable[[Engine], None]] = {
    "completion": _warm_up_completion,
    "transcription": _warm_up_transcription,
    "speech": _warm_up_speech,
}
