"""A causal conformer, from a spectrogram or samples to rows for the decoder. Its number of frames can be resized."""

import numpy as np

from converters import specs
from converters.graph import DType, Signature, Tensor, TfliteModel, constant, ops, placeholder
from converters.layers.activations import ACTIVATIONS, scale_by, soft_cap
from converters.layers.attention import merge_heads, project_heads
from converters.layers.convolution import conv2d
from converters.layers.linear import linear
from converters.layers.masks import BLOCKED
from converters.layers.mlp import mlp
from converters.layers.norm import normalize, normalize_cumulatively
from converters.layers.projector import project_features
from converters.layers.spectrogram import log_mel, real_frames
from converters.quantize import ConstantPool
from edge.bundle import names


def conformer_graphs(pool: ConstantPool, spec: specs.Conformer) -> dict[str, TfliteModel]:
    encoder = _encoder(pool, spec)
    # LiteRT-LM wants an input for each of the encoder's outputs.
    inputs = {name: placeholder(tensor.shape, tensor.dtype) for name, tensor in encoder.outputs.items()}
    features = inputs[names.FEATURES]
    # With fixed rows the encoder has done the adapter's work. Without an adapter, LiteRT-LM would not fill its mask.
    rows = features if spec.fixed_rows else project_features(pool, spec.adapter, features)
    # LiteRT-LM hands over the encoder's buffers, and LiteRT takes a GPU's buffer only for an input that an op reads.
    real = ops.cast(inputs[names.MASK], DType.FLOAT32)
    rows = ops.mul(rows, ops.reshape(real, [1, -1, 1]))
    adapter = Signature(f"audio_adapter_{rows.shape[1]}", inputs, {names.FEATURES: rows})
    return {names.AUDIO_ENCODER: TfliteModel([encoder]), names.AUDIO_ADAPTER: TfliteModel([adapter])}


def _encoder(pool: ConstantPool, spec: specs.Conformer) -> Signature:
    frames = placeholder([1, spec.frames, spec.settings.mel.bins])
    mask = placeholder([1, 1, spec.frames], DType.BOOL)
    real = ops.cast(mask, DType.FLOAT32)
    if spec.spectrogram:
        x = log_mel(pool, spec.spectrogram, frames)
        real = real_frames(spec.spectrogram, real)
    else:
        x = ops.reshape(frames, [1, -1, frames.shape[2], 1])
        real = ops.reshape(real, [1, -1, 1, 1])
    features, real = _encode(pool, spec, x, real)
    if spec.fixed_rows:
        features = _fixed_rows(pool, spec.fixed_rows, spec.adapter, features, real)
        real = ops.add(ops.mul(ops.narrow(features, 2, 0, 1), 0), 1)
    valid = ops.greater(ops.reshape(real, [1, -1]), 0.5)
    inputs = {names.MEL: frames, names.MASK: mask}
    outputs = {names.FEATURES: features, names.MASK: valid}
    return Signature(f"audio_{features.shape[1]}", inputs, outputs)


def _encode(pool: ConstantPool, spec: specs.Conformer, x: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """Take [1, frames, bins, 1] to [1, rows, width]. `real` has 1 for each frame, and then row, that is no padding."""
    for convolution, norm in spec.subsampling:
        x = conv2d(pool, convolution, ops.mul(x, real))
        x = normalize(pool, norm, x) if isinstance(norm, specs.Norm) else normalize_cumulatively(pool, norm, x)
        x = ops.relu(x)
        real = ops.narrow(ops.reshape(real, [1, -1, 2, 1]), 2, 0, 1)
    x = linear(pool, spec.projection, ops.reshape(x, [1, -1, x.shape[2] * x.shape[3]]))
    band = _band_mask(real, spec.blocks[0].attention.distances.shape[2])
    for block in spec.blocks:
        x = _feed_forward(pool, block.first_feed, x)
        attended = _attend(pool, block.attention, normalize(pool, block.attention_norm, x), band)
        x = ops.add(x, normalize(pool, block.after_attention, attended))
        x = ops.add(x, _convolve(pool, block.convolution, x))
        x = normalize(pool, block.norm, _feed_forward(pool, block.second_feed, x))
    return linear(pool, spec.output, x) if spec.output else x, real


def _fixed_rows(pool: ConstantPool, spec: specs.FixedRows, adapter: specs.Projector, x: Tensor, real: Tensor) -> Tensor:
    """Make the decoder's embeddings, [1, count, width], however few rows the encoder has been resized to."""

    def reduce(rows: Tensor) -> Tensor:
        groups = ops.reshape(rows, [1, -1, spec.stride, rows.shape[-1]])
        return ops.reshape(ops.narrow(groups, 2, 0, 1), [1, -1, rows.shape[-1]])

    def fit(rows: Tensor) -> Tensor:
        return ops.narrow(ops.pad(rows, {1: (0, spec.count)}), 1, 0, spec.count)

    embeddings = fit(project_features(pool, adapter, reduce(x)))
    real = fit(reduce(real))
    padding = pool.exact(spec.padding.reshaped(1, *spec.padding.shape))
    padding_rows = ops.add(ops.mul(embeddings, 0), padding)  # a GPU broadcasts only one of two operands
    return ops.add(ops.mul(embeddings, real), ops.mul(padding_rows, ops.one_minus(real)))


def _feed_forward(pool: ConstantPool, spec: specs.ConformerFeed, x: Tensor) -> Tensor:
    branch = mlp(pool, spec.mlp, normalize(pool, spec.norm, x))
    return ops.add(x, normalize(pool, spec.after, branch))


def _convolve(pool: ConstantPool, spec: specs.ConformerConvolution, x: Tensor) -> Tensor:
    width = x.shape[2]
    both = linear(pool, spec.gated, normalize(pool, spec.norm, x))
    signal, gate = ops.split(both, 2, [width, width])
    column = ops.reshape(ops.mul(signal, ops.sigmoid(gate)), [1, -1, 1, width])
    padded = ops.pad(column, {1: (spec.depthwise.shape[1] - 1, 0)})
    mixed = ops.convolve_channels(padded, pool.exact(spec.depthwise))
    inner = normalize(pool, spec.inner_norm, ops.reshape(mixed, [1, -1, width]))
    return linear(pool, spec.output, ACTIVATIONS[spec.activation](inner))


# Attention takes the rows in B blocks of one window, W. Each block sees the one before it and itself.


def _distances(window: int) -> np.typing.NDArray[np.int_]:
    """Return [W, 2W]: how far each of those rows lies behind each query."""
    return window + np.arange(window)[:, None] - np.arange(2 * window)


def _with_previous(blocks: Tensor) -> Tensor:
    """Prepend to each block the one before it: [H, B, W, d] to [H, B, 2W, d]."""
    previous = ops.slice_of(ops.pad(blocks, {1: (1, 0)}), 1, 0, -1)
    return ops.concat([previous, blocks], 2)


def _band_mask(real: Tensor, window: int) -> Tensor:
    """Make the mask, [1, B, W, 2W], that leaves open the rows in a query's window that are not padding."""
    present = _with_previous(ops.reshape(real, [1, -1, window, 1]))
    present = ops.reshape(present, [1, -1, 1, 2 * window])
    distances = _distances(window)
    near = constant([[(distances >= 0) & (distances < window)]])
    return ops.mul(ops.sub(ops.mul(present, near), 1), -BLOCKED)


def _attend(pool: ConstantPool, spec: specs.LocalAttention, x: Tensor, band: Tensor) -> Tensor:
    """Attend locally. Unlike a decoder's, the scores have a term for each distance and a cap, and form a band."""
    heads = spec.heads
    size = spec.head_size
    window = spec.distances.shape[2]

    def by_head(projection: specs.Linear) -> Tensor:
        return ops.transpose(project_heads(pool, [projection], size, x), [0, 2, 1, 3])

    def by_block(rows: Tensor) -> Tensor:
        return ops.reshape(rows, [heads, -1, window, size])

    queries = ops.mul(by_head(spec.query), pool.exact(spec.query_scale))
    keys = _with_previous(by_block(scale_by(by_head(spec.key), spec.key_scale)))
    by_distance = ops.matmul(queries, pool.exact(spec.distances), transpose_b=True)
    by_distance = ops.reshape(by_distance, [heads, -1, window**2])
    distance_scores = ops.fully_connected(by_distance, constant(_placing_matrix(window)))
    distance_scores = ops.reshape(distance_scores, [heads, -1, window, 2 * window])
    content_scores = ops.matmul(by_block(queries), keys, transpose_b=True)
    scores = soft_cap(ops.add(content_scores, distance_scores), spec.cap)
    weights = ops.softmax(ops.add(scores, band))
    values = _with_previous(by_block(by_head(spec.value)))
    mixed = ops.matmul(weights, values)
    return merge_heads(pool, spec, mixed)


def _placing_matrix(window: int) -> np.typing.NDArray[np.float64]:
    """Make the matrix that moves a block's scores from [query, distance] to [query, key]."""
    matches = _distances(window)[:, :, None] == np.arange(window)
    placing: np.typing.NDArray[np.float64] = np.einsum("qkd,qp->qkpd", matches, np.eye(window))
    return placing.reshape(2 * window**2, window**2)
