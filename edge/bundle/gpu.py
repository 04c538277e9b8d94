"""What a bundle asks of a GPU, and which of its ops a phone's GPU is known to reject.

LiteRT-LM hands a graph to its GPU delegate, ML Drift, whole. The delegate names the ops that it takes, in LiteRT's
ml_drift_delegate/tflite/support/support.cc, and refuses the rest. It can still refuse a listed op for its operands.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from edge.bundle import names
from edge.bundle.container import Bundle, Kind, Section
from edge.bundle.contents import Contents
from edge.bundle.tflite import OP_NAMES, block_size, composite_options, each, op_codes, reading, schema

ACTIVATIONS_KEY = "prefer_activation_type"
BACKENDS_KEY = "backend_constraint"
EDGE_LM_BACKEND = "edge-lm"  # no backend of LiteRT-LM's, so it refuses a graph that allows only this one
_LOOKUP = "EMBEDDING_LOOKUP"
_RELEVANT_BUILTINS = (_LOOKUP, "ADD", "SOFTMAX")
_HEADS_AXES = {"odml.sdpa_transposed": 1, "odml.scaled_dot_product_attention": 2}  # of the queries and the keys

# LiteRT-LM keeps embedders, adapters and end-of-media graphs on the CPU.
_GPU_GRAPHS = (names.DECODER, names.VISION_ENCODER, names.AUDIO_ENCODER, names.MTP_DRAFTER)
_ACCEPTED_BY_KIND = {
    "arithmetic": "ABS ADD ATAN2 CEIL COS DIV EXP FLOOR FLOOR_DIV FLOOR_MOD LOG MAXIMUM MINIMUM MUL NEG POW "
    "ROUND RSQRT SIGN SIN SQRT SQUARE SQUARED_DIFFERENCE SUB STABLEHLO_CBRT STABLEHLO_CLAMP STABLEHLO_REMAINDER",
    "activations": "ELU GELU HARD_SWISH LEAKY_RELU LOGISTIC PRELU RELU RELU6 RELU_N1_TO_1 SOFTMAX TANH",
    "logic": "BITWISE_XOR EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND LOGICAL_NOT LOGICAL_OR NOT_EQUAL "
    "RIGHT_SHIFT SELECT SELECT_V2 STABLEHLO_SHIFT_LEFT",
    "products": "BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV",
    "reductions": "ARG_MAX AVERAGE_POOL_2D CUMSUM MAX_POOL_2D MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN "
    "REDUCE_PROD SUM TOPK_V2",
    "types": "BITCAST CAST DEQUANTIZE QUANTIZE",
    "indexing": "DYNAMIC_UPDATE_SLICE EMBEDDING_LOOKUP GATHER ONE_HOT SLICE STRIDED_SLICE",
    "layout": "CONCATENATION DEPTH_TO_SPACE MIRROR_PAD PACK PAD PADV2 RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR "
    "REVERSE_V2 SPACE_TO_DEPTH SPLIT SPLIT_V STABLEHLO_BROADCAST_IN_DIM TILE TRANSPOSE UNPACK",
    # These have kernels of their own, so the ops of their fallbacks never reach the GPU.
    "composites": "odml.cache_update odml.group_norm odml.qkv_norm_rope odml.rms_norm odml.rope odml.runtime_bmm "
    "odml.scaled_dot_product_attention odml.sdpa_transposed odml.short_conv_step odml.swiglu",
    "whatever the app registers": "CUSTOM",
}
_ACCEPTED = frozenset(name for group in _ACCEPTED_BY_KIND.values() for name in group.split())


def rejected_ops(bundle: Bundle, graphs: Mapping[str, Contents]) -> dict[str, list[str]]:
    """The ops that the delegate does not list, by the name of each graph that would run on a GPU and has any."""
    rejected = {}
    for name in _GPU_GRAPHS:
        section = bundle.find(Kind.GRAPH, name)
        if section is None or not _allows_gpu(section):
            continue
        ops = {path[-1] for path in graphs[name].ops if _ACCEPTED.isdisjoint(path)}
        if ops:
            rejected[name] = sorted(ops)
    return rejected


def _allows_gpu(section: Section) -> bool:
    return "gpu" in allowed_backends(section)


def allowed_backends(section: Section) -> list[str]:
    """The backends that a graph's section names. One that names none allows the CPU and the GPU."""
    return section.items.get(BACKENDS_KEY, "").lower().replace(",", " ").split() or ["cpu", "gpu"]


def preferred_activations(section: Section) -> str:
    """The precision that a graph asks of a GPU: "fp16" or "fp32".

    One that does not say gets float32, as does a mix: a graph that was not written for float16 can be wrong in it.
    """
    preference = section.items.get(ACTIVATIONS_KEY, "")
    return "fp16" if preference.lower() in ("fp16", "float16") else "fp32"


class Needs(NamedTuple):
    """What a graph needs of the GPU delegate.

    This must be known before the graph is compiled, since the delegate crashes or errs silently where a need is unmet.
    """

    composites: bool
    shared_constants: bool  # it looks up a table that is quantised in blocks
    own_constants: bool  # it looks up a float table
    in_place: Mapping[str, bool]  # the caches that a kernel writes in an order of its own, and whether each holds keys
    grouped_attention: str | None  # a composite for attention in which query heads share keys
    added_mask: bool  # a mask is added to scores of which a kernel computes only the filled part

    @classmethod
    def of(cls, bundle: Bundle, section: Section) -> "Needs":
        with reading(bundle, section) as model:
            found = list(_find_relevant_ops(model))
            tables = [op.operand(1) for op in found if op.name == _LOOKUP]
            fused = [op for op in found if op.name in _HEADS_AXES]
            return cls(
                composites=any(op.name not in _RELEVANT_BUILTINS for op in found),
                shared_constants=any(table.Quantization() and block_size(table.Quantization()) for table in tables),
                own_constants=any(table.Type() == schema.TensorType.FLOAT32 for table in tables),
                in_place=_written_in_place(model, found),
                grouped_attention=next((op.name for op in fused if _groups_heads(op)), None),
                added_mask=any(op.name == "odml.runtime_bmm" for op in found) and _adds_mask(found),
            )


class _FoundOp(NamedTuple):
    """An operator's flatbuffer `table`, with the subgraph that holds it and that subgraph's index."""

    name: str
    subgraph: int
    graph: Any
    table: Any

    def operand(self, index: int) -> Any:
        return self.graph.Tensors(self.table.Inputs(index))


def _find_relevant_ops(model: Any) -> Iterator[_FoundOp]:
    """Yield each composite, and each of the few built-in ops that `Needs` depends on."""
    codes = [OP_NAMES.get(code) for code in op_codes(model)]
    for number, graph in enumerate(each(model, "Subgraphs")):
        for op in each(graph, "Operators"):
            name = codes[op.OpcodeIndex()]
            if name == "STABLEHLO_COMPOSITE":
                yield _FoundOp(composite_options(op).Name().decode(), number, graph, op)
            elif name in _RELEVANT_BUILTINS:
                yield _FoundOp(name, number, graph, op)


def _written_in_place(model: Any, ops: Sequence[_FoundOp]) -> dict[str, bool]:
    """The outputs that odml.cache_update writes, and whether each holds keys."""
    updates = (op for op in ops if op.name == "odml.cache_update")
    holds_keys = {(op.subgraph, op.table.Outputs(index)): index == 0 for op in updates for index in (0, 1)}
    written = {}
    for signature in each(model, "SignatureDefs"):
        for output in each(signature, "Outputs"):
            tensor = (signature.SubgraphIndex(), output.TensorIndex())
            if tensor in holds_keys:
                written[output.Name().decode()] = holds_keys[tensor]
    return written


def _groups_heads(attention: _FoundOp) -> bool:
    axis = _HEADS_AXES[attention.name]
    return bool(attention.operand(0).Shape(axis) != attention.operand(1).Shape(axis))


def _adds_mask(ops: Sequence[_FoundOp]) -> bool:
    """Whether any softmax takes the result of an ADD."""
    sums = {(op.subgraph, op.table.Outputs(0)) for op in ops if op.name == "ADD"}
    return any((op.subgraph, op.table.Inputs(0)) in sums for op in ops if op.name == "SOFTMAX")
