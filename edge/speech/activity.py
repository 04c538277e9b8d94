"""Voice activity detection: finds the parts of a waveform that may hold speech.

Whisper invents words for noise, and counts a pause as part of the next phrase. Loudness cannot tell the two apart, as
speech may be faint and noise loud. But syllables rise and fall within a second or so, while silence, hiss, hum and a
DC offset are steady. So a moment is active if it is part of a short peak in the level of some frequency band.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from edge.media.mel import Floats

MARGIN_S = 0.3  # kept on each side of a stretch, for weak consonants

_FRAME_S = 0.032
_HOP_S = 0.01
_BAND_EDGES_HZ = (125, 440, 750, 1100, 1500, 2000, 2600, 3300, 4200, 5500, 7500)
_SMOOTHING_FRAMES = 12  # about a syllable's vowel
_STEADY_FRAMES = 150  # a level that lasts this long is background
_SILENCE = 3e-5  # the deviation of the dither of 16 bits; nothing fainter makes a peak
_PEAK_DB = 6.5  # above the background; steady noise does not get there by chance
_FAINT_PEAK_DB = 5.0  # noise gets there now and then, so this only prolongs a stretch that has a true peak
_LONG_PAUSE_S = 2.0
_LONG_LEAD_S = 1.0  # Whisper expects the first phrase of a window to begin by then


class Stretch(NamedTuple):
    """A range of samples."""

    start: int
    end: int


def active_stretches(waveform: Floats, rate: int) -> list[Stretch]:
    """Find the stretches that may hold speech, in order. Only long pauses are left out, even at the two ends."""
    hop = round(_HOP_S * rate)
    margin = round(MARGIN_S * rate)
    peaks = _peak_heights(_band_levels(waveform, rate))
    active = np.flatnonzero(peaks > _FAINT_PEAK_DB)
    after_pauses = np.flatnonzero(np.diff(active) > _LONG_PAUSE_S / _HOP_S) + 1
    stretches = []
    for frames in np.split(active, after_pauses):
        if peaks[frames].max(initial=0) > _PEAK_DB:
            first_active = int(frames[0]) * hop
            start = 0 if first_active <= _LONG_LEAD_S * rate else first_active - margin
            end = int(frames[-1]) * hop + margin
            if len(waveform) - end < _LONG_PAUSE_S * rate:
                end = len(waveform)
            stretches.append(Stretch(start, end))
    return stretches


def quietest_middle(waveform: Floats, rate: int) -> int:
    """Where to cut a waveform in two with the least harm to a word: the quietest sample of its middle third."""
    levels = _band_levels(waveform, rate).mean(axis=1)
    third = len(levels) // 3
    frame = third + int(levels[third : len(levels) - third].argmin())
    return frame * round(_HOP_S * rate)


def _band_levels(waveform: Floats, rate: int) -> NDArray[np.float64]:
    """Smoothed power in decibels, as [frames, bands]. There is a frame for each hop."""
    size = round(_FRAME_S * rate)
    hop = round(_HOP_S * rate)
    taper = np.hanning(size + 1)[:-1]
    frames = sliding_window_view(waveform, size)[::hop]
    power = np.abs(np.fft.rfft(frames * taper)) ** 2
    power += _SILENCE**2 * np.sum(taper**2)
    edges = [round(hertz * _FRAME_S) for hertz in _BAND_EDGES_HZ if hertz < rate / 2]
    bands = np.add.reduceat(power, edges, axis=1)[:, :-1]
    smoothing = min(_SMOOTHING_FRAMES, len(bands))
    smoothed = sliding_window_view(bands, smoothing, axis=0).mean(axis=2)
    missing = len(waveform) // hop - len(smoothed)
    centred = np.pad(smoothed, ((missing // 2, missing - missing // 2), (0, 0)), "edge")
    levels: NDArray[np.float64] = 10 * np.log10(centred)
    return levels


def _peak_heights(levels: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each frame, the most that a band stands above its background.

    The background is the highest level that the band keeps up through any steady span around the frame (a
    morphological opening). It follows a step or a fade, so noise that starts, stops or swells makes no peak.
    """
    span = min(_STEADY_FRAMES, len(levels))
    lowest = sliding_window_view(levels, span, axis=0).min(axis=2)
    padded = np.pad(lowest, ((span - 1, span - 1), (0, 0)), constant_values=-np.inf)
    background = sliding_window_view(padded, span, axis=0).max(axis=2)
    heights: NDArray[np.float64] = (levels - background).max(axis=1)
    return heights
