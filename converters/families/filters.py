"""Reads 1-D convolutions, and other layers whose sizes come from their weights, for a model that has no config."""

import itertools
import math

import numpy as np

from converters import specs
from converters.families.module import Module
from converters.specs.sound import Conv1d
from converters.weights import Floats, Weight

# A weight-normalised layer's lengths and directions, as newer and older versions of torch save them.
_NORMALISED = [("parametrizations.weight.original0", "parametrizations.weight.original1"), ("weight_g", "weight_v")]


def children(module: Module) -> list[Module]:
    """The members of a `ModuleList`. The first is always included, so that its absence is reported."""
    later = (module / index for index in itertools.count(1))
    return [module / 0, *itertools.takewhile(Module.exists, later)]


def sized_linear(module: Module, inputs: int) -> specs.Linear:
    """A linear layer with a bias, with as many outputs as its stored weight has."""
    return module.linear(module.shape(2)[0], inputs, bias=True)


def bias_width(module: Module) -> int:
    return module.shape(1, "bias")[0]


def _kernel(module: Module, *shape: int) -> Weight:
    """A convolution's kernel, with weight normalisation applied if it was saved with that."""
    pair = next((pair for pair in _NORMALISED if module.checkpoint.has(f"{module.path}.{pair[0]}")), None)
    if pair is None:
        return module.weight(*shape)
    lengths = module.weight(shape[0], 1, 1, name=pair[0])
    directions = module.weight(*shape, name=pair[1])

    def rows(start: int, stop: int) -> Floats:
        found = directions.rows(start, stop)
        norms = np.sqrt(np.square(found).sum((1, 2), keepdims=True))
        return np.asarray(found / np.maximum(norms, np.finfo(np.float32).tiny) * lengths.rows(start, stop), np.float32)

    return Weight(f"{module.path}.weight", shape, rows)


def read_filter(
    module: Module,
    outputs: int,
    inputs: int,
    kernel_size: int,
    padding: tuple[int, int],
    stride: int = 1,
    dilation: int = 1,
) -> Conv1d:
    weight = _kernel(module, outputs, inputs, kernel_size).transposed(0, 2, 1)
    return Conv1d(weight, module.weight(outputs, name="bias"), padding, stride, dilation)


def causal_filter(module: Module, outputs: int, inputs: int, kernel_size: int) -> Conv1d:
    """A convolution that is padded only on the left, so that it sees no later row."""
    return read_filter(module, outputs, inputs, kernel_size, (kernel_size - 1, 0))


def centered_filter(module: Module, outputs: int, inputs: int, kernel_size: int, dilation: int = 1) -> Conv1d:
    """A convolution that is padded equally on both sides, so that it keeps the length."""
    reach = kernel_size // 2 * dilation
    return read_filter(module, outputs, inputs, kernel_size, (reach, reach), dilation=dilation)


def upsampling_filter(module: Module, outputs: int, inputs: int, kernel_size: int, rate: int) -> Conv1d:
    """A transposed convolution, rewritten as a plain one whose output has each row's `rate` new rows side by side."""
    kernel = _kernel(module, inputs, outputs, kernel_size)
    bias = module.weight(outputs, name="bias")
    trimmed = (kernel_size - rate) // 2
    reach = math.ceil(trimmed / rate)
    span = 2 * reach + 1
    spare = reach * rate - trimmed

    def phases() -> Floats:
        whole = np.pad(kernel.read(), [(0, 0), (0, 0), (spare, spare)]).reshape(inputs, outputs, span, rate)
        return whole[:, :, ::-1].transpose(3, 1, 2, 0)

    return Conv1d(
        Weight.computed(kernel.name, (rate * outputs, span, inputs), phases),
        Weight.computed(bias.name, (rate * outputs,), lambda: np.tile(bias.read(), rate)),
        (reach, reach),
    )
