"""The file in which LiteRT-LM takes an adapter: a TFLite model with no ops, whose tensors are named as its inputs."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from numpy.typing import NDArray

from edge.bundle import adapter_inputs
from edge.bundle.container import FLATBUFFER_ERRORS
from edge.bundle.tflite import each, schema
from edge.errors import CheckpointError
from edge.storage.files import FileKind

Matrix = NDArray[np.float32]
Factors = Mapping[str, tuple[Matrix, Matrix]]  # for each module, [inputs, rank] and [rank, outputs]

_IDENTIFIER = b"TFL3"
_SCHEMA_VERSION = 3
_DESCRIPTION = b"edge-lm adapter"
_RANK_ENTRY = "lora_rank"
_ALIGNMENT = 64
_LARGEST_PAGE = 1 << 16  # LiteRT-LM maps each matrix in whole pages, and fails if the last passes the file's end


def encode(factors: Factors, rank: int) -> bytes:
    """The file for a bundle whose inputs have `rank`. LiteRT-LM gives zeros to each module that is left out."""
    matrices = {adapter_inputs.MARK_INPUT: np.array([adapter_inputs.MARK], np.float32)}
    for module, (down, up) in factors.items():
        down_name, up_name = adapter_inputs.input_names(module)
        padding = (0, rank - len(up))
        matrices[down_name] = np.pad(down, [(0, 0), padding])
        matrices[up_name] = np.pad(up, [padding, (0, 0)])
    # LiteRT-LM reads no data from inside the flatbuffer. Its size does not depend on the offsets, while none is 0.
    start = _rounded_up(len(_flatbuffer(matrices, rank, start=1)), _ALIGNMENT)
    head = _flatbuffer(matrices, rank, start).ljust(start, b"\0")
    data = head + b"".join(matrix.astype("<f4").tobytes() for matrix in matrices.values())
    return data.ljust(_rounded_up(len(data), _LARGEST_PAGE), b"\0")


class AdapterFile:
    """A file that `encode` made, read back without native code. It offers what the runtime asks of a PEFT adapter."""

    base = ""  # the file does not record its model

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with path.open("rb") as file:
                if not is_adapter_file(path):  # it may be a whole model, which must not be read
                    cure = "give a PEFT folder, or a file that `edge adapter` wrote"
                    raise CheckpointError(f"{path} is no adapter: {cure}")
                data = file.read()
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
        try:
            self._pairs = _read_pairs(data)
        except (*FLATBUFFER_ERRORS, KeyError) as error:
            raise CheckpointError(f"{path} is damaged: write it again with `edge adapter`") from error

    @property
    def rank(self) -> int:
        """The highest rank among its modules, without the padding."""
        return max((len(up) for _, up in self._pairs.values()), default=1)

    def factors(self, shapes: Mapping[str, tuple[int, int]]) -> Factors:
        """Its factors, given the outputs and inputs of each of a bundle's modules."""
        left = dict(self._pairs)
        found = {}
        for module in filter(adapter_inputs.has_names, shapes):
            down_name, _ = adapter_inputs.input_names(module)
            if down_name not in left:
                continue
            down, up = left[down_name]
            if (up.shape[1], down.shape[0]) == shapes[module]:
                found[module] = left.pop(down_name)
        if left:
            problem = f"{self._path} was written for another model, as its {min(left)} does not fit this one"
            raise CheckpointError(f"{problem}: give the bundle that it was written for")
        return found


def is_adapter_file(path: Path) -> bool:
    """Whether edge-lm wrote it. Another converter's matrices may have the same sizes and another layout."""
    try:
        data = np.memmap(path, mode="r").data
        return bytes(data[4:8]) == _IDENTIFIER and schema.Model.GetRootAs(data).Description() == _DESCRIPTION
    except (*FLATBUFFER_ERRORS, OSError):
        return False


ADAPTER_FILE = FileKind("an adapter for LiteRT-LM", is_adapter_file, private=False)


def _read_pairs(data: bytes) -> dict[str, tuple[Matrix, Matrix]]:
    """Each module's two factors, by the name of the first. They follow the mark, in turn."""
    model = schema.Model.GetRootAs(data)
    _, *tensors = each(model.Subgraphs(0), "Tensors")
    pairs = {}
    for first, second in zip(tensors[::2], tensors[1::2], strict=True):
        down = _read_matrix(data, model, first)
        up = _read_matrix(data, model, second)
        if down.shape[1] != len(up):
            raise ValueError("the factors differ in rank")
        in_use = np.logical_or(down.any(axis=0), up.any(axis=1))
        rank = np.flatnonzero(in_use).max(initial=0) + 1
        pairs[first.Name().decode()] = down[:, :rank], up[:rank]
    return pairs


def _read_matrix(data: bytes, model: Any, tensor: Any) -> Matrix:
    rows, columns = each(tensor, "Shape")
    buffer = model.Buffers(tensor.Buffer())
    values = np.frombuffer(data, "<f4", count=buffer.Size() // 4, offset=buffer.Offset())
    if not np.isfinite(values).all():
        raise ValueError("a weight is not a number")
    return values.reshape(rows, columns)


def _rounded_up(size: int, step: int) -> int:
    return math.ceil(size / step) * step


def _flatbuffer(matrices: Mapping[str, Matrix], rank: int, start: int) -> bytes:
    """Describe matrices that lie one after another, from the offset `start` on."""
    builder = flatbuffers.Builder()

    def table(kind: str, **fields: int) -> int:
        getattr(schema, f"{kind}Start")(builder)
        for name, value in fields.items():
            getattr(schema, f"{kind}Add{name}")(builder, value)
        return int(builder.EndObject())

    def vector(tables: list[int]) -> int:
        builder.StartVector(4, len(tables), 4)
        for offset in reversed(tables):
            builder.PrependUOffsetTRelative(offset)
        return int(builder.EndVector())

    buffers = [table("Buffer")]
    tensors = []
    for name, matrix in matrices.items():
        shape = builder.CreateNumpyVector(np.array(matrix.shape, "<i4"))
        tensors.append(table("Tensor", Name=builder.CreateString(name), Shape=shape, Buffer=len(buffers)))
        buffers.append(table("Buffer", Offset=start, Size=matrix.nbytes))
        start += matrix.nbytes
    rank_entry = table("Metadata", Name=builder.CreateString(_RANK_ENTRY), Buffer=rank)  # in place of a buffer's index
    model = table(
        "Model",
        Version=_SCHEMA_VERSION,
        Description=builder.CreateString(_DESCRIPTION),
        Subgraphs=vector([table("SubGraph", Tensors=vector(tensors))]),
        Buffers=vector(buffers),
        Metadata=vector([rank_entry]),
    )
    builder.Finish(model, _IDENTIFIER)
    return bytes(builder.Output())
