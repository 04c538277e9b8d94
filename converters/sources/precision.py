"""Tells how most of a decoder's weights are stored, which decides how a bundle stores them by default."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from converters.sources.repository import StoredTensor
from converters.sources.trained_grid import recover_grid

_FLOAT_BITS = 16
_ENCODER = re.compile(r"vision|visual|audio|encoder")
_SAMPLED_TENSORS = 32


@dataclass(frozen=True)
class Precision:
    is_quantized: bool = False  # some weights are stored in fewer than 16 bits
    grid_bits: int | None = None  # most layers lie on a `Grid` with these bits, which is stored or can be recovered


def precision_of(tensors: Iterable[StoredTensor]) -> Precision:
    """Only the decoder's layers count, as the vocabulary's tables and the encoders are often stored otherwise."""
    matrices = [tensor for tensor in tensors if len(tensor.shape) > 1 and all(tensor.shape)]
    is_quantized = any(tensor.bits < _FLOAT_BITS for tensor in matrices)
    layers = [tensor for tensor in matrices if ".layers." in tensor.name and not _ENCODER.search(tensor.name)]
    if not is_quantized:
        largest = sorted(layers, key=lambda tensor: (-math.prod(tensor.shape), tensor.name))[:_SAMPLED_TENSORS]
        return Precision(grid_bits=4 if _holds_for_most(largest, _shows_a_grid) else None)
    if _holds_for_most(layers, lambda tensor: tensor.grid_bits == 4):
        return Precision(is_quantized, grid_bits=4)
    if _holds_for_most(layers, lambda tensor: tensor.grid_bits == 8):
        return Precision(is_quantized, grid_bits=8)
    return Precision(is_quantized)


def _shows_a_grid(tensor: StoredTensor) -> bool:
    return tensor.is_float and recover_grid(tensor.as_matrix().weight(), sampled_rows=4) is not None


def _holds_for_most(tensors: Sequence[StoredTensor], test: Callable[[StoredTensor], bool]) -> bool:
    sizes = [(math.prod(tensor.shape), test(tensor)) for tensor in tensors]
    return 2 * sum(size for size, holds in sizes if holds) > sum(size for size, _ in sizes)
