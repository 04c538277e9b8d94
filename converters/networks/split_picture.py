"""The graph that splits a picture into tiles and a view of the whole for LiteRT-LM, for an encoder of patches.

It works as the one in `tiles.py` does, but the whole keeps its proportions. LiteRT-LM scales every picture to one area
and does not tell its size, so each gets the grid and the view that a large picture of its proportions gets in edge-lm.
"""

import itertools
import math
import statistics
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from converters import specs
from converters.graph import DType, Signature, Tensor, constant, ops
from converters.networks import tiles
from converters.networks.merging_vision import PatchGrid, divide, encode_views
from converters.quantize import ConstantPool
from edge.bundle.media import Patches
from edge.bundle.patching import Handover, tile_grids, tile_prefixes, tile_tokens, view_tokens
from edge.bundle.tiling import Size


def split_signature(
    pool: ConstantPool, spec: specs.MergingVision, embedding: specs.Embedding, handover: Handover
) -> Signature:
    patches = spec.settings.patches
    assert patches
    assert patches.splitting
    picture = tiles.PictureInput.declare(handover.side, handover.patches)
    # Of the grids with the same proportions, a large picture takes the last.
    by_ratio = {Fraction(*grid): grid for grid in tile_grids(patches, patches.tokens)}
    ratios = sorted(by_ratio)
    layouts = [_layout(spec, patches, by_ratio[ratio]) for ratio in ratios]
    choice = _nearest(ratios, picture)

    across, down = picture.axes(layouts, choice)
    counts = [math.prod(layout.grid) for layout in layouts]
    reach = _reach(spec, max(counts) / statistics.mean(counts))  # the picture has the area of the most tiles
    encoded = _encode_tiles(pool, spec, picture, across, down, reach)
    whole_rows = 0
    spare_rows = None
    if patches.splitting.whole_prefix is not None:
        whole_rows = view_tokens(patches, patches.tokens)
        grid = _whole_grid(patches, picture, handover.per_square, encoded)
        encoded.append(encode_views(pool, spec, _sample_whole(spec, picture, across, down, grid), grid))
        real_rows = ops.div(ops.mul(grid.columns, grid.rows), spec.merge**2)
        spare_rows = ops.reshape(ops.add(ops.mul(real_rows, -1), whole_rows), [1, 1])
    views = tiles.Views(ops.concat(encoded, 1), tile_tokens(patches), whole_rows, spare_rows)
    return tiles.lay_out(pool, embedding, picture, views, layouts, choice)


def _layout(spec: specs.MergingVision, patches: Patches, grid: Size) -> specs.TileLayout:
    assert patches.splitting
    prefixes = tile_prefixes(patches.splitting, grid)
    if patches.splitting.whole_prefix is not None:
        prefixes.append(patches.splitting.whole_prefix)
    return specs.TileLayout(grid, [token for prefix in prefixes for token in (spec.marker_ids[prefix], None)])


def _nearest(ratios: Sequence[Fraction], picture: tiles.PictureInput) -> Tensor:
    """The index of the ratio that is nearest to the picture's, as [1]. Its columns and rows were rounded down."""
    midpoints = [float(lower + upper) / 2 for lower, upper in itertools.pairwise(ratios)]
    thresholds = ops.mul(constant([[*midpoints, 1e9]]), ops.add(picture.rows, 0.5))  # never empty
    passed = ops.cast(ops.greater(ops.add(picture.columns, 0.5), thresholds), DType.FLOAT32)
    return ops.cast(ops.reshape(ops.total(passed), [1]), DType.INT32)


def _encode_tiles(
    pool: ConstantPool,
    spec: specs.MergingVision,
    picture: tiles.PictureInput,
    across: tiles.Axis,
    down: tiles.Axis,
    reach: int,
) -> list[Tensor]:
    """The embeddings of as many tiles as the largest grid has, a few tiles in each tensor."""
    patches = spec.settings.patches
    assert patches
    assert patches.splitting
    side = patches.splitting.side
    along = side // patches.size
    zero = ops.reshape(ops.mul(picture.columns, 0), [1, 1, 1, 1])  # a GPU takes no op that has only constants
    length = ops.add(zero, along)
    grid = PatchGrid(ops.add(zero, _numbers(along**2)), length, length)
    encoded: list[Tensor] = []
    for part_across, part_down in tiles.a_few_at_a_time(across, down, encoded):
        views = picture.sample_tiles(part_across, part_down, side, reach)
        count = views.shape[0]
        strips = ops.reshape(views, [count * along, patches.size, along, patches.size * 3])
        cut = ops.reshape(ops.transpose(strips, [0, 2, 1, 3]), [1, count, along**2, -1])
        encoded.append(encode_views(pool, spec, cut, grid))
    return encoded


def _whole_grid(patches: Patches, picture: tiles.PictureInput, per_square: int, encoded: Sequence[Tensor]) -> PatchGrid:
    """The patches of the view of the whole. It waits for the `encoded` tiles."""
    most = view_tokens(patches, patches.tokens)
    lengths = []
    for length in (picture.columns, picture.rows):
        squares, _ = divide(tiles.after(encoded, length), per_square)
        lengths.append(ops.reshape(ops.mul(ops.clamp(squares, 1, most), patches.pooling), [1, 1, 1, 1]))
    columns, rows = lengths
    return PatchGrid(ops.add(ops.mul(columns, 0), _numbers(most * patches.pooling**2)), columns, rows)


def _sample_whole(
    spec: specs.MergingVision, picture: tiles.PictureInput, across: tiles.Axis, down: tiles.Axis, grid: PatchGrid
) -> Tensor:
    """Shrink the picture to the grid's patches, [1, 1, patches, colours]. Each is sampled as if it were a tile."""
    patches = spec.settings.patches
    assert patches
    count = grid.numbers.shape[2]
    column, row = grid.places()
    across = across._replace(tiles=ops.reshape(grid.columns, [1, 1]), places=ops.reshape(column, [count, 1]))
    down = down._replace(tiles=ops.reshape(grid.rows, [1, 1]), places=ops.reshape(row, [count, 1]))
    reach = _reach(spec, picture.pixels.shape[0] / (count * patches.size**2))
    sampled = picture.sample_tiles(across, down, patches.size, reach)
    return ops.reshape(sampled, [1, 1, count, -1])


def _reach(spec: specs.MergingVision, shrinkage: float) -> int:
    """Over how many pixels a mean blurs about as much as the model's filter does, as it divides an area by this."""
    softness = 2 if spec.settings.filter == "bilinear" else 1
    return max(1, round(math.sqrt(shrinkage * softness)))


def _numbers(count: int) -> Tensor:
    return constant(np.arange(count).reshape(1, 1, count, 1))
