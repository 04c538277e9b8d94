"""A causal conformer, from a spectrogram to rows for the decoder. Its number of frames can be resized."""

import numpy as np

from converters import layers, specs
from converters.graph import DType, Signature, Tensor, TfliteModel, constant, ops, placeholder
from converters.quantize import ConstantPool
from edge.bundle import names


def conformer_graphs(store: ConstantPool, spec: specs.Conformer) -> dict[str, TfliteModel]:
    encoder = _encoder(store, spec)
    # LiteRT-LM wants an input for each of the encoder's outputs.
    inputs = {name: placeholder(tensor.shape, tensor.dtype) for name, tensor in encoder.outputs.items()}
    rows = layers.adapt(store, spec.adapter, inputs[names.FEATURES])
    adapter = Signature(f"audio_adapter_{rows.shape[1]}", inputs, {names.FEATURES: rows})
    return {names.AUDIO_ENCODER: TfliteModel([encoder]), names.AUDIO_ADAPTER: TfliteModel([adapter])}


def _encoder(store: ConstantPool, spec: specs.Conformer) -> Signature:
    bins = spec.settings.mel.bins
    mel, mask = placeholder([1, spec.frames, bins]), placeholder([1, 1, spec.frames], DType.BOOL)
    x, real = ops.reshape(mel, [1, -1, bins, 1]), ops.reshape(ops.cast(mask, DType.FLOAT32), [1, -1, 1, 1])
    for convolution, norm in spec.subsampling:
        x = ops.relu(layers.norm(store, norm, layers.convolution(store, convolution, ops.mul(x, real))))
        real = ops.narrow(ops.reshape(real, [1, -1, 2, 1]), 2, 0, 1)
    x = layers.linear(store, spec.projection, ops.reshape(x, [1, -1, x.shape[2] * x.shape[3]]))
    band = _band(real, spec.blocks[0].attention.distances.shape[2])
    for block in spec.blocks:
        x = _feed(store, block.first_feed, x)
        attended = _attend(store, block.attention, layers.norm(store, block.attention_norm, x), band)
        x = ops.add(x, layers.norm(store, block.after_attention, attended))
        x = ops.add(x, _convolve(store, block.convolution, x))
        x = layers.norm(store, block.norm, _feed(store, block.second_feed, x))
    features, valid = layers.linear(store, spec.output, x), ops.greater(ops.reshape(real, [1, -1]), 0.5)
    inputs, outputs = {names.MEL: mel, names.MASK: mask}, {names.FEATURES: features, names.MASK: valid}
    return Signature(f"audio_{features.shape[1]}", inputs, outputs)


def _feed(store: ConstantPool, spec: specs.ConformerFeed, x: Tensor) -> Tensor:
    return ops.add(x, layers.norm(store, spec.after, layers.mlp(store, spec.mlp, layers.norm(store, spec.norm, x))))


def _convolve(store: ConstantPool, spec: specs.ConformerConvolution, x: Tensor) -> Tensor:
    width = x.shape[2]
    signal, gate = ops.split(layers.linear(store, spec.gated, layers.norm(store, spec.norm, x)), 2, [width, width])
    column = ops.reshape(ops.mul(signal, ops.sigmoid(gate)), [1, -1, 1, width])
    mixed = ops.convolve_channels(ops.pad(column, {1: (spec.depthwise.shape[1] - 1, 0)}), store.exact(spec.depthwise))
    inner = layers.norm(store, spec.inner_norm, ops.reshape(mixed, [1, -1, width]))
    return layers.linear(store, spec.output, layers.ACTIVATIONS[spec.activation](inner))


# Attention takes the rows in B blocks of one window, W. Each block sees the one before it and itself.


def _distances(window: int) -> np.typing.NDArray[np.int_]:
    """[W, 2W]: how far each of those rows lies behind each query."""
    return window + np.arange(window)[:, None] - np.arange(2 * window)


def _with_previous(blocks: Tensor) -> Tensor:
    """[H, B, W, d] to [H, B, 2W, d]."""
    return ops.concat([ops.drop_last(ops.pad(blocks, {1: (1, 0)}), 1, 1), blocks], 2)


def _band(real: Tensor, window: int) -> Tensor:
    """The mask [1, B, W, 2W]."""
    present = ops.reshape(_with_previous(ops.reshape(real, [1, -1, window, 1])), [1, -1, 1, 2 * window])
    near = constant([[(_distances(window) >= 0) & (_distances(window) < window)]])
    return ops.mul(ops.sub(ops.mul(present, near), 1), -layers.BLOCKED)


def _attend(store: ConstantPool, spec: specs.LocalAttention, x: Tensor, band: Tensor) -> Tensor:
    """Not `layers.attend`: these scores have a term for each distance and a cap, and only a band of them is made."""
    heads, size, window = spec.heads, spec.head_size, spec.distances.shape[2]

    def by_head(projection: specs.Linear) -> Tensor:
        return ops.transpose(layers.split_heads(store, [projection], size, x), [0, 2, 1, 3])

    def by_block(rows: Tensor) -> Tensor:
        return ops.reshape(rows, [heads, -1, window, size])

    queries = ops.mul(by_head(spec.query), store.exact(spec.query_scale))
    keys = _with_previous(by_block(ops.mul(by_head(spec.key), spec.key_scale)))
    by_distance = ops.reshape(
        ops.matmul(queries, store.exact(spec.distances), transpose_b=True), [heads, -1, window**2]
    )
    placed = ops.reshape(ops.fully_connected(by_distance, constant(_placing(window))), [heads, -1, window, 2 * window])
    scores = layers.soft_cap(ops.add(ops.matmul(by_block(queries), keys, transpose_b=True), placed), spec.cap)
    mixed = ops.matmul(ops.softmax(ops.add(scores, band)), _with_previous(by_block(by_head(spec.value))))
    return layers.merge_heads(store, spec, mixed)


def _placing(window: int) -> np.typing.NDArray[np.float64]:
    """The matrix that moves a block's scores from [query, distance] to [query, key]."""
    matches = _distances(window)[:, :, None] == np.arange(window)
    placing: np.typing.NDArray[np.float64] = np.einsum("qkd,qp->qkpd", matches, np.eye(window))
    return placing.reshape(2 * window**2, window**2)
