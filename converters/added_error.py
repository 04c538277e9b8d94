"""Estimates the error that a conversion adds to weights that were quantised already."""

import math
from collections import defaultdict

import ml_dtypes
import numpy as np

from converters.graph import DType, Tensor, WeightStream
from converters.weights import Floats, Weight

_SAMPLED_ROWS = 64
_CARRIED_OVER = "carried over"


class AddedError:
    """Collects a bundle's matrices, and compares the first rows of each with the source's."""

    def __init__(self) -> None:
        self._matrices: dict[str, list[tuple[Weight, Tensor]]] = defaultdict(list)  # by what was done to them

    def watch(self, weight: Weight, tensor: Tensor) -> None:
        if tensor.dtype == DType.FLOAT32:
            return
        is_carried_over = _stream(tensor).offsets is not None
        treatment = _CARRIED_OVER if is_carried_over else f"rounded again to {tensor.dtype.name.lower()}"
        self._matrices[treatment].append((weight, tensor))

    def summary(self) -> str:
        """A sentence with each treatment's share of the weights, and its error as a share of their root mean square."""
        total = sum(math.prod(weight.shape) for matrices in self._matrices.values() for weight, _ in matrices)
        clauses = []
        for treatment, matrices in sorted(self._matrices.items()):
            sizes = [math.prod(weight.shape) for weight, _ in matrices]
            squared_errors = [_relative_squared_error(weight, tensor) for weight, tensor in matrices]
            error = math.sqrt(np.average(squared_errors, weights=sizes))
            clauses.append(f"{sum(sizes) / total:.0%} are {treatment}, which adds an error of {error:.2%}")
        return f"Of its weights, {'; '.join(clauses)}. `edge check` shows what that does to the logits"


def _relative_squared_error(weight: Weight, tensor: Tensor) -> float:
    stored = _first_rows(tensor)
    source = weight.rows(0, len(stored))
    energy = float(np.square(source).sum())
    return float(np.square(stored - source).sum()) / energy if energy else 0.0


def _first_rows(tensor: Tensor) -> Floats:
    """The first rows of a quantised matrix, as a CPU computes with them."""
    stream = _stream(tensor)
    values, scales = next(stream.pieces())
    assert scales is not None
    inputs = tensor.shape[1]
    levels = values.view(np.int8).reshape(len(values), -1)[:_SAMPLED_ROWS]
    scales = scales.reshape(len(values), -1)[:_SAMPLED_ROWS]
    if tensor.dtype == DType.INT4:
        levels = np.stack([(levels << 4) >> 4, levels >> 4], axis=-1)
    if stream.block:
        scales = scales.astype(np.float32).astype(ml_dtypes.bfloat16)  # as XNNPACK keeps them
    blocks = levels.reshape(*scales.shape, -1) * scales.astype(np.float32)[..., None]
    if stream.offsets:
        blocks += _first_rows(stream.offsets)[..., None] / blocks.shape[-1]
    rows: Floats = blocks.reshape(-1, inputs)
    return rows


def _stream(tensor: Tensor) -> WeightStream:
    assert isinstance(tensor.source, WeightStream)
    return tensor.source
