"""The decoder: `decode`, `prefill`, `verify` and `batch` signatures over one set of weights."""

import functools
import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from converters import layers, specs
from converters.graph import DType, Signature, Tensor, TfliteModel, ops, placeholder
from converters.layers import KeysValues, fp16
from converters.networks.adapter import AdapterInputs
from converters.networks.embedder import embed, row_of
from converters.quantize import ConstantPool
from edge.bundle import names
from edge.bundle.states import StateSpec

# LiteRT-LM pads a chunk to one of these, and near the end of the context it needs one that still fits. Each adds to
# its load time, so the narrowest is only for a context so small that its last tokens count.
PREFILL_WIDTHS = (8, 32, 128)
_SMALL_CONTEXT = 1024
_VERIFY_WIDTH = 5  # LiteRT-LM drafts one token fewer
_WIDE_ENOUGH = max(PREFILL_WIDTHS)
_LEAST_PLACEHOLDER = 11
_RESIZED_LENGTH = 8  # of the cache, as stored in a signature that is always resized before it runs


@dataclass(frozen=True)
class DecoderGraph:
    spec: specs.Decoder
    store: ConstantPool
    context: int
    takes_embeddings: bool
    end_tokens: Sequence[int] = ()  # those that have an end-of-media graph
    memory_rows: int = 0  # how many rows of an encoder its cross-attention sees
    lora_rank: int | None = None
    dynamic: bool = False  # declare the token and cache axes dynamic, for LiteRT-LM's dynamic executor
    picture_rows: int = 0  # if they attend both ways, a runtime that cannot resize needs a prefill that holds them
    taps: Sequence[int] = ()  # the layers whose inputs a drafter reads; one past the last is the head's input
    followed: bool = False  # that drafter reads them for the prompt too, and drafts trees
    other_sizes: Collection[int] = ()  # the dimensions of a graph that reads this one's cache

    def model(self) -> TfliteModel:
        if self.dynamic:
            prefills, length = {names.PREFILL: 2}, _RESIZED_LENGTH
        else:
            prefills = {f"{names.PREFILL}_{width}": width for width in self._prefill_widths()}
            length = self._placeholder_length()
        calls = [_Call(self, name, width, length) for name, width in {names.DECODE: 1, **prefills}.items()]
        # Only edge-lm calls a batch, on a CPU, and it resizes it.
        batch = {} if self.memory_rows or self.spec.rotary_switch(self.context) else {names.BATCH: 2}
        calls += [_Call(self, name, width, _RESIZED_LENGTH) for name, width in batch.items()]
        if self.followed:
            calls.append(_Call(self, names.TREE, 2, _RESIZED_LENGTH))
        calls.append(_Call(self, names.VERIFY, _VERIFY_WIDTH, length))
        if self.lora_rank:
            adapted = [(names.DECODE, 1), list(prefills.items())[-1]]  # at full size, since a GPU cannot resize them
            calls += [_Call(self, name, width, length, adapted=True) for name, width in adapted]
            calls += [_Call(self, name, width, _RESIZED_LENGTH, adapted=True) for name, width in batch.items()]
        signatures = [call.signature() for call in calls]
        if self.dynamic:
            twins = _Call(self, names.DECODE, 1, length + 1), _Call(self, names.PREFILL, 3, length + 1)
            signatures[:2] = [own.varying_from(twin.signature()) for own, twin in zip(signatures, twins, strict=False)]
        return TfliteModel(signatures)

    def states(self) -> list[StateSpec]:
        return [
            state
            for index, block in enumerate(self.spec.blocks)
            if block.mixer.shared_kv_layer is None
            for state in (
                StateSpec(names.key_cache(index), layers.KEY_AXIS, holds_keys=True),
                StateSpec(names.value_cache(index), layers.VALUE_AXIS, holds_keys=False),
            )
        ]

    def _prefill_widths(self) -> list[int]:
        wide = [self.picture_rows + self.picture_rows % 2] if self.picture_rows > _WIDE_ENOUGH else []  # so not a prime
        usual = PREFILL_WIDTHS if self.context <= _SMALL_CONTEXT else PREFILL_WIDTHS[1:]
        return [width for width in (*usual, *wide) if width <= self.context]

    def _placeholder_length(self) -> int:
        """LiteRT-LM takes a prime cache length for a placeholder, and lets an app choose any context below it.

        It rescales every dimension that the prime divides, so the prime must divide no other.
        """
        sample = _Call(self, names.DECODE, width=1, length=1, adapted=bool(self.lora_rank)).signature()
        return _prime_above(self.context, dividing_none_of={*sample.sizes(), *self.other_sizes})


class _Call:
    """One signature in the making, for `width` tokens and a cache of `length`."""

    def __init__(self, graph: DecoderGraph, name: str, width: int, length: int, adapted: bool = False) -> None:
        self._graph, self._spec, self._store = graph, graph.spec, graph.store
        self._name, self._width, self._length = name, width, length
        self._batched, self._prefills = name == names.BATCH, name.startswith(names.PREFILL)
        self._attention = layers.attend_unpacked if name == names.VERIFY else layers.attend
        self._sequences = width if self._batched else 1
        self._inputs: dict[str, Tensor] = {}
        self._outputs: dict[str, Tensor] = {}
        self._written: dict[int, KeysValues] = {}
        self._positions = self._input(names.POSITIONS, [width], DType.INT32)
        self._slots = self._input(names.SLOT, [1], DType.INT32) if self._batched else self._positions
        self._write_at = layers.write_positions(self._slots)
        self._mask = self._local_mask = self._input(names.MASK, [self._sequences, 1, width // self._sequences, length])
        if adapted and graph.lora_rank:
            self._name = names.ADAPTED + name
            self._store = graph.store.adapted(AdapterInputs(graph.lora_rank, self._input).change)
        if self._spec.bidirectional_images == "sliding" and not self._batched:
            self._local_mask = self._input(names.LOCAL_MASK, self._mask.shape)
        # Cached keys keep the frequencies that they were written with, so the cache's length chooses among them.
        switch = self._spec.rotary_switch(graph.context)
        self._long = fp16.longer_than(self._mask, self._positions, switch) if switch else None
        self._angles = functools.cache(lambda rotary: rotary and self._rotary_angles(rotary))
        self._masks = functools.cache(self._rows_mask)
        self._branching = functools.cache(self._tree_inputs)

    def signature(self) -> Signature:
        """A prefill returns no logits, so it ends with the last write to the cache."""
        spec, store = self._spec, self._store
        x = self._embeddings()
        extras = self._per_layer_inputs(spec.per_layer, x) if spec.per_layer else None
        hidden = []
        for index, block in enumerate(spec.blocks):
            hidden.append(x)
            own, cross = functools.partial(self._attend, index), functools.partial(self._attend_to_encoder, index)
            x = layers.block(store, block, x, own, cross, extras[index] if extras else None)
        x = layers.norm(store, spec.norm, x)
        hidden.append(ops.fully_connected(x, store.exact(spec.before_head)) if spec.before_head else x)
        if not self._prefills:
            logits = ops.fully_connected(hidden[-1], store.table(spec.head))
            self._outputs[names.LOGITS] = layers.soft_cap(logits, spec.logit_cap)
        if self._graph.taps and not self._batched and (self._graph.followed or not self._prefills):
            self._outputs[names.ACTIVATIONS] = ops.concat([hidden[index] for index in self._graph.taps], 2)
        return Signature(self._name, self._inputs, self._outputs)

    def _input(self, name: str, shape: Sequence[int], dtype: DType = DType.FLOAT32) -> Tensor:
        self._inputs[name] = placeholder(shape, dtype)
        return self._inputs[name]

    def _pair(self, pair: Sequence[str], spec: specs.Attention, length: int) -> KeysValues:
        inputs = layers.cache_inputs(spec, length, self._sequences)
        self._inputs.update(zip(pair, inputs, strict=True))
        return inputs

    def _embeddings(self) -> Tensor:
        spec = self._spec
        if self._graph.takes_embeddings:
            x = self._input(names.EMBEDDINGS, [1, self._width, spec.embedding.table.shape[1]])
        else:
            x = embed(self._store, spec.embedding, self._input(names.TOKENS, [1, self._width], DType.INT32))
        if spec.positions:
            x = ops.add(x, ops.lookup(self._store.exact(spec.positions), self._positions))
        return x

    def _per_layer_inputs(self, spec: specs.PerLayerEmbedding, x: Tensor) -> list[Tensor]:
        count = len(self._spec.blocks)
        rows = self._input(names.PER_LAYER_EMBEDDINGS, [1, self._width, count, spec.width])
        if self._prefills:  # text always follows an end token
            for token in self._graph.end_tokens:
                rows = self._with_end_row(spec, rows, x, token)
        blend = layers.per_layer_blend(self._store, spec, x, rows)
        return ops.split(ops.reshape(blend, [1, -1, count * spec.width]), 2, [spec.width] * count)

    def _with_end_row(self, spec: specs.PerLayerEmbedding, rows: Tensor, x: Tensor, token: int) -> Tensor:
        """LiteRT-LM gives an end-of-media token the per-layer row of token 0. This knows it by its embedding."""
        embedding = row_of(self._spec.embedding, token, x.shape[2])
        distance = ops.greatest(ops.absolute(ops.sub(x, self._store.exact(embedding))))
        near = ops.sub(ops.mul(distance, 1e3 / max(float(np.abs(embedding.read()).max()), 1e-6)), 1)
        other = ops.reshape(ops.clamp(near, 0, 1), [1, -1, 1, 1])  # 0 within float16's rounding, 1 beyond twice that
        row = self._store.exact(row_of(spec.embedding, token, *rows.shape[2:]))
        return ops.add(ops.mul(rows, other), ops.mul(ops.one_minus(other), row))

    def _rotary_angles(self, spec: specs.Rotary) -> layers.Angles:
        return layers.tabled_angles(spec, fp16.Waves(self._positions, self._graph.context), self._long)

    def _rows_mask(self, window: int | None, group: int) -> Tensor:
        mask = self._local_mask if window else self._mask
        if window and window < self._graph.context:
            in_half = self._name != names.TREE  # that form needs positions that rise by one
            mask = layers.window_mask(mask, self._slots, window, in_half=in_half)
        return layers.group_mask(mask, group)

    def _tree_inputs(self, group: int) -> layers.Branching:
        width, length = self._width, self._length
        shapes = {
            names.TREE_ANCESTORS: (width, width),
            names.TREE_SLOTS: (width, length),
            names.TREE_PLACES: (width, length),
            names.TREE_PAST: (1, length),
        }
        ancestors, *rest = (self._inputs.get(name) or self._input(name, [1, 1, *shapes[name]]) for name in shapes)
        return layers.Branching(layers.group_mask(ancestors, group), *rest)

    def _attend(self, index: int, spec: specs.Attention, x: Tensor) -> Tensor:
        by = self._angles(spec.rotary)
        if spec.shared_kv_layer is None:
            pair = names.key_cache(index), names.value_cache(index)
            queries, new = layers.project(self._store, spec, x, by)
            new = layers.by_sequence(new) if self._batched else new
            seen = self._written[index] = layers.write(self._pair(pair, spec, self._length), new, self._write_at)
            self._outputs.update(zip(pair, seen, strict=True))
        else:
            queries, seen = layers.project_queries(self._store, spec, x, by), self._written[spec.shared_kv_layer]
        mask = self._masks(spec.window, group := spec.heads // spec.kv_heads)
        if self._name == names.TREE:
            return layers.attend_tree(self._store, spec, queries, seen, mask, self._branching(group))
        return (layers.attend_batch if self._batched else self._attention)(self._store, spec, queries, seen, mask)

    def _attend_to_encoder(self, index: int, spec: specs.Attention, x: Tensor) -> Tensor:
        seen = self._pair(names.cross_pair(index), spec, self._graph.memory_rows)
        return self._attention(self._store, spec, layers.project_queries(self._store, spec, x, None), seen, None)


def _prime_above(number: int, dividing_none_of: Collection[int]) -> int:
    return next(
        candidate
        for candidate in itertools.count(max(number + 1, _LEAST_PLACEHOLDER))
        if all(candidate % factor for factor in range(2, math.isqrt(candidate) + 1))
        and all(size % candidate for size in dividing_none_of)
    )
