"""The parts from which transformers are made."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from converters.weights import Weight, stack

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
    shared_kv_layer: int | None = None  # the layer whose keys and values it reads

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


Mixer = Attention  # the union of the layers that mix tokens


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    mixer: Mixer
    mlp_norm: Norm
    mlp: Mlp
    after_attention: Norm | None = None
    after_mlp: Norm | None = None
    cross: tuple[Norm, Attention] | None = None  # attention to an encoder's output
    per_layer: PerLayerMix | None = None
    scale: float = 1.0  # of the block's whole output
