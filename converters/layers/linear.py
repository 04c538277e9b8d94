"""The linear layer."""

from converters import specs
from converters.graph import Tensor, ops
from converters.quantize import ConstantPool


def linear(pool: ConstantPool, spec: specs.Linear, x: Tensor) -> Tensor:
    """Apply the weight and the bias, and a run-time LoRA adapter if the pool has one."""
    weight = pool.linear(spec.weight)
    bias = pool.exact(spec.bias) if spec.bias else None
    x = ops.clamp(x, *spec.input_range)
    y = ops.fully_connected(x, weight, bias)
    if pool.adapt and spec.weight.origins:
        y = pool.adapt(spec.weight.origins, x, y)
    return ops.clamp(y, *spec.output_range)
