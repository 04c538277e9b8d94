"""Convolutions along time, which store no length."""

from converters import layers, specs
from converters.graph import Tensor, ops
from converters.quantize import ConstantPool
from converters.specs.sound import Conv1d


def convolved(store: ConstantPool, spec: Conv1d, x: Tensor) -> Tensor:
    """In float, on [1, T, channels] or, to spare a chain of them the reshaping, on [1, T, 1, channels]."""
    outputs, taps, inputs = spec.weight.shape
    if len(x.shape) == 3:
        return ops.reshape(convolved(store, spec, ops.reshape(x, [1, -1, 1, inputs])), [1, -1, outputs])
    x = ops.pad(x, {1: spec.padding}) if any(spec.padding) else x
    weight = store.exact(spec.weight.reshaped(outputs, taps, 1, inputs))
    return ops.convolve(x, weight, store.exact(spec.bias), (spec.stride, 1), spec.dilation)


def multiplied(store: ConstantPool, spec: Conv1d, x: Tensor) -> Tensor:
    """A causal filter on [1, T, channels] as a linear layer on each row and those before it, so that it can be int8."""
    outputs, taps, inputs = spec.weight.shape
    assert (spec.padding, spec.stride, spec.dilation) == ((taps - 1, 0), 1, 1)
    earlier = [ops.drop_last(ops.pad(x, {1: (delay, 0)}), 1, delay) for delay in range(taps - 1, 0, -1)]
    linear = specs.Linear(spec.weight.reshaped(outputs, taps * inputs), spec.bias)
    return layers.linear(store, linear, ops.concat([*earlier, x], 2))
