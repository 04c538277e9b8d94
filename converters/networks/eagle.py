"""An EAGLE head, as further signatures of the decoder's file. Only edge-lm calls them, and it resizes them."""

import functools
from collections.abc import Sequence

from converters import layers, specs
from converters.graph import DType, Signature, Tensor, ops, placeholder
from converters.networks.embedder import embed
from converters.quantize import ConstantPool
from edge.bundle import names

_WIDTH, _LENGTH = 2, 8  # stored small, they cost LiteRT-LM the least


def eagle_signatures(store: ConstantPool, spec: specs.Eagle, embedder: specs.Embedding | None) -> list[Signature]:
    """`embedder` is the model's embedding, if that has a graph of its own."""
    store = store.finest()
    shared = embedder if embedder and embedder.table is spec.embedding.table else None
    signatures = [_Call(store, spec, shared, name).signature() for name in (names.EAGLE_FOLLOW, names.EAGLE_DRAFT)]
    if spec.token_ids:
        indices = placeholder([1, _WIDTH], DType.INT32)
        ids = ops.reshape(ops.lookup(store.exact(spec.token_ids), ops.reshape(indices, [-1])), [1, -1])
        signatures.append(Signature(names.EAGLE_TOKENS, {names.POSITIONS: indices}, {names.TOKENS: ids}))
    return signatures


class _Call:
    """Each row is a hidden state and the token after it.

    To follow the model, all rows enter the cache but only the last is wanted further, so the rest end there.
    """

    def __init__(self, store: ConstantPool, spec: specs.Eagle, embedder: specs.Embedding | None, name: str) -> None:
        self._store, self._spec, self._embedder, self._name = store, spec, embedder, name
        self._inputs: dict[str, Tensor] = {}
        self._outputs: dict[str, Tensor] = {}
        self._follows = name == names.EAGLE_FOLLOW
        positions = self._input(names.POSITIONS, [_WIDTH], DType.INT32)
        self._angles = functools.cache(lambda rotary: layers.angles(rotary, positions))
        self._write_at = layers.write_positions(self._input(names.SLOT, [1], DType.INT32))
        self._mask = self._input(names.MASK, [1, 1, _WIDTH, _LENGTH])

    def signature(self) -> Signature:
        store, spec = self._store, self._spec
        x, first = self._first_rows()
        for index, block in enumerate(spec.blocks):
            x = self._block(index, block, x, layers.norm(store, block.attention_norm, x) if index else first)
        logits = ops.fully_connected(layers.norm(store, spec.norm, x), store.table(spec.head))
        return Signature(self._name, self._inputs, {**self._outputs, names.LOGITS: logits, names.ACTIVATIONS: x})

    def _input(self, name: str, shape: Sequence[int], dtype: DType = DType.FLOAT32) -> Tensor:
        self._inputs[name] = placeholder(shape, dtype)
        return self._inputs[name]

    def _embeddings(self) -> Tensor:
        if self._embedder:
            rows = self._input(names.EMBEDDINGS, [1, _WIDTH, self._embedder.table.shape[1]])
            return layers.scaled(rows, 1 / self._embedder.scale)
        return embed(self._store, self._spec.embedding, self._input(names.TOKENS, [1, _WIDTH], DType.INT32))

    def _first_rows(self) -> tuple[Tensor, Tensor]:
        """The residual stream, and what the first attention reads."""
        store, spec, embeddings = self._store, self._spec, self._embeddings()
        width, inputs = spec.fuse.weight.shape
        if spec.norm is None:
            x = ops.concat([embeddings, self._input(names.ACTIVATIONS, [1, _WIDTH, width])], 2)
            x = layers.linear(store, spec.fuse, x)
            return x, x
        x = self._input(names.ACTIVATIONS, [1, _WIDTH, inputs if self._follows else width])
        x, norm = layers.linear(store, spec.fuse, x) if self._follows else x, spec.blocks[0].attention_norm
        both = ops.concat([layers.norm(store, specs.Norm(None, norm.epsilon), half) for half in (embeddings, x)], 2)
        return x, ops.mul(both, store.exact(norm.weight)) if norm.weight else both

    def _block(self, index: int, spec: specs.Block, x: Tensor, normalised: Tensor) -> Tensor:
        store, attention, mask, pair = self._store, spec.mixer, self._mask, names.eagle_pair(index)
        cache = layers.cache_inputs(attention, _LENGTH)
        self._inputs.update(zip(pair, cache, strict=True))
        queries, new = layers.project(store, attention, normalised, self._angles(attention.rotary))
        seen = layers.write(cache, new, self._write_at)
        self._outputs.update(zip(pair, seen, strict=True))
        if self._follows and index == len(self._spec.blocks) - 1:
            last = self._input(names.EAGLE_LAST, [1, 1, 1, _WIDTH])
            queries, mask = ops.matmul(last, queries), ops.matmul(last, mask)
            x = ops.matmul(ops.reshape(last, [1, 1, -1]), x)
        mask = layers.group_mask(mask, attention.heads // attention.kv_heads)
        x = ops.add(x, layers.attend(store, attention, queries, seen, mask))
        return layers.scaled(ops.add(x, layers.mlp(store, spec.mlp, layers.norm(store, spec.mlp_norm, x))), spec.scale)
