"""Text to speech tokens: the rows that the decoder is given, and its run through the decode loop."""

import functools
import hashlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.bundle import names
from edge.bundle.media import SynthesisConfig
from edge.bundle.voice import Voice
from edge.decoding.logits import GuidedSource, LogitsSource, PrefillStats
from edge.decoding.options import Options
from edge.decoding.request import Request
from edge.executor import Executor, Logits, Token, ids_of
from edge.executor.state import Snapshot
from edge.executor.tokens import Slot, Span
from edge.model import LoadedModel


class TextToToken:
    """The decoder sees a voice's conditioning, a text, the start of speech twice, and then the speech."""

    def __init__(self, model: LoadedModel, settings: SynthesisConfig) -> None:
        self._model, self._settings = model, settings
        self._graph = model.graphs.open(names.EMBEDDER)
        if missing := {names.CONDITIONING, names.TEXT_ROWS, names.SPEECH_ROWS} - self._graph.signatures.keys():
            raise self._graph.refusal(f"lacks the signature {min(missing)}")
        self.start, self.end = settings.codes, settings.codes + 1
        model.check_ids([self.end], str(model.path))

    def conditioning(self, voice: Voice, emotion: float) -> list[Slot]:
        inputs = {names.SPEAKER: voice.speaker[None, None], names.EMOTION: np.full((1, 1, 1), emotion, np.float32)}
        return self._slots(names.CONDITIONING, voice.tokens.tolist(), 0, inputs, self._settings.conditioning_rows)

    def text(self, ids: Sequence[int], *, seen: bool = True) -> list[Slot]:
        """If it is not seen, only its positions are."""
        return self._slots(names.TEXT_ROWS, ids, 0, {names.GAIN: np.full(1, seen, np.float32)}, len(ids))

    def speech(self, ids: Sequence[int], position: int) -> list[Slot]:
        return self._slots(names.SPEECH_ROWS, ids, position, {}, len(ids))

    def prefix(self, voice: Voice, emotion: float) -> "Prefix":
        """The executor outlives this in the engine's prefix cache, where the next sentence finds it."""
        started, rows = time.perf_counter(), self.conditioning(voice, emotion)
        executor = Executor(self._model.decoder, prefix_cache=self._model.prefix_cache)
        cached = executor.reuse(rows)
        executor.prefill(rows[cached:])
        return Prefix(executor.snapshot(), cached, time.perf_counter() - started)

    def source(self, prefix: "Prefix", text: Sequence[int], weight: float) -> LogitsSource:
        """With a guidance `weight`, a second sequence has the text's positions but not its words."""

        def new_executor() -> Executor:
            executor = Executor(self._model.decoder)
            executor.load(prefix.cache)
            return executor

        def head(*, seen: bool) -> list[Token]:
            return [*prefix.cache.tokens, *self.text(text, seen=seen), *self.speech([self.start], 0)]

        if not weight:
            return _SpeechSource(self, LogitsSource(new_executor()), head(seen=True), [])
        guided = GuidedSource(new_executor(), new_executor, 1 + weight, np.copy)
        return _SpeechSource(self, guided, head(seen=True), head(seen=False))

    def request(self, prefix: "Prefix", text: Sequence[int], given: Sequence[int], options: Options) -> Request:
        """Its prompt is the speech alone, since the repetition penalty counts nothing else."""
        prompt = [self.start, *given]
        length = len(prefix.cache.tokens) + len(text) + 1 + len(prompt)
        self._model.check_fits(length, replying=True)
        room = min(self._model.decoder.context - length, self._settings.speech_positions - len(given))
        floor = _Floor(options.temperature * math.log(options.min_p)) if options.min_p else None
        return Request(prompt, replace(options, min_p=0), {self.end}, room, constraint=floor)

    def _slots(
        self, signature: str, ids: Sequence[int], position: int, inputs: dict[str, NDArray[Any]], count: int
    ) -> list[Slot]:
        positions = np.arange(position, position + len(ids), dtype=np.int32)
        inputs = {names.TOKENS: np.array([ids], np.int32), names.POSITIONS: positions[None], **inputs}
        key = hashlib.blake2b(b"".join([signature.encode(), *(array.tobytes() for array in inputs.values())])).digest()
        rows = functools.cache(lambda: self._graph.run(signature, inputs, count)[names.EMBEDDINGS][0])
        span = Span(key, count, rows)
        return [Slot(0, span, row) for row in range(count)]


@dataclass(frozen=True)
class Prefix:
    cache: Snapshot
    cached_tokens: int  # that the engine already had
    seconds: float


class _SpeechSource(LogitsSource):
    """Turns the scheduler's speech tokens into rows with their positions, and puts `head` before them.

    `negative_head` takes the place of `head` in the second sequence of guidance.
    """

    def __init__(
        self, rows: TextToToken, inner: LogitsSource, head: Sequence[Token], negative_head: Sequence[Token]
    ) -> None:
        super().__init__(inner.executor)
        self._rows = rows
        self._inner = inner
        self._head = head
        self._negative_head = negative_head
        self._position = 0  # of the next speech token

    def prefill(self, request: Request, cancelled: Callable[[], bool]) -> PrefillStats:
        speech = self._rows.speech(ids_of(request.prompt), 0)
        self._position = len(speech) - 1
        whole = replace(request, prompt=[*self._head, *speech], negative=[*self._negative_head, *speech])
        return replace(self._inner.prefill(whole, cancelled), encoder_s=0.0)  # these rows come from no encoder

    def decode(self, tokens: Sequence[Token | None]) -> Sequence[Logits]:
        (token,) = tokens
        assert isinstance(token, int)
        row = self._rows.speech([token], self._position)
        self._position += 1
        return self._inner.decode(row)


@dataclass(frozen=True)
class _Floor:
    """Min-p as a constraint, which puts it before top-p as the makers have it."""

    below_best: float

    def restrict(self, scores: Logits) -> None:
        scores[scores < scores.max() + self.below_best] = -np.inf

    def accept(self, token: int) -> None:
        """It is the same at every step."""
