"""A graph is its tensors: each knows its shape, its type and the op that makes it."""

import enum
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert.schema_py_generated import TensorType
from numpy.typing import ArrayLike, NDArray

Shape = tuple[int, ...]


class DType(enum.IntEnum):
    """Element types, by their TFLite code."""

    FLOAT32 = TensorType.FLOAT32
    FLOAT16 = TensorType.FLOAT16
    INT32 = TensorType.INT32
    INT8 = TensorType.INT8
    INT4 = TensorType.INT4
    BOOL = TensorType.BOOL


class WeightChunk(NamedTuple):
    """Some consecutive rows of a weight as they are stored, with their scales if it is quantised."""

    values: NDArray[Any]
    scales: NDArray[Any] | None = None


@dataclass(frozen=True, eq=False)
class WeightStream:
    """The contents of a weight, produced only while the file is written.

    An integer tensor has one float32 scale a row or, if `block` is set, one float16 scale for each `block` columns.
    """

    pieces: Callable[[], Iterator[WeightChunk]]
    block: int | None = None
    bare: bool = False  # each integer stands for itself, and the pieces have no scales
    extends: "Tensor | None" = None  # a weight that is this one's first rows, and so needs no place of its own
    offsets: "Tensor | None" = None  # [rows, blocks]: what is added to each value of a block, times `block`


@dataclass(frozen=True, eq=False)
class Op:
    """A built-in operator. `options` is the schema's name for its options table, and that table's fields."""

    code: str
    inputs: Sequence["Tensor | None"]
    options: tuple[str, Mapping[str, Any]] | None = None
    version: int = 1
    unread: Sequence["Tensor"] = ()  # results that come before the one in use
    callees: Mapping[str, "Signature"] = field(default_factory=dict)  # subgraphs, by the option that names each
    order: int = field(default_factory=itertools.count().__next__)  # ops are written in the order they were made

    def __post_init__(self) -> None:
        """Only `ops.fully_connected` adds a weight's offsets, so any other op would compute with other values."""
        for operand in self.inputs if self.code != "FULLY_CONNECTED" else ():
            if operand and isinstance(operand.source, WeightStream) and operand.source.offsets:
                raise ValueError(f"{self.code} would leave out the offsets of {operand.name}")


@dataclass(frozen=True, eq=False)
class Tensor:
    """The result of an op, a constant, a streamed weight or, with no source, an input."""

    shape: Shape
    dtype: DType
    source: Op | bytes | WeightStream | None = field(default=None, repr=False)
    name: str = ""


def placeholder(shape: Sequence[int], dtype: DType = DType.FLOAT32) -> Tensor:
    """Make an input, which gets its name from the signature that lists it."""
    return Tensor(tuple(shape), dtype)


def constant(value: ArrayLike, dtype: DType = DType.FLOAT32) -> Tensor:
    """Make a constant that is small enough to keep in memory."""
    array = np.asarray(value, dtype=_stored_type(dtype))
    return Tensor(array.shape, dtype, array.tobytes())


@functools.cache
def _stored_type(dtype: DType) -> np.dtype[Any]:
    return np.dtype(dtype.name.lower()).newbyteorder("<")


@dataclass(frozen=True)
class Signature:
    """A named entry point, or a subgraph that an op calls. It holds only the ops that its outputs need."""

    name: str
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    dynamic: Mapping[Tensor, Shape] = field(default_factory=dict)  # the axes that take any length
    names_tensors: bool = True  # if not, only its maps name its inputs and outputs, so that like ones share a table

    def with_dynamic_axes(self, twin: "Signature") -> "Signature":
        """Make each axis dynamic whose length differs in `twin`, which is the same graph at other sizes."""
        dynamic = {}
        for tensor, other in zip(self.tensors(), twin.tensors(), strict=True):
            axes = tuple(axis for axis, size in enumerate(tensor.shape) if size != other.shape[axis])
            if axes:
                dynamic[tensor] = axes
        return replace(self, dynamic=dynamic)

    def sizes(self) -> set[int]:
        """Collect the length of every axis of every tensor."""
        return {size for tensor in self.tensors() for size in tensor.shape}

    def tensors(self) -> Sequence[Tensor]:
        """List the inputs, then the constants, then the ops' results in the order in which they were made."""
        return self._tensors

    @functools.cached_property
    def _tensors(self) -> tuple[Tensor, ...]:
        seen = dict.fromkeys(self.inputs.values())
        constants: list[Tensor] = []
        results: dict[int, Tensor] = {}
        pending = list(self.outputs.values())
        while pending:
            tensor = pending.pop()
            if tensor in seen:
                continue
            seen[tensor] = None
            if tensor.source is None:
                raise ValueError(f"signature {self.name} reads a {tensor.shape} input that it does not list")
            if isinstance(tensor.source, Op):
                results[tensor.source.order] = tensor
                constants += tensor.source.unread
                pending += filter(None, tensor.source.inputs)
            else:
                constants.append(tensor)
        return (*self.inputs.values(), *constants, *(results[order] for order in sorted(results)))
