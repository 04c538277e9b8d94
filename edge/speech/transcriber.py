"""Transcribes a clip of any length with Whisper, a window at a time.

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
from edge.speech.timestamps import Phrase, parse_phrases
from edge.speech.transcript import Segment, Transcript
from edge.speech.window import Hypothesis, WhisperEncoder, Window

_LOG = logging.getLogger("edge")
_FRAMES_PER_TICK = 2
_WHISPER_CODES = {"jv": "jw", "nb": "no"}  # where they differ from ISO 639-1
_SHORTEST_WORD_S = 0.1
_SHORTEST_CUT_S = 1.0  # a window this short is not cut again


class SegmentOrigin(NamedTuple):
    """Where a segment came from, for callers that report Whisper's own measures."""

    frame: int  # the frame of the spectrogram at which its window began
    token_ids: list[int]
    reading: Hypothesis  # what was decoded from its whole window


def transcribe(
    model: LoadedModel,
    audio: Audio | File,
    *,
    language: str | None,
    translate: bool | None,
    watch: Callable[[str], object] = lambda _: None,
    trace: Callable[[SegmentOrigin], object] = lambda _: None,
) -> Transcript:
    """Transcribe a clip, or translate it into English.

    `watch` gets the text so far before each window, and may raise to end the work. `trace` gets each segment's origin.
    """
    if model.transcription is None:
        raise UsageError(f"{model.path} is not a speech recogniser: use a Whisper model, such as openai/whisper-base")
    transcriber = _Transcriber(model, model.transcription, language, translate)
    spoken: list[Segment] = []

    def text() -> str:
        # A segment brings its own leading space, or none in a language that is written without spaces.
        return _one_line("".join(segment.text for segment in spoken))

    clip = audio if isinstance(audio, Audio) else Audio(audio)
    for segment, origin in transcriber.segments(clip, lambda: watch(text())):
        spoken.append(segment)
        trace(origin)
    segments = tuple(Segment(segment.start, segment.end, _one_line(segment.text)) for segment in spoken)
    return Transcript(text(), transcriber.language, segments)


class _Transcriber:
    """The state of one transcription. `language` is None until it is detected, unless it was given."""

    def __init__(self, model: LoadedModel, config: Transcription, language: str | None, translate: bool | None) -> None:
        self._model = model
        self._config = config
        self.language, task = _language_and_task(config, language, translate)
        self._task = _task_token(config, task)
        self._samples_per_tick = _FRAMES_PER_TICK * config.mel.hop  # in samples
        controls = [config.start, *config.end_tokens, config.no_timestamps + 1, *config.languages.values()]
        controls += [*config.tasks.values(), *config.suppressed, *config.suppressed_first]
        model.text.check_ids(controls, str(model.path))
        any_language = next(iter(config.languages), "en")
        model.text.check_fits(len(self._prompt(any_language)), replying=True)
        self._encoder = WhisperEncoder(model, config)

    def segments(self, audio: Audio, before_window: Callable[[], object]) -> Iterator[tuple[Segment, SegmentOrigin]]:
        """Slide a window over the clip, skipping what holds no speech, and yield each phrase that has text."""
        rate = self._config.mel.rate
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
                language = self._encode_window(ahead[: stretches[-1].end]).language
            language, hypothesis, length = self._decode(ahead[: stretches[0].end], language, before_window)
            if hypothesis is None:
                offset += length
                continue
            phrases, next_tick = self._whole_phrases(hypothesis, offset / rate)
            for phrase in phrases:
                ids = [token for token in phrase.tokens if token < self._config.end]
                text = self._model.tokenizer.decode(ids)
                if text.strip():
                    self.language = language
                    start, end = self._phrase_times(phrase, offset, length)
                    segment = Segment(min(start, last_time), min(end, last_time), text)
                    yield segment, SegmentOrigin(offset // self._config.mel.hop, ids, hypothesis)
            offset += min(next_tick * self._samples_per_tick, length) if next_tick else length

    def _phrase_times(self, phrase: Phrase, offset: int, length: int) -> tuple[float, float]:
        """A phrase's start and end in seconds of the clip. Its window has `length` samples, from `offset` on."""
        rate = self._config.mel.rate
        start = min(phrase.start * self._samples_per_tick, length)
        end = length if phrase.end is None else min(phrase.end * self._samples_per_tick, length)
        return round((offset + start) / rate, 3), round((offset + end) / rate, 3)

    def _decode(
        self, sound: Floats, language: str | None, before_window: Callable[[], object]
    ) -> tuple[str, Hypothesis | None, int]:
        """Decode one window. Returns the language, the hypothesis, and how many samples that covers.

        A language of None is detected. If not even one phrase fits in the decoder's context, about half of the sound
        is decoded in its place.
        """
        rate = self._config.mel.rate
        while True:
            window = self._encode_window(sound)
            language = language or window.language
            hypothesis = window.decode(self._prompt(language))
            if hypothesis is None or not self._overflowed(hypothesis) or len(sound) <= _SHORTEST_CUT_S * rate:
                return language, hypothesis, len(sound)
            before_window()
            sound = sound[: activity.quietest_middle(sound, rate)]

    def _encode_window(self, sound: Floats) -> Window:
        return Window(self._model, self._config, self._encoder.encode(sound))

    def _overflowed(self, hypothesis: Hypothesis) -> bool:
        """Whether the context filled up before the first phrase was closed."""
        if hypothesis.finished:
            return False
        return all(phrase.end is None for phrase in parse_phrases(self._config, hypothesis.tokens))

    def _prompt(self, language: str) -> list[int]:
        if self._task is None:
            return [self._config.start]
        return [self._config.start, self._config.languages[language], self._task]

    def _whole_phrases(self, hypothesis: Hypothesis, seconds: float) -> tuple[list[Phrase], int | None]:
        """Returns the phrases to keep, and the tick to go on from, which is None if the window holds nothing more."""
        found = parse_phrases(self._config, hypothesis.tokens)
        closed = [phrase for phrase in found if phrase.end is not None]
        if closed and not (hypothesis.finished and closed == found):
            return closed, closed[-1].end
        if not hypothesis.finished:
            _LOG.warning("the model wrote without end for one second of sound at %.0f s, and was cut off", seconds)
        return found, None


def _language_and_task(config: Transcription, language: object, translate: object) -> tuple[str | None, str]:
    """The language and the task: the caller's, or else the bundle's. A language of None is to be detected."""
    if translate is None:
        task = config.task
    elif isinstance(translate, bool):
        task = "translate" if translate else "transcribe"
    else:
        raise UsageError(f"translate must be True or False, not {translate!r}: the only target is English")
    if language is not None:
        if config.forced and translate is None:
            task = "transcribe"
        return _check_language(config, language), task
    if not config.languages:
        return "en", task
    if config.language is None or (config.forced and task != config.task):
        return None, task
    return _check_language(config, config.language), task


def _check_language(config: Transcription, language: object) -> str:
    code = language.lower() if isinstance(language, str) else ""
    for spelling in (code, _WHISPER_CODES.get(code, code)):
        if spelling in (config.languages or ["en"]):
            return spelling
    if not config.languages:
        raise UsageError(f"the model knows only English, so language cannot be {language!r}: use a multilingual one")
    codes = ", ".join(sorted(config.languages))
    raise UsageError(f"the model has no language {language!r}: leave it out to detect it, or give one of {codes}")


def _task_token(config: Transcription, task: str) -> int | None:
    """The token that asks for a task, or None for a model that knows only English."""
    if task not in config.tasks and (task == "translate" or config.languages):
        raise UsageError(f"the model cannot {task}: use a multilingual one, such as openai/whisper-base")
    return config.tasks[task] if config.languages else None


def _one_line(text: str) -> str:
    return " ".join(text.split())
