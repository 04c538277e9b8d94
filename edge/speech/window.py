"""One stretch of sound as long as the encoder takes, and the decoder's readings of it."""

import math
import statistics
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.bundle import names
from edge.bundle.media import Transcription
from edge.decoding.logits import LogitsSource
from edge.decoding.options import Options
from edge.decoding.request import Request
from edge.decoding.scheduler import Scheduler
from edge.executor import Executor
from edge.media import mel
from edge.model import LoadedModel
from edge.speech.timestamps import TimestampRules, log_sum_exp

# These four are the values of the Whisper paper.
_NO_SPEECH = 0.6
_LEAST_LOGPROB = -1.0
_MOST_COMPRESSION = 2.4
_RETRY_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
# What the model invents for silence is a loop, or is brief ("you", "Thank you."). Both pass the paper's bar.
_BRIEF_TOKENS = 12
_LEAST_BRIEF_LOGPROB = -0.5


class WhisperEncoder:
    """From samples to the keys and values of the decoder's cross-attention."""

    def __init__(self, model: LoadedModel, settings: Transcription) -> None:
        self._mel = settings.mel
        self._graph = model.graphs.open(names.AUDIO_ENCODER)
        self._name, signature = self._graph.first_signature()
        if names.MEL not in signature.inputs:
            raise self._graph.refusal(f"lacks the input {names.MEL}")
        self.samples = signature.inputs[names.MEL].shape[1] * settings.mel.hop

    def encode(self, waveform: mel.Floats) -> dict[str, NDArray[Any]]:
        features = mel.log_mel(self._mel, np.pad(waveform, (0, self.samples - len(waveform))))
        return self._graph.run(self._name, {names.MEL: features[None]})


@dataclass(frozen=True)
class Hypothesis:
    tokens: list[int]
    finished: bool  # by the model, before the context was full
    logprob: float  # the mean for a token
    compression: float  # how many times zlib shrinks the text
    temperature: float = 0.0
    no_speech: float = 0.0  # its probability

    @property
    def repeats(self) -> bool:
        return self.compression > _MOST_COMPRESSION


class Window:
    def __init__(self, model: LoadedModel, settings: Transcription, encoded: dict[str, NDArray[Any]]) -> None:
        self._model, self._settings = model, settings
        self._executor = Executor(model.decoder, encoded)
        logits = self._executor.decode(settings.start)
        self._no_speech = math.exp(float(logits[settings.no_timestamps - 1]) - log_sum_exp(logits))
        self.language = max(settings.languages, key=lambda code: logits[settings.languages[code]], default="en")

    def read(self, prompt: Sequence[int]) -> Hypothesis | None:
        """The greedy reading, or one that is drawn in its place if it loops. None if there is no speech."""
        options = replace(self._model.options, temperature=0.0)  # Whisper samples only to get out of a loop
        greedy = self.attempt(prompt, options)
        if self._is_silent(greedy):
            return None
        if not greedy.repeats:
            return greedy
        for seed, temperature in enumerate(_RETRY_TEMPERATURES):
            drawn = self.attempt(prompt, replace(options, temperature=temperature, seed=seed))
            if not drawn.repeats and (drawn.logprob >= _LEAST_LOGPROB or not greedy.finished):
                return drawn
        return greedy  # the speaker may really repeat

    def _is_silent(self, reading: Hypothesis) -> bool:
        if self._settings.silence_thresholds:
            no_speech, least = self._settings.silence_thresholds
            return self._no_speech > no_speech and reading.logprob < least
        least = _LEAST_BRIEF_LOGPROB if len(reading.tokens) <= _BRIEF_TOKENS else _LEAST_LOGPROB
        return self._no_speech > _NO_SPEECH and (reading.repeats or reading.logprob < least)

    def attempt(self, prompt: Sequence[int], options: Options) -> Hypothesis:
        rules, room = TimestampRules(self._settings), self._model.decoder.context - len(prompt)
        request = Request(prompt, options, self._settings.end_tokens, room, constraint=rules)
        scheduler = Scheduler(LogitsSource(self._executor))
        generation = scheduler.add(request)
        tokens = [token for piece in scheduler.pieces(generation) for token in piece.token_ids]
        text = self._model.tokenizer.decode([token for token in tokens if token < self._settings.end]).encode()
        finished, logprob = generation.finish_reason == "stop", statistics.fmean(rules.logprobs)
        compression = len(text) / len(zlib.compress(text))
        return Hypothesis(tokens, finished, logprob, compression, options.temperature, self._no_speech)
