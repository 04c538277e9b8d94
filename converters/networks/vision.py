"""Vision encoders. Both kinds take colours from 0 to 1, which is all that LiteRT-LM can give."""

import numpy as np

from converters import layers, specs
from converters.graph import DType, Signature, Tensor, TfliteModel, constant, ops, placeholder
from converters.networks.embedder import embed
from converters.quantize import ConstantPool
from edge.bundle import names


def vision_graphs(store: ConstantPool, spec: specs.GridVision | specs.PatchVision) -> dict[str, TfliteModel]:
    encoder = _grid_encoder(store, spec) if isinstance(spec, specs.GridVision) else _patch_encoder(store, spec)
    features = placeholder(encoder.outputs[names.FEATURES].shape)
    outputs = {"mm_embedding": layers.adapt(store, spec.adapter, features)}
    adapter = Signature(f"vision_adapter_{features.shape[1]}", {"soft_tokens": features}, outputs)
    return {names.VISION_ENCODER: TfliteModel([encoder]), names.VISION_ADAPTER: TfliteModel([adapter])}


def _grid_encoder(store: ConstantPool, spec: specs.GridVision) -> Signature:
    image = placeholder([1, spec.side, spec.side, 3])
    pixels = ops.mul(ops.sub(image, constant(spec.mean)), constant(np.reciprocal(spec.deviation)))
    patches = layers.convolution(store, spec.patch, pixels)
    _, side, _, width = patches.shape
    x = ops.add(ops.reshape(patches, [1, -1, width]), store.exact(spec.positions))
    x = layers.norm(store, spec.norm, layers.encoder(store, spec.blocks, x))
    squares = ops.reshape(x, [side // spec.merge, spec.merge, side // spec.merge, spec.merge * width])
    members = ops.reshape(ops.transpose(squares, [0, 2, 1, 3]), [-1, spec.merge**2, width])
    rows = ops.reshape(ops.mean(members, 1) if spec.averages else members, [1, members.shape[0], -1])
    return Signature(f"vision_{rows.shape[1]}", {names.IMAGES: image}, {names.FEATURES: rows})


def _patch_encoder(store: ConstantPool, spec: specs.PatchVision) -> Signature:
    """Padding has the position -1. The number of patches can be resized."""
    settings, rotary = spec.settings.patches, spec.blocks[0].mixer.rotary
    assert settings
    assert rotary
    count = settings.tokens * settings.pooling**2
    patches, positions = placeholder([1, count, 3 * settings.size**2]), placeholder([1, count, 2], DType.INT32)
    axes = [ops.reshape(axis, [1, 1, -1]) for axis in ops.split(ops.cast(positions, DType.FLOAT32), 2, [1, 1])]
    x = layers.linear(store, spec.patch, ops.sub(ops.mul(patches, 2), 1))
    for table, axis in zip(spec.positions, axes, strict=True):
        x = ops.add(x, embed(store, specs.Embedding(table), ops.cast(ops.relu(axis), DType.INT32)))
    mask = ops.reshape(ops.mul(ops.minimum(axes[0], 0), -layers.BLOCKED), [1, 1, 1, -1])
    x = layers.encoder(store, spec.blocks, x, layers.angles(rotary, *axes), mask)

    members = _members(axes[0], axes[1], settings.pooling)
    rows = ops.mul(ops.matmul(members, x), x.shape[2] ** 0.5 / settings.pooling**2)
    if spec.standardize:
        rows = ops.mul(ops.sub(rows, store.exact(spec.standardize[0])), store.exact(spec.standardize[1]))
    outputs = {names.FEATURES: rows, names.MASK: ops.greater(ops.reshape(ops.greatest(members), [1, -1]), 0.5)}
    return Signature(f"vision_{settings.tokens}", {names.IMAGES: patches, names.PATCH_POSITIONS: positions}, outputs)


def _members(columns: Tensor, rows: Tensor, side: int) -> Tensor:
    """[1, squares, patches], with 1 where the patch lies in the square. Squares are numbered row by row."""
    across, down = (ops.floor(ops.mul(ops.add(axis, 0.5), 1 / side)) for axis in (columns, rows))
    square = ops.add(across, ops.mul(down, ops.add(ops.greatest(across), 1)))
    numbers = ops.indices(ops.narrow(ops.reshape(columns, [1, -1, side**2]), 2, 0, 1), 1)
    return ops.matches(square, numbers)
