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
from edge.bundle.litert_lm import cpu_problem

LOCK = threading.RLock()  # all graphs share one device and one queue, which take one caller at a time

# LiteRtTensorBufferLockMode
_READ = 0
_WRITE = 1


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
    """The LiteRT inside litert-lm-api if it is usable, and otherwise that of ai-edge-litert."""
    path = None if cpu_problem() else native.find_library("litert_lm", "litert-lm")
    complete = path is not None and native.has_api(path)
    return Runtime(native.Library(path if complete else None), complete)


class DeviceTensor:
    """A tensor in the GPU's memory, which starts as zeros.

    Only a compiled graph knows which storage it needs, so its values stay on the host until it is first bound.
    """

    def __init__(self, shape: tuple[int, ...], dtype: str) -> None:
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self._library = runtime().library
        self.nbytes = 0  # on the device
        self._handle: ctypes.c_void_p | None = None
        self._host_values: NDArray[Any] | None = None

    def place(self, requirements: ctypes.c_void_p) -> ctypes.c_void_p:
        """Return the tensor's handle on the device. The first graph to ask chooses the storage."""
        with LOCK:
            if self._handle is None:
                values = self.read()
                size = ctypes.c_size_t()
                kind = native.TensorType(native.ELEMENT_TYPES[self.dtype.name], len(self.shape), 0, self.shape)
                environment = native.environment(self._library, native.GPU)
                self._handle = self._library.create(
                    "ManagedTensorBufferFromRequirements", environment, kind, requirements
                )
                weakref.finalize(self, _destroy, self._library, self._handle).atexit = False
                self._library.call("GetTensorBufferSize", self._handle, ctypes.byref(size))
                self.nbytes = size.value
                self._host_values = None
                self.write(values)
            return self._handle

    def read(self) -> NDArray[Any]:
        with LOCK:
            if self._handle is None:
                return np.zeros(self.shape, self.dtype) if self._host_values is None else self._host_values.copy()
            with self._map(_READ) as memory:
                return memory.copy()

    def write(self, values: NDArray[Any]) -> None:
        with LOCK:
            if self._handle is None:
                self._host_values = values.astype(self.dtype)
                return
            with self._map(_WRITE) as memory:
                memory[...] = values

    @contextlib.contextmanager
    def _map(self, mode: int) -> Iterator[NDArray[Any]]:
        """Yield the tensor as an array on the host. LiteRT converts from and to the device's layout and precision."""
        address = ctypes.c_void_p()
        self._library.call("LockTensorBuffer", self._handle, ctypes.byref(address), mode)
        try:
            size = math.prod(self.shape) * self.dtype.itemsize
            memory = (ctypes.c_byte * size).from_address(address.value or 0)
            yield np.frombuffer(memoryview(memory), self.dtype).reshape(self.shape)
        finally:
            self._library.call("UnlockTensorBuffer", self._handle)


def _destroy(library: native.Library, handle: ctypes.c_void_p) -> None:
    with LOCK:
        library.destroy("TensorBuffer", handle)
