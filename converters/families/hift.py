"""The HiFT vocoder, with the rates and the filters' lengths that Chatterbox gives it."""

import math

from converters.families.filters import bias_width, centered_filter, read_filter, upsampling_filter
from converters.families.module import Module
from converters.specs import sound

_WINDOW, _HOP = 16, 4
_HARMONICS = 9
_PITCH_LAYERS = 5
_RATES = (8, 5, 3)
_UPSAMPLING_TAPS, _SOURCE_TAPS = (16, 11, 7), (7, 7, 11)  # for each stage
_RESIDUAL_TAPS, _DILATIONS = (3, 7, 11), (1, 3, 5)  # within each
_SPECTRUM = _WINDOW + 2  # two numbers for each frequency


def read(model: Module, bins: int) -> sound.Vocoder:
    predictor = model / "f0_predictor"
    width, pitch_width = bias_width(model / "conv_pre"), bias_width(predictor / "condnet.0")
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
    width, stride = inputs // 2, math.prod(_RATES[index + 1 :])
    source_taps, padding = 2 * stride if stride > 1 else 1, (stride // 2, stride // 2)
    return sound.VocoderStage(
        upsampling=upsampling_filter(model / "ups" / index, width, inputs, _UPSAMPLING_TAPS[index], _RATES[index]),
        rate=_RATES[index],
        source=read_filter(model / "source_downs" / index, width, _SPECTRUM, source_taps, padding, stride),
        source_residuals=_residuals(model / "source_resblocks" / index, width, _SOURCE_TAPS[index]),
        residuals=[
            _residuals(model / "resblocks" / number, width, taps)
            for number, taps in enumerate(_RESIDUAL_TAPS, index * len(_RESIDUAL_TAPS))
        ],
    )


def _residuals(block: Module, width: int, taps: int) -> sound.Residuals:
    def half(side: int, index: int, dilation: int) -> sound.SnakeFilter:
        alpha = (block / f"activations{side}" / index).weight(width, name="alpha")
        return sound.SnakeFilter(alpha, centered_filter(block / f"convs{side}" / index, width, width, taps, dilation))

    return [(half(1, index, dilation), half(2, index, 1)) for index, dilation in enumerate(_DILATIONS)]
