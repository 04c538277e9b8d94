"""The CPU backend: one LiteRT CompiledModel on XNNPACK, and the arrays bound to it."""

import ctypes
import functools
import sys
import weakref
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.backends import native
from edge.backends.compilation import Compilation
from edge.backends.memory import Arrays
from edge.backends.profiler import Profiler
from edge.bundle.signatures import SignatureInfo
from edge.errors import BackendError


class _Buffer:
    """LiteRT's handle for an array, which it keeps alive."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array
        self.handle = _wrap(array)
        weakref.finalize(self, native.destroy, "TensorBuffer", self.handle).atexit = False


class Buffers:
    """The handles of one call, in the order that its signature takes them."""

    def __init__(self, inputs: Sequence[_Buffer], outputs: Sequence[_Buffer]) -> None:
        self.shapes = [buffer.array.shape for buffer in inputs]
        self._buffers = (inputs, outputs)
        self.inputs = (ctypes.c_void_p * len(inputs))(*(buffer.handle for buffer in inputs))
        self.outputs = (ctypes.c_void_p * len(outputs))(*(buffer.handle for buffer in outputs))


def _wrap(array: NDArray[Any]) -> ctypes.c_void_p:
    """Make a LiteRT tensor buffer that shares the array's memory."""
    if not array.flags.c_contiguous:
        raise BackendError("a graph needs contiguous arrays")
    # The buffer reaches to the end of the allocation, as LiteRT holds a dynamic output to its size in the last run.
    whole = array.base if isinstance(array.base, np.ndarray) else array
    start = array.ctypes.data
    room = whole.ctypes.data + whole.nbytes - start
    return native.create("TensorBufferFromHostMemory", _tensor_type(array.dtype, array.shape), start, room, None)


@functools.lru_cache(maxsize=64)
def _tensor_type(dtype: np.dtype[Any], shape: tuple[int, ...]) -> native.TensorType:
    return native.TensorType(native.ELEMENT_TYPES[dtype.name], len(shape), 0, shape)


def packed_size(graph_size: int) -> int:
    """An upper estimate of a weight cache's size, with room for padding."""
    return graph_size * 5 // 4 + (1 << 20)


def _stand_in_for_cache(size: int) -> str:
    """Without a weight cache each signature packs its own copy of the weights. On Linux a file in memory serves as one.

    `ulimit -f` holds for that file too, and XNNPACK aborts the process at the limit.
    """
    if sys.platform == "linux":
        import resource

        limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        if limit != resource.RLIM_INFINITY and limit < size:
            return ""
    return ":memory"


class CompiledModel:
    """A graph that is compiled for the CPU.

    It reads its weights from `data` in place. With no `selected` signatures it compiles them all.
    """

    def __init__(
        self,
        data: memoryview,
        threads: int,
        weight_cache: Path | None,
        selected: Collection[str] = (),
        profiled: bool = False,
    ) -> None:
        self._shapes: dict[int, list[tuple[int, ...]]] = {}
        # By the id of their array. A batch binds hundreds of arrays anew whenever one of its caches grows.
        self._buffers = weakref.WeakValueDictionary[int, _Buffer]()
        packed = native.encode_path(weight_cache) if weight_cache else _stand_in_for_cache(packed_size(len(data)))
        option_groups: dict[str, dict[str, Any]] = {
            "cpu_options": {"num_threads": threads, "weight_cache_file_path": packed},
            # Composites are inlined only if this group is given, and the cache must be packed from the same graph.
            "runtime_options_string": {"selected_signature_keys": sorted(selected), "enable_profiling": profiled},
        }
        self._compilation = Compilation(native.DEFAULT, native.CPU, data, option_groups)
        self._compiled = self._compilation.handle
        self.close = self._compilation.close
        self._run = native.DEFAULT.function("RunCompiledModel")
        self.profiler = Profiler(self._compiled) if profiled else None

    def bind(self, signature: SignatureInfo, inputs: Arrays, outputs: Arrays) -> Buffers:
        def in_call_order(side: str, arrays: Arrays) -> list[_Buffer]:
            return [self._buffer(arrays[name]) for name in self._compilation.names(signature.index, side, arrays)]

        return Buffers(in_call_order("Input", inputs), in_call_order("Output", outputs))

    def _buffer(self, array: NDArray[Any]) -> _Buffer:
        buffer = self._buffers.get(id(array))
        if buffer is None:
            buffer = self._buffers[id(array)] = _Buffer(array)
        return buffer

    def run(self, signature: SignatureInfo, buffers: Buffers) -> None:
        """Run a signature. It is resized first if it last ran on other shapes."""
        index = signature.index
        if self._shapes.get(index) != buffers.shapes:
            self._resize(index, buffers.shapes)
        inputs = buffers.inputs
        outputs = buffers.outputs
        if status := self._run(self._compiled, index, len(inputs), inputs, len(outputs), outputs):
            raise native.failure("RunCompiledModel", status)

    def _resize(self, index: int, shapes: list[tuple[int, ...]]) -> None:
        earlier = self._shapes.pop(index, None)  # a failure leaves the shapes unknown
        for position, shape in enumerate(shapes):
            is_changed = earlier is None or earlier[position] != shape
            if shape and is_changed:  # LiteRT refuses to give a scalar the shape that it has
                rank = len(shape)
                sizes = (ctypes.c_int * rank)(*shape)
                native.call("CompiledModelResizeInputTensorNonStrict", self._compiled, index, position, sizes, rank)
        self._shapes[index] = shapes
