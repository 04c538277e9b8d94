"""How a picture is divided into tiles, and the text around them. Sizes are (width, height).

edge-lm follows this plan as it prepares a picture. For LiteRT-LM, the converter builds it into the encoder's graph.
"""

import math
from typing import NamedTuple

from edge.bundle.media import Tiling

Size = tuple[int, int]

_PATCHES_ACROSS_TILE = 16


class TilePlan(NamedTuple):
    sizes: tuple[Size, ...]  # the picture is resized to each in turn
    grid: Size  # columns and rows; (0, 0) if there is only the view of the whole


def plan_tiles(size: Size, tiling: Tiling, side: int, most_views: int | None) -> TilePlan:
    """Choose the largest grid whose tiles, with the view of the whole, are within `most_views`."""
    if not tiling.split:
        return TilePlan((_fit_size(size, tiling.longest_edge),), (0, 0))
    shorter_edges = range((tiling.longest_edge - 1) // side * side, 0, -side)
    for edge in (tiling.longest_edge, *shorter_edges):
        fitted = _fit_size(size, edge)
        columns, rows = _tile_grid(fitted, side)
        if most_views is None or columns * rows + 1 <= most_views:
            break
    grid = (columns, rows) if columns * rows > 1 else (0, 0)
    return TilePlan((fitted, (columns * side, rows * side)), grid)


def tiles_text(tiling: Tiling, grid: Size, token: str) -> str:
    """The text that stands before the view of the whole, with one `token` for each tile."""
    columns, rows = grid
    text = ""
    for row in range(rows):
        for column in range(columns):
            text += tiling.tile_prefix.replace("{row}", str(row + 1)).replace("{column}", str(column + 1)) + token
        text += tiling.row_suffix
    return text + tiling.grid_suffix if rows else text


def most_tiles(tiling: Tiling, side: int) -> int:
    """How many tiles a picture with no budget of its own can have, whatever its proportions."""
    across = math.ceil(tiling.longest_edge / side)
    shapes = [(across * side, rows * side) for rows in range(1, across + 1)]
    shapes += [(columns * side, side) for columns in range(1, across + 1)]
    return max(math.prod(plan_tiles(shape, tiling, side, tiling.most_views).grid) for shape in shapes)


def patches_for_tiles(tiles: int, side: int) -> tuple[int, int]:
    """The side and the number of the patches in which LiteRT-LM hands over a picture with the area of these tiles.

    They are small, so that their columns and rows tell the picture's proportions to about a fiftieth.
    """
    patch_side = max(1, side // _PATCHES_ACROSS_TILE)
    return patch_side, tiles * (side // patch_side) ** 2


def _fit_size(size: Size, longest_edge: int) -> Size:
    """Scale a size in proportion to that longest edge, and round its shorter edge up to an even number."""
    short = _shorter_edge(size, longest_edge)
    return orient_like(size, longest_edge, max(1, short + short % 2))


def _tile_grid(size: Size, side: int) -> Size:
    """The columns and rows of tiles that cover a picture."""
    along = math.ceil(max(size) / side)
    return orient_like(size, along, max(1, math.ceil(_shorter_edge(size, along * side) / side)))


def _shorter_edge(size: Size, longest_edge: int) -> int:
    ratio = size[0] / size[1]  # transformers divides in this order, and the rounding decides some sizes
    return int(longest_edge / ratio) if size[0] >= size[1] else int(longest_edge * ratio)


def orient_like(size: Size, longer: int, shorter: int) -> Size:
    """Order two edges as a width and a height, so that they are landscape if `size` is."""
    return (longer, shorter) if size[0] >= size[1] else (shorter, longer)
