"""The graph that cuts a picture into tiles for LiteRT-LM, which cannot do that itself.

LiteRT-LM scales the picture in proportion to a fixed area, and hands it over as patches, row by row. From their number
across and down, the graph chooses the grid that edge-lm would. It samples the tiles, shrinks them to the view of the
whole, encodes each view, and lays their rows out between the embeddings of the tokens that mark them.

A GPU has no loops, so the graph always encodes as many tiles as its largest grid has.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from converters import specs
from converters.graph import DType, Signature, Tensor, constant, ops, placeholder
from converters.networks.embedder import embed, of_tokens
from converters.quantize import ConstantPool
from edge.bundle import names
from edge.bundle.tiling import patches_for_tiles

# Views, [count, side, side, 3], to their embeddings, [1, count * rows, D].
Encode = Callable[[Tensor], Tensor]

_TILES_AT_ONCE = 4  # more take more memory, and fewer make a larger graph, which is slower to write and to load
_LANCZOS_LOBES = 3


class Axis(NamedTuple):
    """The picture across, or down. Each tensor but `places` is one number, as [1, 1].

    A GPU would take the only axis of a vector for a batch, and broadcast it wrongly.
    """

    pixels: Tensor
    tiles: Tensor
    places: Tensor  # [tiles, 1]: each tile's column, or its row
    patch_stride: Tensor  # how far apart, in the list of all pixels, two neighbouring patches lie
    pixel_stride: int  # the same for two pixels within a patch


class _Tap(NamedTuple):
    """One of the pixels from which each point of a tile's axis is mixed. Both tensors are [tiles, side]."""

    offsets: Tensor
    weights: Tensor


class PictureInput(NamedTuple):
    """The picture as LiteRT-LM hands it over."""

    inputs: dict[str, Tensor]
    pixels: Tensor  # [pixels, 3], patch by patch
    columns: Tensor  # [1, 1]: how many patches it has across
    rows: Tensor  # and down
    patch_side: int

    @classmethod
    def declare(cls, patch_side: int, patch_count: int) -> "PictureInput":
        patches = placeholder([1, patch_count, 3 * patch_side**2])
        positions = placeholder([1, patch_count, 2], DType.INT32)  # padding has the position -1
        extent = ops.add(ops.greatest(ops.cast(positions, DType.FLOAT32), 1), 1)
        columns, rows = ops.split(ops.reshape(extent, [1, 2]), 1, [1, 1])
        inputs = {names.IMAGES: patches, names.PATCH_POSITIONS: positions}
        return cls(inputs, ops.reshape(patches, [-1, 3]), columns, rows, patch_side)

    def axes(self, layouts: Sequence[specs.TileLayout], choice: Tensor) -> tuple[Axis, Axis]:
        """The picture across and down, under the chosen layout's grid."""
        count = _most_tiles(layouts)
        grids = [(max(layout.grid[0], 1), max(layout.grid[1], 1)) for layout in layouts]  # with none, one is sampled
        grid_columns, grid_rows = np.array(grids).T[:, :, None]
        numbers = np.arange(count)
        across = Axis(
            pixels=ops.mul(self.columns, self.patch_side),
            tiles=_chosen(grid_columns, choice, [1, 1]),
            places=_chosen(numbers % grid_columns, choice, [count, 1]),
            patch_stride=constant([self.patch_side**2]),
            pixel_stride=1,
        )
        down = Axis(
            pixels=ops.mul(self.rows, self.patch_side),
            tiles=_chosen(grid_rows, choice, [1, 1]),
            places=_chosen(numbers // grid_columns, choice, [count, 1]),
            patch_stride=ops.mul(self.columns, self.patch_side**2),
            pixel_stride=self.patch_side,
        )
        return across, down

    def sample_tiles(self, across: Axis, down: Axis, side: int, reach: int = 1) -> Tensor:
        """Return [tiles, side, side, 3]. Each point is the mean over a square of `reach` pixels a side."""
        taps = (_taps(axis, side, self.patch_side, reach) for axis in (across, down))
        return _sample_tiles(self.pixels, *taps)


class Views(NamedTuple):
    """The embeddings of as many tiles as the largest grid has, and then those of the whole."""

    embeddings: Tensor  # [1, rows, D]
    tile_rows: int
    whole_rows: int
    spare_rows: Tensor | None = None  # [1, 1]: how many at the whole's end are padding, if the layouts end with it


def tiled_signature(
    pool: ConstantPool, spec: specs.GridVision, embedding: specs.Embedding, encode: Encode
) -> Signature:
    assert spec.tiles
    layouts = spec.tiles.layouts
    picture = PictureInput.declare(*patches_for_tiles(_most_tiles(layouts), spec.side))
    choice = _choose_layout(spec.tiles.thresholds, picture.columns, picture.rows)
    embeddings = _encode_views(picture, *picture.axes(layouts, choice), spec.side, encode)
    return lay_out(pool, embedding, picture, Views(embeddings, spec.rows, spec.rows), layouts, choice)


def lay_out(
    pool: ConstantPool,
    embedding: specs.Embedding,
    picture: PictureInput,
    views: Views,
    layouts: Sequence[specs.TileLayout],
    choice: Tensor,
) -> Signature:
    """Finish the signature: put the views' rows and the markers' embeddings in the chosen layout's order."""
    markers = sorted({token for layout in layouts for token in layout.tokens if token is not None})
    every_marker = ops.add(ops.mul(choice, 0), constant(range(len(markers)), DType.INT32))  # a GPU wants no constant
    marker_rows = embed(pool, of_tokens(embedding, markers), every_marker)
    all_rows = ops.reshape(ops.concat([views.embeddings, marker_rows], 1), [-1, marker_rows.shape[2]])
    orders = [_row_order(layout, views, markers) for layout in layouts]
    patch_count = picture.inputs[names.IMAGES].shape[1]
    longest = max(patch_count, *map(len, orders))  # LiteRT-LM wants room for a row from each patch
    order = _chosen([order + [0] * (longest - len(order)) for order in orders], choice, [longest])
    features = ops.reshape(ops.gather(all_rows, ops.cast(order, DType.INT32)), [1, longest, -1])
    length = _chosen([[len(order)] for order in orders], choice, [1, 1])
    if views.spare_rows:
        length = ops.sub(length, views.spare_rows)
    is_real = ops.greater(ops.sub(length, constant([np.arange(longest)])), 0.5)
    return Signature(f"vision_{longest}", picture.inputs, {names.FEATURES: features, names.MASK: is_real})


def _most_tiles(layouts: Sequence[specs.TileLayout]) -> int:
    return max(math.prod(layout.grid) for layout in layouts)


def _choose_layout(thresholds: Sequence[float], columns: Tensor, rows: Tensor) -> Tensor:
    """The layout's index, as [1].

    The numbers of patches were rounded down. Common proportions such as 4:3 lie exactly on a threshold, so each
    picture counts as the most oblong that it can have been.
    """
    ratios = constant([[*thresholds, 1e9]])  # never empty

    def thresholds_passed(longer: Tensor, shorter: Tensor) -> Tensor:
        passed = ops.greater(ops.add(longer, 1), ops.mul(ratios, shorter))
        return ops.total(ops.cast(passed, DType.FLOAT32))

    wideness = ops.sub(thresholds_passed(columns, rows), thresholds_passed(rows, columns))
    return ops.cast(ops.reshape(ops.add(wideness, len(thresholds)), [1]), DType.INT32)


def _chosen(table: ArrayLike, choice: Tensor, shape: Sequence[int]) -> Tensor:
    """The chosen layout's row of a table."""
    return ops.reshape(ops.gather(constant(table), choice), shape)


def _row_order(layout: specs.TileLayout, views: Views, markers: list[int]) -> list[int]:
    """Where each of the layout's rows lies, among those of all the tiles, of the whole, and of the markers."""
    end = views.embeddings.shape[1]
    tiles = [range(tile * views.tile_rows, (tile + 1) * views.tile_rows) for tile in range(math.prod(layout.grid))]
    spans = iter([*tiles, range(end - views.whole_rows, end)])
    order: list[int] = []
    for token in layout.tokens:
        order += next(spans) if token is None else [end + markers.index(token)]
    return order


def _encode_views(picture: PictureInput, across: Axis, down: Axis, side: int, encode: Encode) -> Tensor:
    """Encode every tile and then the whole, a few at a time."""
    tiles_left = across.places.shape[0]
    encoded: list[Tensor] = []
    whole = None
    for part_across, part_down in a_few_at_a_time(across, down, encoded):
        views = picture.sample_tiles(part_across, part_down, side)
        share = _share_of_whole(views, _shrinking(part_across, side), _shrinking(part_down, side))
        whole = share if whole is None else ops.add(whole, share)
        tiles_left -= views.shape[0]
        if not tiles_left:
            views = ops.concat([views, _finished_whole(whole)], 0)
        encoded.append(encode(views))
    return ops.concat(encoded, 1)


def a_few_at_a_time(across: Axis, down: Axis, encoded: Sequence[Tensor]) -> Iterator[tuple[Axis, Axis]]:
    """Yield the axes for a few tiles at a time. Each pair waits for what the caller has `encoded` by then."""
    count = across.places.shape[0]
    for first in range(0, count, _TILES_AT_ONCE):
        size = min(_TILES_AT_ONCE, count - first)
        part_across = across._replace(places=after(encoded, ops.narrow(across.places, 0, first, size)))
        part_down = down._replace(places=after(encoded, ops.narrow(down.places, 0, first, size)))
        yield part_across, part_down


def after(encoded: Sequence[Tensor], x: Tensor) -> Tensor:
    """Make `x` wait for the views that come before. LiteRT would sample all the tiles first, and hold them all."""
    if not encoded:
        return x
    one_entry = ops.narrow(ops.narrow(encoded[-1], 1, 0, 1), 2, 0, 1)
    return ops.add(x, ops.mul(ops.reshape(one_entry, [1, 1]), 0))


def _grid_centres(axis: Axis, side: int) -> Tensor:
    """The centre of each tile's pixels within the whole grid, as [tiles, side]."""
    return ops.add(ops.mul(axis.places, side), constant([np.arange(side) + 0.5]))


def _taps(axis: Axis, side: int, patch_side: int, reach: int) -> list[_Tap]:
    """The mean over `reach` pixels around each point of one axis. Over one pixel, that is linear interpolation."""
    scale = ops.div(axis.pixels, ops.mul(axis.tiles, side))
    last = ops.sub(axis.pixels, 1)
    starts = ops.sub(ops.mul(_grid_centres(axis, side), scale), reach / 2)
    first = ops.floor(starts)
    fraction = ops.sub(starts, first)
    shares = [ops.one_minus(fraction), *[ops.add(ops.mul(fraction, 0), 1)] * (reach - 1), fraction]

    def offsets(step: int) -> Tensor:
        indices = ops.minimum(ops.relu(ops.add(first, step)), last)
        patch = ops.floor(ops.mul(ops.add(indices, 0.5), 1 / patch_side))
        within = ops.sub(indices, ops.mul(patch, patch_side))
        return ops.add(ops.mul(patch, axis.patch_stride), ops.mul(within, axis.pixel_stride))

    return [_Tap(offsets(step), ops.mul(share, 1 / reach)) for step, share in enumerate(shares)]


def _sample_tiles(pixels: Tensor, across: Sequence[_Tap], down: Sequence[_Tap]) -> Tensor:
    """Return [tiles, side, side, 3] from the list of all pixels."""
    count, side = across[0].offsets.shape
    column = [count, side, 1, 1]
    row = [count, 1, side, 1]
    tiles = None
    for y in down:
        for x in across:
            indices = ops.add(ops.reshape(y.offsets, column), ops.reshape(x.offsets, row))
            weights = ops.mul(ops.reshape(y.weights, column), ops.reshape(x.weights, row))
            found = ops.gather(pixels, ops.cast(ops.reshape(indices, [-1]), DType.INT32))
            term = ops.mul(ops.reshape(found, [count, side, side, 3]), weights)
            tiles = term if tiles is None else ops.add(tiles, term)
    assert tiles
    return tiles


def _shrinking(axis: Axis, side: int) -> Tensor:
    """Lanczos's weights for one axis, as [1, tiles, the whole's pixels, a tile's pixels]. A spare tile has none."""
    count = axis.places.shape[0]
    centres = ops.reshape(ops.div(_grid_centres(axis, side), axis.tiles), [1, count, 1, side])
    targets = constant((np.arange(side) + 0.5).reshape(1, 1, side, 1))
    distance = ops.clamp(ops.absolute(ops.sub(centres, targets)), 1e-4, _LANCZOS_LOBES)
    angle = ops.mul(distance, math.pi)
    waves = ops.mul(ops.sin(angle), ops.sin(ops.mul(angle, 1 / _LANCZOS_LOBES)))
    is_used = ops.clamp(ops.sub(axis.tiles, axis.places), 0, 1)
    return ops.mul(ops.div(waves, ops.mul(angle, angle)), ops.reshape(is_used, [1, count, 1, 1]))


def _share_of_whole(tiles: Tensor, across: Tensor, down: Tensor) -> Tensor:
    """What these tiles add to the view of the whole: [1, side, side, 4], with the sum of the weights last."""
    count, side, _, _ = tiles.shape
    ones = ops.add(ops.mul(ops.narrow(tiles, 3, 0, 1), 0), 1)
    lines = ops.reshape(ops.concat([tiles, ones], 3), [1, count, side, side * 4])
    shrunk = ops.reshape(ops.matmul(down, lines), [count, side, side, 4])
    columns = ops.reshape(ops.transpose(shrunk, [0, 2, 1, 3]), [1, count, side, side * 4])
    summed = ops.reshape(ops.total(ops.matmul(across, columns), 1), [1, side, side, 4])
    return ops.transpose(summed, [0, 2, 1, 3])


def _finished_whole(summed: Tensor) -> Tensor:
    colours, weights = ops.split(summed, 3, [3, 1])
    return ops.clamp(ops.div(colours, weights), 0, 1)
