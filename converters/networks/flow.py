"""The flow from speech tokens to a spectrogram: an encoder, and the velocity that the host integrates.

Both take any length, and so no mask. T is the number of rows, and d a head's size.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from converters import layers, specs
from converters.graph import DType, Signature, Tensor, TfliteModel, constant, ops, placeholder
from converters.networks.filters import convolved, multiplied
from converters.quantize import ConstantPool
from converters.specs import sound
from converters.weights import Floats, Weight
from edge.bundle import names

_TOKENS = 8  # as stored
_SLOPE = 0.01

Filtering = Callable[[ConstantPool, sound.Conv1d, Tensor], Tensor]


def flow_graph(store: ConstantPool, spec: sound.Sound) -> TfliteModel:
    return TfliteModel([_encode(store, spec.encoder), _velocity(store, spec)])


def _encode(store: ConstantPool, spec: sound.FlowEncoder) -> Signature:
    tokens, positions = placeholder([_TOKENS], DType.INT32), placeholder([_TOKENS], DType.INT32)
    width = spec.embedding.shape[1]

    def entered(stage: sound.EncoderStage, x: Tensor) -> Tensor:
        return layers.norm(store, stage.norm, layers.linear(store, stage.projection, x))

    def attended(stage: sound.EncoderStage, x: Tensor, places: Tensor) -> Tensor:
        by = layers.angles(spec.sinusoids, places)
        origin = constant(np.repeat([1, 0], width // 2).reshape(1, 1, 1, -1))
        sinusoids = layers.rotate(origin, by)
        for block in stage.blocks:
            x = layers.block(store, block.block, x, functools.partial(_attend, store, block, by, sinusoids))
        return x

    x = entered(spec.tokens, ops.reshape(ops.lookup(store.table(spec.embedding), tokens), [1, -1, width]))
    ahead = ops.leaky_relu(convolved(store, spec.lookahead[0], x), _SLOPE)
    places = ops.reshape(ops.cast(positions, DType.FLOAT32), [-1, 1])
    x = attended(spec.tokens, ops.add(x, convolved(store, spec.lookahead[1], ahead)), places)
    x = convolved(store, spec.doubling, ops.reshape(ops.concat([x, x], 2), [1, -1, width]))
    x = attended(spec.frames, entered(spec.frames, x), ops.add(ops.mul(places, 2), constant([[0, 1]])))
    rows = layers.linear(ConstantPool.in_float(), spec.output, layers.norm(store, spec.norm, x))
    return Signature(names.FLOW_ENCODE, {names.TOKENS: tokens, names.POSITIONS: positions}, {names.FEATURES: rows})


def _attend(
    store: ConstantPool,
    block: sound.RelativeBlock,
    by: layers.Angles,
    sinusoids: Tensor,
    spec: specs.Attention,
    x: Tensor,
) -> Tensor:
    """A head at a time. `sinusoids` has each position's cosines and then its sines.

    A query weighs the sinusoids of i - j. Turned by i's angles, the same weights apply to the sinusoids of j, so the
    term needs neither a table of distances nor the reshaping by T that would line one up with the keys.
    """
    queries, seen = layers.project(store, spec, x, None)

    def head(index: int) -> Tensor:
        own, keys, values = (ops.narrow(part, 1, index, 1) for part in (queries, *seen))
        weights = layers.rotate(layers.linear(store, _sinusoid_weights(block, index), own), by)
        distances = ops.matmul(weights, sinusoids, transpose_b=True)
        return layers.attend(store, _one_head(spec, index), own, layers.KeysValues(keys, values), distances)

    return functools.reduce(ops.add, map(head, range(spec.heads)))


def _sinusoid_weights(block: sound.RelativeBlock, head: int) -> specs.Linear:
    """From a head's scaled query, its weights for the cosines and then, negated, for the sines."""
    attention, width = block.block.mixer, block.distances.shape[1]
    size, name = attention.head_size, f"{block.distances.name.removesuffix('.weight')}.{head}"

    def matrix() -> Floats:
        keys = block.distances.rows(head * size, (head + 1) * size).T
        return np.concatenate([keys[1::2], -keys[::2]])

    bias = Weight.computed(f"{name}.bias", (width,), lambda: matrix() @ block.distance_bias.read()[head])
    return specs.Linear(Weight.computed(f"{name}.weight", (width, size), matrix), bias.scaled(attention.scale))


def _one_head(spec: specs.Attention, head: int) -> specs.Attention:
    """With that head's share of the output layer."""
    whole, size = spec.output.weight, spec.head_size
    name = f"{whole.name.removesuffix('.weight')}.{head}.weight"
    share = Weight.computed(name, (whole.shape[0], size), lambda: whole.read()[:, head * size : (head + 1) * size])
    return replace(spec, heads=1, kv_heads=1, output=specs.Linear(share, None if head else spec.output.bias))


def _velocity(store: ConstantPool, model: sound.Sound) -> Signature:
    """What reads or gives a spectrogram stays in float: those layers are small, and their inputs differ in range."""
    spec = model.estimator
    mel, rows, prompt = (placeholder([1, 2 * _TOKENS, model.mel_bins]) for _ in range(3))
    speaker = placeholder([1, 1, model.speaker_width])
    time, conditioned = placeholder([1, 1, 1]), placeholder([1, 1, 1])

    radians = ops.mul(time, constant(spec.frequencies))
    moment = _mish(layers.mlp(store, spec.time, ops.concat([ops.sin(radians), ops.cos(radians)], 2)))
    speakers = ops.add(ops.mul(rows, 0), layers.linear(ConstantPool.in_float(), spec.speaker, speaker))
    x = ops.concat([mel, ops.mul(ops.concat([rows, speakers, prompt], 2), conditioned)], 2)
    skipped = _stage(store, spec.down, x, moment, convolved)
    x = multiplied(store, spec.after_down, skipped)
    for stage in spec.middle:
        x = _stage(store, stage, x, moment)
    x = multiplied(store, spec.after_up, _stage(store, spec.up, ops.concat([x, skipped], 2), moment))
    velocity = convolved(store, spec.output, _normed(store, spec.final, x))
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
    store: ConstantPool, spec: sound.EstimatorStage, x: Tensor, moment: Tensor, entry: Filtering = multiplied
) -> Tensor:
    inner = ops.add(_normed(store, spec.first, x, entry), layers.linear(store, spec.time, moment))
    x = ops.add(_normed(store, spec.second, inner), entry(store, spec.shortcut, x))
    return layers.encoder(store, spec.blocks, x)


def _normed(store: ConstantPool, spec: sound.NormedFilter, x: Tensor, filtering: Filtering = multiplied) -> Tensor:
    return _mish(layers.norm(store, spec.norm, filtering(store, spec.filter, x)))


def _mish(x: Tensor) -> Tensor:
    """x tanh(softplus(x)). With s = sigmoid(-x), that tanh is (1 - s^2) / (1 + s^2), which cannot overflow."""
    s = ops.sigmoid(ops.mul(x, -1))
    square = ops.mul(s, s)
    return ops.div(ops.sub(x, ops.mul(x, square)), ops.add(square, 1))
