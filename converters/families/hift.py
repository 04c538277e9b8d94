"""The HiFT vocoder, with the upsampling rates and kernel sizes that Chatterbox gives it."""

import math

from converters.families.filters import bias_width, centered_filter, read_filter, upsampling_filter
from converters.families.module import Module
from converters.specs import sound

_WINDOW = 16  # of the inverse STFT that makes the samples
_HOP = 4
_HARMONICS = 9
_PITCH_LAYERS = 5
_RATES = (8, 5, 3)
# These two have an entry for each stage.
_UPSAMPLING_KERNELS = (16, 11, 7)
_SOURCE_KERNELS = (7, 7, 11)
# Every stage has a residual block for each of these kernel sizes, and every block has each of these dilations.
_RESIDUAL_KERNELS = (3, 7, 11)
_DILATIONS = (1, 3, 5)
_SPECTRUM = _WINDOW + 2  # two numbers for each frequency


def read(model: Module, bins: int) -> sound.Vocoder:
    predictor = model / "f0_predictor"
    width = bias_width(model / "conv_pre")
    pitch_width = bias_width(predictor / "condnet.0")
    return sound.Vocoder(
        pitch_filters=[
            centered_filter(predictor / "condnet" / (2 * index), pitch_width, pitch_width if index else bins, 3)
            for index in range(_PITCH_LAYERS)
        ],
        pitch=(predictor / "classifier").linear(1, pitch_width, bias=True),
        harmonics=(model / "m_source.l_linear").linear(1, _HARMONICS, bias=True),
        first=centered_filter(model / "conv_pre", width, bins, 7),
        stages=[_stage(model, index, width >> index) for index in range(len(_RATES))],
        last=centered_filter(model / "conv_post", _SPECTRUM, width >> len(_RATES), 7),
        window=_WINDOW,
        hop=_HOP,
    )


def _stage(model: Module, index: int, inputs: int) -> sound.VocoderStage:
    """One upsampling stage, which halves the channels and adds in the harmonic source at its own rate."""
    width = inputs // 2
    stride = math.prod(_RATES[index + 1 :])
    source_kernel_size = 2 * stride if stride > 1 else 1
    padding = (stride // 2, stride // 2)
    return sound.VocoderStage(
        upsampling=upsampling_filter(model / "ups" / index, width, inputs, _UPSAMPLING_KERNELS[index], _RATES[index]),
        rate=_RATES[index],
        source=read_filter(model / "source_downs" / index, width, _SPECTRUM, source_kernel_size, padding, stride),
        source_residuals=_residuals(model / "source_resblocks" / index, width, _SOURCE_KERNELS[index]),
        residuals=[
            _residuals(model / "resblocks" / number, width, kernel_size)
            for number, kernel_size in enumerate(_RESIDUAL_KERNELS, index * len(_RESIDUAL_KERNELS))
        ],
    )


def _residuals(block: Module, width: int, kernel_size: int) -> sound.Residuals:
    """A residual block: for each dilation, two convolutions with a Snake activation before each."""

    def snake_conv(side: int, index: int, dilation: int) -> sound.SnakeFilter:
        alpha = (block / f"activations{side}" / index).weight(width, name="alpha")
        return sound.SnakeFilter(
            alpha, centered_filter(block / f"convs{side}" / index, width, width, kernel_size, dilation)
        )

    return [(snake_conv(1, index, dilation), snake_conv(2, index, 1)) for index, dilation in enumerate(_DILATIONS)]
