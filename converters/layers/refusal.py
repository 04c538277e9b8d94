"""How a graph refuses a call of LiteRT-LM's that its state cannot serve. `is_lost` is [1, 1, 1, 1], and 1 or 0."""

import numpy as np

from converters.graph import DType, Tensor, constant, ops

_CERTAIN = 30_000.0  # added to a logit; float16 holds it


def zero_or_failure(is_lost: Tensor) -> Tensor:
    """On a CPU, an index of 1 fails the call with "gather index out of bounds"."""
    index = ops.reshape(ops.cast(is_lost, DType.INT32), [1])
    return ops.gather(constant(np.zeros([1, 1, 1, 1])), index, 3)


def end_reply_if_lost(is_lost: Tensor, logits: Tensor, end_token: int) -> Tensor:
    """No op can fail on a GPU, so there the refusal is an empty reply."""
    is_end = constant(np.arange(logits.shape[-1]) == end_token)
    bonus = ops.reshape(ops.mul(is_lost, _CERTAIN), [1, 1, 1])
    bonuses = ops.add(ops.mul(logits, 0), bonus)  # a GPU does not broadcast it against a constant
    return ops.add(logits, ops.mul(bonuses, is_end))
