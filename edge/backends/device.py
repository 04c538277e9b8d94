"""The process's connection to the GPU, and tensors in its memory."""

import contextlib
import ctypes
import functools
import math
import threading
import weakref
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge.backends import native
from edge.bundle.litert_lm import cpu_problem

LOCK = threading.RLock()  # all graphs share one device and one queue, which take one caller at a time

# LiteRtTensorBufferLockMode
_READ = 0
_WRITE = 1


class Traffic(NamedTuple):
    """Bytes that have crossed between the host and the GPU."""

    to_gpu: int = 0
    from_gpu: int = 0

    def plus(self, other: "Traffic") -> "Traffic":
        return Traffic(self.to_gpu + other.to_gpu, self.from_gpu + other.from_gpu)

    def since(self, earlier: "Traffic") -> "Traffic":
        return Traffic(self.to_gpu - earlier.to_gpu, self.from_gpu - earlier.from_gpu)


class _ThreadState(threading.local):
    traffic = Traffic()
    marker: "DeviceTensor | None" = None  # a small tensor of the last call


_THREAD = _ThreadState()


def traffic() -> Traffic:
    """All that this thread has copied so far."""
    return _THREAD.traffic


def note_call(tensors: Collection["DeviceTensor"]) -> None:
    """Tell `wait` of a call on these tensors, which the GPU may not have begun yet."""
    _THREAD.marker = min(tensors, key=lambda tensor: tensor.nbytes)


def wait() -> None:
    """Return when the GPU has finished this thread's calls.

    Its queue runs in order, so any read waits for them. LiteRT's events do not: on WebGPU they are signalled at once.
    """
    marker = _THREAD.marker
    _THREAD.marker = None
    if marker:
        marker.read()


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
            _THREAD.traffic = _THREAD.traffic.plus(Traffic(from_gpu=size) if mode == _READ else Traffic(to_gpu=size))
            memory = (ctypes.c_byte * size).from_address(address.value or 0)
            yield np.frombuffer(memoryview(memory), self.dtype).reshape(self.shape)
        finally:
            self._library.call("UnlockTensorBuffer", self._handle)


def on_host(tensor: NDArray[Any] | DeviceTensor) -> NDArray[Any]:
    """The array itself, or a copy of what is on the device."""
    return tensor.read() if isinstance(tensor, DeviceTensor) else tensor


def _destroy(library: native.Library, handle: ctypes.c_void_p) -> None:
    with LOCK:
        library.destroy("TensorBuffer", handle)
