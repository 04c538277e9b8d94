"""The audio features of LiteRT-LM's generic model type: frames of samples, or their log-mel spectrum."""

import numpy as np
from numpy.typing import NDArray

from edge.bundle.media import Mel, Spectrum
from edge.media import usm

_BATCH = 512  # frames at a time


def frame_count(config: Mel, samples: int) -> int:
    """The number of frames in so many samples. A last frame that is not full is dropped, unless it is the only one."""
    full_frames = (samples + _leading_silence(config) - config.frame) // config.hop + 1
    return max(min(1, samples), full_frames)


def features(config: Mel, waveform: NDArray[np.float32]) -> NDArray[np.float32]:
    """A waveform's features, as [frames, bins]."""
    result = np.empty((frame_count(config, len(waveform)), config.bins), np.float32)
    if not len(result):
        return result
    leading = _leading_silence(config)
    trailing = max(0, config.frame - leading - len(waveform))
    padded = np.pad(waveform, (leading, trailing))
    frames = np.lib.stride_tricks.sliding_window_view(padded, config.frame)[:: config.hop]
    for start in range(0, len(result), _BATCH):
        batch = frames[start : start + _BATCH]
        result[start : start + _BATCH] = _log_mel(config, config.spectrum, batch) if config.spectrum else batch
    return result


def _leading_silence(config: Mel) -> int:
    return config.hop if config.semicausal else 0


def _log_mel(config: Mel, spectrum: Spectrum, frames: NDArray[np.float32]) -> NDArray[np.float64]:
    previous = np.concatenate([frames[:, :1], frames[:, :-1]], axis=1)
    emphasised = spectrum.scale * (frames.astype(np.float64) - spectrum.emphasis * previous)
    period = config.frame if spectrum.periodic and config.frame % 2 == 0 else config.frame - 1
    offset = 0.5 if spectrum.half_step else 0.0
    window = np.sin(np.pi * (np.arange(config.frame) + offset) / period) ** 2
    skipped = max(0, config.frame - config.fft) // 2 if spectrum.centred else 0
    magnitudes = np.abs(np.fft.rfft((emphasised * window)[:, skipped:], config.fft))
    bands = np.einsum("fk,bk->fb", magnitudes, _filter_bank(config, spectrum))  # einsum wakes no BLAS threads
    with np.errstate(divide="ignore"):
        logs = np.log(bands + spectrum.floor) if spectrum.adds_floor else np.log(bands).clip(min=spectrum.floor)
    if spectrum.normalised:
        logs = (logs - usm.MEAN[: config.bins]) / usm.DEVIATION[: config.bins]
    return np.asarray(logs, np.float64)


def _filter_bank(config: Mel, spectrum: Spectrum) -> NDArray[np.float64]:
    """The filter bank, as [bins, frequencies]. Each filter is a triangle whose sides are straight on the mel scale."""
    hertz = np.arange(config.fft // 2 + 1) * config.rate / config.fft
    corners = np.linspace(np.log1p(spectrum.low_hz / 700), np.log1p(spectrum.high_hz / 700), config.bins + 2)
    mels = np.log1p(hertz / 700)
    filters = np.stack([np.interp(mels, corners[band : band + 3], [0, 1, 0]) for band in range(config.bins)])
    filters[:, : int(1.5 + spectrum.low_hz * config.fft / config.rate)] = 0
    return filters
