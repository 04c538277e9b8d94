"""The process's connection to the GPU, and tensors in its memory."""

import contextlib
import ctypes
import functools
import math
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.backends import native

LOCK = threading.RLock()  # all graphs share one device and one queue, which take one caller at a time

_READ, _WRITE = 0, 1  # LiteRtTensorBufferLockMode


@dataclass(frozen=True)
class Runtime:
    """A build of LiteRT that can reach a GPU.

    The accelerator in ai-edge-litert is a separate library, built for another C++ standard library than the runtime
    beside it. It crashes where it reaches into that runtime: to share constants, and at any composite op. The LiteRT
    inside litert-lm-api is linked as one library, and is `complete`. Its DLL for Windows does not export the C API.
    """

    library: native.Library
    complete: bool


@functools.cache
def runtime() -> Runtime:
    path = native.find_library("litert_lm", "litert-lm")
    complete = path is not None and native.has_api(path)
    return Runtime(native.Library(path if complete else None), complete)


class DeviceTensor:
    """Zeros at first. Only a compiled graph knows which storage it needs, so it waits on the host until it is bound."""

    def __init__(self, shape: tuple[int, ...], dtype: str) -> None:
        self.shape, self.dtype = shape, np.dtype(dtype)
        self._library = runtime().library
        self.nbytes = 0  # on the device
        self._handle: ctypes.c_void_p | None = None
        self._waiting: NDArray[Any] | None = None

    def place(self, requirements: ctypes.c_void_p) -> ctypes.c_void_p:
        """Its handle. The first graph to ask chooses the storage."""
        with LOCK:
            if self._handle is None:
                values, size = self.read(), ctypes.c_size_t()
                kind = native.TensorType(native.ELEMENT_TYPES[self.dtype.name], len(self.shape), 0, self.shape)
                environment = native.environment(self._library, native.GPU)
                self._handle = self._library.create(
                    "ManagedTensorBufferFromRequirements", environment, kind, requirements
                )
                weakref.finalize(self, _destroy, self._library, self._handle).atexit = False
                self._library.call("GetTensorBufferSize", self._handle, ctypes.byref(size))
                self.nbytes, self._waiting = size.value, None
                self.write(values)
            return self._handle

    def read(self) -> NDArray[Any]:
        with LOCK:
            if self._handle is None:
                return np.zeros(self.shape, self.dtype) if self._waiting is None else self._waiting.copy()
            with self._mapped(_READ) as memory:
                return memory.copy()

    def write(self, values: NDArray[Any]) -> None:
        with LOCK:
            if self._handle is None:
                self._waiting = values.astype(self.dtype)
                return
            with self._mapped(_WRITE) as memory:
                memory[...] = values

    @contextlib.contextmanager
    def _mapped(self, mode: int) -> Iterator[NDArray[Any]]:
        """LiteRT converts from and to the device's layout and precision."""
        address = ctypes.c_void_p()
        self._library.call("LockTensorBuffer", self._handle, ctypes.byref(address), mode)
        try:
            memory = (ctypes.c_byte * (math.prod(self.shape) * self.dtype.itemsize)).from_address(address.value or 0)
            yield np.frombuffer(memoryview(memory), self.dtype).reshape(self.shape)
        finally:
            self._library.call("UnlockTensorBuffer", self._handle)


def _destroy(library: native.Library, handle: ctypes.c_void_p) -> None:
    with LOCK:
        library.destroy("TensorBuffer", handle)
