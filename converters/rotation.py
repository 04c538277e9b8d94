"""Rewrites a model in other bases, in which it loses less to rounding. No calibration is needed.

A few entries of a transformer's activations are far larger than the rest, and set the step to which all are rounded. An
orthogonal matrix spreads them over every entry, and its inverse is folded into the next weights.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from converters import specs
from converters.weights import Floats, Weight

_MOST_HADAMARD = 64
_STRIP = 64  # how many columns are rotated at once
_MIXED_GROUP = 32  # how many of an MLP's inner activations are mixed with each other


class _Rotation:
    """An orthogonal map: random signs, then a Kronecker product of two small matrices, far cheaper than a full one.

    The products are kept too small for BLAS to start threads, which on a busy machine would spin for ten times as long.
    """

    def __init__(self, size: int) -> None:
        self._fine = _hadamard(math.gcd(size, _MOST_HADAMARD))
        self._coarse = _hartley(size // len(self._fine))
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), size)
        self._signs = signs.reshape(-1, len(self._fine))
        self._shared: dict[Weight, Weight] = {}

    def __call__(self, rows: Floats) -> Floats:
        """Rotate each run of `size` entries along the last axis."""
        grids = rows.reshape(-1, *self._signs.shape) * self._signs
        return np.reshape(self._coarse @ (grids @ self._fine), rows.shape)

    def of_shared(self, weight: Weight) -> Weight:
        """Rotate the rows of a weight that many layers share. They then share the result, so it is stored once."""
        return self._shared.setdefault(weight, _map_rows(weight, self))

    def rotate_columns(self, matrix: Floats) -> Floats:
        """Rotate along the first axis, in place."""
        for start in range(0, matrix.shape[1], _STRIP):
            strip = matrix[:, start : start + _STRIP]
            grids = self._fine @ (strip.reshape(-1, *self._signs.shape, strip.shape[1]) * self._signs[..., None])
            strip[:] = (self._coarse @ grids.swapaxes(1, 2)).swapaxes(1, 2).reshape(strip.shape)
        return matrix


def _hadamard(size: int) -> Floats:
    parities = [[(row & column).bit_count() % 2 for column in range(size)] for row in range(size)]
    return np.asarray(np.where(parities, -(size**-0.5), size**-0.5), np.float32)


def _hartley(size: int) -> Floats:
    """Make a Hartley matrix. Like Hadamard's it is symmetric, orthogonal and nearly flat, but exists in any size."""
    radians = 2 * math.pi / size * np.outer(np.arange(size), np.arange(size))
    hartley: Floats = ((np.cos(radians) + np.sin(radians)) / math.sqrt(size)).astype(np.float32)
    return hartley


def can_rotate(model: specs.Model) -> bool:
    text = model.decoder
    has_other_inputs = model.audio or model.speech or text.per_layer or text.positions
    return not has_other_inputs and all(map(_can_rotate_block, text.blocks))


def rotate_model(model: specs.Model) -> specs.Model:
    """Rotate a model's residual stream. In float, its logits stay the same.

    A model whose stream cannot be rotated comes back as it is.
    """
    if not can_rotate(model):
        return model
    text = model.decoder
    width = text.embedding.table.shape[1]
    stream = _Rotation(width)
    table = _map_rows(text.embedding.table, stream)

    def final_gains() -> Floats:
        assert text.norm.weight
        return stream.rotate_columns(stream(np.diag(text.norm.weight.read())))

    decoder = replace(
        text,
        embedding=replace(text.embedding, table=table),
        blocks=[_rotate_block(block, stream) for block in text.blocks],
        # Folded into the head, the last norm's gains would untie it, and its input would keep its outliers.
        norm=_without_gains(text.norm, stream),
        before_head=Weight.computed("norm.rotated", (width, width), final_gains),
        head=table if text.head is text.embedding.table else _map_rows(text.head, stream),
    )
    if model.eagle:
        eagle = _rotate_eagle(
            model.eagle, stream, tables={text.embedding.table: table}, heads={text.head: decoder.head}
        )
        model = replace(model, eagle=eagle)
    if model.synthesis:
        model = replace(model, synthesis=_rotate_synthesis(model.synthesis, stream))
    vision = model.vision
    if vision is None:
        return replace(model, decoder=decoder)
    adapter = replace(vision.adapter, projection=_rotate_output(vision.adapter.projection, stream))
    return replace(model, decoder=decoder, vision=replace(vision, adapter=adapter))


def with_int8_cache(model: specs.Model) -> specs.Model:
    """Mix each key's entries, and round the cache. An assistant reads it too. An EAGLE head's stays in float."""

    def changed(block: specs.Block) -> specs.Block:
        if isinstance(block.mixer, specs.RecurrentMixer):  # its state is small, and would gather the errors
            return block
        attention = replace(block.mixer, int8_cache=True, mixing=_head_mixing_matrix(block.mixer.head_size))
        return replace(block, mixer=attention)

    decoder = replace(model.decoder, blocks=[changed(block) for block in model.decoder.blocks])
    assistant = model.assistant
    if assistant:
        assistant = replace(assistant, blocks=[changed(block) for block in assistant.blocks])
    return replace(model, decoder=decoder, assistant=assistant)


@functools.cache
def _head_mixing_matrix(size: int) -> Weight:
    return Weight.computed(f"head_mixing_{size}", (size, size), lambda: _Rotation(size)(np.eye(size, dtype=np.float32)))


def _rotate_synthesis(spec: specs.Synthesis, stream: _Rotation) -> specs.Synthesis:
    width = spec.text.shape[1]
    return replace(
        spec,
        text=_map_rows(spec.text, stream),
        text_positions=_map_rows(spec.text_positions, stream),
        speech_positions=_map_rows(spec.speech_positions, stream),
        basis=Weight.computed("basis", (width, width), lambda: stream(np.eye(width, dtype=np.float32)).T),
    )


def _rotate_eagle(
    spec: specs.Eagle, outer: _Rotation, tables: Mapping[Weight, Weight], heads: Mapping[Weight, Weight]
) -> specs.Eagle:
    """Rotate the EAGLE head of a decoder that `outer` rotates. A head of the decoder's width shares its basis.

    `tables` and `heads` map the decoder's weights to their rotated forms, for a head that shares them.
    """
    table = spec.embedding.table
    stream = _Rotation(spec.fuse.weight.shape[0])
    head = _rotate_input(specs.Linear(spec.head), spec.norm, stream).weight if spec.norm else heads.get(spec.head)
    return replace(
        spec,
        embedding=replace(spec.embedding, table=tables.get(table) or _map_rows(table, stream)),
        fuse=_rotate_output(_map_weight(spec.fuse, outer), stream),
        blocks=[_rotate_block(block, stream) for block in spec.blocks],
        norm=replace(spec.norm, weight=None) if spec.norm else None,
        head=head or _map_rows(spec.head, stream),
    )


def _can_rotate_block(block: specs.Block) -> bool:
    """Check that each norm has a linear layer after it, to fold its gains into: they do not commute with rotation."""
    plain = not (block.after_attention or block.after_mlp or block.attention_norm.centered or block.mlp_norm.centered)
    return plain and all(mlp.gate for mlp in block.mlp.mlps) and _can_rotate_mixer(block.mixer)


def _can_rotate_mixer(mixer: specs.Mixer) -> bool:
    return isinstance(mixer, specs.RecurrentMixer) or (bool(mixer.key) and not mixer.value_norm)


def _rotate_mixer(mixer: specs.Mixer, norm: specs.Norm, stream: _Rotation) -> specs.Mixer:
    """Rotate a mixer that reads the stream through `norm`. Attention's values get a rotation of their own."""
    if isinstance(mixer, specs.Scan) and mixer.output.weight.shape[1] % _MIXED_GROUP == 0:  # its result has outliers
        mixer = replace(mixer, output=_map_weight(mixer.output, _mix_groups), mixing=_mixing_matrix())
    if isinstance(mixer, specs.RecurrentMixer):
        inputs = tuple(_rotate_input(layer, norm, stream) for layer in mixer.inputs)
        return replace(mixer, inputs=inputs, output=_rotate_output(mixer.output, stream))
    assert mixer.key
    assert mixer.value
    value = _rotate_input(mixer.value, norm, stream)
    output = mixer.output
    if not mixer.gate:  # a gate scales each entry of a head on its own, which no rotation passes through
        head = _Rotation(mixer.head_size)
        value = _rotate_output(value, head)
        output = _map_weight(output, head)
    return replace(
        mixer,
        query=_rotate_input(mixer.query, norm, stream),
        key=_rotate_input(mixer.key, norm, stream),
        value=value,
        gate=mixer.gate and _rotate_input(mixer.gate, norm, stream),
        output=_rotate_output(output, stream),
    )


def _rotate_block(block: specs.Block, stream: _Rotation) -> specs.Block:
    return replace(
        block,
        attention_norm=_without_gains(block.attention_norm, stream),
        mixer=_rotate_mixer(block.mixer, block.attention_norm, stream),
        mlp_norm=_without_gains(block.mlp_norm, stream),
        mlp=_rotate_feed_forward(block.mlp, block.mlp_norm, stream),
    )


def _rotate_feed_forward(spec: specs.FeedForward, norm: specs.Norm, stream: _Rotation) -> specs.FeedForward:
    if isinstance(spec, specs.Experts):
        router = replace(spec.router, linear=_rotate_input(spec.router.linear, norm, stream))
        spec = replace(spec, router=router)
    return spec.map_mlps(lambda mlp: _rotate_mlp(mlp, norm, stream))


def _rotate_mlp(mlp: specs.Mlp, norm: specs.Norm, stream: _Rotation) -> specs.Mlp:
    """No rotation passes through the activation, so a small op mixes the inner entries."""
    mlp = _balance(mlp)
    assert mlp.gate
    mlp = replace(mlp, gate=_rotate_input(mlp.gate, norm, stream), up=_rotate_input(mlp.up, norm, stream))
    if mlp.down.weight.shape[1] % _MIXED_GROUP == 0:
        mlp = replace(mlp, down=_map_weight(mlp.down, _mix_groups), mixing=_mixing_matrix())
    return replace(mlp, down=_rotate_output(mlp.down, stream))


@functools.cache
def _mixing_matrix() -> Weight:
    matrix = _hadamard(_MIXED_GROUP)
    return Weight.computed("mixing", matrix.shape, lambda: matrix)


def _mix_groups(rows: Floats) -> Floats:
    return np.reshape(rows.reshape(len(rows), -1, _MIXED_GROUP) @ _mixing_matrix().read(), rows.shape)


def _balance(mlp: specs.Mlp) -> specs.Mlp:
    """Shrink the inner entries that the weights would make large, and enlarge those that count the most."""

    @functools.cache
    def factors() -> Floats:
        assert mlp.gate
        gate = mlp.gate.weight.squared_row_lengths()
        up = mlp.up.weight.squared_row_lengths()
        down = np.sum([np.einsum("oi,oi->i", rows, rows) for rows in mlp.down.weight.pieces()], axis=0)
        logs = np.log(down + 1e-30) / 4 - np.log(gate + 1e-30) / 8 - np.log(up + 1e-30) / 8  # of squared lengths
        factors: Floats = np.exp(np.clip(logs - np.median(logs), -2, 2)).astype(np.float32)
        return factors

    bias = mlp.up.bias.with_scaled_rows(factors) if mlp.up.bias else None
    up = replace(mlp.up, weight=mlp.up.weight.with_scaled_rows(factors), bias=bias)
    return replace(mlp, up=up, down=_map_weight(mlp.down, lambda rows: rows / factors()))


def _without_gains(norm: specs.Norm, stream: _Rotation) -> specs.Norm:
    """Adapt a norm to the rotated stream. Its gains are folded into the next weights."""
    outliers = stream.of_shared(norm.outliers) if norm.outliers else None
    return replace(norm, weight=None, outliers=outliers)


def _map_rows(weight: Weight, change: Callable[[Floats], Floats]) -> Weight:
    return replace(weight, rows=lambda start, stop: change(weight.rows(start, stop)), origins=())


def _map_weight(linear: specs.Linear, change: Callable[[Floats], Floats]) -> specs.Linear:
    return replace(linear, weight=_map_rows(linear.weight, change))


def _rotate_input(linear: specs.Linear, norm: specs.Norm, rotation: _Rotation) -> specs.Linear:
    """Adapt a layer to an input that is rotated, and that the norm no longer multiplies by its gains."""
    gains = functools.cache(norm.weight.read if norm.weight else lambda: np.ones(1, np.float32))
    return _map_weight(linear, lambda rows: rotation(rows * gains()))


def _rotate_output(linear: specs.Linear, rotation: _Rotation) -> specs.Linear:
    """Rotate a layer's output. Each row then depends on the others, so the matrix is held until its last is read."""
    weight = linear.weight
    bias = linear.bias
    held: list[Floats] = []

    def rows(start: int, stop: int) -> Floats:
        if not held:
            held.append(rotation.rotate_columns(np.concatenate(list(weight.pieces()))))
        matrix = held.pop() if stop == weight.shape[0] else held[0]
        return matrix[start:stop]

    rotated_bias = Weight.computed(bias.name, bias.shape, lambda: rotation(bias.read())) if bias else None
    return replace(linear, weight=replace(weight, rows=rows, origins=()), bias=rotated_bias)
