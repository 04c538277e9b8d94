"""Log-mel spectrograms, as [frames, bins].

There are three styles. "usm" is Gemma's: magnitudes on the HTK scale, in frames that are centred on their start.
"whisper" is powers on Slaney's scale, within 80 dB of the clip's peak. "generic" is in edge/media/generic_mel.py.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from edge.bundle.media import Mel
from edge.media import generic_mel

Floats = NDArray[np.float32]

_BATCH = 512  # frames at a time, so that a long clip needs memory only for its result
_TOP_HZ = 8000
_USM_FLOOR = 1e-3


def frame_count(config: Mel, samples: int) -> int:
    if config.style == "generic":
        return generic_mel.frame_count(config, samples)
    if config.style == "whisper":
        return samples // config.hop
    return max(0, (samples + config.frame // 2 - config.frame - 1) // config.hop + 1)


def log_mel(config: Mel, waveform: Floats) -> Floats:
    if config.style == "generic":
        return generic_mel.features(config, waveform)
    count = frame_count(config, len(waveform))
    result = np.empty((count, config.bins), np.float32)
    if not count:
        return result
    whisper = config.style == "whisper"
    half = config.frame // 2
    padded = np.pad(waveform, half, "reflect") if whisper else np.pad(waveform, (half, 0))
    frames = np.lib.stride_tricks.sliding_window_view(padded, config.frame)[:: config.hop][:count]
    window = np.hanning(config.frame + 1)[:-1]
    for start in range(0, count, _BATCH):
        magnitudes = np.abs(np.fft.rfft(frames[start : start + _BATCH] * window, config.fft))
        spectrum = magnitudes**2 if whisper else magnitudes
        result[start : start + _BATCH] = _apply_filters(config, spectrum)
    if not whisper:
        result += _USM_FLOOR
        np.log(result, out=result)
        return result
    result.clip(min=1e-10, out=result)
    np.log10(result, out=result)
    result.clip(min=result.max() - 8, out=result)
    result /= 4
    result += 1
    return result


def _apply_filters(config: Mel, spectrum: NDArray[np.float64]) -> NDArray[np.float64]:
    """Apply the filter bank, a band at a time.

    A matrix product would wake BLAS's threads, which then spin and take time from the encoder's.
    """
    bands = [(spectrum[:, start : start + len(weights)] * weights).sum(axis=1) for start, weights in _bands(config)]
    return np.stack(bands, axis=1)


@functools.cache
def _bands(config: Mel) -> list[tuple[int, NDArray[np.float64]]]:
    """Each triangular filter's first frequency bin, and its weights."""
    if config.style == "whisper":  # linear up to 1 kHz, which is mel 15, and logarithmic above
        growth = np.log(6.4) / 27
        mels = np.linspace(0, 15 + np.log(_TOP_HZ / 1000) / growth, config.bins + 2)
        corners = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * growth))
        heights = 2 / (corners[2:] - corners[:-2])
    else:
        corners = np.geomspace(700, 700 + _TOP_HZ, config.bins + 2) - 700
        heights = np.ones(config.bins)
    hertz = np.linspace(0, config.rate / 2, config.fft // 2 + 1)
    filters = (np.interp(hertz, corners[index : index + 3], [0, height, 0]) for index, height in enumerate(heights))
    return [(int(np.argmax(weights > 0)), np.trim_zeros(weights)) for weights in filters]
