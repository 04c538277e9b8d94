"""A KV cache that stays on the GPU between calls."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.backends import Arrays, BoundCall, DeviceTensor, Graph
from edge.bundle import names
from edge.errors import BackendError
from edge.executor.kv_cache import KVCache
from edge.executor.state_kinds import StateKind

_LANES = 4


class DeviceCache(KVCache):
    """Has two banks of tensors: a call reads one and writes the other, since a kernel cannot do both to one buffer.

    The exception is `odml.cache_update`, which writes only the new positions, so both banks share its tensors.
    """

    def __init__(self, graph: Graph, kinds: Mapping[str, StateKind], capacity: int) -> None:
        super().__init__(graph, {}, capacity)
        self.kinds = kinds
        self._in_place = graph.gpu_needs.in_place
        tiled = (size for name, kind in kinds.items() if name in self._in_place for size in kind.shape[2:])
        if any(size % _LANES for size in tiled):
            raise BackendError(f"on a GPU this bundle needs a multiple of {_LANES} for its context: choose one")
        first = {name: DeviceTensor(kind.shape, kind.dtype) for name, kind in kinds.items()}
        doubled = {name: kind for name, kind in kinds.items() if name not in self._in_place}
        second = first | {name: DeviceTensor(kind.shape, kind.dtype) for name, kind in doubled.items()}
        self._banks = [first, second] if doubled else [first]
        self._current = 0

    def bind(self, graph: Graph, name: str, inputs: Arrays, outputs: Arrays) -> BoundCall:
        constants = {key: _uploaded(inputs[key]) for key in inputs if key.startswith((names.CROSS, names.ADAPTED))}
        calls = [
            graph.bind(name, {**inputs, **constants, **bank}, {**outputs, **self._banks[index - 1]})
            for index, bank in enumerate(self._banks)
        ]
        tensors = {tensor for bank in self._banks for tensor in bank.values()}
        self.nbytes = sum(tensor.nbytes for tensor in tensors)

        def call() -> None:
            calls[self._current]()
            self._current = (self._current + 1) % len(calls)

        return call

    def resize(self, length: int, keep: int) -> None:
        """Nothing moves, since a GPU's cache always has the length that the graph stores."""
        self.length = length

    def checkpoint(self, count: int, start: int = 0, row: int = 0) -> dict[str, NDArray[Any]]:
        return {name: kind.checkpoint(self._download(name), row, start, count) for name, kind in self.kinds.items()}

    def restore(self, saved: Arrays, start: int = 0, row: int = 0) -> None:
        for name, array in saved.items():
            whole = self._download(name)
            self.kinds[name].restore(whole, array, row, start)
            self._upload(name, whole)

    def _download(self, name: str) -> NDArray[Any]:
        stored = self._banks[self._current][name].read()
        order = self._order(name)
        return stored if order is None else stored.reshape(-1)[order]

    def _upload(self, name: str, whole: NDArray[Any]) -> None:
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


def _uploaded(array: NDArray[Any]) -> DeviceTensor:
    """For an input that never changes, and so is copied once and not at each call."""
    tensor = DeviceTensor(array.shape, array.dtype.name)
    tensor.write(array)
    return tensor
