"""Changes a TFLite file without decoding all of it.

A flatbuffer's references point forwards. So a new root, written in front of the file, can share every table and weight
that stays as it is.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import Any

import flatbuffers
import numpy as np

from edge.bundle.tflite import schema, vector

_ALIGNMENT = 64
_PIECE = 1 << 22
_BUFFER_OFFSET_FIELD = 1


def _field_at(table: Any, field: int) -> int | None:
    offset = table._tab.Offset(4 + 2 * field)
    return int(table._tab.Pos + offset) if offset else None


def target(table: Any, field: int) -> int | None:
    """Where in the file the vector, string or table lies that a field refers to. Fields count from 0."""
    at = _field_at(table, field)
    return None if at is None else int(table._tab.Indirect(at))


class Overlay:
    """Builds the new root in front of `data`.

    Its methods take and return references. The builder counts back from its end, so those into `data` are negative.
    """

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._builder = flatbuffers.Builder(1 << 16)
        self.model = schema.Model.GetRootAs(data)
        self._buffers = [self.kept(buffer) for buffer in vector(self.model, "Buffers")]
        self._new_offsets: list[int] = []

    def kept(self, table: Any) -> int:
        """A reference to a table of the old file."""
        return -int(table._tab.Pos)

    def kept_field(self, table: Any, field: int) -> int | None:
        """A reference to what a field of an old table refers to, or None if the field is absent."""
        at = target(table, field)
        return None if at is None else -at

    def table(self, kind: str, **fields: Any) -> int:
        getattr(schema, f"{kind}Start")(self._builder)
        for name, value in fields.items():
            if value is not None:
                getattr(schema, f"{kind}Add{name}")(self._builder, value)
        return int(self._builder.EndObject())

    def tables(self, references: Sequence[int]) -> int:
        self._builder.StartVector(4, len(references), 4)
        for reference in reversed(references):
            self._builder.PrependUOffsetTRelative(reference)
        return int(self._builder.EndVector())

    def numbers(self, values: Sequence[float], dtype: str = "<i4") -> int:
        return int(self._builder.CreateNumpyVector(np.array(values, dtype)))

    def string(self, text: str) -> int:
        return int(self._builder.CreateString(text))

    def buffer(self, start: int, size: int) -> int:
        """Add a buffer that holds those bytes of `data`, and return its index."""
        schema.BufferStart(self._builder)
        schema.BufferAddOffset(self._builder, start)
        self._new_offsets.append(self._builder.Offset())
        schema.BufferAddSize(self._builder, size)
        self._buffers.append(self._builder.EndObject())
        return len(self._buffers) - 1

    def finish(self, codes: Sequence[int], graphs: Sequence[int], signatures: Sequence[int]) -> Iterator[bytes]:
        """Yield the new file, in pieces."""
        root = self.table(
            "Model",
            Version=self.model.Version(),
            OperatorCodes=self.tables(codes),
            Subgraphs=self.tables(graphs),
            Buffers=self.tables(self._buffers),
            Metadata=self.tables([self.kept(entry) for entry in vector(self.model, "Metadata")]),
            SignatureDefs=self.tables(signatures),
        )
        self._builder.Prep(_ALIGNMENT, 0)  # which also rounds the finished length, so the weights stay aligned
        self._builder.Finish(root, b"TFL3")
        head = bytearray(self._builder.Output())
        for distance in self._new_offsets:
            at = len(head) - distance
            (old_offset,) = struct.unpack_from("<Q", head, at)
            struct.pack_into("<Q", head, at, old_offset + len(head))
        yield bytes(head)
        yield from self._relocate(len(head))

    def _relocate(self, distance: int) -> Iterator[bytes]:
        """Yield `data` as it must be `distance` bytes into the file, where weights' absolute offsets differ."""
        outside = [buffer for buffer in vector(self.model, "Buffers") if buffer.Offset() > 1]
        offsets = {_field_at(buffer, _BUFFER_OFFSET_FIELD) or 0: buffer.Offset() for buffer in outside}
        done = 0
        for at in [*sorted(offsets), len(self._data)]:
            for start in range(done, at, _PIECE):
                yield bytes(self._data[start : min(at, start + _PIECE)])
            if at in offsets:
                yield struct.pack("<Q", offsets[at] + distance)
            done = at + 8
