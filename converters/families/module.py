"""A checkpoint's weights by the path of their torch module, read as the parts of a spec."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from converters import specs
from converters.sources.checkpoint import Checkpoint
from converters.weights import Weight


@dataclass(frozen=True)
class Module:
    checkpoint: Checkpoint
    path: str
    norm_offset: float = 0.0  # added to the stored weights of the RMS norms inside it

    @classmethod
    def first_of(cls, checkpoint: Checkpoint, *paths: str) -> "Module":
        """For a module that versions of transformers save under different paths."""
        modules = [cls(checkpoint, path) for path in paths]
        return next(filter(cls.exists, modules), modules[0])

    def __truediv__(self, name: str | int) -> "Module":
        return replace(self, path=f"{self.path}.{name}")

    def exists(self) -> bool:
        return any(name.startswith(f"{self.path}.") for name in self.checkpoint.names())

    def shape(self, axes: int, name: str = "weight") -> tuple[int, ...]:
        """For a model whose sizes only its weights tell."""
        return self.checkpoint.shape(f"{self.path}.{name}", axes)

    def weight(self, *shape: int, name: str = "weight") -> Weight:
        return self.checkpoint.weight(f"{self.path}.{name}", *shape)

    def linear(self, outputs: int, inputs: int, bias: bool = False) -> specs.Linear:
        return specs.Linear(self.weight(outputs, inputs), self.weight(outputs, name="bias") if bias else None)

    def fused_linears(self, outputs: Sequence[int], inputs: int) -> list[specs.Linear]:
        """Several that are stored as one, a block of rows each."""
        whole, edges = self.weight(sum(outputs), inputs), itertools.accumulate(outputs, initial=0)
        return [specs.Linear(whole.part(*rows)) for rows in itertools.pairwise(edges)]

    def wrapped_linear(self, outputs: int, inputs: int, clipped: bool) -> specs.Linear:
        """One that lies a level deeper, beside the bounds of its input and output."""
        weight = (self / "linear").weight(outputs, inputs)
        if not clipped:
            return specs.Linear(weight)
        names = ("input_min", "input_max", "output_min", "output_max")
        least, most, floor, ceiling = (self.checkpoint.number(f"{self.path}.{name}") for name in names)
        return specs.Linear(weight, None, (least, most), (floor, ceiling))

    def rms_norm(self, width: int, epsilon: float) -> specs.Norm:
        return specs.Norm(self.weight(width).shifted(self.norm_offset), epsilon)

    def layer_norm(self, width: int, epsilon: float, bias: bool = True) -> specs.Norm:
        return specs.Norm(self.weight(width), epsilon, self.weight(width, name="bias") if bias else None, centered=True)

    def gated_mlp(self, width: int, inner: int, activation: str, bias: bool = False) -> specs.Mlp:
        gate, up = ((self / name).linear(inner, width, bias) for name in ("gate_proj", "up_proj"))
        return specs.Mlp(gate, up, (self / "down_proj").linear(width, inner, bias), activation)

    def plain_mlp(self, width: int, inner: int, activation: str) -> specs.Mlp:
        up, down = (self / "fc1").linear(inner, width, bias=True), (self / "fc2").linear(width, inner, bias=True)
        return specs.Mlp(None, up, down, activation)

    def plain_attention(self, width: int, heads: int, key_bias: bool = True) -> specs.Attention:
        """As in the first transformers: biases, and as many keys as queries."""
        return specs.Attention(
            query=(self / "q_proj").linear(width, width, bias=True),
            key=(self / "k_proj").linear(width, width, key_bias),
            value=(self / "v_proj").linear(width, width, bias=True),
            output=(self / "out_proj").linear(width, width, bias=True),
            heads=heads,
            kv_heads=heads,
            head_size=width // heads,
            scale=(width // heads) ** -0.5,
        )

    def sandwich_block(self, attention: specs.Attention, mlp: specs.Mlp, width: int, epsilon: float) -> specs.Block:
        """As in Gemma: a norm on each side of each part."""

        def norm(name: str) -> specs.Norm:
            return (self / f"{name}_layernorm").rms_norm(width, epsilon)

        return specs.Block(
            attention_norm=norm("input"),
            mixer=attention,
            after_attention=norm("post_attention"),
            mlp_norm=norm("pre_feedforward"),
            mlp=mlp,
            after_mlp=norm("post_feedforward"),
        )

    def head(self, embedding: Weight, tied: bool) -> Weight:
        """As in transformers, a stored head that differs from the embedding wins over the setting that ties them."""
        if tied and not self.exists():
            return self.checkpoint.tied(f"{self.path}.weight", to=embedding)
        head = self.weight(*embedding.shape)
        return embedding if tied and all(map(np.array_equal, head.pieces(), embedding.pieces())) else head
