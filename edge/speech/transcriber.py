"""A clip of any length, a window at a time. Each window starts where the last one's last whole phrase ended."""

import logging
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from edge.bundle.media import Transcription
from edge.errors import UsageError
from edge.media.inputs import Audio, File
from edge.media.mel import Floats
from edge.model import Model
from edge.speech.timestamps import Phrase, phrases
from edge.speech.transcript import Segment, Transcript
from edge.speech.window import Encoder, Reading, Window

_LOG = logging.getLogger("edge")
_FRAMES_PER_TICK = 2
_SILENCE = 1e-4  # 80 dB below full scale, which is above the dither of 16 bits
_LEAD_S = 0.2  # of a silence, kept before the sound that ends it
_SHORTEST_WORD_S = 0.1


class Origin(NamedTuple):
    """How a segment was heard."""

    frame: int  # of the spectrogram, at which its window began
    token_ids: list[int]
    reading: Reading  # of its whole window


def transcribe(
    model: Model,
    audio: Audio | File,
    *,
    language: str | None,
    translate: bool,
    watch: Callable[[str], object] = lambda _: None,
    trace: Callable[[Origin], object] = lambda _: None,
) -> Transcript:
    """`watch` gets the text so far before each window, and may raise to end the work. `trace` follows each segment."""
    if model.transcription is None:
        raise UsageError(f"{model.path} is not a speech recogniser: use a Whisper model, such as openai/whisper-base")
    transcriber = _Transcriber(model, model.transcription, language, translate)
    spoken: list[Segment] = []

    def text() -> str:
        """A segment brings its own leading space, or none in a script that has no spaces."""
        return _one_line("".join(segment.text for segment in spoken))

    clip = audio if isinstance(audio, Audio) else Audio(audio)
    for segment, origin in transcriber.segments(clip, lambda: watch(text())):
        spoken.append(segment)
        trace(origin)
    segments = tuple(Segment(segment.start, segment.end, _one_line(segment.text)) for segment in spoken)
    return Transcript(text(), transcriber.language, segments)


class _Transcriber:
    def __init__(self, model: Model, settings: Transcription, language: str | None, translate: bool) -> None:
        self._model, self._settings = model, settings
        self.language = _checked_language(settings, language)
        self._task = _checked_task(settings, translate)
        self._tick = _FRAMES_PER_TICK * settings.mel.hop
        controls = [settings.start, settings.end, settings.no_timestamps + 1, *settings.languages.values()]
        controls += [*settings.tasks.values(), *settings.suppressed, *settings.suppressed_first]
        model.check_ids(controls, str(model.path))
        model.check_fits(len(self._prompt(next(iter(settings.languages), "en"))), replying=True)
        self._encoder = Encoder(model, settings)

    def segments(self, audio: Audio, before_window: Callable[[], object]) -> Iterator[tuple[Segment, Origin]]:
        rate, offset = self._settings.mel.rate, 0
        waveform, last = audio.waveform(rate), math.floor(audio.seconds * 1000) / 1000
        while len(sound := waveform[offset : offset + self._encoder.samples]) >= _SHORTEST_WORD_S * rate:
            if silent := self._silent_start(sound):
                offset += silent
                continue
            before_window()
            language, reading = self._read(sound)
            whole, ticks = self._whole_phrases(reading, offset / rate) if reading else ([], None)
            for phrase in whole:
                ids = [token for token in phrase.tokens if token < self._settings.end]
                if reading and (text := self._model.tokenizer.decode(ids)).strip():
                    self.language = language
                    times = phrase.start * self._tick, len(sound) if phrase.end is None else phrase.end * self._tick
                    start, end = (min(round((offset + min(at, len(sound))) / rate, 3), last) for at in times)
                    yield Segment(start, end, text), Origin(offset // self._settings.mel.hop, ids, reading)
            offset += min(ticks * self._tick, len(sound)) if ticks else len(sound)

    def _silent_start(self, sound: Floats) -> int:
        """Samples to pass over. The first phrase of a window must start early, so a long silence would count in it."""
        audible = np.abs(sound) > _SILENCE
        if not audible.any():
            return len(sound)
        first = int(audible.argmax())
        if first <= self._settings.latest_first_timestamp * self._tick:
            return 0
        return max(0, first - round(_LEAD_S * self._settings.mel.rate))

    def _read(self, sound: Floats) -> tuple[str, Reading | None]:
        """The language is detected anew for each window, until one has words."""
        window = Window(self._model, self._settings, self._encoder.encode(sound))
        language = self.language or window.language
        return language, window.read(self._prompt(language))

    def _prompt(self, language: str) -> list[int]:
        settings = self._settings
        return [settings.start] if self._task is None else [settings.start, settings.languages[language], self._task]

    def _whole_phrases(self, reading: Reading, seconds: float) -> tuple[list[Phrase], int | None]:
        """What to keep of a reading, and the tick to go on from, which is None if the window holds nothing more."""
        found = phrases(self._settings, reading.tokens)
        closed = [phrase for phrase in found if phrase.end is not None]
        if closed and not (reading.finished and closed == found):
            return closed, closed[-1].end
        if not reading.finished:
            _LOG.warning("the context filled up inside the phrase at %.0f s, so some words may be missing", seconds)
        return found, None


def _checked_language(settings: Transcription, language: object) -> str | None:
    if language is None:
        return None if settings.languages else "en"
    code = language.lower() if isinstance(language, str) else ""
    if code in (settings.languages or ["en"]):
        return code
    if not settings.languages:
        raise UsageError(f"the model knows only English, so language cannot be {language!r}: use a multilingual one")
    codes = ", ".join(sorted(settings.languages))
    raise UsageError(f"the model has no language {language!r}: leave it out to detect it, or give one of {codes}")


def _checked_task(settings: Transcription, translate: object) -> int | None:
    """Its token. A model that knows only English takes none."""
    if not isinstance(translate, bool):
        raise UsageError(f"translate must be True or False, not {translate!r}: the only target is English")
    task = "translate" if translate else "transcribe"
    if task not in settings.tasks and (translate or settings.languages):
        raise UsageError(f"the model cannot {task}: use a multilingual one, such as openai/whisper-base")
    return settings.tasks[task] if settings.languages else None


def _one_line(text: str) -> str:
    return " ".join(text.split())
