"""A clip's place in a prompt. One that is longer than the encoder's window is encoded a window at a time."""

import functools

import numpy as np

from edge.bundle.media import Hearing, Mel
from edge.executor import Slot
from edge.executor.audio_windows import Windows
from edge.executor.encoders import Embeddings
from edge.media import mel
from edge.media.inputs import Audio
from edge.prompt.processor import Expansion, MediaProcessor


class AudioProcessor:
    def __init__(self, settings: Hearing, sense: MediaProcessor) -> None:
        self._mel, self._sense = settings.mel, sense
        self._windows = windows = Windows(sense.tower, settings.frame_step)
        # Gemma 4's conformer marks just the rows that the length predicts. Of any other encoder, we cannot know.
        self._measured = windows.marks_rows and not (windows.independent and self._mel.style == "usm")
        self._features = functools.lru_cache(maxsize=1)(_features)

    def expand(self, audio: Audio) -> Expansion:
        windows = self._windows.cut(mel.frame_count(self._mel, _samples(audio, self._mel)))
        runs = [[window] for window in windows] if self._windows.independent or not windows else [windows]
        return self._sense.expansion([self._slots(audio, run) for run in runs], runs=len(runs))

    def _slots(self, audio: Audio, windows: list[range]) -> list[Slot]:
        def encode() -> Embeddings:
            return self._windows.encode(self._features(audio, self._mel), windows, marked=self._measured)

        key = audio._digest, windows[0].start
        if self._measured:
            return self._sense.measured_slots(key, encode)
        return self._sense.slots(key, sum(map(self._windows.count, windows)), encode)


def _samples(audio: Audio, settings: Mel) -> int:
    return round(audio.seconds * settings.rate)


def _features(audio: Audio, settings: Mel) -> mel.Floats:
    """From exactly `_samples` samples, whichever way the resampler rounds."""
    waveform, wanted = audio.waveform(settings.rate), _samples(audio, settings)
    return mel.log_mel(settings, np.pad(waveform[:wanted], (0, max(0, wanted - len(waveform)))))
