"""Pads int4 matrices to a number of rows that LiteRT-LM's GPU backend can read back from its weight cache.

On WebGPU an int4 matrix is a texture, each line of which has two bytes for each of the matrix's rows. The cache stores
those lines end to end, but they are uploaded from it as if each began at a multiple of 256 bytes. So from the second
load on, a matrix is scrambled unless its rows are a multiple of 128. Other types of weight are uploaded in another way.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from converters.graph import ops
from converters.graph.rewrites import with_strided_slices
from converters.graph.tensor import DType, Op, Signature, Tensor, WeightChunk, WeightStream

_ROW_STEP = 128
_SCALE = 2.0**-14  # the least normal float16, so that the added outputs stay small
_MOST_ROWS_IN_A_LINE = 4 * 8192  # four to a texel, in the widest texture that every WebGPU device has


def safe_rows(rows: int) -> int:
    """Round a matrix's rows up. A line that is too wide for a texture is halved until it fits, and each part counts."""
    parts = 1
    while rows > parts * _MOST_ROWS_IN_A_LINE:
        parts *= 2
    step = parts * _ROW_STEP
    return -(-rows // step) * step


def with_padded_int4(signatures: Sequence[Signature]) -> list[Signature]:
    """Add rows to each int4 matrix that needs them, and cut their outputs off again."""
    pad = functools.cache(_padded)  # so that the signatures still share their weights
    return [with_strided_slices(_rewritten(each, pad)) if _has_short_matrix(each) else each for each in signatures]


def _has_short_matrix(signature: Signature) -> bool:
    return any(isinstance(tensor.source, Op) and _needs_padding(tensor.source) for tensor in signature.tensors())


def _rewritten(signature: Signature, pad: Callable[[Tensor], Tensor]) -> Signature:
    rebuilt: dict[Tensor, Tensor] = {}
    for tensor in signature.tensors():
        if not isinstance(op := tensor.source, Op):
            continue
        inputs = [operand and rebuilt.get(operand, operand) for operand in op.inputs]
        if _needs_padding(op):
            x, weight, bias = inputs
            assert x
            assert weight
            wider = ops.fully_connected(x, pad(weight), bias and pad(bias))
            rebuilt[tensor] = ops.narrow(wider, len(wider.shape) - 1, 0, weight.shape[0])
        else:  # a new op, since ops are written in the order in which they were made
            rebuilt[tensor] = replace(tensor, source=Op(op.code, inputs, op.options, op.version, op.unread, op.callees))
    return replace(signature, outputs={name: rebuilt.get(tensor, tensor) for name, tensor in signature.outputs.items()})


def _needs_padding(op: Op) -> bool:
    weight = op.inputs[1] if op.code == "FULLY_CONNECTED" else None
    return weight is not None and weight.dtype == DType.INT4 and weight.shape[0] != safe_rows(weight.shape[0])


def _padded(weight: Tensor) -> Tensor:
    """Lengthen an int4 matrix, or its bias."""
    stream = weight.source
    assert isinstance(stream, WeightStream)
    rows = safe_rows(weight.shape[0])

    def pieces() -> Iterator[WeightChunk]:
        yield from stream.pieces()
        yield _padding(weight, rows - weight.shape[0], stream.block)

    longer = replace(stream, pieces=pieces, extends=weight, offsets=None)  # the graph has the offsets' ops already
    return replace(weight, shape=(rows, *weight.shape[1:]), source=longer)


def _padding(weight: Tensor, count: int, block: int | None) -> WeightChunk:
    """A matrix's added rows need only scales, as the writer gives them no values. XNNPACK refuses a scale of zero."""
    if weight.dtype == DType.FLOAT32:
        return WeightChunk(np.zeros(count, np.float32))
    inputs = weight.shape[1]
    scales = np.full(count * inputs // block, _SCALE, np.float16) if block else np.full(count, _SCALE, np.float32)
    return WeightChunk(np.zeros(0, np.uint8), scales)
