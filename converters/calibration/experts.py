"""Rounds each expert of a mixture by the tokens that choose it."""

from collections.abc import Iterator

from converters import quantize, specs
from converters.calibration.blocks import compile_function
from converters.calibration.gptq import Moments, Rounded, round_together
from converters.graph import ops, placeholder
from converters.layers.experts import route
from converters.layers.mlp import inner_entries
from converters.weights import BLOCK, Floats, Weight


def round_experts(spec: specs.Experts, rows: Floats, encoding: quantize.Int4) -> Iterator[tuple[Weight, Rounded]]:
    """Round the experts one at a time, given the layer's inputs as [T, D]. One that no token chooses is passed over."""
    x = placeholder([1, *rows.shape])
    routing = route(quantize.ConstantPool.in_float(), spec.router, x)
    chosen = compile_function(x, ops.total(routing.one_hot, 1))(rows[None])  # [T, 1, E]
    for index, expert in enumerate(spec.experts):
        own_rows = rows[chosen[:, 0, index] > 0]
        if len(own_rows):
            yield from _round_expert(expert, own_rows, encoding)


def _round_expert(expert: specs.Mlp, rows: Floats, encoding: quantize.Int4) -> Iterator[tuple[Weight, Rounded]]:
    x = placeholder([1, *rows.shape])
    inner = compile_function(x, inner_entries(quantize.ConstantPool.in_float(), expert, x))(rows[None])[0]
    gate_and_up = [layer.weight for layer in (expert.gate, expert.up) if layer]
    for weights, inputs in ((gate_and_up, rows), ([expert.down.weight], inner)):
        width = inputs.shape[1]
        if width % BLOCK == 0:
            moments = Moments(width)
            moments.add(inputs)
            yield from round_together(weights, moments, encoding)
