"""The same model in other bases, in which it loses less to 8 bits. No calibration is needed.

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
_STRIP = 64  # columns
_MIXED_GROUP = 32  # entries of an MLP's inner activations


class _Rotation:
    """Random signs, then a Kronecker product of two small matrices, which costs far less than a full one.

    The products are kept too small for BLAS to start threads, which on a busy machine would spin for ten times as long.
    """

    def __init__(self, size: int) -> None:
        self._fine = _hadamard(math.gcd(size, _MOST_HADAMARD))
        self._coarse = _hartley(size // len(self._fine))
        self._signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), size).reshape(-1, len(self._fine))

    def __call__(self, rows: Floats) -> Floats:
        """Rotates each run of `size` entries along the last axis."""
        grids = rows.reshape(-1, *self._signs.shape) * self._signs
        return np.reshape(self._coarse @ (grids @ self._fine), rows.shape)

    def down_columns(self, matrix: Floats) -> Floats:
        """The same along the first axis, in place."""
        for start in range(0, matrix.shape[1], _STRIP):
            strip = matrix[:, start : start + _STRIP]
            grids = self._fine @ (strip.reshape(-1, *self._signs.shape, strip.shape[1]) * self._signs[..., None])
            strip[:] = (self._coarse @ grids.swapaxes(1, 2)).swapaxes(1, 2).reshape(strip.shape)
        return matrix


def _hadamard(size: int) -> Floats:
    parities = [[(row & column).bit_count() % 2 for column in range(size)] for row in range(size)]
    return np.asarray(np.where(parities, -(size**-0.5), size**-0.5), np.float32)


def _hartley(size: int) -> Floats:
    """Like a Hadamard matrix it is symmetric, orthogonal and nearly flat, but it exists in every size."""
    radians = 2 * math.pi / size * np.outer(np.arange(size), np.arange(size))
    hartley: Floats = ((np.cos(radians) + np.sin(radians)) / math.sqrt(size)).astype(np.float32)
    return hartley


def rotated(model: specs.Model) -> specs.Model:
    """With equal logits in float. A model whose residual stream cannot be rotated comes back as it is."""
    text = model.decoder
    if model.audio or model.speech or text.per_layer or text.positions or not all(map(_can_rotate, text.blocks)):
        return model
    width, count = text.embedding.table.shape[1], len(text.blocks)
    stream, ends = _Rotation(width), math.ceil(count / 10)
    table = _mapped(text.embedding.table, stream)

    def final_gains() -> Floats:
        assert text.norm.weight
        return stream.down_columns(stream(np.diag(text.norm.weight.read())))

    decoder = replace(
        text,
        embedding=replace(text.embedding, table=table),
        blocks=[_block(block, stream, not ends < index < count - ends) for index, block in enumerate(text.blocks)],
        # Folded into the head, the last norm's gains would untie it, and its input would keep its outliers.
        norm=replace(text.norm, weight=None),
        before_head=Weight.computed("norm.rotated", (width, width), final_gains),
        head=table if text.head is text.embedding.table else _mapped(text.head, stream),
    )
    if model.eagle:
        shared = {text.embedding.table: table}, {text.head: decoder.head}
        model = replace(model, eagle=_eagle(model.eagle, stream, *shared))
    if model.synthesis:
        model = replace(model, synthesis=_synthesis(model.synthesis, stream))
    if (vision := model.vision) is None:
        return replace(model, decoder=decoder)
    adapter = replace(vision.adapter, projection=_writing(vision.adapter.projection, stream))
    return replace(model, decoder=decoder, vision=replace(vision, adapter=adapter))


def _synthesis(spec: specs.Synthesis, stream: _Rotation) -> specs.Synthesis:
    width = spec.text.shape[1]
    return replace(
        spec,
        text=_mapped(spec.text, stream),
        text_positions=_mapped(spec.text_positions, stream),
        speech_positions=_mapped(spec.speech_positions, stream),
        basis=Weight.computed("basis", (width, width), lambda: stream(np.eye(width, dtype=np.float32)).T),
    )


def _eagle(
    spec: specs.Eagle, outer: _Rotation, tables: Mapping[Weight, Weight], heads: Mapping[Weight, Weight]
) -> specs.Eagle:
    """For a decoder that `outer` rotates, with the new forms of its tables. A head of its width shares its basis."""
    table, stream = spec.embedding.table, _Rotation(spec.fuse.weight.shape[0])
    head = _reading(specs.Linear(spec.head), spec.norm, stream).weight if spec.norm else heads.get(spec.head)
    return replace(
        spec,
        embedding=replace(spec.embedding, table=tables.get(table) or _mapped(table, stream)),
        fuse=_writing(_with_weight(spec.fuse, outer), stream),
        blocks=[_block(block, stream, mixes=True) for block in spec.blocks],
        norm=spec.norm and replace(spec.norm, weight=None),
        head=head or _mapped(spec.head, stream),
    )


def _can_rotate(block: specs.Block) -> bool:
    """A norm's gains do not commute with a rotation, so each must have a linear layer after it to be folded into."""
    plain = not (block.after_attention or block.after_mlp or block.attention_norm.centered or block.mlp_norm.centered)
    return plain and bool(block.mixer.key and block.mlp.gate) and not block.mixer.value_norm


def _block(block: specs.Block, stream: _Rotation, mixes: bool) -> specs.Block:
    """`mixes` is for the first and last layers, whose MLPs have the worst outliers: they get one small op more."""
    attention, mlp, head = block.mixer, _balanced(block.mlp), _Rotation(block.mixer.head_size)
    assert attention.key
    assert attention.value
    assert mlp.gate
    attention = replace(
        attention,
        query=_reading(attention.query, block.attention_norm, stream),
        key=_reading(attention.key, block.attention_norm, stream),
        value=_writing(_reading(attention.value, block.attention_norm, stream), head),
        output=_writing(_with_weight(attention.output, head), stream),
    )
    mlp = replace(mlp, gate=_reading(mlp.gate, block.mlp_norm, stream), up=_reading(mlp.up, block.mlp_norm, stream))
    if mixes and mlp.down.weight.shape[1] % _MIXED_GROUP == 0:
        mlp = replace(mlp, down=_with_weight(mlp.down, _mixed), mixing=_mixing())
    return replace(
        block,
        attention_norm=replace(block.attention_norm, weight=None),
        mixer=attention,
        mlp_norm=replace(block.mlp_norm, weight=None),
        mlp=replace(mlp, down=_writing(mlp.down, stream)),
    )


@functools.cache
def _mixing() -> Weight:
    matrix = _hadamard(_MIXED_GROUP)
    return Weight.computed("mixing", matrix.shape, lambda: matrix)


def _mixed(rows: Floats) -> Floats:
    return np.reshape(rows.reshape(len(rows), -1, _MIXED_GROUP) @ _mixing().read(), rows.shape)


def _balanced(mlp: specs.Mlp) -> specs.Mlp:
    """Shrinks the inner entries that the weights would make large, and enlarges those that count the most."""

    @functools.cache
    def factors() -> Floats:
        assert mlp.gate
        gate, up = (
            np.concatenate([np.einsum("oi,oi->o", rows, rows) for rows in part.weight.pieces()])
            for part in (mlp.gate, mlp.up)
        )
        down = np.sum([np.einsum("oi,oi->i", rows, rows) for rows in mlp.down.weight.pieces()], axis=0)
        logs = np.log(down + 1e-30) / 4 - np.log(gate + 1e-30) / 8 - np.log(up + 1e-30) / 8  # of squared lengths
        factors: Floats = np.exp(np.clip(logs - np.median(logs), -2, 2)).astype(np.float32)
        return factors

    def by_row(weight: Weight) -> Weight:
        shape = [-1, 1][: len(weight.shape)]
        return replace(weight, rows=lambda start, stop: weight.rows(start, stop) * factors()[start:stop].reshape(shape))

    up = replace(mlp.up, weight=by_row(mlp.up.weight), bias=mlp.up.bias and by_row(mlp.up.bias))
    return replace(mlp, up=up, down=_with_weight(mlp.down, lambda rows: rows / factors()))


def _mapped(weight: Weight, change: Callable[[Floats], Floats]) -> Weight:
    return replace(weight, rows=lambda start, stop: change(weight.rows(start, stop)), origins=())


def _with_weight(linear: specs.Linear, change: Callable[[Floats], Floats]) -> specs.Linear:
    return replace(linear, weight=_mapped(linear.weight, change))


def _reading(linear: specs.Linear, norm: specs.Norm, rotation: _Rotation) -> specs.Linear:
    """For an input that is rotated, and that the norm no longer multiplies by its gains."""
    gains = functools.cache(norm.weight.read if norm.weight else lambda: np.ones(1, np.float32))
    return _with_weight(linear, lambda rows: rotation(rows * gains()))


def _writing(linear: specs.Linear, rotation: _Rotation) -> specs.Linear:
    """With a rotated output. Each row then depends on the others, so the matrix is held until its last is read."""
    weight, bias = linear.weight, linear.bias
    held: list[Floats] = []

    def rows(start: int, stop: int) -> Floats:
        if not held:
            held.append(rotation.down_columns(np.concatenate(list(weight.pieces()))))
        return (held.pop() if stop == weight.shape[0] else held[0])[start:stop]

    turned = bias and Weight.computed(bias.name, bias.shape, lambda: rotation(bias.read()))
    return replace(linear, weight=replace(weight, rows=rows, origins=()), bias=turned)
