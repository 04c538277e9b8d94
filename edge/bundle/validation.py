"""Checks a graph's offsets, indices and sizes, on which native code relies. Each check covers all tables at once.

For an op's operands, only their number is checked. The runtime checks the rest as it compiles. Fields are given by
their numbers in TFLite's schema, counted from 0.
"""

from typing import Any

import numpy as np

from edge.bundle.container import Bundle, Section
from edge.bundle.external import external_ids
from edge.bundle.schema import OP_NAMES, TYPE_BITS, TYPE_NAMES
from edge.bundle.sizes import buffer_sizes, element_counts
from edge.bundle.tables import Flaw, Numbers, Tables, firsts, require
from edge.bundle.tflite import BLOCKWISE

_MOST_AXES = 8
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


def verify_graph(bundle: Bundle, section: Section) -> None:
    """Raise BundleError for a graph that could make native code read outside its memory."""
    try:
        data = bundle.view(section)
        model = Tables.root(data)
        graphs = model.children(2)
        require(len(graphs), "it has no graph")
        _verify_tensors(graphs, buffer_sizes(model, len(data)))
        _verify_wiring(model, graphs)
    except Flaw as flaw:
        raise bundle.damaged(f"{section.label} section", str(flaw)) from None


def _verify_tensors(graphs: Tables, stored_sizes: Numbers) -> None:
    tensors = graphs.children(0)
    tensors.lengths(3, 1)  # checks the bounds of the names
    sizes, _ = tensors.numbers(0)
    ranks = tensors.lengths(0, 4)
    declared = tensors.lengths(7, 4)
    require(sizes >= 0, "a tensor has a negative size")
    require((ranks <= _MOST_AXES) & ((declared == 0) | (declared == ranks)), "a tensor has the wrong number of axes")
    elements = element_counts(tensors)

    types = tensors.scalars(1, "u1")
    buffers = tensors.scalars(2, "<u4")
    require(np.isin(types, list(TYPE_NAMES)), "a tensor has an unknown type")
    require(buffers < len(stored_sizes), "a tensor's buffer does not exist")
    require(external_ids(tensors) == 0, "a tensor's external buffer does not exist")  # a view has resolved the others
    stored = stored_sizes[buffers]
    stored[tensors.child(6).parents] = 0  # a sparse tensor holds only some of its values
    require(
        (stored == 0) | (8 * stored >= elements * TYPE_BITS[types]), "a weight has fewer bytes than its shape needs"
    )

    scaling = tensors.child(4)
    scales = scaling.lengths(2, 4)
    axes = scaling.scalars(6, "<i4")
    scaled = scaling.parents
    several = scales > 1
    scaling.lengths(3, 8)  # checks the bounds of the zero points
    require(~several | ((axes >= 0) & (axes < ranks[scaled])), "a weight's scales lie along an axis that it lacks")
    require(scales[several] == sizes[(firsts(ranks)[scaled] + axes)[several]], "a weight has too few or many scales")
    _verify_blocks(graphs, tensors, scaling, elements, stored)


def _verify_blocks(graphs: Tables, tensors: Tables, scaling: Tables, elements: Any, stored: Numbers) -> None:
    """Check that each weight with blockwise scales has a tensor of scales, and that this is large enough."""
    details = scaling.child(5)
    counts = graphs.lengths(0, 4)
    blockwise = scaling.scalars(4, "u1")[details.parents] == BLOCKWISE
    weights = scaling.parents[details.parents][blockwise]
    tables = details.scalars(0, "<i4")[blockwise]
    size = details.scalars(2, "<i4")[blockwise]
    graph = tensors.parents[weights]
    require((tables >= 0) & (tables < counts[graph]) & (size > 0), "a weight's block scales do not exist")
    require(stored[firsts(counts)[graph] + tables] * size >= 2 * elements[weights], "a weight has too few scales")


def _verify_wiring(model: Tables, graphs: Tables) -> None:
    """Check that the subgraphs, the ops and the signatures refer only to things that exist."""
    counts = graphs.lengths(0, 4)
    ops = graphs.children(3)
    signatures = model.children(7)

    def require_tensors(indices: Numbers, graph: Numbers, least: int = 0) -> None:
        require((indices >= least) & (indices < counts[graph]), "it names a tensor that does not exist")

    for side in (1, 2):  # inputs and outputs
        require_tensors(*graphs.numbers(side))
    require(ops.scalars(0, "<u4") < len(model.children(1)), "an op's code does not exist")
    for field, least in ((1, -1), (2, 0), (8, 0)):  # inputs, of which some are optional; outputs; intermediates
        indices, owners = ops.numbers(field)
        require_tensors(indices, ops.parents[owners], least)
    _verify_operands(model.children(1), ops)
    ops.child(4)  # checks the bounds of the built-in options
    ops.lengths(5, 1)  # and of the custom ones

    entered = signatures.scalars(4, "<u4")
    require(entered < len(graphs), "a signature's graph does not exist")
    for side in (0, 1):  # inputs and outputs
        entries = signatures.children(side)
        require(entries.lengths(0, 1) > 0, "a signature has a tensor with no name")
        require_tensors(entries.scalars(1, "<u4"), entered[entries.parents])


def _verify_operands(codes: Tables, ops: Tables) -> None:
    kinds = np.maximum(codes.scalars(0, "i1"), codes.scalars(3, "<i4")).tolist()
    least_by_code = np.array([_LEAST_INPUTS.get(OP_NAMES.get(kind, ""), 0) for kind in kinds], np.int64)
    least = least_by_code[ops.scalars(0, "<u4")]
    counts = ops.lengths(1, 4)
    inputs, owners = ops.numbers(1)
    places = np.arange(len(inputs)) - firsts(counts)[owners]
    require((counts >= least) & ((ops.lengths(2, 4) > 0) | (least == 0)), "an op has too few operands")
    require((inputs >= 0) | (places >= least[owners]), "an op lacks an input that is not optional")
