"""What the rounding of each tensor costs the model's predictions, and which tensors are therefore kept in int8."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from converters import quantize, specs
from converters.calibration.blocks import compile_function
from converters.graph import ops, placeholder
from converters.layers.norm import normalize
from converters.weights import Floats, Weight

_LIKELIEST = 32  # the tokens at each position over which predictions are compared


def disturbance(expected: Floats, actual: Floats) -> float:
    """Measure a residual stream's squared error relative to each token's own size, which is how a norm sees it."""
    sizes = np.maximum(np.square(expected).sum(-1), 1e-30)
    return float(np.mean(np.square(actual - expected).sum(-1) / sizes))


class Predictions:
    """The predictions from the last block's output, to compare others with. The whole head is read only once."""

    def __init__(self, spec: specs.Decoder, stream: Floats) -> None:
        x = placeholder(stream.shape)
        pool = quantize.ConstantPool.in_float()
        rows = normalize(pool, spec.norm, x)
        if spec.before_head:
            rows = ops.fully_connected(rows, pool.exact(spec.before_head))
        self._normalize = compile_function(x, rows)
        ids = _likeliest_tokens(spec.head, self._normalize(stream)[0])
        tokens, places = np.unique(ids, return_inverse=True)
        self._head = np.concatenate([spec.head.rows(token, token + 1) for token in tokens.tolist()])
        self._places = places.reshape(ids.shape)
        self._cap = spec.logit_cap
        self._expected = self._log_probabilities(stream)

    def divergence(self, stream: Floats) -> float:
        """Measure the mean KL divergence of the predictions from `stream`."""
        log_ratios = self._expected - self._log_probabilities(stream)
        return float((np.exp(self._expected) * log_ratios).sum(1).mean())

    def _log_probabilities(self, stream: Floats) -> Floats:
        rows = self._normalize(stream)[0]
        logits = np.take_along_axis(rows @ self._head.T, self._places, 1).astype(np.float64)
        if self._cap:
            logits = np.tanh(logits / self._cap) * self._cap
        return np.asarray(logits - np.logaddexp.reduce(logits, 1, keepdims=True), np.float32)


def _likeliest_tokens(head: Weight, rows: Floats) -> NDArray[np.intp]:
    """Find the likeliest tokens for each row, reading the head a piece at a time."""
    logits = np.empty((len(rows), 0), np.float32)
    ids = np.empty((len(rows), 0), np.intp)
    first = 0
    for piece in head.pieces():
        piece_ids = np.arange(first, first + len(piece))
        first += len(piece)
        logits = np.hstack([logits, rows @ piece.T])
        ids = np.hstack([ids, np.tile(piece_ids, (len(rows), 1))])
        best = np.argpartition(-logits, min(_LIKELIEST, logits.shape[1]) - 1)[:, :_LIKELIEST]
        logits = np.take_along_axis(logits, best, 1)
        ids = np.take_along_axis(ids, best, 1)
    return ids


def most_sensitive(costs: Mapping[Weight, float], encoding: quantize.Int4) -> set[Weight]:
    """Choose the weights to keep in int8: those with the highest cost for each byte, as far as the budget goes."""
    int4_bytes = {weight: encoding.size(weight) for weight in costs}
    added = {weight: math.prod(weight.shape) + 4 * weight.shape[0] - int4_bytes[weight] for weight in costs}
    left = encoding.int8_allowance * sum(int4_bytes.values())
    chosen = set()
    for weight in sorted(costs, key=lambda weight: -costs[weight] / added[weight]):
        if added[weight] <= left:
            chosen.add(weight)
            left -= added[weight]
    return chosen
