"""Audio features that LiteRT-LM's generic model type configures: frames of samples, or their log-mel spectrum."""

import numpy as np
from numpy.typing import NDArray

from edge.bundle.media import Mel, Spectrum
from edge.media import usm

_BATCH = 512  # frames at a time


def count(settings: Mel, samples: int) -> int:
    """A last frame that is not full is dropped, unless it is the only one."""
    return max(min(1, samples), (samples + _lead(settings) - settings.frame) // settings.hop + 1)


def features(settings: Mel, waveform: NDArray[np.float32]) -> NDArray[np.float32]:
    result = np.empty((count(settings, len(waveform)), settings.bins), np.float32)
    if len(result):
        padded = np.pad(waveform, (_lead(settings), max(0, settings.frame - _lead(settings) - len(waveform))))
        frames = np.lib.stride_tricks.sliding_window_view(padded, settings.frame)[:: settings.hop]
        for start in range(0, len(result), _BATCH):
            batch = frames[start : start + _BATCH]
            result[start : start + _BATCH] = (
                _log_mel(settings, settings.spectrum, batch) if settings.spectrum else batch
            )
    return result


def _lead(settings: Mel) -> int:
    return settings.hop if settings.semicausal else 0


def _log_mel(settings: Mel, spectrum: Spectrum, frames: NDArray[np.float32]) -> NDArray[np.float64]:
    previous = np.concatenate([frames[:, :1], frames[:, :-1]], axis=1)
    emphasised = spectrum.scale * (frames.astype(np.float64) - spectrum.emphasis * previous)
    period = settings.frame if spectrum.periodic and settings.frame % 2 == 0 else settings.frame - 1
    window = np.sin(np.pi * (np.arange(settings.frame) + 0.5 * spectrum.half_step) / period) ** 2
    skipped = max(0, settings.frame - settings.fft) // 2 if spectrum.centred else 0
    magnitudes = np.abs(np.fft.rfft((emphasised * window)[:, skipped:], settings.fft))
    bands = np.einsum("fk,bk->fb", magnitudes, _filters(settings, spectrum))  # which wakes no BLAS threads
    with np.errstate(divide="ignore"):
        logs = np.log(bands + spectrum.floor) if spectrum.adds_floor else np.log(bands).clip(min=spectrum.floor)
    if spectrum.normalised:
        logs = (logs - usm.MEAN[: settings.bins]) / usm.DEVIATION[: settings.bins]
    return np.asarray(logs, np.float64)


def _filters(settings: Mel, spectrum: Spectrum) -> NDArray[np.float64]:
    """Triangles whose sides are straight on the mel scale."""
    hertz = np.arange(settings.fft // 2 + 1) * settings.rate / settings.fft
    corners = np.linspace(np.log1p(spectrum.low_hz / 700), np.log1p(spectrum.high_hz / 700), settings.bins + 2)
    mels = np.log1p(hertz / 700)
    filters = np.stack([np.interp(mels, corners[band : band + 3], [0, 1, 0]) for band in range(settings.bins)])
    filters[:, : int(1.5 + spectrum.low_hz * settings.fft / settings.rate)] = 0
    return filters
