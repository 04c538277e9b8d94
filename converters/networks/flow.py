"""The flow from speech tokens to a spectrogram: an encoder, and the velocity that the host integrates.

Both take any length, and so no mask. T is the number of rows, and d a head's size.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from converters import specs
from converters.graph import DType, Signature, Tensor, TfliteModel, constant, ops, placeholder
from converters.layers.attention import attend, project_qkv, select_head
from converters.layers.block import encoder_blocks, transformer_block
from converters.layers.convolution import conv1d, conv1d_as_linear
from converters.layers.linear import linear
from converters.layers.mlp import mlp
from converters.layers.norm import normalize
from converters.layers.rotary import Angles, rotary_angles, rotate
from converters.quantize import ConstantPool
from converters.specs import sound
from converters.weights import Floats, Weight
from edge.bundle import names

_TOKENS = 8  # the length that is stored
_SLOPE = 0.01  # of the leaky ReLU

_ConvolutionForm = Callable[[ConstantPool, sound.Conv1d, Tensor], Tensor]


def flow_graph(pool: ConstantPool, spec: sound.Sound) -> TfliteModel:
    return TfliteModel([_encode(pool, spec.encoder), _velocity(pool, spec)])


def _encode(pool: ConstantPool, spec: sound.FlowEncoder) -> Signature:
    tokens = placeholder([_TOKENS], DType.INT32)
    positions = placeholder([_TOKENS], DType.INT32)
    width = spec.embedding.shape[1]

    def project(stage: sound.EncoderStage, x: Tensor) -> Tensor:
        return normalize(pool, stage.norm, linear(pool, stage.projection, x))

    def apply_blocks(stage: sound.EncoderStage, x: Tensor, places: Tensor) -> Tensor:
        angles = rotary_angles(spec.sinusoids, places)
        origin = constant(np.repeat([1, 0], width // 2).reshape(1, 1, 1, -1))
        sinusoids = rotate(origin, angles)
        for block in stage.blocks:
            mix = functools.partial(_relative_attention, pool, block, angles, sinusoids)
            x = transformer_block(pool, block.block, x, mix)
        return x

    x = ops.lookup(pool.table(spec.embedding), tokens)
    x = project(spec.tokens, ops.reshape(x, [1, -1, width]))
    ahead = ops.leaky_relu(conv1d(pool, spec.lookahead[0], x), _SLOPE)
    token_places = ops.reshape(ops.cast(positions, DType.FLOAT32), [-1, 1])
    x = ops.add(x, conv1d(pool, spec.lookahead[1], ahead))
    x = apply_blocks(spec.tokens, x, token_places)

    x = ops.reshape(ops.concat([x, x], 2), [1, -1, width])  # each row twice
    x = project(spec.frames, conv1d(pool, spec.doubling, x))
    frame_places = ops.add(ops.mul(token_places, 2), constant([[0, 1]]))
    x = apply_blocks(spec.frames, x, frame_places)
    rows = linear(ConstantPool.in_float(), spec.output, normalize(pool, spec.norm, x))
    return Signature(names.FLOW_ENCODE, {names.TOKENS: tokens, names.POSITIONS: positions}, {names.FEATURES: rows})


def _relative_attention(
    pool: ConstantPool,
    block: sound.RelativeBlock,
    angles: Angles,
    sinusoids: Tensor,
    spec: specs.Attention,
    x: Tensor,
) -> Tensor:
    """Attend a head at a time, with a term for distance. `sinusoids` has each position's cosines and then its sines.

    A query weighs the sinusoids of i - j. Turned by i's angles, the same weights apply to the sinusoids of j, so the
    term needs neither a table of distances nor the reshaping by T that would line one up with the keys.
    """
    queries, kv = project_qkv(pool, spec, x, None)

    def head(index: int) -> Tensor:
        head_queries, head_kv = select_head(queries, kv, index)
        weights = rotate(linear(pool, _sinusoid_weights(block, index), head_queries), angles)
        distance_scores = ops.matmul(weights, sinusoids, transpose_b=True)
        return attend(pool, _one_head(spec, index), head_queries, head_kv, distance_scores)

    return functools.reduce(ops.add, map(head, range(spec.heads)))


def _sinusoid_weights(block: sound.RelativeBlock, head: int) -> specs.Linear:
    """Make the layer from a head's scaled query to its weights for the cosines and then, negated, for the sines."""
    attention = block.block.attention
    width = block.distances.shape[1]
    size = attention.head_size
    name = f"{block.distances.name.removesuffix('.weight')}.{head}"

    def matrix() -> Floats:
        keys = block.distances.rows(head * size, (head + 1) * size).T
        return np.concatenate([keys[1::2], -keys[::2]])

    bias = Weight.computed(f"{name}.bias", (width,), lambda: matrix() @ block.distance_bias.read()[head])
    return specs.Linear(Weight.computed(f"{name}.weight", (width, size), matrix), bias.scaled(attention.scale))


def _one_head(spec: specs.Attention, head: int) -> specs.Attention:
    """Make the spec of one head alone, with its share of the output layer."""
    whole = spec.output.weight
    size = spec.head_size
    name = f"{whole.name.removesuffix('.weight')}.{head}.weight"
    share = Weight.computed(name, (whole.shape[0], size), lambda: whole.read()[:, head * size : (head + 1) * size])
    bias = spec.output.bias if head == 0 else None  # the heads' outputs are summed, so only one adds it
    return replace(spec, heads=1, kv_heads=1, output=specs.Linear(share, bias))


def _velocity(pool: ConstantPool, model: sound.Sound) -> Signature:
    """Build the estimator of the velocity.

    The layers that read or give a spectrogram stay in float: they are small, and their inputs differ in range.
    """
    spec = model.estimator
    mel, rows, prompt = (placeholder([1, 2 * _TOKENS, model.mel_bins]) for _ in range(3))
    speaker = placeholder([1, 1, model.speaker_width])
    time = placeholder([1, 1, 1])
    conditioned = placeholder([1, 1, 1])

    radians = ops.mul(time, constant(spec.frequencies))
    sinusoids = ops.concat([ops.sin(radians), ops.cos(radians)], 2)
    time_embedding = _mish(mlp(pool, spec.time, sinusoids))
    zeros = ops.mul(rows, 0)  # adding to these repeats the speaker for every row
    speakers = ops.add(zeros, linear(ConstantPool.in_float(), spec.speaker, speaker))
    conditions = ops.mul(ops.concat([rows, speakers, prompt], 2), conditioned)
    x = ops.concat([mel, conditions], 2)
    skipped = _stage(pool, spec.down, x, time_embedding, conv1d)
    x = conv1d_as_linear(pool, spec.after_down, skipped)
    for stage in spec.middle:
        x = _stage(pool, stage, x, time_embedding)
    x = _stage(pool, spec.up, ops.concat([x, skipped], 2), time_embedding)
    x = conv1d_as_linear(pool, spec.after_up, x)
    velocity = conv1d(pool, spec.output, _conv_norm_mish(pool, spec.final, x))
    inputs = {
        names.SPECTROGRAM: mel,
        names.FEATURES: rows,
        names.PROMPT_SPECTROGRAM: prompt,
        names.FLOW_SPEAKER: speaker,
        names.FLOW_TIME: time,
        names.CONDITIONED: conditioned,
    }
    return Signature(names.FLOW_VELOCITY, inputs, {names.FLOW_VELOCITY: velocity})


def _stage(
    pool: ConstantPool,
    spec: sound.EstimatorStage,
    x: Tensor,
    time_embedding: Tensor,
    entry: _ConvolutionForm = conv1d_as_linear,
) -> Tensor:
    """Apply one stage of the estimator. `entry` is the form of the two convolutions that read `x`."""
    inner = ops.add(_conv_norm_mish(pool, spec.first, x, entry), linear(pool, spec.time, time_embedding))
    x = ops.add(_conv_norm_mish(pool, spec.second, inner), entry(pool, spec.shortcut, x))
    return encoder_blocks(pool, spec.blocks, x)


def _conv_norm_mish(
    pool: ConstantPool, spec: sound.NormedFilter, x: Tensor, convolve: _ConvolutionForm = conv1d_as_linear
) -> Tensor:
    return _mish(normalize(pool, spec.norm, convolve(pool, spec.filter, x)))


def _mish(x: Tensor) -> Tensor:
    """Compute x tanh(softplus(x)). With s = sigmoid(-x), the tanh is (1 - s^2) / (1 + s^2), which cannot overflow."""
    s = ops.sigmoid(ops.mul(x, -1))
    square = ops.mul(s, s)
    return ops.div(ops.sub(x, ops.mul(x, square)), ops.add(square, 1))
