"""Whether the bundle's rotary frequencies are the source's.

Wrong ones can move a real model's logits less than 4-bit weights do. But they are never rounded, so they can be read
from the graph and compared directly.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from converters.check.report import Agreement
from converters.families import FAMILIES
from converters.layers import fp16
from converters.sources.checkpoint import Checkpoint
from edge.bundle import names
from edge.bundle.container import Bundle, Kind
from edge.bundle.signatures import read_signatures
from edge.errors import CheckpointError

_OPS = schema.BuiltinOperator
_DERIVING = (_OPS.POW, _OPS.EXP, _OPS.DIV)  # with these, a graph works its frequencies out and does not store them
_ROUNDING = 1e-4  # relative; converters raise the base to its powers in float32 or in float64


def compare_rotary(bundle: Bundle, checkpoint: Checkpoint, context: int) -> Agreement:
    stored = np.abs(_bundle_frequencies(bundle))
    expected = _source_frequencies(checkpoint, context)
    if not len(stored) or not expected:
        return Agreement(None)
    for frequency in expected:
        nearest = stored[np.abs(stored - frequency).argmin()]
        if not abs(nearest - frequency) <= _ROUNDING * frequency:
            return Agreement(False, f"the source has {frequency:.6g}, and the bundle's nearest is {nearest:.6g}")
    return Agreement(True)


def _source_frequencies(checkpoint: Checkpoint, context: int) -> list[float]:
    """The source's frequencies, highest first. There are none for a model that edge-lm cannot convert."""
    try:
        family = checkpoint.config.choice("model_type", FAMILIES)
        decoder = FAMILIES[family](checkpoint).decoder
    except CheckpointError:
        return []
    rotaries = {attention.rotary for attention in decoder.attentions.values() if attention.rotary}
    frequencies = {value for rotary in rotaries for value in rotary.frequencies}
    if decoder.rotary_switch(context):
        frequencies |= {value for rotary in rotaries for value in rotary.long_frequencies}
    return sorted(frequencies - {0}, reverse=True)


def _bundle_frequencies(bundle: Bundle) -> list[float]:
    """The bundle's frequencies: the constant vectors that lead into a cosine. The bundle is known to load."""
    section = bundle.require(Kind.GRAPH, names.DECODER)
    data = bundle.view(section)
    decode = read_signatures(bundle, section)[names.DECODE]
    model = schema.Model.GetRootAs(data)
    graph = model.Subgraphs(model.SignatureDefs(decode.index).SubgraphIndex())
    producers = {}  # for each tensor, the code and the inputs of the op that produces it
    for op in map(graph.Operators, range(graph.OperatorsLength())):
        code = model.OperatorCodes(op.OpcodeIndex())
        inputs = [index for index in map(op.Inputs, range(op.InputsLength())) if index >= 0]
        producers[op.Outputs(0)] = max(code.BuiltinCode(), code.DeprecatedBuiltinCode()), inputs

    waiting = [tensor for tensor, (code, _) in producers.items() if code == _OPS.COS]
    seen = set()
    if not waiting:
        tables = {inputs[0] for code, inputs in producers.values() if code == _OPS.GATHER}
        return _table_frequencies(_constant_values(model, data, graph.Tensors(table)) for table in tables)
    while waiting:
        tensor = waiting.pop()
        if tensor in seen:
            continue
        seen.add(tensor)
        if tensor in producers:
            _, inputs = producers[tensor]
            waiting += inputs
    if any(producers[tensor][0] in _DERIVING for tensor in seen & producers.keys()):
        return []
    constants = (_constant_values(model, data, graph.Tensors(tensor)) for tensor in seen - producers.keys())
    return [float(value) for values in constants for value in values.flat]


def _table_frequencies(tables: Iterable[NDArray[np.float32]]) -> list[float]:
    """The frequencies in edge-lm's own graphs, which look sines up by position: row 1 holds their sines."""
    sines = (table[1] for table in tables if table.ndim == 2 and len(table) == fp16.FINE and not table[0].any())
    return [value for row in sines for value in np.arcsin(row.clip(-1, 1)).tolist()]


def _constant_values(model: Any, data: memoryview, tensor: Any) -> NDArray[np.float32]:
    """The values of a float constant. The result is empty for a scalar, and for any other kind of tensor."""
    buffer = model.Buffers(tensor.Buffer())
    raw = buffer.DataAsNumpy() if buffer.DataLength() else data[buffer.Offset() : buffer.Offset() + buffer.Size()]
    if tensor.Type() != schema.TensorType.FLOAT32 or len(raw) <= 4:
        return np.zeros(0, np.float32)
    return np.frombuffer(raw, "<f4").reshape(tensor.ShapeAsNumpy())
