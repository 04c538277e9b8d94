"""Walks over finished graphs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from converters.graph.tensor import DType, Op, Signature, Tensor, constant


def with_strided_slices(signature: Signature) -> Signature:
    """Spell each `narrow` of floats or of int8 as a STRIDED_SLICE.

    XNNPACK takes that, but no SLICE that leaves a size open. Each op that it leaves out cuts the graph in two.
    """
    rebuilt: dict[Tensor, Tensor] = {}
    for tensor in signature.tensors():
        if isinstance(op := tensor.source, Op):
            inputs = [operand and rebuilt.get(operand, operand) for operand in op.inputs]
            op = Op(op.code, inputs, op.options, op.version, op.unread, op.callees, op.order)
            is_slice = op.code == "SLICE" and tensor.dtype in (DType.FLOAT32, DType.INT8)
            rebuilt[tensor] = Tensor(tensor.shape, tensor.dtype, _strided(op) if is_slice else op, tensor.name)
    return replace(signature, outputs={name: rebuilt.get(tensor, tensor) for name, tensor in signature.outputs.items()})


def _strided(op: Op) -> Op:
    """A slice whose start is computed stays as it is."""
    x, begin, size = op.inputs
    if not (begin and size and isinstance(begin.source, bytes) and isinstance(size.source, bytes)):
        return op
    starts = np.frombuffer(begin.source, "<i4")
    sizes = np.frombuffer(size.source, "<i4")
    is_open = sizes < 0
    ends = constant(np.where(is_open, 0, starts + sizes), DType.INT32)
    strides = constant(np.ones_like(starts), DType.INT32)
    options = {"endMask": sum(1 << int(axis) for axis in np.flatnonzero(is_open))}
    return replace(op, code="STRIDED_SLICE", inputs=[x, begin, ends, strides], options=("StridedSliceOptions", options))


def branches(signatures: Sequence[Signature]) -> list[Signature]:
    """List each subgraph that an IF calls, at any depth."""
    found = {id(branch): branch for signature in signatures for branch in _branches(signature)}
    return list(found.values())


def _branches(subgraph: Signature) -> Iterator[Signature]:
    ops = (tensor.source for tensor in subgraph.tensors() if isinstance(tensor.source, Op))
    callees = {id(callee): (op.code, callee) for op in ops if op.callees for callee in op.callees.values()}
    for code, callee in callees.values():
        if code == "IF":
            yield callee
        yield from _branches(callee)
