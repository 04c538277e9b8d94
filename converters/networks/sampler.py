"""The graph that draws a token on a GPU. It is in no bundle: the runtime builds it for the decoder that it has loaded.

It makes the draw of `edge.decoding.sampler`: the token at which the running total of the weights, in the order of the
ids, passes a given fraction of the whole. Top-p needs no sort, as the caller draws again while a token lies outside.
"""

import io
from typing import NamedTuple

import numpy as np

from converters.graph import DType, Signature, Tensor, TfliteModel, constant, ops
from converters.networks.inputs import SignatureInputs
from edge.bundle import names

_BLOCK = 512  # tokens whose weights are summed together
_BELOW_ONE = 1 - 2.0**-22  # times a float32, it gives a smaller one
_PADDING = -3e38


class _Place(NamedTuple):
    """Where in a row of weights a fraction of their sum lies."""

    column: Tensor
    marks: Tensor  # 1 in that column, and 0 elsewhere
    fraction: Tensor  # how far into that entry


def sampler_signature(vocabulary_size: int, logits_type: str, most_top_k: int) -> Signature:
    """Build `draw`, which takes a top-k of up to `most_top_k`. With 0 it has no top-k, and with 1 it is greedy.

    Its settings are the inverse of the temperature, top-k, min-p, the weight that a token must exceed, and the
    fraction. Its outcome is the token, its weight, the weight of all likelier tokens, and that of all before min-p.
    """
    inputs = SignatureInputs()
    logits = inputs.declare(names.LOGITS, [1, 1, vocabulary_size], DType[logits_type.upper()])
    settings = inputs.declare(names.DRAW_SETTINGS, [1, 1, 1, 5])
    inverse_temperature, top_k, min_p, floor, fraction = ops.split(settings, 3, [1] * 5)

    logits = ops.cast(logits, DType.FLOAT32)
    scores = _in_blocks(logits)
    best = ops.greatest(ops.greatest(scores, 3), 2)
    weights = ops.exp(ops.mul(ops.sub(scores, best), inverse_temperature))
    if most_top_k:
        lowest = best if most_top_k == 1 else _score_of_rank(logits, top_k, most_top_k)
        weights = ops.mul(weights, ops.one_minus(_exceeds(lowest, scores)))
    whole = _sum_of_all(weights)
    weights = ops.mul(weights, ops.one_minus(_exceeds(min_p, weights)))

    in_draw = ops.mul(weights, _exceeds(weights, floor))
    block = _locate(ops.reshape(ops.total(in_draw, 3), [1, 1, 1, -1]), fraction)
    row = ops.total(ops.mul(in_draw, ops.reshape(block.marks, [1, 1, -1, 1])), 2)
    place = _locate(row, block.fraction)
    token = ops.add(ops.mul(block.column, _BLOCK), place.column)

    weight = ops.total(ops.mul(row, place.marks), 3)
    likelier = _sum_of_all(ops.mul(weights, _exceeds(weights, weight)))
    outputs = {
        names.TOKENS: ops.cast(ops.reshape(token, [1, 1]), DType.INT32),
        names.DRAW_OUTCOME: ops.concat([token, weight, likelier, whole], 3),
    }
    return Signature(names.DRAW, inputs, outputs)


def serialized(signature: Signature) -> bytes:
    """The TFLite model that has only this signature."""
    file = io.BytesIO()
    TfliteModel([signature]).write(file)
    return file.getvalue()


def _in_blocks(logits: Tensor) -> Tensor:
    """Take [1, 1, V] to [1, 1, blocks, 512]. The padding gets no weight."""
    if missing := -logits.shape[2] % _BLOCK:
        logits = ops.concat([logits, constant(np.full((1, 1, missing), _PADDING))], 2)
    return ops.reshape(logits, [1, 1, -1, _BLOCK])


def _score_of_rank(logits: Tensor, rank: Tensor, most: int) -> Tensor:
    """The score that has that rank, counted from 1."""
    ids = ops.reshape(ops.top_indices(logits, most), [most])
    highest = ops.reshape(ops.gather(ops.reshape(logits, [-1]), ids), [1, 1, 1, most])
    ranks = constant(np.arange(1, most + 1).reshape(highest.shape))
    return ops.total(ops.mul(highest, ops.matches(ranks, rank)), 3)


def _locate(weights: Tensor, fraction: Tensor) -> _Place:
    """Find the first of [1, 1, 1, N] at which the running total passes `fraction` of the sum."""
    totals = ops.running_sum(weights, 3)
    target = ops.mul(ops.greatest(totals, 3), ops.clamp(fraction, 0, _BELOW_ONE))
    before = ops.one_minus(_exceeds(totals, target))
    column = ops.total(before, 3)
    marks = ops.matches(constant(np.arange(weights.shape[3]).reshape(weights.shape)), column)
    start = ops.greatest(ops.mul(totals, before), 3)
    end = ops.total(ops.mul(totals, marks), 3)
    return _Place(column, marks, ops.div(ops.sub(target, start), ops.sub(end, start)))


def _exceeds(a: Tensor, b: Tensor) -> Tensor:
    """1 where `a` is greater, and else 0."""
    return ops.cast(ops.greater(a, b), DType.FLOAT32)


def _sum_of_all(blocks: Tensor) -> Tensor:
    return ops.total(ops.total(blocks, 3), 2)
