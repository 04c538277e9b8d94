"""A checkpoint's weights by the path of their torch module, read as the parts of a spec."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from converters import specs
from converters.sources import weight_names
from converters.sources.checkpoint import Checkpoint
from converters.weights import Weight

MLP_NAMES = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Module:
    """A torch module in a checkpoint. `module / "mlp"` is its child, and the methods read its weights as specs.

    The caller gives the sizes, and a weight of another shape is refused.
    """

    checkpoint: Checkpoint
    path: str
    norm_offset: float = 0.0  # added to the stored weights of the RMS norms inside it

    @classmethod
    def first_of(cls, checkpoint: Checkpoint, *paths: str) -> "Module":
        """The first of `paths` that exists, for a module that its authors save under different paths."""
        modules = [cls(checkpoint, path) for path in paths]
        return next(filter(cls.exists, modules), modules[0])

    def __truediv__(self, name: str | int) -> "Module":
        return replace(self, path=f"{self.path}.{name}")

    def exists(self) -> bool:
        prefix = weight_names.canonical(f"{self.path}.")
        return any(name.startswith(prefix) for name in self.checkpoint.names())

    def shape(self, axes: int, name: str = "weight") -> tuple[int, ...]:
        """The stored shape of a weight, for a model whose config does not give its sizes."""
        return self.checkpoint.shape(f"{self.path}.{name}", axes)

    def weight(self, *shape: int, name: str = "weight") -> Weight:
        return self.checkpoint.weight(f"{self.path}.{name}", *shape)

    def linear(self, outputs: int, inputs: int, bias: bool = False) -> specs.Linear:
        return specs.Linear(self.weight(outputs, inputs), self.weight(outputs, name="bias") if bias else None)

    def fused_linears(self, outputs: Sequence[int], inputs: int, bias: bool = False) -> list[specs.Linear]:
        """Split a fused projection, such as `qkv_proj`, into linear layers with these numbers of outputs."""
        whole = self.linear(sum(outputs), inputs, bias)
        edges = itertools.accumulate(outputs, initial=0)
        return [
            specs.Linear(whole.weight.part(*span), whole.bias and whole.bias.part(*span))
            for span in itertools.pairwise(edges)
        ]

    def wrapped_linear(self, outputs: int, inputs: int, clipped: bool) -> specs.Linear:
        """Gemma 4's clippable layer: a `linear` child and, if `clipped`, bounds for its input and output."""
        weight = (self / "linear").weight(outputs, inputs)
        if not clipped:
            return specs.Linear(weight)

        def bounds(side: str) -> tuple[float, float]:
            low = self.checkpoint.number(f"{self.path}.{side}_min")
            high = self.checkpoint.number(f"{self.path}.{side}_max")
            return low, high

        return specs.Linear(weight, input_range=bounds("input"), output_range=bounds("output"))

    def causal_convolution(self, channels: int, taps: int, bias: bool = False) -> specs.CausalConvolution:
        """A `Conv1d` with a group for each channel."""
        weight = self.weight(channels, 1, taps).reshaped(channels, taps).transposed(1, 0)
        return specs.CausalConvolution(weight, self.weight(channels, name="bias") if bias else None)

    def decay_rate(self, heads: int) -> Weight:
        """A scan's A, which is negative, and is stored as the logarithm of its size."""
        stored = self.weight(heads, name="A_log")
        return Weight.computed(f"{self.path}.A", stored.shape, lambda: -np.exp(stored.read()))

    def rms_norm(self, width: int, epsilon: float) -> specs.Norm:
        return specs.Norm(self.weight(width).shifted(self.norm_offset), epsilon)

    def layer_norm(self, width: int, epsilon: float, bias: bool = True) -> specs.Norm:
        return specs.Norm(self.weight(width), epsilon, self.weight(width, name="bias") if bias else None, centered=True)

    def gated_mlp(
        self, width: int, intermediate_size: int, activation: str, bias: bool = False, names: Sequence[str] = MLP_NAMES
    ) -> specs.Mlp:
        """Llama's MLP, `down(activation(gate(x)) * up(x))`. `names` are those of its gate, its up and its down."""
        gate, up, down = (self / name for name in names)
        return specs.Mlp(
            gate=gate.linear(intermediate_size, width, bias),
            up=up.linear(intermediate_size, width, bias),
            down=down.linear(width, intermediate_size, bias),
            activation=activation,
        )

    def plain_mlp(self, width: int, intermediate_size: int, activation: str) -> specs.Mlp:
        """An MLP with biases and no gate: `fc2(activation(fc1(x)))`."""
        up = (self / "fc1").linear(intermediate_size, width, bias=True)
        down = (self / "fc2").linear(width, intermediate_size, bias=True)
        return specs.Mlp(None, up, down, activation)

    def plain_attention(self, width: int, heads: int, key_bias: bool = True) -> specs.Attention:
        """Multi-head attention as in the original transformer: with biases, and as many key heads as query heads."""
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
        """Gemma's decoder layer, which has a norm before and after both the attention and the MLP."""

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

    def tables(self, vocabulary: int, width: int, tied: bool, head: str = "lm_head") -> tuple[Weight, Weight]:
        """The weights of this module's `embed_tokens` and of the model's `head`. Tied ones are the same object."""
        return self.checkpoint.tables(f"{self.path}.embed_tokens.weight", f"{head}.weight", (vocabulary, width), tied)
