"""Reads many flatbuffer tables at once, as arrays, and checks each offset that it follows.

Fields are given by their numbers in the schema, counted from 0. So it also reads those that an older schema lacks.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]

_MOST_ENTRIES = 1 << 24  # of one kind, as tables that share a vector could name any number


class Flaw(ValueError):
    """Says what is wrong with the graph."""


def require(conditions: Any, flaw: str) -> None:
    if not np.all(conditions):
        raise Flaw(flaw)


class Tables:
    """Many flatbuffer tables of one kind, read as arrays. `parents` has the index of the table that holds each."""

    def __init__(self, data: memoryview, positions: Numbers, parents: Numbers) -> None:
        self._data = data
        self.positions = positions
        self.parents = parents
        self._layouts = positions - self._read("<i4", positions)
        self._layout_sizes = self._read("<u2", self._layouts)

    @classmethod
    def root(cls, data: memoryview) -> "Tables":
        """The one table that a flatbuffer begins with."""
        require(len(data) >= 8, "it is empty")
        return cls(data, np.array([int.from_bytes(data[:4], "little")], np.int64), np.zeros(1, np.int64))

    def __len__(self) -> int:
        return len(self.positions)

    def select(self, indices: Numbers) -> "Tables":
        return Tables(self._data, self.positions[indices], self.parents[indices])

    def targets(self, field: int) -> Numbers:
        """Where the vector, string or table lies that each table's field refers to, or 0 where it is absent."""
        at = self._field(field)
        targets = (at + self._read("<u4", at)) * (at > 0)
        require(targets < len(self._data), "an offset points outside it")
        return targets

    def strings(self, field: int) -> list[bytes]:
        """Each table's string, which is empty where it is absent."""
        starts, counts = self._vectors(field, 1)
        require(counts.sum() <= _MOST_ENTRIES, "its lists are too long")
        return [bytes(self._data[start : start + count]) for start, count in zip(starts, counts, strict=True)]

    def scalars(self, field: int, dtype: str) -> Numbers:
        """Each table's value of a scalar field, or 0 where it is absent."""
        at = self._field(field)
        return self._read(dtype, at) * (at > 0)

    def lengths(self, field: int, item_size: int) -> Numbers:
        """The length of each table's vector. This also checks that the vectors lie inside the data."""
        return self._vectors(field, item_size)[1]

    def numbers(self, field: int) -> tuple[Numbers, Numbers]:
        """The entries of every table's vector of int32, and for each its table's index."""
        places, parents = self._entries(field)
        return self._read("<i4", places), parents

    def child(self, field: int) -> "Tables":
        """The table that a field refers to, for each table that has the field."""
        at = self._field(field)
        present = at.nonzero()[0]
        return Tables(self._data, at[present] + self._read("<u4", at[present]), present)

    def children(self, field: int) -> "Tables":
        """The entries of every table's vector of tables."""
        places, parents = self._entries(field)
        return Tables(self._data, places + self._read("<u4", places), parents)

    def _read(self, dtype: str, at: Numbers) -> Numbers:
        starts = len(self._data) - np.dtype(dtype).itemsize + 1
        require((at >= 0) & (at < starts), "an offset points outside it")
        return np.ndarray((starts,), dtype, self._data, strides=(1,))[at].astype(np.int64)

    def _field(self, field: int) -> Numbers:
        """Where each table has this field, or 0 where it is absent."""
        listed = self._layout_sizes > 4 + 2 * field
        offsets = self._read("<u2", (self._layouts + 4 + 2 * field) * listed) * listed
        return (self.positions + offsets) * (offsets > 0)

    def _vectors(self, field: int, item_size: int) -> tuple[Numbers, Numbers]:
        """Where each table's vector starts, and its length."""
        heads = self.targets(field)
        counts = self._read("<u4", heads) * (heads > 0)
        require(heads + 4 + counts * item_size <= len(self._data), "a list runs past its end")
        return heads + 4, counts

    def _entries(self, field: int) -> tuple[Numbers, Numbers]:
        """Where each 4-byte entry of the vectors lies, and the index of its table."""
        starts, counts = self._vectors(field, 4)
        require(counts.sum() <= _MOST_ENTRIES, "its lists are too long")
        parents = np.repeat(np.arange(len(self)), counts.astype(np.intp))  # a 32-bit NumPy refuses int64 here
        return starts[parents] + 4 * (np.arange(len(parents)) - firsts(counts)[parents]), parents


def firsts(counts: Numbers) -> Numbers:
    """Where each group starts, if groups of these sizes lie end to end."""
    return np.asarray(counts.cumsum() - counts)
