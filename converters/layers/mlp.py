"""The feed-forward layer, gated or plain."""

from converters import specs
from converters.graph import Tensor, ops
from converters.layers.activations import ACTIVATIONS
from converters.layers.linear import linear, mix_groups
from converters.quantize import ConstantPool


def mlp(pool: ConstantPool, spec: specs.Mlp, x: Tensor) -> Tensor:
    return linear(pool, spec.down, inner_entries(pool, spec, x))


def inner_entries(pool: ConstantPool, spec: specs.Mlp, x: Tensor) -> Tensor:
    """The input of the layer that projects down."""
    activation = ACTIVATIONS[spec.activation]
    if spec.gate:
        gate = activation(linear(pool, spec.gate, x))
        inner = ops.mul(gate, linear(pool, spec.up, x))
    else:
        inner = activation(linear(pool, spec.up, x))
    return mix_groups(pool, spec.mixing, inner)
