"""The ops and the weights of a TFLite section. Only the flatbuffer's tables are read, never a weight's values."""

import functools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from edge.bundle.container import Bundle, Kind, Section
from edge.bundle.signatures import describe, read_signatures
from edge.bundle.tflite import (
    OP_NAMES,
    block_size,
    branch_indices,
    composite_options,
    each,
    op_codes,
    reading,
    stored_size,
)

_BITS = {"int2": 2, "int4": 4, "uint4": 4, "int8": 8, "uint8": 8, "int16": 16, "float16": 16, "bfloat16": 16}
_COMPOSITE = "STABLEHLO_COMPOSITE"
# The index of the weights among each op's inputs.
_LOOKUPS = {"EMBEDDING_LOOKUP": 1, "GATHER": 0}
_PRODUCTS = dict.fromkeys(("FULLY_CONNECTED", "BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"), 1)
_WEIGHT_INPUTS = {**_LOOKUPS, **_PRODUCTS, "DEQUANTIZE": 0}


class StoredMatrix(NamedTuple):
    """The type and the size of one weight tensor."""

    dtype: str
    bytes: int  # as a runtime holds it, with its scales


@dataclass
class Contents:
    """What one graph holds. Weights are keyed by their buffer, so one that several signatures share counts once."""

    multiplied: dict[int, StoredMatrix] = field(default_factory=dict)
    looked_up: dict[int, StoredMatrix] = field(default_factory=dict)
    in_branches: set[int] = field(default_factory=set)  # the weights that only an IF reaches, as those of experts
    ops: set[tuple[str, ...]] = field(default_factory=set)  # each op's name, after those of the composites around it


def read_contents(bundle: Bundle) -> dict[str, Contents]:
    """Read the contents of each graph, by its section's name."""
    return {section.name: _read_graph(bundle, section) for section in bundle.sections if section.kind == Kind.GRAPH}


def quantization(graphs: Mapping[str, Contents], chosen: Collection[str]) -> str:
    """The narrowest type of weight in the `chosen` graphs, or "none" for float32."""
    present = [graphs[name] for name in chosen if name in graphs]
    types = {matrix.dtype for graph in present for matrix in (*graph.multiplied.values(), *graph.looked_up.values())}
    return min(sorted(types & _BITS.keys()), key=_BITS.__getitem__, default="none")


def _read_graph(bundle: Bundle, section: Section) -> Contents:
    signatures = read_signatures(bundle, section)
    contents = Contents()
    with reading(bundle, section) as model:
        codes = [OP_NAMES.get(code, f"op {code}") for code in op_codes(model)]

        @functools.cache
        def visit(index: int) -> set[tuple[str, ...]]:
            return set(_ops(model.Subgraphs(index)))

        branches: set[int] = set()

        def _ops(graph: Any) -> Iterator[tuple[str, ...]]:
            for op in each(graph, "Operators"):
                name = codes[op.OpcodeIndex()]
                if name == _COMPOSITE:
                    options = composite_options(op)
                    for path in visit(options.DecompositionSubgraphIndex()):
                        yield (options.Name().decode(), *path)
                    continue
                if name == "IF":
                    branches.update(branch_indices(op))
                if name in _WEIGHT_INPUTS:
                    _record_weight(contents, model, name, graph.Tensors(op.Inputs(_WEIGHT_INPUTS[name])))
                yield (name,)

        for signature in signatures.values():
            contents.ops |= visit(model.SignatureDefs(signature.index).SubgraphIndex())

        always_read = set(contents.multiplied)
        visited: set[int] = set()
        while pending := branches - visited:  # a branch may have branches of its own
            visited |= pending
            for index in pending:
                visit(index)
        contents.in_branches = contents.multiplied.keys() - always_read
    return contents


def _record_weight(contents: Contents, model: Any, op: str, tensor: Any) -> None:
    found = contents.looked_up if op in _LOOKUPS else contents.multiplied
    index = tensor.Buffer()
    if index in found:
        return
    stored = stored_size(model.Buffers(index))
    if not stored:
        return
    shape, dtype = describe(tensor)
    count = math.prod(shape)
    # A runtime expands a constant that goes through DEQUANTIZE to float32 as it loads.
    found[index] = StoredMatrix(dtype, 4 * count if op == "DEQUANTIZE" else stored + _scale_bytes(tensor, count))


def _scale_bytes(tensor: Any, count: int) -> int:
    parameters = tensor.Quantization()
    if parameters is None:
        return 0
    block = block_size(parameters)
    return 2 * count // block if block else 4 * int(parameters.ScaleLength())
