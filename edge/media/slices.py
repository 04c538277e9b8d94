"""How a picture is cut into slices of about one area, each in its own proportions. Sizes are (width, height)."""

import math

import numpy as np
from numpy.typing import NDArray

from edge.bundle.media import Slicing
from edge.media.views import Size


def grid(size: Size, side: int, most: int) -> Size:
    """The columns and rows: about as many slices as the area asks for, as square as can be. (0, 0) for none."""
    wanted = min(math.ceil(size[0] * size[1] / side**2), most)
    if wanted < 2:
        return 0, 0
    counts = range(max(2, wanted - 1), min(wanted + 1, most) + 1)
    grids = [(columns, count // columns) for count in counts for columns in range(1, count + 1) if not count % columns]
    return min(grids, key=lambda grid: abs(math.log(size[0] / size[1]) - math.log(grid[0] / grid[1])))


def view_size(size: Size, settings: Slicing, parts: Size = (1, 1)) -> Size:
    """In whole patches, of one of so many columns and rows of a picture."""
    width, height = (_units(edge, count) for edge, count in zip(size, parts, strict=True))
    ratio = width / height
    height = int(settings.side / math.sqrt(ratio))
    columns, rows = _units(int(height * ratio), settings.patch), _units(height, settings.patch)
    if columns >= rows:
        columns = min(columns, settings.most_patches // rows)
    else:
        rows = min(rows, settings.most_patches // columns)
    return columns * settings.patch, rows * settings.patch


def _units(length: int, unit: int) -> int:
    return max(1, round(length / unit))


def table_positions(positions: NDArray[np.int32], places: int) -> NDArray[np.int32]:
    """Each patch's column and row, when its view is stretched over a square table with `places` on a side."""
    # The model was trained with float32 here, and its rounding decides the patches that lie on a border.
    fractions = positions.astype(np.float32) * (1 / (positions.max(axis=0) + 1).astype(np.float32))
    borders = np.arange(1, places, dtype=np.float32) / np.float32(places)
    return np.asarray(np.searchsorted(borders, fractions, side="right"), np.int32)
