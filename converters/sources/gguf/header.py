"""Reads the start of a GGUF file: its metadata, and where each tensor lies.

The gguf package has a reader, but that one makes arrays of each token, and believes the counts in a damaged file.
"""

import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np

from converters.sources.gguf.tensors import GgufTensor
from converters.sources.repository import open_file
from edge.errors import CheckpointError
from edge.storage.gguf_names import MAGIC

_VERSIONS = (2, 3)
_MOST_ITEMS = 1 << 22  # in any list; the largest vocabularies have an eighth as many merges
_LONGEST_TEXT = 1 << 27  # bytes; a file may hold a whole tokenizer.json
_MOST_AXES = 4


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[GgufTensor]


def read_header(path: Path) -> Header:
    """Raises CheckpointError unless the file is whole, with room for every tensor that it lists."""
    with open_file(path) as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise CheckpointError(f"{path} does not begin as a GGUF file does: download it again")
        return _Parser(file, path).header()


class _Parser:
    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file = file
        self._path = path
        self._size = os.fstat(file.fileno()).st_size

    def header(self) -> Header:
        version = self._integer("<I")
        if version not in _VERSIONS:
            problem = f"has version {version} of GGUF, but edge-lm reads the little-endian versions 2 and 3"
            raise CheckpointError(f"{self._path} {problem}: use a newer file, or the original checkpoint")
        tensor_count = self._count(_MOST_ITEMS)
        key_count = self._count(_MOST_ITEMS)
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._text()
            if key in metadata:
                raise self._damaged(f"it has the key {key!r} twice")
            metadata[key] = self._value()
        entries = [self._tensor_entry() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1:
            raise self._damaged(f"its alignment is {alignment!r}")
        return Header(metadata, self._place(entries, alignment))

    def _tensor_entry(self) -> tuple[str, tuple[int, ...], str, int]:
        """A tensor's name, its shape in NumPy's order, its type, and its offset from the first tensor."""
        name = self._text()
        axes = self._integer("<I")
        if not 1 <= axes <= _MOST_AXES:
            raise self._damaged(f"{name!r} has {axes} axes")
        shape = tuple(reversed([self._integer("<Q") for _ in range(axes)]))
        number = self._integer("<I")
        if number not in gguf.GGML_QUANT_SIZES:
            cure = "choose a file of another type, such as Q4_0 or Q8_0, or run `pip install -U gguf`"
            raise CheckpointError(f"{self._path} stores {name!r} in the unknown type {number}: {cure}")
        kind = gguf.GGMLQuantizationType(number)
        block, _ = gguf.GGML_QUANT_SIZES[kind]
        if not all(shape) or shape[-1] % block:
            raise self._damaged(f"{name!r} has the shape {list(shape)}, which does not fit {kind.name}")
        return name, shape, kind.name, self._integer("<Q")

    def _place(self, entries: list[tuple[str, tuple[int, ...], str, int]], alignment: int) -> list[GgufTensor]:
        """The tensors follow the header and each other, each at the next multiple of the alignment."""
        end = self._file.tell()
        first = end + -end % alignment
        tensors = []
        for name, shape, kind, offset in entries:
            start = end + -end % alignment
            if first + offset != start:
                raise self._damaged(f"{name!r} does not follow the tensor before it")
            tensors.append(GgufTensor(name, self._path, start, kind, shape))
            end = start + tensors[-1].size
        if end > self._size:
            raise self._damaged(f"it has {self._size:,} bytes of {end:,}")
        return tensors

    def _value(self) -> Any:
        kind = self._integer("<I")
        if kind == gguf.GGUFValueType.STRING:
            return self._text()
        if kind != gguf.GGUFValueType.ARRAY:
            number = self._numbers(kind, 1)[0]
            # The shortest decimal gives back the 1e-05 that was stored, and not 9.999999747e-06.
            return float(str(number)) if isinstance(number, np.floating) else number.item()
        kind = self._integer("<I")
        count = self._count(_MOST_ITEMS)
        if kind == gguf.GGUFValueType.STRING:
            return [self._text() for _ in range(count)]
        return self._numbers(kind, count).tolist()

    def _numbers(self, kind: int, count: int) -> np.typing.NDArray[Any]:
        if kind not in gguf.GGUFReader.gguf_scalar_to_np:
            raise self._damaged(f"a value has the type {kind}")
        dtype = np.dtype(gguf.GGUFReader.gguf_scalar_to_np[gguf.GGUFValueType(kind)])
        return np.frombuffer(self._bytes(count * dtype.itemsize), dtype)

    def _text(self) -> str:
        try:
            return self._bytes(self._count(_LONGEST_TEXT)).decode()
        except UnicodeDecodeError as error:
            raise self._damaged("its metadata has text that is not UTF-8") from error

    def _count(self, most: int) -> int:
        count = self._integer("<Q")
        if count > most:
            raise self._damaged(f"its metadata has a length of {count:,}, where the limit is {most:,}")
        return count

    def _integer(self, layout: str) -> int:
        return int(struct.unpack(layout, self._bytes(struct.calcsize(layout)))[0])

    def _bytes(self, count: int) -> bytes:
        data = self._file.read(count)
        if len(data) < count:
            raise self._damaged("it ends in its metadata")
        return data

    def _damaged(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self._path} is cut short or damaged, as {reason}: download it again")
