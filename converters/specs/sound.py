"""The models that turn speech tokens into sound: a flow that makes a spectrogram, and a vocoder."""

from collections.abc import Sequence
from dataclasses import dataclass

from converters.specs.parts import Block, Linear, Mlp, Norm, Rotary
from converters.weights import Weight


@dataclass(frozen=True)
class Conv1d:
    """A convolution along time."""

    weight: Weight  # [outputs, taps, inputs]
    bias: Weight
    padding: tuple[int, int]  # before and after
    stride: int = 1
    dilation: int = 1


@dataclass(frozen=True)
class RelativeBlock:
    """A block with relative positions, as in Transformer-XL.

    Its scores have a second term, from a query and the sinusoids of its distance to a key.
    """

    block: Block
    distances: Weight  # [heads * size, width]: makes a key of those sinusoids, which alternate sine and cosine
    distance_bias: Weight  # [heads, size]: added to the queries for that term alone


@dataclass(frozen=True)
class EncoderStage:
    projection: Linear
    norm: Norm
    blocks: Sequence[RelativeBlock]


@dataclass(frozen=True)
class FlowEncoder:
    """Turns speech tokens into a row for each frame of the spectrogram, which is two for each token."""

    embedding: Weight  # [codes, width]
    sinusoids: Rotary  # of the distances between rows
    tokens: EncoderStage
    lookahead: tuple[Conv1d, Conv1d]  # a residual branch, before that stage's blocks
    doubling: Conv1d  # follows the repeating of each row
    frames: EncoderStage
    norm: Norm
    output: Linear


@dataclass(frozen=True)
class NormedFilter:
    """A convolution, then a norm, then the Mish activation."""

    filter: Conv1d
    norm: Norm


@dataclass(frozen=True)
class EstimatorStage:
    """A residual pair of filters with the time added between them, and then a transformer."""

    first: NormedFilter
    time: Linear
    second: NormedFilter
    shortcut: Conv1d
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Estimator:
    """Estimates the flow's velocity. It is a U-Net with one level, so every stage runs at the rate of the frames."""

    speaker: Linear
    frequencies: tuple[float, ...]  # of the time's sines, which its cosines follow
    time: Mlp
    down: EstimatorStage
    after_down: Conv1d
    middle: Sequence[EstimatorStage]
    up: EstimatorStage
    after_up: Conv1d
    final: NormedFilter
    output: Conv1d


@dataclass(frozen=True)
class SnakeFilter:
    """The Snake activation, x + sin(ax)^2 / a, and then a convolution."""

    alpha: Weight  # [inputs]
    filter: Conv1d


Residuals = Sequence[tuple[SnakeFilter, SnakeFilter]]  # branches, one after another


@dataclass(frozen=True)
class VocoderStage:
    upsampling: Conv1d  # its outputs are `rate` rows side by side
    rate: int
    source: Conv1d  # brings the source's spectrum to this stage's rate
    source_residuals: Residuals
    residuals: Sequence[Residuals]  # side by side, and averaged


@dataclass(frozen=True)
class Vocoder:
    """HiFT: shapes a source of sines at the spectrogram's pitch into short spectra, whose inverse is the sound."""

    pitch_filters: Sequence[Conv1d]
    pitch: Linear
    harmonics: Linear  # mixes the sines into the source
    first: Conv1d
    stages: Sequence[VocoderStage]
    last: Conv1d
    window: int  # of those spectra, in samples
    hop: int


@dataclass(frozen=True)
class Sound:
    """All the stages from speech tokens to sound."""

    encoder: FlowEncoder
    estimator: Estimator
    vocoder: Vocoder

    @property
    def codes(self) -> int:
        return self.encoder.embedding.shape[0]

    @property
    def speaker_width(self) -> int:
        return self.estimator.speaker.weight.shape[1]

    @property
    def mel_bins(self) -> int:
        return self.encoder.output.weight.shape[0]
