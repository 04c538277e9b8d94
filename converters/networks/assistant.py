"""The drafter for multi-token prediction: one draft a call, from the decoder's hidden state and cache."""

import functools

import numpy as np

from converters import specs
from converters.graph import DType, Signature, Tensor, constant, ops
from converters.layers import fp16
from converters.layers.attention import attend_unpacked, project_queries
from converters.layers.block import transformer_block
from converters.layers.kv_cache import KeysValues, cache_inputs
from converters.layers.linear import linear
from converters.layers.masks import group_mask, window_mask
from converters.layers.norm import normalize
from converters.layers.rotary import Angles, tabled_angles
from converters.networks.inputs import SignatureInputs
from converters.quantize import ConstantPool, split_levels_and_scales
from edge.bundle import names


def assistant_signature(pool: ConstantPool, spec: specs.Assistant, context: int, length: int) -> Signature:
    """Build `draft` for a cache of `length`. As in LiteRT-LM, it takes the last cached token's position and mask."""
    inputs = SignatureInputs()
    activations = inputs.declare(names.ACTIVATIONS, [1, 1, spec.inward.weight.shape[1]])
    last_position = inputs.declare(names.POSITIONS, [1], DType.INT32)
    mask = inputs.declare(names.MASK, [1, 1, 1, length])
    position = ops.add(last_position, 1)

    @functools.cache
    def angles_for(rotary: specs.Rotary) -> Angles:
        return tabled_angles(rotary, fp16.AngleTables(position, context), None)

    @functools.cache
    def mask_for(window: int | None, group: int) -> Tensor:
        if window and window < context:  # in transformers, this window does not count the last token
            return group_mask(window_mask(mask, last_position, window + 1, fp16_safe=True), group)
        return group_mask(mask, group)

    def attend(attention: specs.Mixer, x: Tensor) -> Tensor:
        assert isinstance(attention, specs.Attention)
        layer = attention.shared_kv_layer
        assert layer is not None
        cache = cache_inputs(attention, length)
        keys = inputs.setdefault(names.key_cache(layer), cache.keys)
        values = inputs.setdefault(names.value_cache(layer), cache.values)
        angles = angles_for(attention.rotary) if attention.rotary else None
        queries = project_queries(pool, attention, x, angles)
        own_mask = mask_for(attention.window, attention.group_size)
        # LiteRT-LM's GPU cannot take the cache as a product's second operand.
        return attend_unpacked(pool, attention, queries, KeysValues(keys, values), own_mask)

    x = linear(pool, spec.inward, activations)
    for block in spec.blocks:
        x = transformer_block(pool, block, x, attend)
    x = normalize(pool, spec.norm, x)
    head = pool.table(spec.head)
    logits = _clustered_logits(pool, spec.clusters, head, x) if spec.clusters else ops.fully_connected(x, head)
    projected = linear(pool, spec.outward, x)
    return Signature("draft", inputs, {names.LOGITS: logits, names.PROJECTED: projected})


def _clustered_logits(pool: ConstantPool, spec: specs.Clusters, head: Tensor, x: Tensor) -> Tensor:
    """Read only the head's rows for the best clusters. Every other token gets the least of their logits, less one.

    No GPU delegate scatters, so a product puts each cluster in its place, and a gather each token.
    """
    count = len(spec.tokens)
    cluster_scores = ops.reshape(ops.fully_connected(x, pool.exact(spec.centroids)), [count])
    best = ops.top_indices(cluster_scores, spec.chosen)
    tokens = ops.reshape(ops.gather(constant(spec.tokens, DType.INT32), best), [-1])
    logits = _logits_of_tokens(head, tokens, x)
    least = ops.mul(ops.greatest(ops.mul(logits, -1)), -1)
    floor = ops.sub(least, 1)

    best = ops.reshape(ops.cast(best, DType.FLOAT32), [1, 1, -1])
    places = ops.matches(best, constant(np.arange(count)[:, None]))
    above_floor = ops.reshape(ops.sub(logits, floor), [1, spec.chosen, -1])
    by_cluster = ops.reshape(ops.matmul(places, above_floor), [-1])
    by_token = ops.gather(by_cluster, constant(np.argsort(spec.tokens.ravel()), DType.INT32))
    return ops.add(ops.reshape(by_token, [1, 1, -1]), floor)


def _logits_of_tokens(head: Tensor, tokens: Tensor, x: Tensor) -> Tensor:
    """Return [1, tokens], by a gather and a sum.

    A quantised lookup, or a product that first packs the rows, would cost as much as the whole head.
    """
    scales = None
    if head.dtype != DType.FLOAT32:
        head, scales = split_levels_and_scales(head)
    width = x.shape[2]
    rows = ops.cast(ops.gather(head, tokens), DType.FLOAT32)
    terms = ops.mul(ops.reshape(rows, [1, -1, width]), x)
    logits = ops.reshape(ops.mul(ops.mean(terms), width), [1, -1])
    if scales is None:
        return logits
    return ops.mul(logits, ops.reshape(ops.gather(scales, tokens), [1, -1]))
