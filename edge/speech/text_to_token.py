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
from edge.decoding.logits import Guided, LogitsSource
from edge.decoding.options import Options
from edge.decoding.scheduler import Generation, Request
from edge.executor import Executor, Logits, Token
from edge.executor.state import Snapshot
from edge.executor.tokens import Slot, Span
from edge.model import LoadedModel
from edge.text.detokenizer import Detokenizer


class TextToToken:
    """The decoder sees a voice's conditioning, a text, the start of speech twice, and then the speech."""

    def __init__(self, model: LoadedModel, settings: SynthesisConfig) -> None:
        self._model, self._settings = model, settings
        self._graph = model.decoder.open(names.EMBEDDER)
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
        executor = Executor(self._model.decoder, prefixes=self._model.prefixes)
        cached = executor.reuse(rows)
        executor.prefill(rows[cached:])
        return Prefix(executor.snapshot(), cached, time.perf_counter() - started)

    def feeder(self, prefix: "Prefix", text: Sequence[int], weight: float, given: Sequence[int] = ()) -> LogitsSource:
        """For a prompt of `start` and the `given` tokens. With a weight, a second row goes without the text."""

        def opening(*, seen: bool) -> tuple[Executor, list[Token]]:
            executor = Executor(self._model.decoder)
            executor.load(prefix.cache)
            return executor, [*prefix.cache.tokens, *self.text(text, seen=seen), *self.speech([self.start], 0)]

        spoken, (executor, head) = self.speech([self.start, *given], 0), opening(seen=True)
        if not weight:
            return _Placed(self, executor, head, spoken)
        other, blind = opening(seen=False)
        return _Placed(self, Guided(executor, other, [*blind, *spoken], 1 + weight, np.copy), head, spoken)

    def generation(
        self, prefix: "Prefix", text: Sequence[int], weight: float, given: Sequence[int], options: Options
    ) -> Generation:
        """The loop's prompt is the speech alone, since the repetition penalty counts nothing else."""
        model, prompt = self._model, [self.start, *given]
        model.check_fits(length := len(prefix.cache.tokens) + len(text) + 1 + len(prompt), replying=True)
        room = min(model.decoder.context - length, self._settings.speech_positions - len(given))
        floor = _Floor(options.temperature * math.log(options.min_p)) if options.min_p else None
        request = Request(prompt, replace(options, min_p=0), {self.end}, room, constraint=floor)
        return Generation(self.feeder(prefix, text, weight, given), _Mute(model.tokenizer), request)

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


class _Placed:
    """Gives each of the loop's speech tokens its position, and puts `head` before them."""

    encoder_s = 0.0

    def __init__(self, script: TextToToken, inner: LogitsSource, head: Sequence[Token], prompt: Sequence[Slot]) -> None:
        self._script, self._inner, self._sequence = script, inner, [*head, *prompt[:-1]]
        self._position, self._cached = len(prompt) - 1, 0

    @property
    def tokens(self) -> Sequence[Token]:
        return self._inner.tokens

    def reuse(self, sequence: Sequence[Token]) -> int:
        self._cached = self._inner.reuse(self._sequence)
        return self._cached

    def prefill(self, tokens: Sequence[Token], cancelled: Callable[[], bool]) -> None:
        self._inner.prefill(self._sequence[self._cached :], cancelled)

    def decode(self, token: Token) -> Logits:
        assert isinstance(token, int)
        self._position += 1
        return self._inner.decode(*self._script.speech([token], self._position - 1))


@dataclass(frozen=True)
class _Floor:
    """Min-p as a constraint, which puts it before top-p as the makers have it."""

    below_best: float

    def restrict(self, scores: Logits) -> None:
        scores[scores < scores.max() + self.below_best] = -np.inf

    def accept(self, token: int) -> None:
        """It is the same at every step."""


class _Mute(Detokenizer):
    """Speech tokens have no text."""

    def push(self, token: int) -> str:
        return ""
