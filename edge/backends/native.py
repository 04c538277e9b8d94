"""The part of LiteRT's C API that the runtime uses, from the library in the ai-edge-litert wheel.

The wheel's Python classes wrap the same CompiledModel, but they cannot map a model that lies inside a larger file,
give a NumPy array's memory a shape, or compile only some signatures.
"""

import contextlib
import ctypes
import functools
import importlib.util
import os
import sys
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint, c_uint32, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edge.errors import BackendError, StorageError

_MAX_RANK = 8
# Bits of LiteRtHwAcceleratorSet
CPU = 1
GPU = 2
ELEMENT_TYPES = {  # LiteRtElementType
    "float32": 1,
    "int32": 2,
    "uint8": 3,
    "int64": 4,
    "bool": 6,
    "int16": 7,
    "int8": 9,
    "float16": 10,
    "float64": 11,
    "uint64": 13,
    "uint32": 16,
    "uint16": 17,
}
# On Windows, LiteRT opens files through the calls that take the system's code page, and Python's encoding is UTF-8.
_CODE_PAGE = "mbcs" if sys.platform == "win32" else None

_ANY_INT = 2
_ANY_STRING = 8
_RUNTIME_LIBRARY_DIR = 22
_AUTO_REGISTER_ACCELERATORS = 24


class TensorType(ctypes.Structure):
    """LiteRtRankedTensorType, with its layout."""

    _fields_ = (
        ("element_type", c_int),
        ("rank", c_uint, 7),
        ("has_strides", c_uint, 1),
        ("dimensions", c_int32 * _MAX_RANK),
        ("strides", c_uint32 * _MAX_RANK),
    )


class _EnvironmentOption(ctypes.Structure):
    _fields_ = (("tag", c_int), ("padding", c_int), ("type", c_int), ("value", c_int64))


_Destructor = ctypes.CFUNCTYPE(None, c_void_p)
KEEP = _Destructor(lambda _: None)  # the destructor for memory that Python owns

_OUT = POINTER(c_void_p)
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "CreateEnvironment": (c_int, c_void_p, _OUT),
    "CreateModelFromBuffer": (c_void_p, c_void_p, c_size_t, _OUT),
    "GetModelSignature": (c_void_p, c_size_t, _OUT),
    "GetSignatureInputName": (c_void_p, c_size_t, POINTER(c_char_p)),
    "GetSignatureOutputName": (c_void_p, c_size_t, POINTER(c_char_p)),
    "CreateOptions": (_OUT,),
    "SetOptionsHardwareAccelerators": (c_void_p, c_int),
    "CreateOpaqueOptions": (c_char_p, c_char_p, _Destructor, _OUT),
    "AddOpaqueOptions": (c_void_p, c_void_p),
    "CreateCompiledModel": (c_void_p, c_void_p, c_void_p, _OUT),
    "CompiledModelResizeInputTensorNonStrict": (c_void_p, c_size_t, c_size_t, POINTER(c_int), c_size_t),
    "CreateTensorBufferFromHostMemory": (POINTER(TensorType), c_void_p, c_size_t, c_void_p, _OUT),
    "GetCompiledModelInputBufferRequirements": (c_void_p, c_size_t, c_size_t, _OUT),
    "GetCompiledModelOutputBufferRequirements": (c_void_p, c_size_t, c_size_t, _OUT),
    "CreateManagedTensorBufferFromRequirements": (c_void_p, POINTER(TensorType), c_void_p, _OUT),
    "GetTensorBufferSize": (c_void_p, POINTER(c_size_t)),
    "LockTensorBuffer": (c_void_p, _OUT, c_int),
    "UnlockTensorBuffer": (c_void_p,),
    "CompiledModelGetProfiler": (c_void_p, _OUT),
    "StartProfiler": (c_void_p,),
    "ResetProfiler": (c_void_p,),
    "GetNumProfilerEvents": (c_void_p, POINTER(c_int)),
    "GetProfilerEvents": (c_void_p, c_int, c_void_p),
    "RunCompiledModel": (c_void_p, c_size_t, c_size_t, c_void_p, c_size_t, c_void_p),
}


def find_library(package: str, stem: str) -> Path | None:
    """Find a shared library in an installed package, without importing the package."""
    spec = importlib.util.find_spec(package)
    suffix = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
    if spec is None:
        return None
    for folder in spec.submodule_search_locations or ():
        for path in Path(folder).glob(f"*{stem}{suffix}"):
            return path
    return None


@functools.cache
def library_path() -> Path:
    """The path of the LiteRT library in the ai-edge-litert wheel."""
    if path := find_library("ai_edge_litert", "LiteRt"):
        return path
    if importlib.util.find_spec("ai_edge_litert") is None:
        raise BackendError("ai-edge-litert is not installed: install it or, if it has no wheel, use --backend tflite")
    raise BackendError("LiteRT's library is missing: reinstall the ai-edge-litert package")


def encode_path(path: Path) -> bytes:
    """Encode a path for LiteRT.

    Raises StorageError for a character outside the code page, or for a line break, which would end an option.
    """
    with contextlib.suppress(UnicodeEncodeError):
        data = str(path).encode(_CODE_PAGE) if _CODE_PAGE else os.fsencode(path)
        if b"\n" not in data:
            return data
    raise StorageError(f"LiteRT cannot open files in {str(path.parent)!r}, for a character in that name")


def has_api(library: Path) -> bool:
    """Whether a library exports the C API. One that does not load passes, so that its first use says what is wrong."""
    try:
        return hasattr(ctypes.CDLL(str(library)), "LiteRtCreateEnvironment")
    except OSError:
        return True


@functools.cache
def _function(library: Path | None, name: str) -> Any:
    path = library or library_path()
    try:
        function: Any = getattr(ctypes.CDLL(str(path)), f"LiteRt{name}")
    except (OSError, AttributeError) as error:
        package = "litert-lm-api" if path.parent.name == "litert_lm" else "ai-edge-litert"
        advice = f"reinstall the {package} package"
        if sys.platform == "win32" and isinstance(error, OSError):  # which does not name the library that it lacks
            advice = f"install Microsoft's Visual C++ Redistributable, which it needs. If that is there, {advice}"
        raise BackendError(f"cannot use LiteRT's library ({error}): {advice}") from error
    function.argtypes = (c_void_p,) if name.startswith("Destroy") else _FUNCTIONS[name]
    return function


def failure(name: str, status: int) -> BackendError:
    return BackendError(f"LiteRT failed in {name} with status {status}")


@dataclass(frozen=True)
class Library:
    """One build of LiteRT, by default that of ai-edge-litert. A handle is good only in the build that made it."""

    path: Path | None = None

    def call(self, name: str, *arguments: Any) -> None:
        """Call LiteRt<name>. Other Python threads run meanwhile."""
        if status := self.function(name)(*arguments):
            raise failure(name, status)

    def function(self, name: str) -> Any:
        """LiteRt<name> itself, for a caller that is too hot to look it up each time. It returns a status."""
        return _function(self.path, name)

    def create(self, name: str, *arguments: Any) -> c_void_p:
        """Call LiteRtCreate<name>, and return the handle that it makes."""
        handle = c_void_p()
        self.call(f"Create{name}", *arguments, ctypes.byref(handle))
        return handle

    def destroy(self, name: str, handle: c_void_p) -> None:
        _function(self.path, f"Destroy{name}")(handle)


DEFAULT = Library()
call = DEFAULT.call
create = DEFAULT.create
destroy = DEFAULT.destroy


@functools.cache
def environment(library: Library, accelerator: int) -> c_void_p:
    """The process's one LiteRT environment for an accelerator, which lets a tensor outlast its compiled model.

    It registers that accelerator alone, so a run on the CPU loads no GPU libraries. LiteRT looks for those in the
    folder that it is given, and else where the system does.
    """
    options = [_EnvironmentOption(tag=_AUTO_REGISTER_ACCELERATORS, type=_ANY_INT, value=accelerator)]
    with contextlib.suppress(StorageError):
        folder = ctypes.create_string_buffer(encode_path((library.path or library_path()).parent))
        options.append(_EnvironmentOption(tag=_RUNTIME_LIBRARY_DIR, type=_ANY_STRING, value=ctypes.addressof(folder)))
    return library.create("Environment", len(options), (_EnvironmentOption * len(options))(*options))
