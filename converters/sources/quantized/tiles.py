"""Scales that are stored as the matrix is, with one for each tile: the whole matrix, a row, a group or a block."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from converters.sources.quantized.matrix import Rows
from converters.sources.quantized.parts import FLOATS, Parts
from converters.sources.repository import StoredTensor


@dataclass(frozen=True)
class TiledScales:
    """`scales` has two axes, and each entry serves `height` outputs and `width` inputs."""

    scales: StoredTensor
    height: int
    width: int

    @classmethod
    def read(
        cls, parts: Parts, name: str, shape: tuple[int, int], heights: Collection[int], widths: Collection[int]
    ) -> "TiledScales":
        """Take the scales of a matrix of this `shape`. `heights` and `widths` are those that the config declares."""
        scales = parts.take(name, FLOATS)
        if len(scales.shape) != 2:
            scales = replace(scales, shape=(math.prod(scales.shape), 1))
        height = parts.group_size(shape[0], scales.shape[0], heights)
        width = parts.group_size(shape[1], scales.shape[1], widths)
        return cls(scales, height, width)

    def for_each_output(self, stored: StoredTensor) -> Rows:
        """Read the scales, or another tensor with an entry for each tile."""
        tiled = replace(stored, shape=self.scales.shape)

        def rows(start: int, stop: int) -> NDArray[Any]:
            tiles = np.arange(start, stop) // self.height
            entries = tiled.finite(tiled.values(tiles[0], tiles[-1] + 1))
            chosen: NDArray[Any] = entries[tiles - tiles[0]]
            return chosen

        return rows
