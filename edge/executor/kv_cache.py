"""The KV cache of one session."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge.backends import Arrays, BoundCall, Graph, allocate
from edge.bundle import names

_ALIGNMENT = 64


class CacheLayout(NamedTuple):
    """One cache tensor: its shape, and the axis that runs over positions. With no such axis it is carried whole."""

    shape: tuple[int, ...]
    dtype: str
    axis: int | None
    overwrites: bool = False  # a chunk replaces values that its own tokens still need, as in a ring

    def sized(self, length: int) -> tuple[int, ...]:
        if self.axis is None:
            return self.shape
        return (*self.shape[: self.axis], length, *self.shape[self.axis + 1 :])

    def room(self, length: int) -> int:
        """The bytes that it takes, up to where the next tensor can be aligned."""
        return -(-math.prod(self.sized(length)) * np.dtype(self.dtype).itemsize // _ALIGNMENT) * _ALIGNMENT

    def part(self, start: int, count: int, rows: slice = slice(None)) -> tuple[slice, ...]:
        """The index of those positions."""
        if self.axis is None:
            return (slice(None),)
        return (rows, *[slice(None)] * (self.axis - 1), slice(start, start + count))


class KVCache:
    """Address space for `capacity` positions, of which the tensors use the front, packed to the current window.

    A graph therefore sees a small cache with no slice to copy, and memory past the window is never touched.
    """

    def __init__(self, graph: Graph, layouts: Mapping[str, CacheLayout], capacity: int) -> None:
        self._graph = graph
        self.window = 0
        self.nbytes = 0  # that may be resident
        self.arrays: dict[str, NDArray[Any]] = {}
        fixed_first = sorted(layouts.items(), key=lambda entry: entry[1].axis is not None)  # so that those never move
        self._layouts: Mapping[str, CacheLayout] = dict(fixed_first)
        self._memory = allocate([sum(layout.room(capacity) for layout in layouts.values())], "uint8", large=True)

    def bind(self, signature: str, inputs: Arrays, outputs: Arrays) -> BoundCall:
        """A call that also reads and updates this cache. It lasts until the next `resize`."""
        # Exported prefills may write a ring before they have read it, so they get another array to write to.
        layouts = {} if signature == names.DECODE else self._layouts
        apart = {name: allocate(layout.shape, layout.dtype) for name, layout in layouts.items() if layout.overwrites}
        call = self._graph.bind(signature, {**inputs, **self.arrays}, {**outputs, **self.arrays, **apart})

        def call_and_copy() -> None:
            call()
            self.write(apart)

        return call_and_copy if apart else call

    def resize(self, window: int, keep: int) -> None:
        """Change the window, and carry over the first `keep` positions."""
        grows, self.window = window > self.window, 0  # until every tensor has moved
        starts = itertools.accumulate((layout.room(window) for layout in self._layouts.values()), initial=0)
        places = list(zip(self._layouts.items(), starts, strict=False))
        for (name, layout), start in reversed(places) if grows else places:  # so that none lands on one yet to move
            resized = np.ndarray(layout.sized(window), layout.dtype, self._memory, start)
            if keep and layout.axis is not None:
                filled = layout.part(0, keep)
                resized[filled] = self.arrays[name][filled]  # NumPy copes with the overlap
            self.arrays[name] = resized
        self.window, self.nbytes = window, max(self.nbytes, sum(array.nbytes for array in self.arrays.values()))

    def read(self, count: int, start: int = 0, row: int = 0) -> dict[str, NDArray[Any]]:
        """Copies of `count` positions of one sequence."""
        rows = slice(row, row + 1)
        return {name: array[self._layouts[name].part(start, count, rows)].copy() for name, array in self.arrays.items()}

    def write(self, arrays: Arrays, start: int = 0, row: int = 0) -> None:
        """The reverse of `read`. The window must reach as far."""
        self._graph.touch()
        for name, array in arrays.items():
            layout = self._layouts[name]
            self.arrays[name][layout.part(start, array.shape[layout.axis or 0], slice(row, row + 1))] = array

    def clear(self) -> None:
        """Zero the tensors that are carried whole, since no mask hides what a recurrent state holds."""
        whole = {name: layout for name, layout in self._layouts.items() if layout.axis is None}
        self.write({name: np.zeros(layout.shape, layout.dtype) for name, layout in whole.items()})
