"""What the rounding of each tensor costs the model's predictions, and which tensors are therefore kept in int8."""

import math
from collections.abc import Mapping

import numpy as np

from converters import layers, quantize, specs
from converters.calibration.blocks import function_of
from converters.graph import placeholder
from converters.weights import Floats, Weight

_BUDGET = 0.16  # what int8 may add, as a fraction of the int4 weights' bytes
_LIKELIEST = 32  # the tokens at each position over which predictions are compared


def disturbance(expected: Floats, actual: Floats) -> float:
    """The squared error of a residual stream, as a part of each token's own size, which is how a norm sees it."""
    sizes = np.maximum(np.square(expected).sum(-1), 1e-30)
    return float(np.mean(np.square(actual - expected).sum(-1) / sizes))


class Predictions:
    """Those that follow from the last block's output, to compare others with. The whole head is read only once."""

    def __init__(self, spec: specs.Decoder, stream: Floats) -> None:
        x, store = placeholder(stream.shape), quantize.ConstantPool.in_float()
        self._normalized = function_of(x, layers.norm(store, spec.norm, x))
        rows, first = self._normalized(stream)[0], 0
        logits, ids = np.empty((len(rows), 0), np.float32), np.empty((len(rows), 0), np.intp)
        for piece in spec.head.pieces():
            logits = np.hstack([logits, rows @ piece.T])
            ids = np.hstack([ids, np.tile(np.arange(first, first := first + len(piece)), (len(rows), 1))])
            best = np.argpartition(-logits, min(_LIKELIEST, logits.shape[1]) - 1)[:, :_LIKELIEST]
            logits, ids = np.take_along_axis(logits, best, 1), np.take_along_axis(ids, best, 1)
        tokens, places = np.unique(ids, return_inverse=True)
        self._head = np.concatenate([spec.head.rows(token, token + 1) for token in tokens.tolist()])
        self._places, self._cap = places.reshape(ids.shape), spec.logit_cap
        self._expected = self._log_probabilities(stream)

    def divergence(self, stream: Floats) -> float:
        """Mean KL."""
        return float((np.exp(self._expected) * (self._expected - self._log_probabilities(stream))).sum(1).mean())

    def _log_probabilities(self, stream: Floats) -> Floats:
        logits = np.take_along_axis(self._normalized(stream)[0] @ self._head.T, self._places, 1).astype(np.float64)
        logits = np.tanh(logits / self._cap) * self._cap if self._cap else logits
        return np.asarray(logits - np.logaddexp.reduce(logits, 1, keepdims=True), np.float32)


def most_sensitive(costs: Mapping[Weight, float]) -> set[Weight]:
    """Those with the highest cost for each byte, as far as the budget goes."""
    int4_bytes = {weight: math.prod(weight.shape) * (1 / 2 + 2 / quantize.BLOCK) for weight in costs}
    added = {weight: math.prod(weight.shape) + 4 * weight.shape[0] - int4_bytes[weight] for weight in costs}
    left, chosen = _BUDGET * sum(int4_bytes.values()), set()
    for weight in sorted(costs, key=lambda weight: -costs[weight] / added[weight]):
        if added[weight] <= left:
            chosen.add(weight)
            left -= added[weight]
    return chosen
