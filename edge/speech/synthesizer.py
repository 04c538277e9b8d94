"""A text to sound, a passage at a time: speech tokens, then a spectrogram, then a waveform."""

import dataclasses
import logging
import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from edge.bundle.voice import Voice, built_in_voice, read_voice
from edge.decoding.options import SAMPLING, Options, integer, real
from edge.decoding.results import FinishReason
from edge.decoding.scheduler import Scheduler
from edge.errors import BackendError, UsageError
from edge.model import LoadedModel
from edge.speech import watermark, wording
from edge.speech.spoken import Speech, SpeechStats, token_stats
from edge.speech.text_to_token import TextToToken
from edge.speech.token_to_wave import RATE, TokenToWave
from edge.storage.files import user_path

_LOG = logging.getLogger("edge")
_AMOUNT = real("from 0 to 10", lambda value: 0 <= value <= 10)
_SHOWN = 10  # characters that a warning names


class Synthesizer:
    """`options` override the `defaults`. `check` is called between steps, and may raise to end the work."""

    def __init__(
        self,
        model: LoadedModel,
        defaults: Options,
        options: Mapping[str, Any],
        check: Callable[[], object] = lambda: None,
    ) -> None:
        if model.synthesis is None:
            raise UsageError(f"{model.path} cannot speak: use a Chatterbox model, such as ResembleAI/chatterbox")
        if others := sorted(options.keys() - set(SAMPLING)):
            raise UsageError(f"{others[0]} is not an option for speech, which takes {', '.join(SAMPLING)}")
        self._model, self._settings, self._check = model, model.synthesis, check
        self._own_limit = options.get("max_tokens") is not None
        chosen = defaults.overridden(options)
        self._options = Options(**{name: getattr(chosen, name) for name in SAMPLING})
        self._script, self._sound = TextToToken(model, model.synthesis), TokenToWave(model.graphs.open)

    def voice(self, file: str | os.PathLike[str] | None) -> Voice:
        if file is None:
            return built_in_voice(self._model.bundle, self._settings)
        return read_voice(user_path("voice", file), self._settings)

    def speak(
        self, text: str, voice: Voice, exaggeration: float, weight: float, given: Iterable[int] = ()
    ) -> Iterator[Speech]:
        """A mistake is raised here, before any of the work."""
        emotion, weight = _AMOUNT("exaggeration", exaggeration), _AMOUNT("guidance_weight", weight)
        passages, opening = self._passages(text), self._opening(given)
        seed = secrets.randbits(64) if self._options.seed is None else self._options.seed
        return (
            self._say(passage, voice, emotion, weight, () if index else opening, seed + (index << 64))
            for index, passage in enumerate(passages)
        )

    def _passages(self, text: str) -> Iterator[str]:
        wording.require_words(text)
        if unknown := wording.unknown_characters(text, self._model.tokenizer):
            _LOG.warning("the model reads only English, and cannot say %r", "".join(unknown[:_SHOWN]))
        return wording.passages(text)

    def _opening(self, given: Iterable[int]) -> list[int]:
        if isinstance(given, str | bytes) or not isinstance(given, Iterable):
            raise UsageError(f"speech_tokens must be a list of whole numbers, not {type(given).__name__}")
        check, limit = integer(0, self._model.decoder.vocabulary_size - 1), self._settings.speech_positions
        if len(ids := [check("each of speech_tokens", token) for token in given]) >= limit:
            raise UsageError(f"there are {len(ids):,} speech_tokens, but a passage has fewer than {limit:,}: cut them")
        return ids

    def _say(self, text: str, voice: Voice, emotion: float, weight: float, given: Sequence[int], seed: int) -> Speech:
        tokens, reason, stats = self._tokens(text, voice, emotion, weight, given, seed)
        if reason != "stop" and not self._own_limit:
            _LOG.warning("the speech of a passage was cut off after %d tokens", len(tokens))
        codes, random = [token for token in tokens if token < self._settings.codes], np.random.default_rng(seed)
        if not codes:
            return Speech(np.zeros(0, np.float32), RATE, text, tokens, reason, watermark.is_ready(), stats)
        times: dict[str, Any] = {}

        def timed(name: str, stage: Callable[..., Any], *arguments: Any) -> Any:
            started, result = time.perf_counter(), stage(*arguments)
            times[name] = time.perf_counter() - started
            return result

        rows = timed("encoder_s", self._sound.encode, voice, codes)
        mel = timed("flow_s", self._sound.mel, voice, rows, random, self._check)
        samples = timed("vocoder_s", self._sound.waveform, mel, random, self._check)
        if not np.isfinite(samples).all():
            raise BackendError("the sound holds values that are not numbers: the voice or the weights may be damaged")
        samples = timed("watermark_s", watermark.applied, samples, RATE)
        return Speech(samples, RATE, text, tokens, reason, watermark.is_ready(), dataclasses.replace(stats, **times))

    def _tokens(
        self, text: str, voice: Voice, emotion: float, weight: float, given: Sequence[int], seed: int
    ) -> tuple[list[int], FinishReason, SpeechStats]:
        """Apart from the later stages, so that its KV caches are gone before they run."""
        ids, settings = wording.token_ids(text, self._model.tokenizer, self._settings), self._settings
        if max(ids) >= settings.text_tokens or len(ids) > settings.text_positions:
            raise self._model.bundle.damaged("tokenizer section", "it gives tokens that the model lacks")
        self._model.check_fits(settings.conditioning_rows + len(ids), replying=True)
        prefix, tokens = self._script.prefix(voice, emotion), list(given)
        request = self._script.request(prefix, ids, given, dataclasses.replace(self._options, seed=seed))
        scheduler = Scheduler(self._script.source(prefix, ids, weight))
        generation = scheduler.add(request)
        for piece in scheduler.pieces(generation):
            self._check()
            tokens += piece.token_ids
        stats = token_stats(generation.stats(self._model.load_s), prefix.cached_tokens, prefix.seconds)
        return tokens, generation.finish_reason, stats
