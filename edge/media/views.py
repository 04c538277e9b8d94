"""The sizes at which an encoder sees a picture, and the pixels that it gets. Sizes are (width, height)."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edge.bundle.media import Levels, Patches, Resampling

Size = tuple[int, int]


def resized(picture: Image.Image, size: Size, filter_name: Resampling) -> Image.Image:
    return picture.resize(size, Image.Resampling[filter_name.upper()])


def colours(picture: Image.Image, levels: Levels | None = None) -> NDArray[np.float32]:
    """[height, width, 3], from 0 to 1 unless there are `levels`."""
    values = np.asarray(picture, np.float32)
    if levels is None:
        return values / np.float32(255)
    mean, deviation = np.array([levels.mean, levels.deviation], np.float32)
    return np.asarray((values * np.float32(levels.scale) - mean) / deviation)


def fitted(size: Size, longest_edge: int) -> Size:
    """In proportion, with that longest edge and an even shorter one."""
    short = _shorter_edge(size, longest_edge)
    return _oriented(size, longest_edge, max(1, short + short % 2))


def tile_grid(size: Size, side: int) -> Size:
    """The columns and rows of tiles that cover a picture."""
    along = math.ceil(max(size) / side)
    return _oriented(size, along, max(1, math.ceil(_shorter_edge(size, along * side) / side)))


def _shorter_edge(size: Size, longest_edge: int) -> int:
    ratio = size[0] / size[1]  # transformers divides in this order, and the rounding decides some sizes
    return int(longest_edge / ratio) if size[0] >= size[1] else int(longest_edge * ratio)


def _oriented(size: Size, longer: int, shorter: int) -> Size:
    return (longer, shorter) if size[0] >= size[1] else (shorter, longer)


def pooled_grid(size: Size, settings: Patches, budget: int) -> Size:
    """The columns and rows of pooled squares: the most within the budget, nearly in proportion."""
    side = settings.size * settings.pooling
    scale = math.sqrt(budget * side**2 / (size[0] * size[1]))
    longer, shorter = (math.floor(scale * edge / side) for edge in (max(size), min(size)))
    if shorter == 0:
        longer, shorter = min(max(size) // min(size), budget), 1
    return _oriented(size, longer, shorter)


def patches(
    values: NDArray[np.float32], patch: Size, *, planar: bool = False
) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
    """Row by row: each patch's colours, and its column and row. A `planar` patch has one colour after another."""
    columns, rows = values.shape[1] // patch[0], values.shape[0] // patch[1]
    values = values.reshape(rows, patch[1], columns, patch[0], 3)
    values = values.transpose((0, 2, 4, 1, 3) if planar else (0, 2, 1, 3, 4))
    row, column = np.divmod(np.arange(rows * columns, dtype=np.int32), columns)
    return values.reshape(rows * columns, -1), np.stack([column, row], axis=1)
