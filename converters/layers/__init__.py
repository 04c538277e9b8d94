"""The layers of a transformer, as functions from tensors to tensors.

In the shapes, T is the number of tokens, S the cache's length, D the model's width, H and G the numbers of query and
key-value heads, and d a head's size. No layer stores T or S, so that the runtime can resize both.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from converters import specs
from converters.graph import DType, Tensor, constant, ops, placeholder
from converters.layers import fp16
from converters.quantize import ConstantPool

KEY_AXIS, VALUE_AXIS = 2, 3  # of positions, in the cache
BLOCKED = -45824.0  # added to a score that must not count; float16 holds it too

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": lambda x: ops.mul(x, ops.sigmoid(x)),
    "gelu": ops.gelu,
    "gelu_pytorch_tanh": functools.partial(ops.gelu, approximate=True),
}

Attend = Callable[[specs.Attention, Tensor], Tensor]


class KeysValues(NamedTuple):
    keys: Tensor  # [1, G, S, d]
    values: Tensor  # [1, G, d, S]


class Angles(NamedTuple):
    """Both are [1, 1, T, rotated entries]. Each first half's sine is negated, which spares the layers that op."""

    cos: Tensor
    sin: Tensor
    axes: int


class Branching(NamedTuple):
    """Where the nodes of a tree of drafts lie in the cache. Each is ones and zeros."""

    ancestors: Tensor  # [1, 1, rows, T]: the nodes that a row sees
    slots: Tensor  # [1, 1, T, S]: where each node is written
    places: Tensor  # [1, 1, T, S]: where it would lie if its path were the only one
    past: Tensor  # [1, 1, 1, S]: what precedes the tree


def linear(store: ConstantPool, spec: specs.Linear, x: Tensor) -> Tensor:
    weight, bias = store.linear(spec.weight), store.exact(spec.bias) if spec.bias else None
    x = ops.clamp(x, *spec.input_range)
    y = ops.fully_connected(x, weight, bias)
    if store.change and spec.weight.origins:
        y = ops.add(y, store.change(spec.weight.origins, x))
    return ops.clamp(y, *spec.output_range)


def convolution(store: ConstantPool, spec: specs.Convolution, x: Tensor) -> Tensor:
    """On [1, height, width, channels], and always in float: these are a model's first layers, and small."""
    if any(spec.padding):
        x = ops.pad(x, {axis: (amount, amount) for axis, amount in enumerate(spec.padding, 1)})
    bias = store.exact(spec.bias) if spec.bias else constant(np.zeros(spec.weight.shape[0]))
    return ops.convolve(x, store.exact(spec.weight), bias, spec.stride)


def norm(store: ConstantPool, spec: specs.Norm | None, x: Tensor) -> Tensor:
    if spec is None:
        return x
    if spec.centered:
        x = ops.sub(x, ops.mean(x))
    x = fp16.shrunk(x) if store.half else x
    x = ops.mul(x, ops.rsqrt(ops.add(ops.mean(ops.mul(x, x)), spec.epsilon)))
    x = ops.mul(x, store.exact(spec.weight)) if spec.weight else x
    return ops.add(x, store.exact(spec.bias)) if spec.bias else x


def scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else ops.mul(x, factor)


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else ops.mul(ops.tanh(ops.mul(x, 1 / cap)), cap)


def mlp(store: ConstantPool, spec: specs.Mlp, x: Tensor) -> Tensor:
    inner = ACTIVATIONS[spec.activation](linear(store, spec.gate or spec.up, x))
    inner = ops.mul(inner, linear(store, spec.up, x)) if spec.gate else inner
    if spec.mixing:
        groups = ops.fully_connected(ops.reshape(inner, [1, -1, spec.mixing.shape[1]]), store.exact(spec.mixing))
        inner = ops.reshape(groups, [1, -1, inner.shape[2]])
    return linear(store, spec.down, inner)


def block(
    store: ConstantPool,
    spec: specs.Block,
    x: Tensor,
    own: Attend,
    cross: Attend | None = None,
    extra: Tensor | None = None,
) -> Tensor:
    """`own` and `cross` attend from normalised rows. `extra` is the tokens' embedding for this layer."""
    x = ops.add(x, norm(store, spec.after_attention, own(spec.mixer, norm(store, spec.attention_norm, x))))
    if spec.cross and cross:
        x = ops.add(x, cross(spec.cross[1], norm(store, spec.cross[0], x)))
    x = ops.add(x, norm(store, spec.after_mlp, mlp(store, spec.mlp, norm(store, spec.mlp_norm, x))))
    if (mix := spec.per_layer) and extra:
        gated = ops.mul(ACTIVATIONS[mix.activation](linear(store, mix.gate, x)), extra)
        x = ops.add(x, norm(store, mix.norm, linear(store, mix.projection, gated)))
    return scaled(x, spec.scale)


def per_layer_blend(store: ConstantPool, spec: specs.PerLayerEmbedding, x: Tensor, rows: Tensor) -> Tensor:
    """From the tokens' embeddings and their `rows` of the table, [1, T, layers, width], each layer's extra input."""
    projected = ops.reshape(linear(store, spec.projection, x), [1, -1, *rows.shape[2:]])
    return ops.mul(ops.add(norm(store, spec.norm, projected), rows), 0.5**0.5)


def angles(spec: specs.Rotary, *positions: Tensor) -> Angles:
    """From the tokens' positions on each axis."""
    frequencies = constant(np.concatenate([np.negative(spec.frequencies), spec.frequencies]).reshape(1, 1, 1, -1))
    columns = [ops.reshape(ops.cast(axis, DType.FLOAT32), [1, 1, -1, 1]) for axis in positions]
    radians = ops.concat([ops.mul(column, frequencies) for column in columns], 3)
    return Angles(scaled(ops.cos(radians), spec.scale), scaled(ops.sin(radians), spec.scale), spec.axes)


def tabled_angles(spec: specs.Rotary, waves: fp16.Waves, long: Tensor | None) -> Angles:
    """Like `angles` on one axis, and safe in float16. `long` is 1 for a sequence past the switch, and else 0."""

    def signed(frequencies: Sequence[float]) -> tuple[Tensor, Tensor]:
        return waves.at(np.concatenate([np.negative(frequencies), frequencies]))

    cos, sin = signed(spec.frequencies)
    if long and spec.switch:
        short, pairs = ops.one_minus(long), zip((cos, sin), signed(spec.long_frequencies), strict=True)
        cos, sin = (ops.add(ops.mul(before, short), ops.mul(after, long)) for before, after in pairs)
    return Angles(scaled(cos, spec.scale), scaled(sin, spec.scale), spec.axes)


def rotate(x: Tensor, by: Angles | None) -> Tensor:
    if by is None:
        return x
    if (size := by.cos.shape[3]) < x.shape[3]:
        front, rest = ops.split(x, 3, [size, x.shape[3] - size])
        return ops.concat([rotate(front, by), rest], 3)
    halves = ops.split(x, 3, [x.shape[3] // (2 * by.axes)] * (2 * by.axes))
    partners = ops.concat([halves[index ^ 1] for index in range(len(halves))], 3)
    return ops.add(ops.mul(x, by.cos), ops.mul(partners, by.sin))


def split_heads(store: ConstantPool, parts: Sequence[specs.Linear], size: int, x: Tensor) -> Tensor:
    """[1, T, D] to [1, T, heads, d], with the heads of one part after another."""
    joined = ops.concat([linear(store, part, x) for part in parts], 2)
    return ops.reshape(joined, [1, -1, joined.shape[2] // size, size])


def _positioned(store: ConstantPool, spec: specs.Attention, heads: Tensor, by: Angles | None) -> Tensor:
    return rotate(ops.transpose(norm(store, spec.head_norm, heads), [0, 2, 1, 3]), by)


def project(store: ConstantPool, spec: specs.Attention, x: Tensor, by: Angles | None) -> tuple[Tensor, KeysValues]:
    """From [1, T, D], the queries [1, H, T, d] and the new keys and values."""
    heads = split_heads(store, spec.projections, spec.head_size, x)
    rotating, values = ops.split(heads, 2, [spec.heads + spec.kv_heads, spec.kv_heads])
    queries, keys = ops.split(_positioned(store, spec, rotating, by), 1, [spec.heads, spec.kv_heads])
    return queries, KeysValues(keys, ops.transpose(norm(store, spec.value_norm, values), [0, 2, 3, 1]))


def project_queries(store: ConstantPool, spec: specs.Attention, x: Tensor, by: Angles | None) -> Tensor:
    """For a layer whose keys and values come from elsewhere."""
    return _positioned(store, spec, split_heads(store, [spec.scaled_query], spec.head_size, x), by)


def project_memory(store: ConstantPool, spec: specs.Attention, x: Tensor) -> KeysValues:
    """What cross-attention sees of an encoder's output."""
    assert spec.key
    assert spec.value
    keys, values = (split_heads(store, [part], spec.head_size, x) for part in (spec.key, spec.value))
    return KeysValues(ops.transpose(keys, [0, 2, 1, 3]), ops.transpose(values, [0, 2, 3, 1]))


def cache_inputs(spec: specs.Attention, length: int, sequences: int = 1) -> KeysValues:
    """Placeholders for a layer's keys and values."""
    heads, size = spec.kv_heads, spec.head_size
    return KeysValues(placeholder([sequences, heads, length, size]), placeholder([sequences, heads, size, length]))


def write_positions(positions: Tensor) -> KeysValues:
    """The indices at which a call's keys and values enter a cache."""
    first, zero = ops.narrow(positions, 0, 0, 1), constant([0], DType.INT32)
    keys, values = ([first if axis == at else zero for axis in range(4)] for at in (KEY_AXIS, VALUE_AXIS))
    return KeysValues(ops.concat(keys, 0), ops.concat(values, 0))


def write(cache: KeysValues, new: KeysValues, at: KeysValues) -> KeysValues:
    return KeysValues(*map(ops.update_slice, cache, new, at))


def window_mask(mask: Tensor, positions: Tensor, window: int, *, in_half: bool) -> Tensor:
    """`mask`, which also blocks what lies `window` or more tokens back."""
    if in_half:
        return ops.minimum(mask, ops.mul(fp16.before(mask, ops.sub(positions, window - 1)), BLOCKED))
    slots = ops.indices(ops.narrow(mask, 2, 0, 1), 3)
    oldest = ops.reshape(ops.sub(ops.cast(positions, DType.FLOAT32), window - 1), [1, 1, -1, 1])
    return ops.minimum(mask, ops.mul(ops.clamp(ops.sub(oldest, slots), 0, 1), BLOCKED))


def group_mask(mask: Tensor, group: int) -> Tensor:
    """[1, 1, T, S] to [1, 1, H/G * T, S], for `attend`."""
    return ops.concat([mask] * group, 2)


def attend(
    store: ConstantPool, spec: specs.Attention, queries: Tensor, seen: KeysValues, mask: Tensor | None
) -> Tensor:
    """Returns [1, T, D]. Query heads that share keys become rows of one product, so no key is ever repeated."""
    return merge_heads(store, spec, _mix(_grouped(spec, queries), seen, mask))


def attend_unpacked(
    store: ConstantPool, spec: specs.Attention, queries: Tensor, seen: KeysValues, mask: Tensor | None
) -> Tensor:
    """Like `attend`, to the bit. XNNPACK repacks a product's second operand at each call, so here the cache is first.

    The few rows are then padded to a whole tile of columns, which costs less unless the vectors are very wide.
    """
    rows, turned = _grouped(spec, queries), [0, 1, 3, 2]
    scores = ops.transpose(ops.matmul(seen.keys, rows, transpose_b=True), turned)
    weights = ops.softmax(ops.add(scores, mask) if mask else scores)
    return merge_heads(store, spec, ops.transpose(ops.matmul(seen.values, weights, transpose_b=True), turned))


def attend_tree(
    store: ConstantPool, spec: specs.Attention, queries: Tensor, seen: KeysValues, mask: Tensor, tree: Branching
) -> Tensor:
    """Like `attend`. For the softmax, each row's ancestors move to the columns that plain decoding would give them.

    The sum then has the same order and so the same bits, which rounded activations need. Each move is exact.
    """

    def moved(x: Tensor, source: Tensor, target: Tensor) -> Tensor:
        own = ops.mul(ops.matmul(x, source, transpose_b=True), tree.ancestors)
        return ops.add(ops.mul(x, tree.past), ops.matmul(own, target))

    scores = ops.matmul(_grouped(spec, queries), seen.keys, transpose_b=True)
    weights = ops.softmax(ops.add(moved(scores, tree.slots, tree.places), mask))
    return merge_heads(store, spec, ops.matmul(moved(weights, tree.places, tree.slots), seen.values, transpose_b=True))


def by_sequence(new: KeysValues) -> KeysValues:
    """For a batch, whose T tokens each belong to a sequence of their own: [T, G, 1, d] and [T, G, d, 1]."""
    return KeysValues(ops.transpose(new.keys, [2, 1, 0, 3]), ops.transpose(new.values, [3, 1, 2, 0]))


def attend_batch(store: ConstantPool, spec: specs.Attention, queries: Tensor, seen: KeysValues, mask: Tensor) -> Tensor:
    """Like `attend`, with a row of `seen` and of `mask` for each token."""
    shape = [-1, spec.kv_heads, spec.heads // spec.kv_heads, spec.head_size]
    mixed = _mix(ops.reshape(ops.transpose(queries, [2, 1, 0, 3]), shape), seen, mask)
    return linear(store, spec.output, ops.reshape(mixed, [1, -1, spec.heads * spec.head_size]))


def attend_within(
    store: ConstantPool, spec: specs.Attention, x: Tensor, by: Angles | None, mask: Tensor | None
) -> Tensor:
    """An encoder's attention. It takes a head at a time, so that the scores stay in the processor's cache."""
    queries, (keys, values) = project(store, spec, x, by)
    rows = _grouped(spec, queries)
    heads = ([ops.narrow(part, 1, head, 1) for part in (rows, keys, values)] for head in range(spec.kv_heads))
    return merge_heads(store, spec, ops.concat([_mix(own, KeysValues(*seen), mask) for own, *seen in heads], 1))


def _grouped(spec: specs.Attention, queries: Tensor) -> Tensor:
    """[1, H, T, d] to [1, G, H/G * T, d]."""
    return ops.reshape(queries, [1, spec.kv_heads, -1, spec.head_size])


def _mix(rows: Tensor, seen: KeysValues, mask: Tensor | None) -> Tensor:
    scores = ops.matmul(rows, seen.keys, transpose_b=True)
    return ops.matmul(ops.softmax(ops.add(scores, mask) if mask else scores), seen.values, transpose_b=True)


def merge_heads(store: ConstantPool, spec: specs.Attention | specs.LocalAttention, mixed: Tensor) -> Tensor:
    """From each head's T rows, one head after another, through the output layer to [1, T, D]."""
    heads = ops.transpose(ops.reshape(mixed, [1, spec.heads, -1, spec.head_size]), [0, 2, 1, 3])
    return linear(store, spec.output, ops.reshape(heads, [1, -1, spec.heads * spec.head_size]))


def encoder(
    store: ConstantPool, blocks: Sequence[specs.Block], x: Tensor, by: Angles | None = None, mask: Tensor | None = None
) -> Tensor:
    """Blocks in which every row sees every other that `mask`, of [1, 1, 1, T], leaves open."""
    for spec in blocks:
        x = block(store, spec, x, lambda attention, rows: attend_within(store, attention, rows, by, mask))
    return x


def adapt(store: ConstantPool, spec: specs.Projector, features: Tensor) -> Tensor:
    return linear(store, spec.projection, norm(store, spec.norm, features))
