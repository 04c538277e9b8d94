"""Convolutions over a picture or a spectrogram, and along time. None stores the length of its input."""

import numpy as np

from converters import specs
from converters.graph import Tensor, constant, ops
from converters.layers.linear import linear
from converters.quantize import ConstantPool
from converters.specs.sound import Conv1d


def conv2d(pool: ConstantPool, spec: specs.Convolution, x: Tensor) -> Tensor:
    """Convolve [count, height, width, channels]. It is always in float: these are a model's first layers, and small."""
    if any(spec.padding) or any(spec.end_padding):
        amounts = zip(spec.padding, spec.end_padding, strict=True)
        x = ops.pad(x, {axis: (both, both + end) for axis, (both, end) in enumerate(amounts, 1)})
    bias = pool.exact(spec.bias) if spec.bias else constant(np.zeros(spec.weight.shape[0]))
    return ops.convolve(x, pool.exact(spec.weight), bias, spec.stride)


def conv1d(pool: ConstantPool, spec: Conv1d, x: Tensor) -> Tensor:
    """Convolve [1, T, channels] in float. It also takes [1, T, 1, channels], which spares a chain the reshaping."""
    outputs, taps, inputs = spec.weight.shape
    if len(x.shape) == 3:
        column = ops.reshape(x, [1, -1, 1, inputs])
        return ops.reshape(conv1d(pool, spec, column), [1, -1, outputs])
    if any(spec.padding):
        x = ops.pad(x, {1: spec.padding})
    weight = pool.exact(spec.weight.reshaped(outputs, taps, 1, inputs))
    return ops.convolve(x, weight, pool.exact(spec.bias), (spec.stride, 1), spec.dilation)


def conv1d_as_linear(pool: ConstantPool, spec: Conv1d, x: Tensor) -> Tensor:
    """Convolve [1, T, channels] causally, as a linear layer on each row and those before it, so that it can be int8."""
    outputs, taps, inputs = spec.weight.shape
    assert (spec.padding, spec.stride, spec.dilation) == ((taps - 1, 0), 1, 1)
    delayed = [ops.slice_of(ops.pad(x, {1: (delay, 0)}), 1, 0, -delay) for delay in range(taps - 1, 0, -1)]
    flat = specs.Linear(spec.weight.reshaped(outputs, taps * inputs), spec.bias)
    return linear(pool, flat, ops.concat([*delayed, x], 2))
