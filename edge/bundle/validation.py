"""Checks a graph's offsets, indices and sizes, on which native code relies. Each check covers all tables at once.

For an op's operands, only their number is checked. The runtime checks the rest as it compiles. Fields are given by
their numbers in TFLite's schema, counted from 0.
"""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.bundle.container import Bundle, Section
from edge.bundle.tflite import BLOCKWISE, OP_NAMES, TYPE_NAMES, schema

Numbers = NDArray[np.int64]

_MOST_ENTRIES = 1 << 24  # of one kind, as tables that share a vector could name any number
_MOST_AXES = 8
_BITS = np.array([int(re.findall(r"\d+|$", TYPE_NAMES.get(code, ""))[0] or 0) for code in range(256)])
_BITS[schema.TensorType.BOOL] = 8
# The least inputs of common ops. XNNPACK's delegate may read them before any kernel has counted them.
_OPERANDS = {
    1: "ABS CAST CONCATENATION COS DEQUANTIZE ELU EXP GELU LEAKY_RELU LOG LOGISTIC NEG QUANTIZE RELU RESHAPE RSQRT SIN "
    "SOFTMAX SQRT SQUARE TANH",
    2: "ADD BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D DIV EMBEDDING_LOOKUP EXPAND_DIMS FULLY_CONNECTED GATHER MAXIMUM "
    "MEAN MINIMUM MUL PAD POW PRELU REDUCE_MAX REDUCE_MIN RESIZE_BILINEAR SPLIT SQUARED_DIFFERENCE SUB SUM TRANSPOSE",
    3: "DYNAMIC_UPDATE_SLICE SELECT SELECT_V2 SLICE TRANSPOSE_CONV",
    4: "STRIDED_SLICE",
}
_LEAST_INPUTS = {name: count for count, listed in _OPERANDS.items() for name in listed.split()}


class _Flaw(Exception):
    """Says what is wrong with the graph."""


def _require(conditions: Any, flaw: str) -> None:
    if not np.all(conditions):
        raise _Flaw(flaw)


class _Tables:
    """Many flatbuffer tables of one kind, read as arrays. `parents` has the index of the table that holds each."""

    def __init__(self, data: memoryview, positions: Numbers, parents: Numbers) -> None:
        self._data = data
        self._positions = positions
        self.parents = parents
        self._layouts = positions - self._read("<i4", positions)
        self._layout_sizes = self._read("<u2", self._layouts)

    def __len__(self) -> int:
        return len(self._positions)

    def scalars(self, field: int, dtype: str) -> Numbers:
        """Each table's value of a scalar field, or 0 where it is absent."""
        at = self._field(field)
        return self._read(dtype, at) * (at > 0)

    def lengths(self, field: int, item_size: int) -> Numbers:
        """The length of each table's vector. This also checks that the vectors lie inside the data."""
        return self._vectors(field, item_size)[1]

    def numbers(self, field: int) -> tuple[Numbers, Numbers]:
        """The entries of every table's vector of int32, and for each its table's index."""
        places, parents = self._entries(field)
        return self._read("<i4", places), parents

    def child(self, field: int) -> "_Tables":
        """The table that a field refers to, for each table that has the field."""
        at = self._field(field)
        present = at.nonzero()[0]
        return _Tables(self._data, at[present] + self._read("<u4", at[present]), present)

    def children(self, field: int) -> "_Tables":
        """The entries of every table's vector of tables."""
        places, parents = self._entries(field)
        return _Tables(self._data, places + self._read("<u4", places), parents)

    def _read(self, dtype: str, at: Numbers) -> Numbers:
        starts = len(self._data) - np.dtype(dtype).itemsize + 1
        _require((at >= 0) & (at < starts), "an offset points outside it")
        return np.ndarray((starts,), dtype, self._data, strides=(1,))[at].astype(np.int64)

    def _field(self, field: int) -> Numbers:
        """Where each table has this field, or 0 where it is absent."""
        listed = self._layout_sizes > 4 + 2 * field
        offsets = self._read("<u2", (self._layouts + 4 + 2 * field) * listed) * listed
        return (self._positions + offsets) * (offsets > 0)

    def _vectors(self, field: int, item_size: int) -> tuple[Numbers, Numbers]:
        """Where each table's vector starts, and its length."""
        at = self._field(field)
        present = at > 0
        heads = (at + self._read("<u4", at)) * present
        counts = self._read("<u4", heads) * present
        _require(heads + 4 + counts * item_size <= len(self._data), "a list runs past its end")
        return heads + 4, counts

    def _entries(self, field: int) -> tuple[Numbers, Numbers]:
        """Where each 4-byte entry of the vectors lies, and the index of its table."""
        starts, counts = self._vectors(field, 4)
        _require(counts.sum() <= _MOST_ENTRIES, "its lists are too long")
        parents = np.repeat(np.arange(len(self)), counts.astype(np.intp))  # a 32-bit NumPy refuses int64 here
        return starts[parents] + 4 * (np.arange(len(parents)) - _firsts(counts)[parents]), parents


def _firsts(counts: Numbers) -> Numbers:
    """Where each group starts, if groups of these sizes lie end to end."""
    return np.asarray(counts.cumsum() - counts)


def verify_graph(bundle: Bundle, section: Section) -> None:
    """Raise BundleError for a graph that could make native code read outside its memory."""
    try:
        data = bundle.view(section)
        _require(len(data) >= 8, "it is empty")
        model = _Tables(data, np.array([int.from_bytes(data[:4], "little")]), np.zeros(1, np.int64))
        graphs = model.children(2)
        _require(len(graphs), "it has no graph")
        _verify_tensors(graphs, _buffer_sizes(model.children(4), len(data)))
        _verify_wiring(model, graphs)
    except _Flaw as flaw:
        raise bundle.damaged(f"{section.label} section", str(flaw)) from None


def _buffer_sizes(buffers: _Tables, end: int) -> Numbers:
    inline = buffers.lengths(0, 1)
    offsets = buffers.scalars(1, "<i8")
    sizes = buffers.scalars(2, "<i8")
    _require((offsets >= 0) & (sizes >= 0) & (sizes <= end - offsets), "its weights run past its end")
    return np.where(offsets > 1, sizes, inline)


def _verify_tensors(graphs: _Tables, buffer_sizes: Numbers) -> None:
    tensors = graphs.children(0)
    tensors.lengths(3, 1)  # checks the bounds of the names
    sizes, owners = tensors.numbers(0)
    ranks = tensors.lengths(0, 4)
    declared = tensors.lengths(7, 4)
    _require(sizes >= 0, "a tensor has a negative size")
    _require((ranks <= _MOST_AXES) & ((declared == 0) | (declared == ranks)), "a tensor has the wrong number of axes")
    elements = np.ones(len(tensors))
    np.multiply.at(elements, owners, sizes.astype(float))

    types = tensors.scalars(1, "u1")
    buffers = tensors.scalars(2, "<u4")
    _require(np.isin(types, list(TYPE_NAMES)), "a tensor has an unknown type")
    _require(buffers < len(buffer_sizes), "a tensor's buffer does not exist")
    stored = buffer_sizes[buffers]
    stored[tensors.child(6).parents] = 0  # a sparse tensor holds only some of its values
    _require((stored == 0) | (8 * stored >= elements * _BITS[types]), "a weight has fewer bytes than its shape needs")

    scaling = tensors.child(4)
    scales = scaling.lengths(2, 4)
    axes = scaling.scalars(6, "<i4")
    scaled = scaling.parents
    several = scales > 1
    scaling.lengths(3, 8)  # checks the bounds of the zero points
    _require(~several | ((axes >= 0) & (axes < ranks[scaled])), "a weight's scales lie along an axis that it lacks")
    _require(scales[several] == sizes[(_firsts(ranks)[scaled] + axes)[several]], "a weight has too few or many scales")
    _verify_blocks(graphs, tensors, scaling, elements, stored)


def _verify_blocks(graphs: _Tables, tensors: _Tables, scaling: _Tables, elements: Any, stored: Numbers) -> None:
    """Check that each weight with blockwise scales has a tensor of scales, and that this is large enough."""
    details = scaling.child(5)
    counts = graphs.lengths(0, 4)
    blockwise = scaling.scalars(4, "u1")[details.parents] == BLOCKWISE
    weights = scaling.parents[details.parents][blockwise]
    tables = details.scalars(0, "<i4")[blockwise]
    size = details.scalars(2, "<i4")[blockwise]
    graph = tensors.parents[weights]
    _require((tables >= 0) & (tables < counts[graph]) & (size > 0), "a weight's block scales do not exist")
    _require(stored[_firsts(counts)[graph] + tables] * size >= 2 * elements[weights], "a weight has too few scales")


def _verify_wiring(model: _Tables, graphs: _Tables) -> None:
    """Check that the subgraphs, the ops and the signatures refer only to things that exist."""
    counts = graphs.lengths(0, 4)
    ops = graphs.children(3)
    signatures = model.children(7)

    def require_tensors(indices: Numbers, graph: Numbers, least: int = 0) -> None:
        _require((indices >= least) & (indices < counts[graph]), "it names a tensor that does not exist")

    for side in (1, 2):  # inputs and outputs
        require_tensors(*graphs.numbers(side))
    _require(ops.scalars(0, "<u4") < len(model.children(1)), "an op's code does not exist")
    for field, least in ((1, -1), (2, 0), (8, 0)):  # inputs, of which some are optional; outputs; intermediates
        indices, owners = ops.numbers(field)
        require_tensors(indices, ops.parents[owners], least)
    _verify_operands(model.children(1), ops)
    ops.child(4)  # checks the bounds of the built-in options
    ops.lengths(5, 1)  # and of the custom ones

    entered = signatures.scalars(4, "<u4")
    _require(entered < len(graphs), "a signature's graph does not exist")
    for side in (0, 1):  # inputs and outputs
        entries = signatures.children(side)
        _require(entries.lengths(0, 1) > 0, "a signature has a tensor with no name")
        require_tensors(entries.scalars(1, "<u4"), entered[entries.parents])


def _verify_operands(codes: _Tables, ops: _Tables) -> None:
    kinds = np.maximum(codes.scalars(0, "i1"), codes.scalars(3, "<i4")).tolist()
    least_by_code = np.array([_LEAST_INPUTS.get(OP_NAMES.get(kind, ""), 0) for kind in kinds], np.int64)
    least = least_by_code[ops.scalars(0, "<u4")]
    counts = ops.lengths(1, 4)
    inputs, owners = ops.numbers(1)
    places = np.arange(len(inputs)) - _firsts(counts)[owners]
    _require((counts >= least) & ((ops.lengths(2, 4) > 0) | (least == 0)), "an op has too few operands")
    _require((inputs >= 0) | (places >= least[owners]), "an op lacks an input that is not optional")
