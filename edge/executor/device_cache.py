"""A KV cache that stays on the GPU between calls."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.backends import Arrays, BoundCall, DeviceTensor, Graph, on_host
from edge.backends.gpu import GpuTensors
from edge.bundle import names
from edge.errors import BackendError
from edge.executor.kv_cache import KVCache
from edge.executor.state_kinds import StateKind

_LANES = 4


class DeviceCache(KVCache):
    """Has two banks of tensors: a call reads one and writes the other, since a kernel cannot do both to one buffer.

    The exception is `odml.cache_update`, which writes only the new positions, so both banks share its tensors.
    """

    def __init__(self, graph: Graph, kinds: Mapping[str, StateKind], capacity: int, rows: int = 1) -> None:
        super().__init__(graph, {}, capacity, rows)
        self.kinds = kinds
        self._in_place = graph.gpu_needs.in_place
        self._capacity = capacity
        tiled = (size for name, kind in kinds.items() if name in self._in_place for size in kind.shape[2:])
        if any(size % _LANES for size in tiled):
            raise BackendError(f"on a GPU this bundle needs a multiple of {_LANES} for its context: choose one")
        first = {name: self._new_tensor(kind) for name, kind in kinds.items()}
        doubled = {name: self._new_tensor(kind) for name, kind in kinds.items() if name not in self._in_place}
        self._banks = [first, first | doubled] if doubled else [first]
        self._current = 0

    def _new_tensor(self, kind: StateKind) -> DeviceTensor:
        shape = kind.batch_shape if self._rows > 1 else None
        return DeviceTensor(shape or kind.shape_for(self._capacity, self._rows), kind.dtype)

    def new_output(self, shape: Sequence[int], dtype: str) -> DeviceTensor:
        """It crosses to the host only if it is read."""
        return DeviceTensor(tuple(shape), dtype)

    def bind(self, graph: Graph, name: str, inputs: GpuTensors, outputs: GpuTensors) -> BoundCall:
        """A signature that only reads the cache, as a drafter's does, leaves the banks as they are."""
        signature = graph.signatures[name]
        constants = {key: _uploaded(inputs[key]) for key in inputs if key.startswith((names.CROSS, names.ADAPTED))}
        calls = []
        for index, bank in enumerate(self._banks):
            read = {key: tensor for key, tensor in bank.items() if key in signature.inputs}
            written = {key: tensor for key, tensor in self._banks[index - 1].items() if key in signature.outputs}
            calls.append(graph.bind(name, {**inputs, **constants, **read}, {**outputs, **written}))
        tensors = {tensor for bank in self._banks for tensor in bank.values()}
        self.nbytes = sum(tensor.nbytes for tensor in tensors)
        writes = not signature.outputs.keys().isdisjoint(self.kinds)

        def call() -> None:
            calls[self._current]()
            if writes:
                self._current = (self._current + 1) % len(calls)

        return call

    def resize(self, length: int, keep: int) -> None:
        """Nothing moves, since a GPU's cache always has the length that the graph stores."""
        self.length = length

    def checkpoint(self, count: int, start: int = 0, row: int = 0) -> dict[str, NDArray[Any]]:
        return {name: kind.checkpoint(self._read(name), row, start, count) for name, kind in self.kinds.items()}

    def restore(self, saved: Arrays, start: int = 0, row: int = 0) -> None:
        for name, array in saved.items():
            whole = self._read(name)
            self.kinds[name].restore(whole, array, row, start)
            self._upload(name, whole)

    def _read(self, name: str) -> NDArray[Any]:
        stored = self._banks[self._current][name].read()
        order = self._order(name)
        whole = stored if order is None else stored.reshape(-1)[order]
        return whole.reshape(self.kinds[name].shape_for(self._capacity, self._rows))

    def _upload(self, name: str, whole: NDArray[Any]) -> None:
        whole = self.kinds[name].as_declared(whole, self._rows)
        stored = whole
        if (order := self._order(name)) is not None:
            stored = np.empty_like(whole)
            stored.reshape(-1)[order] = whole
        self._banks[self._current][name].write(stored)

    def _order(self, name: str) -> NDArray[np.intp] | None:
        return _kernel_order(self.kinds[name].shape, self._in_place[name]) if name in self._in_place else None


def _kernel_order(shape: tuple[int, ...], holds_keys: bool) -> NDArray[np.intp]:
    """For each entry of keys [1, G, S, d] or values [1, G, d, S], where it shows when LiteRT reads the tensor back.

    The in-place kernel fills the buffer in tiles that suit its products. LiteRT takes that buffer for an ordinary one,
    in which the last axis is cut into fours, and the number of the four varies slowest.
    """
    _, heads, rows, columns = shape
    shown = np.arange(heads * rows * columns).reshape(heads, rows, -1, _LANES).transpose(2, 0, 1, 3)
    if holds_keys:  # heads, fours of d, S, 4 of d
        return shown.reshape(heads, -1, rows, _LANES).transpose(0, 2, 1, 3).reshape(shape)
    tiles = shown.reshape(heads, columns // _LANES, -1, _LANES, _LANES)  # heads, fours of S, of d, 4 of S, 4 of d
    return tiles.transpose(0, 2, 4, 1, 3).reshape(shape)


def _uploaded(array: NDArray[Any] | DeviceTensor) -> DeviceTensor:
    """For an input that never changes, and so is copied once and not at each call."""
    tensor = DeviceTensor(array.shape, array.dtype.name)
    tensor.write(on_host(array))
    return tensor
