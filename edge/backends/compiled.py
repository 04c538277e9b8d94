"""The CPU backend: one LiteRT CompiledModel on XNNPACK, and the arrays bound to it."""

import ctypes
import functools
import sys
import weakref
from collections.abc import Collection, Mapping, Sequence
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


class Buffers:
    """LiteRT's handles for some arrays, in the order that a signature takes them."""

    def __init__(self, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[Any]]) -> None:
        self.shapes = [array.shape for array in inputs]
        self._arrays = {id(array): array for array in (*inputs, *outputs)}
        handles: dict[int, ctypes.c_void_p] = {}
        weakref.finalize(self, _destroy_buffers, handles).atexit = False
        for key, array in self._arrays.items():
            handles[key] = _wrap(array)
        self.inputs = (ctypes.c_void_p * len(inputs))(*(handles[id(array)] for array in inputs))
        self.outputs = (ctypes.c_void_p * len(outputs))(*(handles[id(array)] for array in outputs))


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


def _destroy_buffers(handles: Mapping[int, ctypes.c_void_p]) -> None:
    for handle in handles.values():
        native.destroy("TensorBuffer", handle)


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
        def in_call_order(side: str, arrays: Arrays) -> list[NDArray[Any]]:
            return [arrays[name] for name in self._compilation.names(signature.index, side, len(arrays))]

        return Buffers(in_call_order("Input", inputs), in_call_order("Output", outputs))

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
        self._shapes.pop(index, None)  # a failure leaves the shapes unknown
        for position, shape in enumerate(shapes):
            if shape:  # LiteRT refuses to give a scalar the shape that it has
                rank = len(shape)
                sizes = (ctypes.c_int * rank)(*shape)
                native.call("CompiledModelResizeInputTensorNonStrict", self._compiled, index, position, sizes, rank)
        self._shapes[index] = shapes
