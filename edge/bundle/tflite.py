"""Reads a TFLite model's tables, through the classes of its schema."""

import contextlib
from collections.abc import Iterator
from typing import Any

from edge.bundle.container import FLATBUFFER_ERRORS, Bundle, Section
from edge.bundle.schema import OP_NAMES, TYPE_NAMES, schema

__all__ = ["OP_NAMES", "TYPE_NAMES", "schema"]

BLOCKWISE = 2  # the tag of blockwise scales in the union QuantizationDetails
_BLOCK_SIZE_SLOT = 8  # the third field of their table


@contextlib.contextmanager
def reading(bundle: Bundle, section: Section) -> Iterator[Any]:
    """Yields the section's model. A bad offset or index that is followed inside the block raises BundleError."""
    try:
        yield schema.Model.GetRootAs(bundle.view(section))
    except (*FLATBUFFER_ERRORS, KeyError, RecursionError) as error:
        raise bundle.damaged(f"{section.label} section") from error


def each(table: Any, name: str) -> Iterator[Any]:
    """The entries of one of a table's vectors."""
    return map(getattr(table, name), range(getattr(table, f"{name}Length")()))


def vector(table: Any, name: str) -> list[Any]:
    return list(each(table, name))


def op_codes(model: Any) -> list[int]:
    """The built-in op for each `OpcodeIndex`. Older files have the code only in the deprecated field."""
    return [max(entry.BuiltinCode(), entry.DeprecatedBuiltinCode()) for entry in each(model, "OperatorCodes")]


def composite_options(op: Any) -> Any:
    options = schema.StableHLOCompositeOptions()
    table = op.BuiltinOptions2()
    options.Init(table.Bytes, table.Pos)
    return options


def branch_indices(op: Any) -> tuple[int, int]:
    """The two subgraphs of an IF."""
    options = schema.IfOptions()
    table = op.BuiltinOptions()
    options.Init(table.Bytes, table.Pos)
    return options.ThenSubgraphIndex(), options.ElseSubgraphIndex()


def stored_size(buffer: Any) -> int:
    """The size of a buffer in bytes, which is 0 for a tensor that is not a constant."""
    return int(buffer.Size() or buffer.DataLength())


def block_size(quantization: Any) -> int | None:
    """How many weights share a scale, if a tensor's scales are blockwise."""
    if quantization.DetailsType() != BLOCKWISE:
        return None
    table = quantization.Details()
    offset = table.Offset(_BLOCK_SIZE_SLOT)
    if not offset:
        return 1
    at = table.Pos + offset
    return max(1, int.from_bytes(table.Bytes[at : at + 4], "little"))
