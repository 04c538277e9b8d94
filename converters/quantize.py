"""Weight encodings. Each turns a lazy weight into a graph constant that is encoded as it is written."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from converters.graph import DType, Tensor, WeightChunk, WeightStream
from converters.weights import Floats, Origin, Weight

Encoding = Callable[[Weight], Tensor]
Change = Callable[[Sequence[Origin], Tensor], Tensor]

BLOCK = 32
LEVELS = (-8, 7)
_SCALE_FACTORS = (1.0, 0.96, 1.04, 0.92, 1.08, 0.88, 0.84, 0.78)  # of the least scale that clips no weight
_SEARCHED_AT_ONCE = 1 << 16  # weights
# The least normal float16. A scale of zero, or a subnormal one, is refused by XNNPACK.
_LEAST_HALF_SCALE = 2.0**-14
_LEAST_ROW_SCALE = 1e-30


def _encoded(weight: Weight, dtype: DType, encode: Callable[[Floats], WeightChunk], block: int | None = None) -> Tensor:
    return Tensor(weight.shape, dtype, WeightStream(lambda: map(encode, weight.pieces()), block), weight.name)


def float32(weight: Weight) -> Tensor:
    return _encoded(weight, DType.FLOAT32, WeightChunk)


def int8(weight: Weight) -> Tensor:
    """Symmetric, with one scale for each output channel."""
    return _encoded(weight, DType.INT8, _round_rows)


def _int8_for_half(weight: Weight) -> Tensor:
    """A GPU that computes in float16 may take a subnormal scale for zero, and so lose the row."""
    return _encoded(weight, DType.INT8, functools.partial(_round_rows, least_scale=_LEAST_HALF_SCALE))


def int4(weight: Weight) -> Tensor:
    """Symmetric, with one scale for each 32 inputs. A matrix that does not divide into such blocks gets int8."""
    if weight.shape[1] % BLOCK:
        return int8(weight)
    return _encoded(weight, DType.INT4, _round_blocks, BLOCK)


def taken_apart(table: Tensor) -> tuple[Tensor, Tensor]:
    """An int8 matrix as bare integers, and its rows' scales."""
    stream = table.source
    assert isinstance(stream, WeightStream)
    levels = WeightStream(lambda: (WeightChunk(piece.values) for piece in stream.pieces()), bare=True)
    scales = WeightStream(lambda: (WeightChunk(np.asarray(piece.scales)) for piece in stream.pieces()))
    return (
        Tensor(table.shape, table.dtype, levels, table.name),
        Tensor(table.shape[:1], DType.FLOAT32, scales, f"{table.name}.scales"),
    )


def _round_rows(rows: Floats, least_scale: float = _LEAST_ROW_SCALE) -> WeightChunk:
    flat = rows.reshape(len(rows), -1)
    scales = np.maximum(np.abs(flat).max(axis=1) / np.float32(127), np.float32(least_scale))
    return WeightChunk(np.rint(flat / scales[:, None]).astype(np.int8), scales)


def _round_blocks(rows: Floats) -> WeightChunk:
    scales = block_scales(rows).ravel()
    levels = np.rint(rows.reshape(-1, BLOCK) / scales.astype(np.float32)[:, None]).clip(*LEVELS)
    return WeightChunk(packed(levels.astype(np.int8)), scales)


def block_scales(rows: Floats, importance: Floats | None = None) -> NDArray[np.float16]:
    """[rows, blocks]: of several scales, the one with the least squared error, weighted by each input's importance."""
    step = max(_SEARCHED_AT_ONCE // rows.shape[1], 1)
    return np.concatenate([_search(rows[first : first + step], importance) for first in range(0, len(rows), step)])


def _search(rows: Floats, importance: Floats | None) -> NDArray[np.float16]:
    blocks = np.ascontiguousarray(rows.reshape(-1, BLOCK).T)  # NumPy reduces the first axis far faster
    weights = None if importance is None else np.tile(importance.reshape(-1, BLOCK).T, len(rows))
    # Scales must be positive, so each sign sets its own bound.
    bound = np.maximum(blocks.max(axis=0) / 7.5, blocks.min(axis=0) / -8.5)
    tried = np.maximum(np.outer(np.array(_SCALE_FACTORS, np.float32), bound), _LEAST_HALF_SCALE)
    # XNNPACK keeps a scale as bfloat16, so the levels are chosen for the scale that it will really use.
    tried = tried.astype(ml_dtypes.bfloat16).astype(np.float32)
    errors = np.empty_like(tried)
    for scales, error in zip(tried, errors, strict=True):
        misses = blocks / scales
        misses -= np.rint(misses).clip(*LEVELS)
        error[:] = np.einsum("ib,ib->b", misses, misses if weights is None else misses * weights) * scales * scales
    best = np.take_along_axis(tried, errors.argmin(axis=0)[None], 0)
    return best.reshape(len(rows), -1).astype(np.float16)


def packed(levels: NDArray[np.int8]) -> NDArray[np.uint8]:
    """Two levels to a byte, with the first in the low bits."""
    nibbles = levels.view(np.uint8)
    return np.asarray((nibbles[:, ::2] & 15) | (nibbles[:, 1::2] << 4), np.uint8)


@dataclass(frozen=True)
class Recipe:
    """How each kind of weight is stored. The vocabulary's tables lose the most from rounding, so they keep 8 bits."""

    linear: Encoding
    table: Encoding
    sensitive: frozenset[Weight] = frozenset()  # the linear layers that are stored as the tables are

    def for_encoders(self) -> "Recipe":
        """An encoder's time goes to arithmetic and not to reading weights, so 4 bits would only cost it accuracy."""
        return Recipe(self.table, self.table)


RECIPES = {"int8": Recipe(int8, int8), "int4": Recipe(int4, int8), "none": Recipe(float32, float32)}


class ConstantPool:
    """Weights as graph constants. Each becomes one tensor, which a file stores once for all its signatures."""

    def __init__(self, recipe: Recipe, *, half: bool = False) -> None:
        self.half = half  # whether the graphs must stay right in float16
        linear, table = (
            functools.cache(_int8_for_half if half and encoding is int8 else encoding)
            for encoding in (recipe.linear, recipe.table)
        )

        def encoded(weight: Weight) -> Tensor:
            return (table if weight in recipe.sensitive or weight.shape[1] % BLOCK else linear)(weight)

        self.linear: Encoding = encoded
        self.table = table
        self.exact = functools.cache(float32)
        self.change: Change | None = None

    @classmethod
    def in_float(cls) -> "ConstantPool":
        """For layers that are never quantised."""
        return cls(RECIPES["none"])

    def finest(self) -> "ConstantPool":
        """The same constants, for layers that are small enough to be stored as the tables are."""
        store = copy.copy(self)
        store.linear = self.table
        return store

    def adapted(self, change: Change) -> "ConstantPool":
        """The same constants, for a signature in which `change` gives an addition to each linear layer's output."""
        store = copy.copy(self)
        store.change = change
        return store
