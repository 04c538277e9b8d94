"""Reads what `torch.save` wrote, without torch: a zip archive of one pickle and the tensors' bytes.

The pickle never reaches `pickle.load`. Its instructions are followed here, and only those that build plain data.
"""

import mmap
import pickletools
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from edge.errors import CheckpointError

_STORAGES: dict[str, Any] = {
    "torch.DoubleStorage": "<f8",
    "torch.FloatStorage": "<f4",
    "torch.HalfStorage": "<f2",
    "torch.BFloat16Storage": ml_dtypes.bfloat16,
    "torch.LongStorage": "<i8",
    "torch.IntStorage": "<i4",
    "torch.ShortStorage": "<i2",
    "torch.CharStorage": "i1",
    "torch.ByteStorage": "u1",
    "torch.BoolStorage": "?",
}
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE", "NONE"}
_EMPTY: dict[str, Callable[[], Any]] = {"EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_TUPLE": tuple}
_ZIP_ENTRY = struct.Struct("<4s22xHH")  # its mark, and the lengths of the two fields that precede its bytes
_ZIP_MARK = b"PK\x03\x04"
_PICKLE_MARK = b"\x80"
_DAMAGE = (zipfile.BadZipFile, struct.error, ArithmeticError, LookupError, NotImplementedError, TypeError, ValueError)


class _Unsupported(Exception):
    """The file is well-formed, but holds more than plain data."""


def read_pickle(path: Path) -> Any:
    """Read nested dicts, lists and tuples of None, numbers, strings and tensors.

    A tensor is a read-only map of the file.
    """
    try:
        with path.open("rb") as file:
            if file.read(1) == _PICKLE_MARK:
                raise _Unsupported("is a bare pickle, or from before torch 1.6")
            archive = _Archive(file)
        return _Unpickler(archive).run(bytes(archive.record("data.pkl")))
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    except _Unsupported as error:
        advice = "If you trust it, load it in torch and save only its tensors, in a dict"
        raise CheckpointError(f"{path} {error}, which edge-lm does not read. {advice}") from None
    except _DAMAGE as error:
        raise CheckpointError(f"{path} is not a whole file from torch.save ({error}): get it again") from error


class _Archive:
    """The zip archive, mapped into memory so that its records need no copy."""

    def __init__(self, file: BinaryIO) -> None:
        with zipfile.ZipFile(file) as archive:
            self._entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        self._memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        if "byteorder" in self._entries and bytes(self.record("byteorder")) != b"little":
            raise _Unsupported("is big-endian")

    def record(self, name: str) -> memoryview:
        entry = self._entries.get(name)
        if entry is None:
            raise ValueError(f"it lacks {name}")
        if entry.compress_type != zipfile.ZIP_STORED:
            raise _Unsupported("has been compressed")
        mark, *lengths = _ZIP_ENTRY.unpack_from(self._memory, entry.header_offset)
        start = entry.header_offset + _ZIP_ENTRY.size + sum(lengths)
        if mark != _ZIP_MARK or entry.header_offset < 0 or start + entry.file_size > len(self._memory):
            raise ValueError(f"{name} is not where its entry says")
        return self._memory[start : start + entry.file_size]


@dataclass(frozen=True)
class _GlobalRef:
    """The name of a class or a function in the pickle. It is never imported."""

    text: str


@dataclass(frozen=True)
class _Storage:
    data: memoryview
    dtype: np.dtype[Any]


def _rebuild_tensor(
    storage: Any, offset: Any, shape: Any, strides: Any, _grad: Any, _hooks: Any, flags: Any = None
) -> Any:
    """Stands in for torch's `_rebuild_tensor_v2`. The offset and the strides count elements."""
    if flags:
        raise _Unsupported("holds a negated or conjugated view")
    if not (isinstance(storage, _Storage) and type(shape) is type(strides) is tuple and len(shape) == len(strides)):
        raise ValueError("a tensor is malformed")
    if not all(type(number) is int and number >= 0 for number in (offset, *shape, *strides)):
        raise ValueError("a tensor's offset, sizes and strides must be whole numbers")
    if 0 in shape:
        return np.empty(shape, storage.dtype)
    size = storage.dtype.itemsize
    last = offset + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    if (last + 1) * size > len(storage.data):
        raise ValueError("a tensor reaches past its storage")
    memory = np.frombuffer(storage.data, np.uint8)
    return np.ndarray(shape, storage.dtype, memory, offset * size, [stride * size for stride in strides])


def _rebuild_parameter(tensor: NDArray[Any], _grad: Any, _hooks: Any) -> NDArray[Any]:
    return tensor


_BUILDERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": lambda: {},  # noqa: PIE807 (`dict` would take arguments)
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_parameter": _rebuild_parameter,
}


class _Unpickler:
    """The part of pickle's stack machine that protocols 2 to 5 use for plain data."""

    def __init__(self, archive: _Archive) -> None:
        self._archive = archive
        self._stack: list[Any] = []
        self._beneath: list[list[Any]] = []  # the stacks that marks have set aside
        self._memo: dict[int, Any] = {}

    def run(self, program: bytes) -> Any:
        for opcode, argument, _ in pickletools.genops(program):
            self._execute(opcode.name, argument)
        (result,) = self._stack
        return result

    def _execute(self, code: str, argument: Any) -> None:
        match code:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self._beneath.append(self._stack)
                self._stack = []
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = self._stack[-1]
            case "APPEND" | "APPENDS":
                items = self._pop(1 if code == "APPEND" else None)
                list.extend(self._stack[-1], items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2 if code == "SETITEM" else None)
                if not all(isinstance(key, str | int) for key in items[::2]):
                    raise _Unsupported("has a key that is neither a string nor an integer")
                dict.update(self._stack[-1], zip(items[::2], items[1::2], strict=True))
            case "BUILD":  # a state dict's `_metadata`, which holds only its modules' versions
                self._pop(1)
            case _:
                value = self._value(code, argument)  # this may change which list the stack is
                self._stack.append(value)

    def _value(self, code: str, argument: Any) -> Any:
        """The value that an instruction pushes."""
        match code:
            case "NEWTRUE" | "NEWFALSE":
                return code == "NEWTRUE"
            case "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(None if code == "TUPLE" else int(code[-1])))
            case "GLOBAL" | "STACK_GLOBAL":
                name = ".".join(argument.split() if code == "GLOBAL" else self._pop(2))
                if name not in _BUILDERS and name not in _STORAGES:
                    raise _Unsupported(f"calls for {name[:80]!r}")
                return _GlobalRef(name)
            case "REDUCE":
                builder, arguments = self._pop(2)
                if not isinstance(builder, _GlobalRef) or type(arguments) is not tuple:
                    raise ValueError("a call is malformed")
                return _BUILDERS[builder.text](*arguments)
            case "BINPERSID":
                return self._storage(*self._pop(1))
        if code in _LITERALS:
            return argument
        if code in _EMPTY:
            return _EMPTY[code]()
        raise _Unsupported(f"uses pickle's {code} instruction")

    def _pop(self, count: int | None) -> list[Any]:
        """Remove and return the top `count` items or, for None, all that lie above the last mark."""
        if count is None:
            items = self._stack
            self._stack = self._beneath.pop()
            return items
        return [self._stack.pop() for _ in range(count)][::-1]

    def _storage(self, reference: Any) -> _Storage:
        match reference:
            case ("storage", _GlobalRef(kind), str(key), str(), int(count)) if kind in _STORAGES:
                storage = _Storage(self._archive.record(f"data/{key}"), np.dtype(_STORAGES[kind]))
                if count * storage.dtype.itemsize == len(storage.data):
                    return storage
        raise ValueError("a storage is malformed, or has another size than its record")
