"""Reads the layers of a model that has no settings: convolutions along time, and whatever only its weights measure."""

import itertools

import numpy as np

from converters import specs
from converters.families.module import Module
from converters.specs.sound import Conv1d
from converters.weights import Floats, Weight

# A weight-normalised layer's lengths and directions, as newer and older versions of torch save them.
_NORMALISED = [("parametrizations.weight.original0", "parametrizations.weight.original1"), ("weight_g", "weight_v")]


def children(module: Module) -> list[Module]:
    """The members of a list of modules. The first always counts, so that its absence is reported."""
    return [module / 0, *itertools.takewhile(Module.exists, (module / index for index in itertools.count(1)))]


def sized_linear(module: Module, inputs: int) -> specs.Linear:
    return module.linear(module.shape(2)[0], inputs, bias=True)


def bias_width(module: Module) -> int:
    return module.shape(1, "bias")[0]


def _kernel(module: Module, *shape: int) -> Weight:
    stored = module.checkpoint.names()
    if not (pair := next((pair for pair in _NORMALISED if f"{module.path}.{pair[0]}" in stored), None)):
        return module.weight(*shape)
    lengths, directions = module.weight(shape[0], 1, 1, name=pair[0]), module.weight(*shape, name=pair[1])

    def rows(start: int, stop: int) -> Floats:
        found = directions.rows(start, stop)
        norms = np.sqrt(np.square(found).sum((1, 2), keepdims=True))
        return np.asarray(found / np.maximum(norms, np.finfo(np.float32).tiny) * lengths.rows(start, stop), np.float32)

    return Weight(f"{module.path}.weight", shape, rows)


def read_filter(
    module: Module, outputs: int, inputs: int, taps: int, padding: tuple[int, int], stride: int = 1, dilation: int = 1
) -> Conv1d:
    weight = _kernel(module, outputs, inputs, taps).transposed(0, 2, 1)
    return Conv1d(weight, module.weight(outputs, name="bias"), padding, stride, dilation)


def causal_filter(module: Module, outputs: int, inputs: int, taps: int) -> Conv1d:
    return read_filter(module, outputs, inputs, taps, (taps - 1, 0))


def centered_filter(module: Module, outputs: int, inputs: int, taps: int, dilation: int = 1) -> Conv1d:
    reach = taps // 2 * dilation
    return read_filter(module, outputs, inputs, taps, (reach, reach), dilation=dilation)


def upsampling_filter(module: Module, outputs: int, inputs: int, taps: int, rate: int) -> Conv1d:
    """A transposed convolution as a plain one, which gives the `rate` rows that each row becomes side by side."""
    kernel, bias = _kernel(module, inputs, outputs, taps), module.weight(outputs, name="bias")
    trimmed = (taps - rate) // 2
    reach = -(-trimmed // rate)
    span, spare = 2 * reach + 1, reach * rate - trimmed

    def phases() -> Floats:
        whole = np.pad(kernel.read(), [(0, 0), (0, 0), (spare, spare)]).reshape(inputs, outputs, span, rate)
        return whole[:, :, ::-1].transpose(3, 1, 2, 0)

    return Conv1d(
        Weight.computed(kernel.name, (rate * outputs, span, inputs), phases),
        Weight.computed(bias.name, (rate * outputs,), lambda: np.tile(bias.read(), rate)),
        (reach, reach),
    )
