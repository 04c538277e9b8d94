"""The vocoder: a spectrogram's pitch, and its sound given the sines that the host makes at that pitch.

It takes any length, and is always in float. Between its layers, tensors are [1, T, 1, channels].
"""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from converters.graph import Signature, Tensor, TfliteModel, constant, ops, placeholder
from converters.layers.convolution import conv1d
from converters.layers.linear import linear
from converters.quantize import ConstantPool
from converters.specs import sound
from converters.weights import Weight
from edge.bundle import names

_FRAMES = 8  # the length that is stored
_SLOPE = 0.1
_LAST_SLOPE = 0.01
_LOUDEST = 100.0  # the cap on the magnitudes of the spectra
_SNAKE_EPSILON = 1e-9


def vocoder_graph(spec: sound.Sound) -> TfliteModel:
    pool = ConstantPool.in_float()
    return TfliteModel([_pitch(pool, spec.vocoder, spec.mel_bins), _waveform(pool, spec.vocoder, spec.mel_bins)])


def _pitch(pool: ConstantPool, spec: sound.Vocoder, bins: int) -> Signature:
    mel = placeholder([1, _FRAMES, bins])
    x = ops.reshape(mel, [1, -1, 1, bins])
    for layer in spec.pitch_filters:
        x = ops.elu(conv1d(pool, layer, x))
    hertz = ops.reshape(ops.absolute(linear(pool, spec.pitch, x)), [1, -1, 1])
    return Signature(names.PITCH, {names.SPECTROGRAM: mel}, {names.PITCH: hertz})


def _waveform(pool: ConstantPool, spec: sound.Vocoder, bins: int) -> Signature:
    """Build the signature that gives sound. Its harmonics have a row a sample, and half a window more at each end."""
    samples = spec.hop * math.prod(stage.rate for stage in spec.stages)
    mel = placeholder([1, _FRAMES, bins])
    harmonics = placeholder([1, _FRAMES * samples + spec.window, spec.harmonics.weight.shape[1]])
    source = ops.tanh(linear(pool, spec.harmonics, harmonics))
    source = _stft(spec, ops.reshape(source, [1, -1, 1, 1]))
    x = conv1d(pool, spec.first, ops.reshape(mel, [1, -1, 1, bins]))
    for stage in spec.stages:
        x = conv1d(pool, stage.upsampling, ops.leaky_relu(x, _SLOPE))
        x = ops.reshape(x, [1, -1, 1, x.shape[3] // stage.rate])
        if stage is spec.stages[-1]:  # there is one more spectrum than hops, and a reflection makes up for it
            x = ops.concat([ops.narrow(x, 1, 1, 1), x], 1)
        stage_source = conv1d(pool, stage.source, source)
        x = ops.add(x, _residuals(pool, stage.source_residuals, stage_source))
        branches = [_residuals(pool, branch, x) for branch in stage.residuals]
        x = ops.mul(functools.reduce(ops.add, branches), 1 / len(branches))
    x = conv1d(pool, spec.last, ops.leaky_relu(x, _LAST_SLOPE))
    log_magnitudes, raw_phases = ops.split(x, 3, [x.shape[3] // 2] * 2)
    magnitudes = ops.exp(ops.minimum(log_magnitudes, math.log(_LOUDEST)))
    phases = ops.sin(raw_phases)
    spectra = ops.concat([ops.mul(magnitudes, wave(phases)) for wave in (ops.cos, ops.sin)], 3)
    waveform = ops.reshape(_inverse_stft(spec, spectra), [1, -1, samples])
    return Signature(names.WAVEFORM, {names.SPECTROGRAM: mel, names.HARMONICS: harmonics}, {names.WAVEFORM: waveform})


def _residuals(pool: ConstantPool, branches: sound.Residuals, x: Tensor) -> Tensor:
    for first, second in branches:
        x = ops.add(x, _snake_filter(pool, second, _snake_filter(pool, first, x)))
    return x


def _snake_filter(pool: ConstantPool, spec: sound.SnakeFilter, x: Tensor) -> Tensor:
    alpha = spec.alpha
    inverse = Weight.computed(f"{alpha.name}.inverse", alpha.shape, lambda: 1 / (alpha.read() + _SNAKE_EPSILON))
    sine = ops.sin(ops.mul(x, pool.exact(alpha)))
    return conv1d(pool, spec.filter, ops.add(x, ops.mul(ops.mul(sine, sine), pool.exact(inverse))))


def _hann(size: int) -> NDArray[np.float64]:
    return np.hanning(size + 1)[:-1]


def _fixed_filter(x: Tensor, weight: NDArray[np.float64], stride: int = 1) -> Tensor:
    """Convolve with a constant weight of [outputs, taps, inputs]."""
    return ops.convolve(x, constant(weight[:, :, None]), constant(np.zeros(len(weight))), (stride, 1))


def _stft(spec: sound.Vocoder, samples: Tensor) -> Tensor:
    """Compute the short-time Fourier transform: real parts, then imaginary ones."""
    basis = np.fft.rfft(np.diag(_hann(spec.window)), axis=0)
    return _fixed_filter(samples, np.concatenate([basis.real, basis.imag])[:, :, None], spec.hop)


def _inverse_stft(spec: sound.Vocoder, spectra: Tensor) -> Tensor:
    """Invert `_stft`, with a row for each hop. Half a window at each end is left out."""
    window = _hann(spec.window)
    overlap = spec.window // spec.hop

    def overlap_add(x: Tensor, shapes: NDArray[np.float64]) -> Tensor:
        """Each channel of a row adds its shape, of [channels, window], to the hops that the row covers."""
        weight = shapes.reshape(len(shapes), overlap, spec.hop)[:, ::-1].transpose(2, 1, 0)
        return _fixed_filter(ops.pad(x, {1: (overlap // 2 - 1, overlap // 2 - 1)}), weight)

    units = np.eye(spec.window // 2 + 1)
    sums = overlap_add(spectra, np.fft.irfft(np.concatenate([units, 1j * units])) * window)
    ones = ops.add(ops.mul(ops.narrow(spectra, 3, 0, 1), 0), 1)
    return ops.div(sums, overlap_add(ones, np.square(window)[None]))
