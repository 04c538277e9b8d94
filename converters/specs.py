"""What a model is, in the terms of its paper. Families write specs, and layers and networks turn them into ops."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from converters.weights import Weight, stack
from edge.bundle import media

Range = tuple[float, float]

ACTIVATIONS = ("silu", "gelu", "gelu_pytorch_tanh")
UNBOUNDED = (-math.inf, math.inf)


@dataclass(frozen=True)
class Linear:
    weight: Weight  # [outputs, inputs]
    bias: Weight | None = None
    input_range: Range = UNBOUNDED
    output_range: Range = UNBOUNDED

    def scaled(self, factor: float) -> "Linear":
        """For a factor above 0."""
        least, most = self.output_range
        bias = self.bias and self.bias.scaled(factor)
        return Linear(self.weight.scaled(factor), bias, self.input_range, (least * factor, most * factor))


@dataclass(frozen=True)
class Convolution:
    weight: Weight  # [outputs, height, width, inputs]
    bias: Weight | None = None
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)  # on both sides


@dataclass(frozen=True)
class Norm:
    """RMS normalisation or, if `centered`, layer normalisation."""

    weight: Weight | None
    epsilon: float
    bias: Weight | None = None
    centered: bool = False

    def scaled(self, factor: float) -> "Norm":
        assert self.weight
        return replace(self, weight=self.weight.scaled(factor), bias=self.bias and self.bias.scaled(factor))


@dataclass(frozen=True)
class Rotary:
    """Rotary positions that pair each entry in a head's first half with one in its second.

    With several axes, the head is divided evenly among them and each part is paired in that way. With too few
    frequencies for the whole head, they cover its front.
    """

    frequencies: tuple[float, ...]
    axes: int = 1
    scale: float = 1.0  # of the rotated entries
    switch: int | None = None  # a sequence with more tokens takes `long_frequencies`, from its first token on
    long_frequencies: tuple[float, ...] = ()


@dataclass(frozen=True)
class Attention:
    query: Linear
    key: Linear | None  # both are None in a layer that borrows them
    value: Linear | None
    output: Linear
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rotary: Rotary | None = None
    query_norm: Norm | None = None  # each of these acts on one head, before its rotation
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    window: int | None = None  # how many tokens it sees, its own included
    borrows: int | None = None  # the layer whose keys and values it reads

    @cached_property
    def scaled_query(self) -> Linear:
        """With the scores' scale folded in, unless a norm would undo that."""
        return self.query if self.query_norm else self.query.scaled(self.scale)

    @cached_property
    def projections(self) -> list[Linear]:
        """Queries, keys and values: in one product, unless they have bounds of their own."""
        parts = [part for part in (self.scaled_query, self.key, self.value) if part]
        if len(parts) == 1 or any((part.input_range, part.output_range) != (UNBOUNDED, UNBOUNDED) for part in parts):
            return parts
        name = self.query.weight.name.rsplit(".", 2)[0] + ".qkv"
        weight = stack(f"{name}.weight", [part.weight for part in parts])
        if not any(part.bias for part in parts):
            return [Linear(weight)]
        return [Linear(weight, stack(f"{name}.bias", [part.bias or _zeros(part.weight.shape[0]) for part in parts]))]

    @cached_property
    def head_norm(self) -> Norm | None:
        """The norms of queries and keys as one, with a row of weights for each head and the scale folded in."""
        if not (self.query_norm and self.query_norm.weight):
            return None
        rows = [self.query_norm.weight.scaled(self.scale)] * self.heads
        if self.key_norm and self.key_norm.weight:
            rows += [self.key_norm.weight] * self.kv_heads
        shape = (len(rows), self.head_size)
        return replace(self.query_norm, weight=stack(rows[0].name, rows).reshaped(*shape))


def _zeros(count: int) -> Weight:
    return Weight.computed("zeros", (count,), lambda: np.zeros(count))


@dataclass(frozen=True)
class Mlp:
    gate: Linear | None
    up: Linear
    down: Linear
    activation: str
    mixing: Weight | None = None  # a small square matrix, applied to each group of entries on their way down


@dataclass(frozen=True)
class PerLayerMix:
    """Lets a token's embedding for this layer into the residual stream, through a gate."""

    gate: Linear
    activation: str
    projection: Linear
    norm: Norm


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Mlp
    after_attention: Norm | None = None
    after_mlp: Norm | None = None
    cross: tuple[Norm, Attention] | None = None  # attention to an encoder's output
    per_layer: PerLayerMix | None = None
    scale: float = 1.0  # of the block's whole output


@dataclass(frozen=True)
class Embedding:
    table: Weight
    scale: float = 1.0


@dataclass(frozen=True)
class PerLayerEmbedding:
    """Each layer's extra input: its part of a row of the table, blended with a projection of the token's embedding."""

    embedding: Embedding
    width: int
    projection: Linear
    norm: Norm


@dataclass(frozen=True)
class Decoder:
    embedding: Embedding
    blocks: Sequence[Block]
    norm: Norm
    head: Weight  # the embedding's table, when the two are tied
    trained_context: int
    positions: Weight | None = None  # a learned row for each, so the context cannot be longer
    per_layer: PerLayerEmbedding | None = None
    before_head: Weight | None = None  # a square matrix, kept in float
    logit_cap: float | None = None
    norm_scale: float = 1.0  # a factor of the logits that has been folded into `norm`
    bidirectional_images: Literal["sliding", "all"] | None = None  # the layers in which a picture's rows see each other

    def rotary_switch(self, context: int) -> int | None:
        """The length past which the frequencies change, if the context reaches it."""
        switches = (block.attention.rotary and block.attention.rotary.switch for block in self.blocks)
        return next((switch for switch in switches if switch and switch < context), None)


@dataclass(frozen=True, eq=False)
class Clusters:
    """A vocabulary in equal parts, of which only those with the best centroids get logits."""

    centroids: Weight
    tokens: NDArray[np.int64]  # a row for each
    chosen: int


@dataclass(frozen=True)
class Assistant:
    """Drafts a token from the one before it and a hidden state. Each block borrows a decoder layer's keys."""

    inward: Linear  # from the token's embedding beside that state
    blocks: Sequence[Block]
    norm: Norm
    outward: Linear  # to the state for the next draft
    head: Weight
    clusters: Clusters | None


@dataclass(frozen=True)
class Eagle:
    """Predicts a token from the one before it and the decoder's hidden state before that. It has its own cache.

    Without `norm` it is EAGLE's head: `fuse` takes the embedding beside the state, and the first attention has no norm.
    With it, EAGLE-3's: `fuse` takes only the decoder's states, and the first attention the embedding beside the result,
    each half normalised on its own.
    """

    taps: Sequence[int]  # the layers whose inputs are those states; one past the last is the head's input
    embedding: Embedding
    fuse: Linear
    blocks: Sequence[Block]
    head: Weight
    norm: Norm | None = None
    token_ids: Weight | None = None  # [rows of the head, 1], if it has only some of the vocabulary


@dataclass(frozen=True)
class Adapter:
    """From an encoder's rows to the decoder's embeddings."""

    norm: Norm | None
    projection: Linear


@dataclass(frozen=True)
class GridVision:
    """A vision transformer for square views of one size, in the manner of SigLIP."""

    settings: media.Vision
    side: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    patch: Convolution
    positions: Weight
    blocks: Sequence[Block]
    norm: Norm
    merge: int  # each square of this many patches a side becomes one row
    adapter: Adapter
    averages: bool = False  # if not, a square's patches are laid side by side

    @property
    def rows(self) -> int:
        return (self.side // self.patch.stride[0] // self.merge) ** 2


@dataclass(frozen=True)
class PatchVision:
    """A vision transformer for a list of patches, each with its column and row."""

    settings: media.Vision
    patch: Linear
    positions: tuple[Weight, Weight]
    blocks: Sequence[Block]
    standardize: tuple[Weight, Weight] | None  # what is subtracted from the pooled rows, and what then scales them
    adapter: Adapter
    end_token: int

    @property
    def rows(self) -> int:
        """At most, for a picture with no budget of its own."""
        assert self.settings.patches
        return self.settings.patches.tokens


@dataclass(frozen=True)
class LocalAttention:
    """Causal attention over the last `window` rows, with a learned key for each distance."""

    query: Linear
    key: Linear
    value: Linear
    output: Linear
    heads: int
    query_scale: Weight  # [head size]
    key_scale: float
    distances: Weight  # [1, heads, window, head size], from distance 0 up
    cap: float


@dataclass(frozen=True)
class ConformerFeed:
    norm: Norm
    mlp: Mlp
    after: Norm


@dataclass(frozen=True)
class ConformerConvolution:
    norm: Norm
    gated: Linear
    depthwise: Weight  # [1, length, 1, channels], causal
    inner_norm: Norm
    activation: str
    output: Linear


@dataclass(frozen=True)
class ConformerBlock:
    first_feed: ConformerFeed
    attention_norm: Norm
    attention: LocalAttention
    after_attention: Norm
    convolution: ConformerConvolution
    second_feed: ConformerFeed
    norm: Norm


@dataclass(frozen=True)
class Conformer:
    settings: media.Hearing
    frames: int
    subsampling: Sequence[tuple[Convolution, Norm]]  # each halves the time and the frequency
    projection: Linear
    blocks: Sequence[ConformerBlock]
    output: Linear
    adapter: Adapter
    end_token: int


@dataclass(frozen=True)
class SpeechEncoder:
    """A transformer over a fixed window of a spectrogram, to which the decoder attends."""

    settings: media.Transcription
    frames: int
    stem: Sequence[Convolution]
    positions: Weight
    blocks: Sequence[Block]
    norm: Norm


@dataclass(frozen=True)
class Model:
    decoder: Decoder
    vision: GridVision | PatchVision | None = None
    audio: Conformer | None = None
    speech: SpeechEncoder | None = None
    assistant: Assistant | None = None
    eagle: Eagle | None = None
    kind: str = "generic_model"  # which of LiteRT-LM's processors prepares its prompts
