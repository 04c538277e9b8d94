"""TFLite's built-in ops. Each checks its operands and works out its result's shape.

No op stores the length of an axis that it leaves alone: `reshape` keeps a -1 as given, and `narrow` asks for "all"
of the other axes. A graph written with that in mind can be resized after it is loaded.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ai_edge_litert.schema_py_generated import Padding
from flatbuffers import flexbuffers

from converters.graph.tensor import DType, Op, Shape, Signature, Tensor, WeightStream, constant

Operand = Tensor | float


def _require(condition: bool, op: str, *operands: Tensor) -> None:
    if not condition:
        found = ", ".join(f"{operand.dtype.name}{list(operand.shape)}" for operand in operands)
        raise ValueError(f"{op} cannot take {found}")


def _integers(values: Sequence[int]) -> Tensor:
    return constant(values, DType.INT32)


def _with_axis(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def _unary(code: str, x: Tensor, options: tuple[str, dict[str, Any]] | None = None) -> Tensor:
    _require(x.dtype == DType.FLOAT32, code, x)
    return Tensor(x.shape, x.dtype, Op(code, [x], options))


def _binary(code: str, a: Tensor, b: Operand, options: str, dtype: DType | None = None) -> Tensor:
    if not isinstance(b, Tensor):
        b = constant([b], a.dtype)
    _require(a.dtype == b.dtype, code, a, b)
    shape = np.broadcast_shapes(a.shape, b.shape)
    return Tensor(shape, a.dtype if dtype is None else dtype, Op(code, [a, b], (options, {})))


def _reduce(code: str, x: Tensor, axis: int) -> Tensor:
    """Reduce along an axis, which stays with length 1."""
    op = Op(code, [x, _integers([axis % len(x.shape)])], ("ReducerOptions", {"keepDims": True}))
    return Tensor(_with_axis(x.shape, axis, 1), x.dtype, op)


def add(a: Tensor, b: Operand) -> Tensor:
    return _binary("ADD", a, b, "AddOptions")


def sub(a: Tensor, b: Operand) -> Tensor:
    return _binary("SUB", a, b, "SubOptions")


def mul(a: Tensor, b: Operand) -> Tensor:
    return _binary("MUL", a, b, "MulOptions")


def div(a: Tensor, b: Operand) -> Tensor:
    return _binary("DIV", a, b, "DivOptions")


def floor_div(a: Tensor, b: Operand) -> Tensor:
    return _binary("FLOOR_DIV", a, b, "FloorDivOptions")


def minimum(a: Tensor, b: Operand) -> Tensor:
    return _binary("MINIMUM", a, b, "MaximumMinimumOptions")


def maximum(a: Tensor, b: Operand) -> Tensor:
    return _binary("MAXIMUM", a, b, "MaximumMinimumOptions")


def greater(a: Tensor, b: Operand) -> Tensor:
    return _binary("GREATER", a, b, "GreaterOptions", DType.BOOL)


def equal(a: Tensor, b: Operand) -> Tensor:
    return _binary("EQUAL", a, b, "EqualOptions", DType.BOOL)


def select(condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    """Take one of two tensors whole, by a condition of [1]. Unlike a product with 0, this keeps out the other's NaN."""
    _require(condition.shape == then.shape[:1] == (1,) and then.shape == otherwise.shape, "SELECT", condition, then)
    return Tensor(then.shape, then.dtype, Op("SELECT", [condition, then, otherwise], ("SelectOptions", {})))


def clamp(x: Tensor, least: float, most: float) -> Tensor:
    """Keep the entries within the bounds. An infinite bound costs no op."""
    if math.isfinite(least):
        x = maximum(x, least)
    if math.isfinite(most):
        x = minimum(x, most)
    return x


def one_minus(x: Tensor) -> Tensor:
    return add(mul(x, -1), 1)


def matches(a: Tensor, b: Tensor) -> Tensor:
    """Compare whole numbers in float32: the result is 1 where the two are equal, and else 0."""
    return relu(one_minus(absolute(sub(a, b))))


def absolute(x: Tensor) -> Tensor:
    return _unary("ABS", x)


def floor(x: Tensor) -> Tensor:
    return _unary("FLOOR", x)


def relu(x: Tensor) -> Tensor:
    return _unary("RELU", x)


def leaky_relu(x: Tensor, slope: float) -> Tensor:
    return _unary("LEAKY_RELU", x, ("LeakyReluOptions", {"alpha": slope}))


def elu(x: Tensor) -> Tensor:
    return _unary("ELU", x)


def exp(x: Tensor) -> Tensor:
    return _unary("EXP", x)


def log(x: Tensor) -> Tensor:
    return _unary("LOG", x)


def tanh(x: Tensor) -> Tensor:
    return _unary("TANH", x)


def gelu(x: Tensor, *, approximate: bool = False) -> Tensor:
    return _unary("GELU", x, ("GeluOptions", {"approximate": approximate}))


def sqrt(x: Tensor) -> Tensor:
    return _unary("SQRT", x)


def rsqrt(x: Tensor) -> Tensor:
    return _unary("RSQRT", x)


def sin(x: Tensor) -> Tensor:
    return _unary("SIN", x)


def cos(x: Tensor) -> Tensor:
    return _unary("COS", x)


def sigmoid(x: Tensor) -> Tensor:
    return _unary("LOGISTIC", x)


def softmax(x: Tensor) -> Tensor:
    """Take the softmax along the last axis."""
    return _unary("SOFTMAX", x, ("SoftmaxOptions", {"beta": 1.0}))


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else Tensor(x.shape, dtype, Op("CAST", [x]))


def quantize(x: Tensor) -> Tensor:
    """Round to the nearest int8."""
    _require(x.dtype == DType.FLOAT32, "QUANTIZE", x)
    return Tensor(x.shape, DType.INT8, Op("QUANTIZE", [x]))


def dequantize(x: Tensor) -> Tensor:
    """Give an int8 as a float. XNNPACK takes this, but no CAST."""
    _require(x.dtype == DType.INT8, "DEQUANTIZE", x)
    return Tensor(x.shape, DType.FLOAT32, Op("DEQUANTIZE", [x], version=2))


def mean(x: Tensor, axis: int = -1) -> Tensor:
    return _reduce("MEAN", x, axis)


def total(x: Tensor, axis: int = -1) -> Tensor:
    return _reduce("SUM", x, axis)


def greatest(x: Tensor, axis: int = -1) -> Tensor:
    return _reduce("REDUCE_MAX", x, axis)


def running_sum(x: Tensor, axis: int) -> Tensor:
    return Tensor(x.shape, x.dtype, Op("CUMSUM", [x, constant(axis, DType.INT32)], ("CumsumOptions", {})))


def indices(x: Tensor, axis: int) -> Tensor:
    """Give each entry's index on the axis, as float32. It counts, since a constant would fix the axis's length."""
    return sub(running_sum(add(mul(x, 0), 1), axis), 1)


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshape. One length may be -1, for whatever is left."""
    count = math.prod(x.shape)
    known = math.prod(size for size in shape if size != -1)
    result = tuple(count // known if size == -1 else size for size in shape)
    _require(math.prod(result) == count, f"RESHAPE to {list(shape)}", x)
    return Tensor(result, x.dtype, Op("RESHAPE", [x, _integers(shape)]))


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    _require(sorted(order) == list(range(len(x.shape))), f"TRANSPOSE to {list(order)}", x)
    op = Op("TRANSPOSE", [x, _integers(order)], version=4 if len(order) > 4 else 1)
    return Tensor(tuple(x.shape[axis] for axis in order), x.dtype, op)


def narrow(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    """Take `length` entries of one axis, from `start`."""
    _require(0 <= start < start + length <= x.shape[axis], f"SLICE of {start}+{length} on axis {axis}", x)
    rank = len(x.shape)
    begin = _with_axis([0] * rank, axis, start)
    size = _with_axis([-1] * rank, axis, length)
    op = Op("SLICE", [x, _integers(begin), _integers(size)], version=5 if rank > 4 else 1)
    return Tensor(_with_axis(x.shape, axis, length), x.dtype, op)


def narrow_from(x: Tensor, axis: int, start: Tensor, length: int) -> Tensor:
    """Take `length` entries of one axis, from a `start` of [1] that is computed. Only a CPU can."""
    shape = _with_axis(x.shape, axis, length)
    begin = concat([start if each == axis else _integers([0]) for each in range(len(shape))], 0)
    return Tensor(shape, x.dtype, Op("SLICE", [x, begin, _integers(shape)]))


def slice_of(x: Tensor, axis: int, start: int, stop: int | None) -> Tensor:
    """Take `start:stop` of one axis.

    As in Python, a negative bound counts from the end, and an axis that is resized to end sooner gives fewer entries.
    """
    zeros = [0] * len(x.shape)
    all_axes = (1 << len(x.shape)) - 1
    open_ends = all_axes if stop is None else all_axes ^ (1 << axis)
    bounds = [_with_axis(zeros, axis, start), _with_axis(zeros, axis, stop or 0), [1] * len(zeros)]
    op = Op("STRIDED_SLICE", [x, *map(_integers, bounds)], ("StridedSliceOptions", {"endMask": open_ends}))
    return Tensor(_with_axis(x.shape, axis, len(range(x.shape[axis])[start:stop])), x.dtype, op)


def _shape_of(x: Tensor) -> Tensor:
    return Tensor((len(x.shape),), DType.INT32, Op("SHAPE", [x], ("ShapeOptions", {"outType": int(DType.INT32)})))


def length_of(x: Tensor, axis: int) -> Tensor:
    """Give, as [1], the length that an axis has at run time. Only a CPU can."""
    return narrow(_shape_of(x), 0, axis, 1)


def pad(x: Tensor, amounts: Mapping[int, tuple[int, int]]) -> Tensor:
    """Add zeros before and after, on the axes named."""
    pairs = [amounts.get(axis, (0, 0)) for axis in range(len(x.shape))]
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True))
    return Tensor(shape, x.dtype, Op("PAD", [x, constant(pairs, DType.INT32)]))


def split(x: Tensor, axis: int, lengths: Sequence[int]) -> list[Tensor]:
    _require(sum(lengths) == x.shape[axis], f"a split into {list(lengths)} on axis {axis}", x)
    return [narrow(x, axis, sum(lengths[:index]), length) for index, length in enumerate(lengths)]


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    _require(len({(part.dtype, _with_axis(part.shape, axis, 0)) for part in parts}) == 1, "CONCATENATION", *parts)
    first = parts[0]
    if len(parts) == 1:
        return first
    op = Op("CONCATENATION", parts, ("ConcatenationOptions", {"axis": axis % len(first.shape)}))
    return Tensor(_with_axis(first.shape, axis, sum(part.shape[axis] for part in parts)), first.dtype, op)


def tile(x: Tensor, axis: int, count: int) -> Tensor:
    """Lay `count` copies one after another. Neither XNNPACK nor YNNPACK takes this op."""
    multiples = _integers(_with_axis([1] * len(x.shape), axis, count))
    op = Op("TILE", [x, multiples], ("TileOptions", {}))
    return Tensor(_with_axis(x.shape, axis, x.shape[axis] * count), x.dtype, op)


def matmul(a: Tensor, b: Tensor, *, transpose_b: bool = False) -> Tensor:
    """Multiply [..., M, K] by [..., K, N], or by [..., N, K] with `transpose_b`."""
    if transpose_b:
        columns, inner = b.shape[-2:]
    else:
        inner, columns = b.shape[-2:]
    _require(a.shape[-1] == inner, "BATCH_MATMUL", a, b)
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], columns)
    return Tensor(shape, a.dtype, Op("BATCH_MATMUL", [a, b], ("BatchMatMulOptions", {"adjY": transpose_b})))


def fully_connected(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiply [..., in] by a weight of [out, in]. If that is quantised, so is each row of `x`, on the fly."""
    _require(len(weight.shape) == 2 and x.shape[-1] == weight.shape[1], "FULLY_CONNECTED", x, weight)
    options = {"keepNumDims": True, "asymmetricQuantizeInputs": weight.dtype != DType.FLOAT32}
    version = 5 if weight.dtype == DType.FLOAT32 else 12
    op = Op("FULLY_CONNECTED", [x, weight, bias], ("FullyConnectedOptions", options), version)
    y = Tensor((*x.shape[:-1], weight.shape[0]), x.dtype, op, weight.name.removesuffix(".weight"))
    if isinstance(weight.source, WeightStream) and weight.source.offsets:
        return add(y, _block_offsets(x, weight.source.offsets))
    return y


def _block_offsets(x: Tensor, offsets: Tensor) -> Tensor:
    """What a weight's offsets add to its product with [..., T, in]. LiteRT's blocks have no zero points.

    All the values of a block have one offset, so it multiplies the block's inputs together. Their mean stands for
    their sum, which could outgrow float16.
    """
    blocks = offsets.shape[1]
    rows = (*x.shape[:-2], -1)
    means = mean(reshape(x, [*rows, blocks, x.shape[-1] // blocks]))
    return fully_connected(reshape(means, [*rows, blocks]), offsets)


def convolve(x: Tensor, weight: Tensor, bias: Tensor, stride: tuple[int, int] = (1, 1), dilation: int = 1) -> Tensor:
    """Convolve [N, H, W, in] with a weight of [out, h, w, in], unpadded. `dilation` spreads the weight along H."""
    _require(len(x.shape) == len(weight.shape) == 4 and x.shape[3] == weight.shape[3], "CONV_2D", x, weight)
    spans = (weight.shape[1] - 1) * dilation + 1, weight.shape[2]
    sizes = ((size - span) // step + 1 for size, span, step in zip(x.shape[1:3], spans, stride, strict=True))
    options = {"padding": Padding.VALID, "strideH": stride[0], "strideW": stride[1], "dilationHFactor": dilation}
    op = Op("CONV_2D", [x, weight, bias], ("Conv2DOptions", options))
    return Tensor((x.shape[0], *sizes, weight.shape[0]), x.dtype, op)


def convolve_channels(x: Tensor, weight: Tensor, stride: int = 1) -> Tensor:
    """Convolve [1, H, W, C] with a weight of [1, h, w, C], each channel on its own, with no padding."""
    _require(len(x.shape) == len(weight.shape) == 4 and x.shape[3] == weight.shape[3], "DEPTHWISE_CONV_2D", x, weight)
    sizes = ((x.shape[axis] - weight.shape[axis]) // stride + 1 for axis in (1, 2))
    options = {"padding": Padding.VALID, "strideH": stride, "strideW": stride, "depthMultiplier": 1}
    op = Op("DEPTHWISE_CONV_2D", [x, weight, constant(np.zeros(x.shape[3]))], ("DepthwiseConv2DOptions", options))
    return Tensor((1, *sizes, x.shape[3]), x.dtype, op)


def top_indices(x: Tensor, count: int) -> Tensor:
    """Find where the `count` greatest entries lie on the last axis."""
    _require(0 < count <= x.shape[-1], f"TOPK_V2 of {count}", x)
    values = Tensor(_with_axis(x.shape, -1, count), x.dtype)
    return Tensor(values.shape, DType.INT32, Op("TOPK_V2", [x, constant(count, DType.INT32)], unread=[values]))


def gather(x: Tensor, ids: Tensor, axis: int = 0) -> Tensor:
    """Take the entries of one axis that `ids` names. Its axes take that one's place."""
    _require(ids.dtype == DType.INT32, "GATHER", x, ids)
    op = Op("GATHER", [x, ids], ("GatherOptions", {"axis": axis}))
    return Tensor((*x.shape[:axis], *ids.shape, *x.shape[axis:][1:]), x.dtype, op)


def scatter(values: Tensor, places: Tensor, like: Tensor) -> Tensor:
    """Add each value to zeros in the shape of `like`, at its index on the last axis of `places`. Only a CPU can."""
    fits = places.shape == (*values.shape, len(like.shape))
    _require(fits and places.dtype == DType.INT32, "SCATTER_ND", values, places, like)
    return Tensor(like.shape, values.dtype, Op("SCATTER_ND", [places, values, _shape_of(like)]))


def lookup(table: Tensor, ids: Tensor) -> Tensor:
    """Take the rows of `table` that a vector of ids names, in float32."""
    per_row = not (isinstance(table.source, WeightStream) and table.source.block)
    _require(len(ids.shape) == 1 and ids.dtype == DType.INT32 and per_row, "EMBEDDING_LOOKUP", table, ids)
    if table.dtype == DType.FLOAT32:  # a GPU that shares constants aborts at a float EMBEDDING_LOOKUP
        return gather(table, ids)
    return Tensor((*ids.shape, *table.shape[1:]), DType.FLOAT32, Op("EMBEDDING_LOOKUP", [ids, table], version=3))


def update_slice(x: Tensor, update: Tensor, start: Tensor) -> Tensor:
    """Write `update` into `x` at the indices in `start`. It is in place if `x` and the result share a buffer."""
    fits = len(x.shape) == len(update.shape) and all(a >= b for a, b in zip(x.shape, update.shape, strict=True))
    _require(fits and start.shape == (len(x.shape),), "DYNAMIC_UPDATE_SLICE", x, update, start)
    return Tensor(x.shape, x.dtype, Op("DYNAMIC_UPDATE_SLICE", [x, update, start]))


def branch(
    condition: Tensor, inputs: Sequence[Tensor], then: Signature, otherwise: Signature, shape: Shape | None = None
) -> Tensor:
    """Call one of two subgraphs, each of which has one output. Only a CPU can.

    They are resized to the inputs. Where that changes their output, give its `shape`.
    """
    (result,) = then.outputs.values()
    callees = {"thenSubgraphIndex": then, "elseSubgraphIndex": otherwise}
    op = Op("IF", [condition, *inputs], ("IfOptions", {}), callees=callees)
    return Tensor(shape or result.shape, result.dtype, op)


def composite(name: str, attributes: Mapping[str, Any], inputs: Sequence[Tensor], decomposition: Signature) -> Tensor:
    """An op for which a delegate may have a kernel. Any other runs the `decomposition`.

    Its one result has the shape of its first input.
    """
    result = inputs[0]
    options = {"name": name, "compositeAttributes": bytes(flexbuffers.Dumps(dict(attributes)))}
    callees = {"decompositionSubgraphIndex": decomposition}
    op = Op("STABLEHLO_COMPOSITE", inputs, ("StableHLOCompositeOptions", options), callees=callees)
    return Tensor(result.shape, result.dtype, op)
