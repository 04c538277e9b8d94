"""Attention that reads only the live part of the cache, for LiteRT-LM, which cannot resize a cache as edge-lm does.

A layer attends through the composite op `odml.sdpa_transposed`. A GPU and YNNPACK have a kernel for that, which stops
at the call's end. Otherwise a CPU runs the op's decomposition: IF ops pick the shortest of some fixed spans of the
cache, and their branch copies that out and attends to it. All the layers of one shape share the branches.

One span whose length is computed would need no IF. But then LiteRT moves tensors while a graph runs, and XNNPACK can
take a stale address for its own and skip a copy, with no error.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from converters import specs
from converters.graph import DType, Signature, Tensor, constant, ops, placeholder, rewrites
from converters.layers.attention import (
    dot_product_attention,
    group_queries,
    merge_heads,
    mix_by_head,
    unpacked_attention,
)
from converters.layers.kv_cache import KeysValues, cache_inputs
from converters.quantize import ConstantPool
from converters.specs.parts import KEY_AXIS, VALUE_AXIS

# A span begins and ends at multiples of this. From 64, sums keep their order and so their bits. A GPU needs 32.
STEP = 128

_COMPOSITE = "odml.sdpa_transposed"
_OWN_COMPOSITE = "edge_lm.int8_attention"  # no delegate knows that cache's layout, so none may take the op
_ATTRIBUTES = {"is_causal": False, "k_ts_idx": KEY_AXIS, "v_ts_idx": VALUE_AXIS}
_BOUNDS = 7  # integers: the call's first position, its end twice, and zeros
_MANY_TOKENS = 32  # their scores are worth taking a head at a time
_MASK_AXIS = 3


class _Operands(NamedTuple):
    rows: Tensor  # [1, G, H/G * T, d]: the queries, with the heads that share keys as rows
    keys: Tensor  # [1, G, S, d]
    values: Tensor  # [1, G, d, S]
    mask: Tensor  # [1, 1, H/G * T, S]
    bounds: Tensor  # [1, 1, 1, _BOUNDS] or, within a branch, only the end


_Body = Callable[[_Operands], Tensor]


class _Pace(NamedTuple):
    """How closely the spans follow the live length. Each span takes time, to load and at each call."""

    spans_per_doubling: int
    # If more of the cache is live, the call attends to all of it. No span that is chosen then passes the cache's end.
    most_percent: int


_ONE_TOKEN = _Pace(8, 56)  # past that share, the copy takes longer than it saves
_WIDEST_PREFILL = _Pace(8, 88)
_FEW_TOKENS = _Pace(2, 66)  # a turn has few such calls


class LiveAttention:
    """The attention of one signature, whose tokens have these `positions` and this `mask`.

    A ring is live from its front until it is full, and from then on as a whole.
    """

    def __init__(self, positions: Tensor, mask: Tensor, *, is_ring: bool = False) -> None:
        self._is_ring = is_ring
        self._tokens = positions.shape[0]
        self._length = mask.shape[_MASK_AXIS]
        first = ops.narrow(positions, 0, 0, 1)
        steps = ops.floor_div(ops.add(first, self._tokens + STEP - 1), STEP)
        end = ops.minimum(ops.mul(steps, STEP), count_columns(mask))
        zeros = [ops.mul(first, 0)] * (_BOUNDS - 3)
        bounds = ops.reshape(ops.concat([first, end, end, *zeros], 0), [1, 1, 1, _BOUNDS])
        # YNNPACK reads the bounds before it runs any of its ops, so they must come from an op that it does not take.
        self._bounds = ops.tile(bounds, 3, 1)
        # A callee has one set of shapes at a time, so signatures cannot share one.
        self._decomposition = functools.cache(_Decomposition.build)

    def attend(
        self,
        pool: ConstantPool,
        spec: specs.Attention,
        queries: Tensor,
        kv: KeysValues,
        mask: Tensor,
        gate: Tensor | None = None,
    ) -> Tensor:
        """Give what `attention.attend` gives."""
        window = None if self._is_ring else spec.window
        sizes = (spec.kv_heads, spec.group_size, spec.head_size, self._tokens, self._length)
        decomposition = self._decomposition(_Decomposition(*sizes, window, spec.int8_cache))
        operands = [group_queries(spec, queries), *kv, mask, self._bounds]
        name = _OWN_COMPOSITE if spec.int8_cache else _COMPOSITE
        return merge_heads(pool, spec, ops.composite(name, _ATTRIBUTES, operands, decomposition), gate)


def hide_branches(signatures: Sequence[Signature]) -> Signature | None:
    """Make a subgraph that nothing calls, and that names each branch as the decomposition of a tiny composite.

    A GPU refuses IF, and compiles every subgraph that it has not yet met as a decomposition.
    """
    operands = _Decomposition(1, 1, 32, 1, 32, None).placeholders([1, 1, 1, _BOUNDS])
    mixed = operands.rows
    for branch in rewrites.branches(signatures):
        mixed = ops.composite(_COMPOSITE, _ATTRIBUTES, operands._replace(rows=mixed), branch)
    if mixed is operands.rows:
        return None
    return Signature("hide_branches", operands._asdict(), {"mixed": mixed})


@dataclass(frozen=True)
class _Decomposition:
    """Builds the subgraphs for one shape of layer. `length` is the cache's as it is stored: an app may ask for less."""

    kv_heads: int
    group_size: int
    head_size: int
    tokens: int
    length: int
    window: int | None
    int8_cache: bool = False

    def build(self) -> Signature:
        operands = self.placeholders([1, 1, 1, _BOUNDS])
        return Signature("attention", operands._asdict(), {"mixed": self._root(operands)})

    def placeholders(self, bounds_shape: Sequence[int]) -> _Operands:
        rows = self.group_size * self.tokens
        cache = cache_inputs(self, self.length)
        return _Operands(
            rows=placeholder([1, self.kv_heads, rows, self.head_size]),
            keys=cache.keys,
            values=cache.values,
            mask=placeholder([1, 1, rows, self.length]),
            bounds=placeholder(bounds_shape, DType.INT32),
        )

    @property
    def _pace(self) -> _Pace:
        if self.tokens == 1:
            return _ONE_TOKEN
        return _WIDEST_PREFILL if self.tokens > _MANY_TOKENS else _FEW_TOKENS

    @property
    def _reach(self) -> int:
        """How far before its rounded end a call can see."""
        if self.window is None:
            return self.length
        return round_up(self.window + self.tokens + STEP - 2)

    def _spans(self) -> list[int]:
        """The lengths to choose from, in rising order."""
        longest_live = min(self._reach, self.length * self._pace.most_percent // 100)
        spans = [round_up(self.tokens)]
        while spans[-1] < longest_live:
            doubling = 1 << (spans[-1].bit_length() - 1)
            spans.append(spans[-1] + max(STEP, doubling // self._pace.spans_per_doubling))
        return [min(span, self._reach) for span in spans if min(span, self._reach) < self.length]

    def _root(self, operands: _Operands) -> Tensor:
        """A row of IF ops, each for a group of spans. One attends, and the others pass the rows on.

        At each call LiteRT prepares every span under a branch that is taken, so one deep tree would be slower.
        """
        spans = self._spans()
        if not spans:
            return self._attend_to_all(operands)
        end = ops.narrow(ops.reshape(operands.bounds, [_BOUNDS]), 0, 1, 1)
        live = end if self.window is None else ops.minimum(end, self._reach)
        cache_length = ops.length_of(operands.mask, _MASK_AXIS)
        is_most = ops.greater(ops.mul(live, 100), ops.mul(cache_length, self._pace.most_percent))
        steps = ops.floor_div(live, STEP)
        steps = ops.sub(steps, ops.mul(steps, ops.cast(is_most, DType.INT32)))  # 0 is in no group

        pass_on = self._subgraph(lambda given: given.rows)
        operands = operands._replace(bounds=end)
        rows = ops.branch(is_most, operands, self._subgraph(self._attend_to_all), pass_on)
        lengths = np.arange(spans[-1] // STEP + 1) * STEP
        group_size = math.isqrt(len(spans)) + 1
        for first in range(0, len(spans), group_size):
            group = spans[first : first + group_size]
            served = (lengths > (spans[first - 1] if first else 0)) & (lengths <= group[-1])
            is_served = ops.gather(constant(served, DType.BOOL), steps)
            choose = self._subgraph(functools.partial(self._choose, group))
            rows = ops.branch(is_served, operands._replace(rows=rows), choose, pass_on)
        return rows

    def _choose(self, spans: Sequence[int], operands: _Operands) -> Tensor:
        """Attend to the shortest of the spans that reaches the call's end."""
        if len(spans) == 1:
            return self._attend(_span_of(operands, spans[0], slides=spans[0] == self._reach))
        half = len(spans) // 2
        longer = self._subgraph(functools.partial(self._choose, spans[half:]))
        shorter = self._subgraph(functools.partial(self._choose, spans[:half]))
        return ops.branch(ops.greater(operands.bounds, spans[half - 1]), operands, longer, shorter)

    def _subgraph(self, body: _Body) -> Signature:
        operands = self.placeholders([1])
        return rewrites.with_strided_slices(Signature("attention_span", operands._asdict(), {"mixed": body(operands)}))

    def _attend_to_all(self, operands: _Operands) -> Tensor:
        """A span's copy is still in the processor's cache when XNNPACK repacks it. The whole cache is not."""
        if self.tokens > 1:
            return self._attend(operands)
        return unpacked_attention(operands.rows, KeysValues(operands.keys, operands.values), operands.mask)

    def _attend(self, operands: _Operands) -> Tensor:
        if self.tokens < _MANY_TOKENS:
            return dot_product_attention(operands.rows, KeysValues(operands.keys, operands.values), operands.mask)
        mask = ops.narrow(operands.mask, 2, 0, self.tokens)  # its rows repeat for each query head
        queries = ops.reshape(operands.rows, [1, -1, self.tokens, self.head_size])
        mixed = mix_by_head(queries, KeysValues(operands.keys, operands.values), mask, self.group_size)
        return ops.reshape(mixed, operands.rows.shape)


def _span_of(operands: _Operands, length: int, *, slides: bool) -> _Operands:
    """Copy out the cache's first positions or, if the span `slides`, the last before the call's end."""
    start = ops.maximum(ops.sub(operands.bounds, length), 0)

    def copy(x: Tensor, axis: int) -> Tensor:
        return ops.narrow_from(x, axis, start, length) if slides else ops.narrow(x, axis, 0, length)

    keys = copy(operands.keys, KEY_AXIS)
    values = copy(operands.values, VALUE_AXIS)
    return operands._replace(keys=keys, values=values, mask=copy(operands.mask, _MASK_AXIS))


def count_columns(mask: Tensor) -> Tensor:
    """Give, as [1], the cache's length, which an app chooses. A GPU has no op that tells a shape."""
    zeros = ops.cast(ops.mul(ops.narrow(mask, 2, 0, 1), 0), DType.INT32)
    return ops.reshape(ops.total(ops.add(zeros, 1)), [1])


def round_up(length: int) -> int:
    return -(-length // STEP) * STEP
