"""A clip of any length, a window at a time.

Each window starts where the last one's last whole phrase ended, and ends early at a long pause.
"""

import logging
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from edge.bundle.media import Transcription
from edge.errors import UsageError
from edge.media.inputs import Audio, File
from edge.media.mel import Floats
from edge.model import LoadedModel
from edge.speech import activity
from edge.speech.timestamps import Phrase, phrases
from edge.speech.transcript import Segment, Transcript
from edge.speech.window import Hypothesis, WhisperEncoder, Window

_LOG = logging.getLogger("edge")
_FRAMES_PER_TICK = 2
_WHISPER_CODES = {"jv": "jw", "nb": "no"}  # where they differ from ISO 639-1
_SHORTEST_WORD_S = 0.1
_SHORTEST_CUT_S = 1.0  # a window this short is not cut again


class SegmentOrigin(NamedTuple):
    """How a segment was heard."""

    frame: int  # of the spectrogram, at which its window began
    token_ids: list[int]
    reading: Hypothesis  # of its whole window


def transcribe(
    model: LoadedModel,
    audio: Audio | File,
    *,
    language: str | None,
    translate: bool | None,
    watch: Callable[[str], object] = lambda _: None,
    trace: Callable[[SegmentOrigin], object] = lambda _: None,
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
    def __init__(
        self, model: LoadedModel, settings: Transcription, language: str | None, translate: bool | None
    ) -> None:
        self._model, self._settings = model, settings
        self.language, task = _language_and_task(settings, language, translate)
        self._task = _task_token(settings, task)
        self._tick = _FRAMES_PER_TICK * settings.mel.hop
        controls = [settings.start, *settings.end_tokens, settings.no_timestamps + 1, *settings.languages.values()]
        controls += [*settings.tasks.values(), *settings.suppressed, *settings.suppressed_first]
        model.check_ids(controls, str(model.path))
        model.check_fits(len(self._prompt(next(iter(settings.languages), "en"))), replying=True)
        self._encoder = WhisperEncoder(model, settings)

    def segments(self, audio: Audio, before_window: Callable[[], object]) -> Iterator[tuple[Segment, SegmentOrigin]]:
        rate = self._settings.mel.rate
        waveform = audio.waveform(rate)
        last_time = math.floor(audio.seconds * 1000) / 1000
        offset = 0
        while len(ahead := waveform[offset : offset + self._encoder.samples]) >= _SHORTEST_WORD_S * rate:
            stretches = activity.active_stretches(ahead, rate)
            if not stretches:
                if offset + len(ahead) == len(waveform):
                    return
                offset += max(1, len(ahead) - round(activity.MARGIN_S * rate))  # a word may begin at the very end
                continue
            if stretches[0].start:
                offset += stretches[0].start
                continue
            before_window()
            language = self.language
            if language is None and len(stretches) > 1:  # the first stretch may be too short to tell it by
                language = self._window(ahead[: stretches[-1].end]).language
            language, reading, length = self._read(ahead[: stretches[0].end], language, before_window)
            if reading is None:
                offset += length
                continue
            whole, ticks = self._whole_phrases(reading, offset / rate)
            for phrase in whole:
                ids = [token for token in phrase.tokens if token < self._settings.end]
                text = self._model.tokenizer.decode(ids)
                if text.strip():
                    self.language = language
                    samples = phrase.start * self._tick, length if phrase.end is None else phrase.end * self._tick
                    start, end = (min(round((offset + min(at, length)) / rate, 3), last_time) for at in samples)
                    yield Segment(start, end, text), SegmentOrigin(offset // self._settings.mel.hop, ids, reading)
            offset += min(ticks * self._tick, length) if ticks else length

    def _read(
        self, sound: Floats, language: str | None, before_window: Callable[[], object]
    ) -> tuple[str, Hypothesis | None, int]:
        """The language, which is detected if it is None; the reading; and how many samples that covers.

        If not even one phrase fits in the decoder's context, about half of the sound is read in its place.
        """
        rate = self._settings.mel.rate
        while True:
            window = self._window(sound)
            language = language or window.language
            reading = window.read(self._prompt(language))
            if reading is None or not self._overflowed(reading) or len(sound) <= _SHORTEST_CUT_S * rate:
                return language, reading, len(sound)
            before_window()
            sound = sound[: activity.quietest_middle(sound, rate)]

    def _window(self, sound: Floats) -> Window:
        return Window(self._model, self._settings, self._encoder.encode(sound))

    def _overflowed(self, reading: Hypothesis) -> bool:
        return not reading.finished and all(phrase.end is None for phrase in phrases(self._settings, reading.tokens))

    def _prompt(self, language: str) -> list[int]:
        settings = self._settings
        return [settings.start] if self._task is None else [settings.start, settings.languages[language], self._task]

    def _whole_phrases(self, reading: Hypothesis, seconds: float) -> tuple[list[Phrase], int | None]:
        """What to keep of a reading, and the tick to go on from, which is None if the window holds nothing more."""
        found = phrases(self._settings, reading.tokens)
        closed = [phrase for phrase in found if phrase.end is not None]
        if closed and not (reading.finished and closed == found):
            return closed, closed[-1].end
        if not reading.finished:
            _LOG.warning("the model wrote without end for one second of sound at %.0f s, and was cut off", seconds)
        return found, None


def _language_and_task(settings: Transcription, language: object, translate: object) -> tuple[str | None, str]:
    """The caller's choices, over the saved ones. A language of None is left to detect."""
    if translate is None:
        task = settings.task
    elif isinstance(translate, bool):
        task = "translate" if translate else "transcribe"
    else:
        raise UsageError(f"translate must be True or False, not {translate!r}: the only target is English")
    if language is not None:
        if settings.forced and translate is None:
            task = "transcribe"
        return _checked_language(settings, language), task
    if not settings.languages:
        return "en", task
    if settings.language is None or (settings.forced and task != settings.task):
        return None, task
    return _checked_language(settings, settings.language), task


def _checked_language(settings: Transcription, language: object) -> str:
    code = language.lower() if isinstance(language, str) else ""
    for spelling in (code, _WHISPER_CODES.get(code, code)):
        if spelling in (settings.languages or ["en"]):
            return spelling
    if not settings.languages:
        raise UsageError(f"the model knows only English, so language cannot be {language!r}: use a multilingual one")
    codes = ", ".join(sorted(settings.languages))
    raise UsageError(f"the model has no language {language!r}: leave it out to detect it, or give one of {codes}")


def _task_token(settings: Transcription, task: str) -> int | None:
    """A model that knows only English takes none."""
    if task not in settings.tasks and (task == "translate" or settings.languages):
        raise UsageError(f"the model cannot {task}: use a multilingual one, such as openai/whisper-base")
    return settings.tasks[task] if settings.languages else None


def _one_line(text: str) -> str:
    return " ".join(text.split())
