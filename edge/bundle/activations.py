"""How much memory a graph's intermediate tensors take, from the shapes that it stores."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge.bundle.schema import TYPE_BITS, schema
from edge.bundle.sizes import element_counts
from edge.bundle.tables import Tables, firsts

_ITEM_BYTES = TYPE_BITS / 8


class Growth(NamedTuple):
    """How much larger a runtime makes a decoder's tensors than they are stored."""

    placeholder: int = 1  # an axis that this divides stands for the context
    context: int = 1
    scores: float = 1  # the factor for attention's scores, if they are declared dynamic in both tokens and context


class Workload(NamedTuple):
    """What it takes to run a graph."""

    ops: int
    activations: int  # the most bytes of intermediate tensors that any signature needs at once
    inputs: int  # the bytes of the signature that has the most, which in a decoder are mostly its KV cache


def read_workload(data: memoryview, growth: Growth) -> Workload:
    """Raises Flaw, or another of `FLATBUFFER_ERRORS`, if the TFLite model is damaged."""
    model = Tables.root(data)
    graphs = model.children(2)
    activations = 0
    inputs = 0
    with np.errstate(over="ignore", invalid="ignore"):
        for index in np.unique(model.children(7).scalars(4, "<u4")):
            graph = graphs.select(np.array([index]))
            sizes = _tensor_bytes(graph.children(0), growth)
            input_tensors, _ = graph.numbers(1)
            activations = max(activations, _most_live_bytes(graph, sizes))
            inputs = max(inputs, int(sizes[input_tensors].sum()))
    return Workload(int(graphs.lengths(3, 4).sum()), activations, inputs)


def branch_result_bytes(data: memoryview, more_rows: int) -> int:
    """The bytes that LiteRT may hold for the results of branches, each for its largest call with `more_rows` added.

    It allocates every branch's result in advance, and frees that only when the branch has run.
    """
    graphs = Tables.root(data).children(2)
    ops = graphs.children(3)
    calls = ops.select(np.flatnonzero(ops.scalars(3, "u1") == schema.BuiltinOptions.IfOptions))
    outputs, owners = calls.numbers(2)
    first_tensors = firsts(graphs.lengths(0, 4))
    results = graphs.children(0).select(first_tensors[calls.parents[owners]] + outputs)
    axes, _ = results.numbers(0)
    row_lengths = axes[np.cumsum(results.lengths(0, 4)) - 1]
    sizes = (element_counts(results) + more_rows * row_lengths) * _ITEM_BYTES[results.scalars(1, "u1")]

    branches = calls.child(4).scalars(0, "<i4")
    largest = np.zeros(len(graphs))
    np.maximum.at(largest, branches[owners], sizes)
    return int(largest.sum())


def _tensor_bytes(tensors: Tables, growth: Growth) -> NDArray[np.float64]:
    sizes: NDArray[np.float64] = element_counts(tensors) * _ITEM_BYTES[tensors.scalars(1, "u1")]
    axes, owners = tensors.numbers(0)
    has_placeholder = np.unique(owners[axes % growth.placeholder == 0])
    sizes[has_placeholder] *= growth.context / growth.placeholder
    declared_axes, owners = tensors.numbers(7)
    indices, dynamic_axes = np.unique(owners[declared_axes < 0], return_counts=True)
    sizes[indices[dynamic_axes > 1]] *= growth.scores
    return sizes


def _most_live_bytes(graph: Tables, tensor_bytes: NDArray[np.float64]) -> int:
    """A tensor is live from the op that writes it to the last that reads it. The graph's results are the caller's."""
    results, _ = graph.numbers(2)
    sizes = tensor_bytes.copy()
    sizes[results] = 0

    ops = graph.children(3)
    written, writers = ops.numbers(2)
    read, readers = ops.numbers(1)
    last_readers = np.zeros(len(sizes), np.int64)
    np.maximum.at(last_readers, read[read >= 0], readers[read >= 0])  # an optional input that is absent is -1
    freed_at = np.maximum(last_readers[written], writers) + 1
    changes = np.zeros(len(ops) + 1)
    np.add.at(changes, writers, sizes[written])
    np.add.at(changes, freed_at, -sizes[written])
    return int(changes.cumsum().max())
