"""Changes a TFLite file without decoding all of it.

A flatbuffer's references point forwards. So a new root, written in front of the file, can share every table and weight
that stays as it is.
"""

import struct
from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np

from edge.bundle.schema import schema
from edge.bundle.tables import Numbers, Tables

_ALIGNMENT = 64


def target(table: Any, field: int) -> int | None:
    """Where in the file the vector, string or table lies that a field refers to. Fields count from 0."""
    offset = table._tab.Offset(4 + 2 * field)
    return int(table._tab.Indirect(table._tab.Pos + offset)) if offset else None


class Overlay:
    """Builds the head of a new file. `data` follows that head unchanged, after `gap` bytes that may hold anything.

    Its methods take and return references. The builder counts back from its end, so those into `data` are negative.
    """

    def __init__(self, data: memoryview, gap: int = 0) -> None:
        self._gap = gap
        self._builder = flatbuffers.Builder(1 << 16)
        self.model = schema.Model.GetRootAs(data)
        self._root = Tables.root(data)
        self._new_offsets: list[int] = []
        buffers = self._root.children(4)
        offsets = buffers.scalars(1, "<i8")
        sizes = buffers.scalars(2, "<i8")
        self._buffers = self.kept_tables(buffers)
        for index in np.flatnonzero(offsets > 1):  # these count from the file's start, which moves
            self._buffers[index] = self._buffer_table(int(offsets[index]), int(sizes[index]))

    def kept(self, table: Any) -> int:
        """A reference to a table of the old file."""
        return self._reference(table._tab.Pos)

    def kept_tables(self, tables: Tables) -> list[int]:
        return [self._reference(position) for position in tables.positions.tolist()]

    def kept_field(self, table: Any, field: int) -> int | None:
        """A reference to what a field of an old table refers to, or None if the field is absent."""
        at = target(table, field)
        return None if at is None else self._reference(at)

    def kept_fields(self, tables: Tables, field: int) -> list[int | None]:
        """`kept_field` for each of the tables."""
        return [self._reference(at) if at else None for at in tables.targets(field).tolist()]

    def _reference(self, position: int) -> int:
        return -(self._gap + int(position))

    def table(self, kind: str, **fields: Any) -> int:
        getattr(schema, f"{kind}Start")(self._builder)
        for name, value in fields.items():
            if value is not None:
                getattr(schema, f"{kind}Add{name}")(self._builder, value)
        return int(self._builder.EndObject())

    def tables(self, references: Sequence[int] | Numbers) -> int:
        """A vector of tables. Each entry is the distance from itself to its table, and the last is written first."""
        self._builder.Prep(4, 0)
        places = self._builder.Offset() + 4 * np.arange(len(references), 0, -1, dtype=np.int64)
        return int(self._builder.CreateNumpyVector((places - np.array(references, np.int64)).astype("<u4")))

    def numbers(self, values: Sequence[float], dtype: str = "<i4") -> int:
        return int(self._builder.CreateNumpyVector(np.array(values, dtype)))

    def string(self, text: str) -> int:
        return int(self._builder.CreateString(text))

    def buffer(self, start: int, size: int) -> int:
        """Add a buffer that holds those bytes of `data`, or of what follows it, and return its index."""
        self._buffers.append(self._buffer_table(start, size))
        return len(self._buffers) - 1

    def _buffer_table(self, start: int, size: int) -> int:
        schema.BufferStart(self._builder)
        schema.BufferAddOffset(self._builder, self._gap + start)
        self._new_offsets.append(self._builder.Offset())
        schema.BufferAddSize(self._builder, size)
        return int(self._builder.EndObject())

    def finish(self, codes: Sequence[int], graphs: Sequence[int], signatures: Sequence[int]) -> bytes:
        """Return the head. Its model lists no external buffers."""
        root = self.table(
            "Model",
            Version=int(self._root.scalars(0, "<u4")[0]),
            OperatorCodes=self.tables(codes),
            Subgraphs=self.tables(graphs),
            Buffers=self.tables(self._buffers),
            Metadata=self.tables(self.kept_tables(self._root.children(6))),
            SignatureDefs=self.tables(signatures),
        )
        self._builder.Prep(_ALIGNMENT, 0)  # which also rounds the finished length, so the weights stay aligned
        self._builder.Finish(root, b"TFL3")
        head = bytearray(self._builder.Output())
        for distance in self._new_offsets:
            at = len(head) - distance
            (old_offset,) = struct.unpack_from("<Q", head, at)
            struct.pack_into("<Q", head, at, old_offset + len(head))
        return bytes(head)
