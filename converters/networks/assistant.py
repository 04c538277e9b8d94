"""The drafter for multi-token prediction: one draft a call, from the decoder's hidden state and cache."""

import functools

import numpy as np

from converters import layers, specs
from converters.graph import DType, Signature, Tensor, constant, ops, placeholder
from converters.layers import fp16
from converters.quantize import ConstantPool, taken_apart
from edge.bundle import names


def assistant_signature(store: ConstantPool, spec: specs.Assistant, context: int, length: int) -> Signature:
    """For a cache of `length`. As in LiteRT-LM, the position and the mask are those of the last token in the cache."""
    last, mask = placeholder([1], DType.INT32), placeholder([1, 1, 1, length])
    given = placeholder([1, 1, spec.inward.weight.shape[1]])
    inputs = {names.ACTIVATIONS: given, names.POSITIONS: last, names.MASK: mask}
    position = ops.add(last, 1)

    @functools.cache
    def angles(rotary: specs.Rotary) -> layers.Angles:
        return layers.tabled_angles(rotary, fp16.Waves(position, context), None)

    @functools.cache
    def rows_mask(window: int | None, group: int) -> Tensor:
        if window and window < context:  # in transformers, this window does not count the last token
            return layers.group_mask(layers.window_mask(mask, last, window + 1, in_half=True), group)
        return layers.group_mask(mask, group)

    def attend(own: specs.Attention, x: Tensor) -> Tensor:
        assert own.shared_kv_layer is not None
        pair = names.key_cache(own.shared_kv_layer), names.value_cache(own.shared_kv_layer)
        seen = layers.KeysValues(*map(inputs.setdefault, pair, layers.cache_inputs(own, length)))
        queries = layers.project_queries(store, own, x, angles(own.rotary) if own.rotary else None)
        # LiteRT-LM's GPU cannot take the cache as a product's second operand.
        return layers.attend_unpacked(store, own, queries, seen, rows_mask(own.window, own.heads // own.kv_heads))

    x = layers.linear(store, spec.inward, given)
    for block in spec.blocks:
        x = layers.block(store, block, x, attend)
    x = layers.norm(store, spec.norm, x)
    head = store.table(spec.head)
    logits = _clustered_logits(store, spec.clusters, head, x) if spec.clusters else ops.fully_connected(x, head)
    return Signature("draft", inputs, {names.LOGITS: logits, names.PROJECTED: layers.linear(store, spec.outward, x)})


def _clustered_logits(store: ConstantPool, spec: specs.Clusters, head: Tensor, x: Tensor) -> Tensor:
    """Reads only the head's rows for the best clusters. Every other token gets the least of their logits, less one.

    No GPU delegate scatters, so a product puts each cluster in its place, and a gather each token.
    """
    count = len(spec.tokens)
    best = ops.top_indices(ops.reshape(ops.fully_connected(x, store.exact(spec.centroids)), [count]), spec.chosen)
    scores = _some_logits(head, ops.reshape(ops.gather(constant(spec.tokens, DType.INT32), best), [-1]), x)
    floor = ops.sub(ops.mul(ops.greatest(ops.mul(scores, -1)), -1), 1)
    places = ops.matches(ops.reshape(ops.cast(best, DType.FLOAT32), [1, 1, -1]), constant(np.arange(count)[:, None]))
    by_cluster = ops.matmul(places, ops.reshape(ops.sub(scores, floor), [1, spec.chosen, -1]))
    by_token = ops.gather(ops.reshape(by_cluster, [-1]), constant(np.argsort(spec.tokens.ravel()), DType.INT32))
    return ops.add(ops.reshape(by_token, [1, 1, -1]), floor)


def _some_logits(head: Tensor, tokens: Tensor, x: Tensor) -> Tensor:
    """[1, tokens]. A quantised lookup, or a product that first packs the rows, would cost as much as the whole head."""
    levels, scales = (head, None) if head.dtype == DType.FLOAT32 else taken_apart(head)
    terms = ops.mul(ops.reshape(ops.cast(ops.gather(levels, tokens), DType.FLOAT32), [1, -1, x.shape[2]]), x)
    logits = ops.reshape(ops.mul(ops.mean(terms), x.shape[2]), [1, -1])
    return ops.mul(logits, ops.reshape(ops.gather(scales, tokens), [1, -1])) if scales else logits
