"""Resizes a picture for a vision encoder, and cuts it into patches. Sizes are (width, height)."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edge.bundle.media import Levels, Resampling
from edge.bundle.tiling import Size


def resize(picture: Image.Image, size: Size, filter_name: Resampling) -> Image.Image:
    return picture.resize(size, Image.Resampling[filter_name.upper()])


def pixel_values(picture: Image.Image, levels: Levels | None = None) -> NDArray[np.float32]:
    """The pixels as [height, width, 3], standardised by `levels`, or else from 0 to 1."""
    values = np.asarray(picture, np.float32)
    if levels is None:
        return values * np.float32(1 / 255)  # as LiteRT-LM does: an int8 encoder would magnify a division's last bit
    mean, deviation = np.array([levels.mean, levels.deviation], np.float32)
    return np.asarray((values * np.float32(levels.scale) - mean) / deviation)


def patchify(
    values: NDArray[np.float32], patch: Size, *, planar: bool = False
) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
    """Cut pixel values into patches, row by row. Returns each patch's values, and its column and row.

    A `planar` patch holds one colour after another, and any other holds one pixel after another.
    """
    columns = values.shape[1] // patch[0]
    rows = values.shape[0] // patch[1]
    values = values.reshape(rows, patch[1], columns, patch[0], 3)
    values = values.transpose((0, 2, 4, 1, 3) if planar else (0, 2, 1, 3, 4))
    row, column = np.divmod(np.arange(rows * columns, dtype=np.int32), columns)
    return values.reshape(rows * columns, -1), np.stack([column, row], axis=1)
