"""Speech synthesis. Each passage of a text becomes speech tokens, then a spectrogram, and then a waveform."""

import dataclasses
import logging
import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from edge.arguments import integer, real
from edge.bundle.voice import Voice, built_in_voice, read_voice
from edge.decoding.group import SequenceGroup
from edge.decoding.options import SPEECH_OPTIONS, Options
from edge.decoding.results import FinishReason
from edge.errors import BackendError, UsageError
from edge.model import LoadedModel
from edge.speech import watermark, wording
from edge.speech.spoken import Speech, SpeechStats, token_stats
from edge.speech.text_to_token import TextToToken
from edge.speech.token_to_wave import RATE, TokenToWave
from edge.storage.files import user_path

_LOG = logging.getLogger("edge")
_check_amount = real("from 0 to 10", lambda value: 0 <= value <= 10)
_SHOWN_CHARACTERS = 10  # the most that a warning lists


class Synthesizer:
    """Speaks texts with one model and one set of sampling options.

    `options` override the `defaults`. `check` is called between steps, and may raise to end the work.
    """

    def __init__(
        self,
        model: LoadedModel,
        defaults: Options,
        options: Mapping[str, Any],
        check: Callable[[], object] = lambda: None,
    ) -> None:
        if model.synthesis is None:
            raise UsageError(f"{model.path} cannot speak: use a Chatterbox model, such as ResembleAI/chatterbox")
        if others := sorted(options.keys() - set(SPEECH_OPTIONS)):
            raise UsageError(f"{others[0]} is not an option for speech, which takes {', '.join(SPEECH_OPTIONS)}")
        self._model = model
        self._config = model.synthesis
        self._check = check
        chosen = defaults.overridden(options)
        self._caller_set_limit = options.get("max_tokens") is not None or chosen.ignore_eos
        self._options = Options(**{name: getattr(chosen, name) for name in SPEECH_OPTIONS})
        self._text_to_token = TextToToken(model, model.synthesis)
        self._token_to_wave = TokenToWave(model.graphs.open)

    def voice(self, file: str | os.PathLike[str] | None) -> Voice:
        """Read a voice from a file, or else the bundle's own."""
        if file is None:
            return built_in_voice(self._model.bundle, self._config)
        return read_voice(user_path("voice", file), self._config)

    def speak(
        self, text: str, voice: Voice, exaggeration: float, guidance_weight: float, speech_tokens: Iterable[int] = ()
    ) -> Iterator[Speech]:
        """Return an iterator that synthesizes the text, a passage at a time. Bad arguments raise before any work.

        The first passage goes on from `speech_tokens`.
        """
        emotion = _check_amount("exaggeration", exaggeration)
        weight = _check_amount("guidance_weight", guidance_weight)
        self._check_text(text)
        opening = self._check_speech_tokens(speech_tokens)
        seed = secrets.randbits(64) if self._options.seed is None else self._options.seed

        def speak_passages() -> Iterator[Speech]:
            for index, passage in enumerate(wording.passages(text)):
                given = opening if index == 0 else []
                passage_seed = seed + (index << 64)
                yield self._speak_passage(passage, voice, emotion, weight, given, passage_seed)

        return speak_passages()

    def _check_text(self, text: str) -> None:
        wording.require_words(text)
        if unknown := wording.unknown_characters(text, self._model.tokenizer):
            _LOG.warning("the model reads only English, and cannot say %r", "".join(unknown[:_SHOWN_CHARACTERS]))

    def _check_speech_tokens(self, given: Iterable[int]) -> list[int]:
        if isinstance(given, str | bytes) or not isinstance(given, Iterable):
            raise UsageError(f"speech_tokens must be a list of whole numbers, not {type(given).__name__}")
        check_id = integer(0, self._model.decoder.vocabulary_size - 1)
        ids = [check_id("each of speech_tokens", token) for token in given]
        limit = self._config.speech_positions
        if len(ids) >= limit:
            raise UsageError(f"there are {len(ids):,} speech_tokens, but a passage has fewer than {limit:,}: cut them")
        return ids

    def _speak_passage(
        self, text: str, voice: Voice, emotion: float, weight: float, given: Sequence[int], seed: int
    ) -> Speech:
        tokens, reason, stats = self._generate_tokens(text, voice, emotion, weight, given, seed)
        if reason != "stop" and not self._caller_set_limit:
            _LOG.warning("the speech of a passage was cut off after %d tokens", len(tokens))
        codes = [token for token in tokens if token < self._config.codes]
        random = np.random.default_rng(seed)
        if not codes:
            return Speech(np.zeros(0, np.float32), RATE, text, tokens, reason, watermark.is_ready(), stats)
        times: dict[str, Any] = {}

        def timed(name: str, stage: Callable[..., Any], *arguments: Any) -> Any:
            started = time.perf_counter()
            result = stage(*arguments)
            times[name] = time.perf_counter() - started
            return result

        rows = timed("encoder_s", self._token_to_wave.encode, voice, codes)
        mel = timed("flow_s", self._token_to_wave.generate_mel, voice, rows, random, self._check)
        samples = timed("vocoder_s", self._token_to_wave.vocode, mel, random, self._check)
        if not np.isfinite(samples).all():
            raise BackendError("the sound holds values that are not numbers: the voice or the weights may be damaged")
        samples = timed("watermark_s", watermark.apply, samples, RATE)
        return Speech(samples, RATE, text, tokens, reason, watermark.is_ready(), dataclasses.replace(stats, **times))

    def _generate_tokens(
        self, text: str, voice: Voice, emotion: float, weight: float, given: Sequence[int], seed: int
    ) -> tuple[list[int], FinishReason, SpeechStats]:
        """Generate a passage's speech tokens. This is a method of its own so that its KV caches are freed on return."""
        config = self._config
        ids = wording.token_ids(text, self._model.tokenizer, config)
        if max(ids) >= config.text_tokens or len(ids) > config.text_positions:
            raise self._model.bundle.damaged("tokenizer section", "it gives tokens that the model lacks")
        self._model.text.check_fits(config.conditioning_rows + len(ids), replying=True)
        prefix = self._text_to_token.prefill_voice(voice, emotion)
        options = dataclasses.replace(self._options, seed=seed)
        request = self._text_to_token.build_request(prefix, ids, given, options)
        group = SequenceGroup(self._model.scheduler, self._text_to_token.logits_source(prefix, ids, weight))
        generation = group.add(request)
        tokens = list(given)
        for piece in group.pieces(generation):
            self._check()
            tokens += piece.token_ids
        reply_stats = dataclasses.replace(generation.stats(self._model.load_s), encoder_s=0.0)  # it has no encoder
        stats = token_stats(reply_stats, prefix.cached_tokens, prefix.seconds)
        return tokens, generation.finish_reason, stats
