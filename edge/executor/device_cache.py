"""A KV cache that stays on the GPU between calls."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.backends import Arrays, BoundCall, DeviceTensor, Graph
from edge.bundle import names
from edge.errors import BackendError
from edge.executor.kv_cache import CacheLayout, KVCache

_LANES = 4


class DeviceCache(KVCache):
    """Two banks: a call reads one and writes the other, since a kernel cannot do both to one buffer.

    The exception is `odml.cache_update`, which writes only the new positions, so both banks share its tensors.
    """

    def __init__(self, graph: Graph, layouts: Mapping[str, CacheLayout], capacity: int) -> None:
        super().__init__(graph, {}, capacity)
        self._layouts = layouts
        self._in_place = graph.gpu_needs.in_place
        tiled = (size for name, layout in layouts.items() if name in self._in_place for size in layout.shape[2:])
        if any(size % _LANES for size in tiled):
            raise BackendError(f"on a GPU this bundle needs a multiple of {_LANES} for its context: choose one")
        first = {name: DeviceTensor(layout.shape, layout.dtype) for name, layout in layouts.items()}
        twins = {name: DeviceTensor(at.shape, at.dtype) for name, at in layouts.items() if name not in self._in_place}
        self._banks = [first, first | twins] if twins else [first]
        self._current = 0

    def bind(self, signature: str, inputs: Arrays, outputs: Arrays) -> BoundCall:
        fixed = {name: _uploaded(inputs[name]) for name in inputs if name.startswith((names.CROSS, names.ADAPTED))}
        calls = [
            self._graph.bind(signature, {**inputs, **fixed, **bank}, {**outputs, **self._banks[index - 1]})
            for index, bank in enumerate(self._banks)
        ]
        self.nbytes = sum(tensor.nbytes for tensor in {tensor for bank in self._banks for tensor in bank.values()})

        def call() -> None:
            calls[self._current]()
            self._current = (self._current + 1) % len(calls)

        return call

    def resize(self, window: int, keep: int) -> None:
        """The window is always the length that the graph stores."""
        self.window = window

    def read(self, count: int, start: int = 0, row: int = 0) -> dict[str, NDArray[Any]]:
        rows = slice(row, row + 1)
        return {name: self._whole(name)[at.part(start, count, rows)].copy() for name, at in self._layouts.items()}

    def write(self, arrays: Arrays, start: int = 0, row: int = 0) -> None:
        for name, array in arrays.items():
            layout, whole = self._layouts[name], self._whole(name)
            whole[layout.part(start, array.shape[layout.axis or 0], slice(row, row + 1))] = array
            stored = whole
            if (order := self._order(name)) is not None:
                stored = np.empty_like(whole)
                stored.reshape(-1)[order] = whole
            self._banks[self._current][name].write(stored)

    def _whole(self, name: str) -> NDArray[Any]:
        stored, order = self._banks[self._current][name].read(), self._order(name)
        return stored if order is None else stored.reshape(-1)[order]

    def _order(self, name: str) -> NDArray[np.intp] | None:
        return _kernel_order(self._layouts[name], self._in_place[name]) if name in self._in_place else None


def _kernel_order(layout: CacheLayout, holds_keys: bool) -> NDArray[np.intp]:
    """For each entry of keys [1, G, S, d] or values [1, G, d, S], where it shows when LiteRT reads the tensor back.

    The in-place kernel fills the buffer in tiles that suit its products. LiteRT takes that buffer for an ordinary one,
    in which the last axis is cut into fours, and the number of the four varies slowest.
    """
    _, heads, rows, columns = layout.shape
    shown = np.arange(heads * rows * columns).reshape(heads, rows, -1, _LANES).transpose(2, 0, 1, 3)
    if holds_keys:  # heads, fours of d, S, 4 of d
        return shown.reshape(heads, -1, rows, _LANES).transpose(0, 2, 1, 3).reshape(layout.shape)
    tiles = shown.reshape(heads, columns // _LANES, -1, _LANES, _LANES)  # heads, fours of S, of d, 4 of S, 4 of d
    return tiles.transpose(0, 2, 4, 1, 3).reshape(layout.shape)


def new_cache(graph: Graph, layouts: Mapping[str, CacheLayout], capacity: int) -> KVCache:
    return (DeviceCache if graph.backend.kind == "gpu" else KVCache)(graph, layouts, capacity)


def _uploaded(array: NDArray[Any]) -> DeviceTensor:
    """For an input that never changes, and so is copied once and not at each call."""
    tensor = DeviceTensor(array.shape, array.dtype.name)
    tensor.write(array)
    return tensor
