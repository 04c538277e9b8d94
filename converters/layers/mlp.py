"""The feed-forward layer, gated or plain."""

from converters import specs
from converters.graph import Tensor, ops
from converters.layers.activations import ACTIVATIONS
from converters.layers.linear import linear
from converters.quantize import ConstantPool


def mlp(pool: ConstantPool, spec: specs.Mlp, x: Tensor) -> Tensor:
    activation = ACTIVATIONS[spec.activation]
    if spec.gate:
        gate = activation(linear(pool, spec.gate, x))
        inner = ops.mul(gate, linear(pool, spec.up, x))
    else:
        inner = activation(linear(pool, spec.up, x))
    if spec.mixing:
        groups = ops.reshape(inner, [1, -1, spec.mixing.shape[1]])
        groups = ops.fully_connected(groups, pool.exact(spec.mixing))
        inner = ops.reshape(groups, [1, -1, inner.shape[2]])
    return linear(pool, spec.down, inner)
