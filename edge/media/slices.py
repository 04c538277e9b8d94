"""The geometry of cutting a picture into slices of about one area. Sizes are (width, height)."""

import math

import numpy as np
from numpy.typing import NDArray

from edge.bundle.media import Slicing
from edge.bundle.tiling import Size


def grid(size: Size, side: int, most: int) -> Size:
    """Choose the columns and rows of slices, or (0, 0) if the picture needs none.

    There are about as many slices as squares of `side` would cover the picture, and each is as square as can be.
    """
    width, height = size
    wanted = min(math.ceil(width * height / side**2), most)
    if wanted < 2:
        return 0, 0
    grids = []
    for count in range(max(2, wanted - 1), min(wanted + 1, most) + 1):
        grids += [(columns, count // columns) for columns in range(1, count + 1) if count % columns == 0]
    log_ratio = math.log(width / height)
    return min(grids, key=lambda grid: abs(log_ratio - math.log(grid[0] / grid[1])))


def view_size(size: Size, config: Slicing, parts: Size = (1, 1)) -> Size:
    """The size at which the encoder sees one slice, when a picture is cut into `parts` columns and rows.

    It is in pixels, and holds a whole number of patches.
    """
    ratio = _divide_rounding(size[0], parts[0]) / _divide_rounding(size[1], parts[1])
    height = int(config.side / math.sqrt(ratio))
    width = int(height * ratio)
    columns = _divide_rounding(width, config.patch)
    rows = _divide_rounding(height, config.patch)
    if columns >= rows:
        columns = min(columns, config.most_patches // rows)
    else:
        rows = min(rows, config.most_patches // columns)
    return columns * config.patch, rows * config.patch


def _divide_rounding(length: int, unit: int) -> int:
    return max(1, round(length / unit))


def table_positions(positions: NDArray[np.int32], places: int) -> NDArray[np.int32]:
    """Each patch's column and row, when its view is stretched over a square table with `places` on a side."""
    # The model was trained with float32 here, and its rounding decides the patches that lie on a border.
    fractions = positions.astype(np.float32) * (1 / (positions.max(axis=0) + 1).astype(np.float32))
    borders = np.arange(1, places, dtype=np.float32) / np.float32(places)
    return np.asarray(np.searchsorted(borders, fractions, side="right"), np.int32)
