"""Vision encoders. All kinds take colours from 0 to 1, which is all that LiteRT-LM can give."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from converters import specs
from converters.graph import DType, Signature, Tensor, TfliteModel, constant, ops, placeholder
from converters.layers.block import encoder_blocks
from converters.layers.convolution import conv2d
from converters.layers.linear import linear
from converters.layers.masks import BLOCKED
from converters.layers.norm import normalize
from converters.layers.projector import project_features
from converters.layers.rotary import rotary_angles
from converters.networks import merging_vision, mobilenet
from converters.networks.embedder import embed
from converters.networks.split_picture import split_signature
from converters.networks.tiles import Encode, tiled_signature
from converters.quantize import ConstantPool
from edge.bundle import names
from edge.bundle.patching import handover


def vision_graphs(pool: ConstantPool, spec: specs.Vision, embedding: specs.Embedding) -> dict[str, TfliteModel]:
    if isinstance(spec, specs.MergingVision):
        assert spec.settings.patches
        given = handover(spec.settings.patches)
        of_picture = split_signature(pool, spec, embedding, given) if given else None
        return _with_copying_adapters(merging_vision.view_signature(pool, spec), of_picture)
    if isinstance(spec, specs.GridVision):
        # They are added to each of several views, and a GPU broadcasts only between tensors of one rank.
        spec = replace(spec, positions=spec.positions.reshaped(1, 1, *spec.positions.shape[-2:]))
        if spec.tiles:
            return _tiling_graphs(pool, spec, embedding)
        encoder = _view_signature(spec, functools.partial(_encode_views, pool, spec))
    elif isinstance(spec, specs.MobileNet):
        encoder = _view_signature(spec, functools.partial(mobilenet.encode_picture, pool, spec))
    else:
        encoder = _patch_encoder(pool, spec)
    adapter = _adapter_signature(encoder, functools.partial(project_features, pool, spec.adapter))
    return {names.VISION_ENCODER: TfliteModel([encoder]), names.VISION_ADAPTER: TfliteModel([adapter])}


def _tiling_graphs(pool: ConstantPool, spec: specs.GridVision, embedding: specs.Embedding) -> dict[str, TfliteModel]:
    """An encoder of one view for edge-lm, and of a whole picture for LiteRT-LM."""

    def encode(views: Tensor) -> Tensor:
        return project_features(pool, spec.adapter, _encode_views(pool, spec, views))

    return _with_copying_adapters(_view_signature(spec, encode), tiled_signature(pool, spec, embedding, encode))


def _with_copying_adapters(of_view: Signature, of_picture: Signature | None) -> dict[str, TfliteModel]:
    """For encoders that do the adapter's work too. Without an adapter, LiteRT-LM would not count the rows.

    `of_picture` is LiteRT-LM's encoder, if it has one of its own.
    """

    def copy(features: Tensor) -> Tensor:
        return ops.mul(features, 1)

    if of_picture is None:
        adapter = _adapter_signature(of_view, copy)
        return {names.VISION_ENCODER: TfliteModel([of_view]), names.VISION_ADAPTER: TfliteModel([adapter])}
    adapters = TfliteModel([_adapter_signature(of_view, copy)], [_adapter_signature(of_picture, copy)])
    return {names.VISION_ENCODER: TfliteModel([of_view], [of_picture]), names.VISION_ADAPTER: adapters}


def _adapter_signature(encoder: Signature, adapt: Callable[[Tensor], Tensor]) -> Signature:
    features = placeholder(encoder.outputs[names.FEATURES].shape)
    outputs = {"mm_embedding": adapt(features)}
    return Signature(f"vision_adapter_{features.shape[1]}", {"soft_tokens": features}, outputs)


def _view_signature(spec: specs.GridVision | specs.MobileNet, encode: Encode) -> Signature:
    image = placeholder([1, spec.side, spec.side, 3])
    return Signature(f"vision_{spec.rows}", {names.IMAGES: image}, {names.FEATURES: encode(image)})


def _encode_views(pool: ConstantPool, spec: specs.GridVision, views: Tensor) -> Tensor:
    """Take [count, side, side, 3] to the rows of one view after another, [1, count * rows, width]."""
    pixels = ops.mul(ops.sub(views, constant(spec.mean)), constant(np.reciprocal(spec.deviation)))
    patches = conv2d(pool, spec.patch, pixels)
    count, side, _, width = patches.shape
    x = ops.add(ops.reshape(patches, [1, count, -1, width]), pool.exact(spec.positions))
    x = encoder_blocks(pool, spec.blocks, ops.reshape(x, [1, -1, width]), sequences=count)
    x = normalize(pool, spec.norm, x)

    across = side // spec.merge
    squares = ops.reshape(x, [count * across, spec.merge, across, spec.merge * width])
    members = ops.reshape(ops.transpose(squares, [0, 2, 1, 3]), [-1, spec.merge**2, width])
    merged = ops.mean(members, 1) if spec.averages else members
    return ops.reshape(merged, [1, count * across**2, -1])


def _patch_encoder(pool: ConstantPool, spec: specs.PatchVision) -> Signature:
    """Build the encoder of a list of patches, whose number can be resized. Padding has the position -1."""
    patching = spec.settings.patches
    rotary = spec.blocks[0].attention.rotary
    assert patching
    assert rotary
    count = patching.tokens * patching.pooling**2
    patches = placeholder([1, count, 3 * patching.size**2])
    positions = placeholder([1, count, 2], DType.INT32)
    axes = ops.split(ops.cast(positions, DType.FLOAT32), 2, [1, 1])
    axes = [ops.reshape(axis, [1, 1, -1]) for axis in axes]
    x = linear(pool, spec.patch, ops.sub(ops.mul(patches, 2), 1))
    for table, axis in zip(spec.positions, axes, strict=True):
        ids = ops.cast(ops.relu(axis), DType.INT32)
        x = ops.add(x, embed(pool, specs.Embedding(table), ids))
    mask = ops.reshape(ops.mul(ops.minimum(axes[0], 0), -BLOCKED), [1, 1, 1, -1])
    x = encoder_blocks(pool, spec.blocks, x, rotary_angles(rotary, *axes), mask)

    members = _square_members(axes[0], axes[1], patching.pooling)
    rows = ops.mul(ops.matmul(members, x), x.shape[2] ** 0.5 / patching.pooling**2)
    if spec.standardize:
        offset, scale = spec.standardize
        rows = ops.mul(ops.sub(rows, pool.exact(offset)), pool.exact(scale))
    is_real = ops.greater(ops.reshape(ops.greatest(members), [1, -1]), 0.5)
    outputs = {names.FEATURES: rows, names.MASK: is_real}
    return Signature(f"vision_{patching.tokens}", {names.IMAGES: patches, names.PATCH_POSITIONS: positions}, outputs)


def _square_members(columns: Tensor, rows: Tensor, side: int) -> Tensor:
    """Return [1, squares, patches], with 1 where the patch lies in the square. Squares are numbered row by row."""
    across = ops.floor(ops.mul(ops.add(columns, 0.5), 1 / side))
    down = ops.floor(ops.mul(ops.add(rows, 0.5), 1 / side))
    squares_in_row = ops.add(ops.greatest(across), 1)
    square = ops.add(across, ops.mul(down, squares_in_row))
    numbers = ops.indices(ops.narrow(ops.reshape(columns, [1, -1, side**2]), 2, 0, 1), 1)
    return ops.matches(square, numbers)
