"""An EAGLE head, as further signatures of the decoder's file. Only edge-lm calls them.

They are stored at the sizes that a GPU runs: a chunk of the context, and one draft. A CPU resizes them.
"""

import functools

from converters import specs
from converters.graph import DType, Signature, Tensor, constant, ops, placeholder
from converters.layers import fp16
from converters.layers.activations import scale_by
from converters.layers.attention import attend, project_qkv
from converters.layers.block import feed_forward
from converters.layers.kv_cache import cache_inputs, write_cache, write_indices
from converters.layers.linear import linear
from converters.layers.masks import group_mask
from converters.layers.norm import normalize
from converters.layers.rotary import tabled_angles
from converters.networks.embedder import embed
from converters.networks.inputs import SignatureInputs
from converters.quantize import ConstantPool
from edge.bundle import names

_MOST_FOLLOWED_ROWS = 32


def eagle_signatures(
    pool: ConstantPool, spec: specs.Eagle, embedder: specs.Embedding | None, context: int, length: int
) -> list[Signature]:
    """Build them for a cache of `length`. `embedder` is the model's embedding, if that has a graph of its own."""
    pool = pool.at_table_precision()
    shared = embedder if embedder and embedder.table is spec.embedding.table else None
    signatures = [
        _EagleBuilder(pool, spec, shared, context, length, follows=True).build(names.EAGLE_FOLLOW),
        _EagleBuilder(pool, spec, shared, context, length, follows=False).build(names.EAGLE_DRAFT),
    ]
    if spec.token_ids:
        indices = placeholder([1, spec.head.shape[0]], DType.INT32)
        table = constant(spec.token_ids.read().ravel(), DType.INT32)  # float16 holds no id above 2,048
        ids = ops.gather(table, ops.reshape(indices, [-1]))
        ids = ops.reshape(ids, [1, -1])
        signatures.append(Signature(names.EAGLE_TOKENS, {names.POSITIONS: indices}, {names.TOKENS: ids}))
    return signatures


def _followed_rows(context: int, length: int) -> int:
    """A power of two, which no placeholder's prime divides. A GPU stops drafting that far from the context's end."""
    most = min(_MOST_FOLLOWED_ROWS, context // 4, length)
    return 1 << (most.bit_length() - 1)


class _EagleBuilder:
    """Builds one signature, in which each row is a hidden state and the token after it.

    A signature that `follows` reads the model's own states. All its rows enter the cache, but only the last is wanted
    further, so the rest end there.
    """

    def __init__(
        self,
        pool: ConstantPool,
        spec: specs.Eagle,
        embedder: specs.Embedding | None,
        context: int,
        length: int,
        follows: bool,
    ) -> None:
        self._length = length
        self._width = _followed_rows(context, length) if follows else 1
        self._pool = pool
        self._spec = spec
        self._embedder = embedder
        self._follows = follows
        self._inputs = SignatureInputs()
        self._outputs: dict[str, Tensor] = {}
        positions = self._inputs.declare(names.POSITIONS, [self._width], DType.INT32)
        tables = fp16.AngleTables(positions, context)
        self._angles = functools.cache(lambda rotary: tabled_angles(rotary, tables, None))
        self._write_indices = write_indices(self._inputs.declare(names.SLOT, [1], DType.INT32))
        self._mask = self._inputs.declare(names.MASK, [1, 1, self._width, length])

    def build(self, name: str) -> Signature:
        pool = self._pool
        x, normalized = self._fuse_inputs()
        for layer, block in enumerate(self._spec.blocks):
            if layer:
                normalized = normalize(pool, block.attention_norm, x)
            x = self._block(layer, block, x, normalized)
        logits = ops.fully_connected(normalize(pool, self._spec.norm, x), pool.table(self._spec.head))
        return Signature(name, self._inputs, {**self._outputs, names.LOGITS: logits, names.ACTIVATIONS: x})

    def _embeddings(self) -> Tensor:
        if self._embedder:
            rows = self._inputs.declare(names.EMBEDDINGS, [1, self._width, self._embedder.table.shape[1]])
            return scale_by(rows, 1 / self._embedder.scale)
        tokens = self._inputs.declare(names.TOKENS, [1, self._width], DType.INT32)
        return embed(self._pool, self._spec.embedding, tokens)

    def _fuse_inputs(self) -> tuple[Tensor, Tensor]:
        """Return the residual stream, and what the first attention reads."""
        pool = self._pool
        spec = self._spec
        embeddings = self._embeddings()
        width, taps_width = spec.fuse.weight.shape
        if spec.norm is None:  # EAGLE, and not EAGLE-3
            states = self._inputs.declare(names.ACTIVATIONS, [1, self._width, width])
            x = linear(pool, spec.fuse, ops.concat([embeddings, states], 2))
            return x, x
        if self._follows:
            x = linear(pool, spec.fuse, self._inputs.declare(names.ACTIVATIONS, [1, self._width, taps_width]))
        else:
            x = self._inputs.declare(names.ACTIVATIONS, [1, self._width, width])
        norm = spec.blocks[0].attention_norm
        unweighted = specs.Norm(None, norm.epsilon)
        both = ops.concat([normalize(pool, unweighted, half) for half in (embeddings, x)], 2)
        if norm.weight:
            both = ops.mul(both, pool.exact(norm.weight))
        return x, both

    def _block(self, layer: int, spec: specs.Block, x: Tensor, normalized: Tensor) -> Tensor:
        pool = self._pool
        attention = spec.attention
        cache = cache_inputs(attention, self._length)
        self._inputs.update(zip(names.eagle_pair(layer), cache, strict=True))
        queries, new = project_qkv(pool, attention, normalized, self._angles(attention.rotary))
        cache = write_cache(cache, new, self._write_indices)
        self._outputs.update(zip(names.eagle_pair(layer), cache, strict=True))

        mask = self._mask
        if self._follows and layer == len(self._spec.blocks) - 1:
            # A product with this input picks the last row.
            last = self._inputs.declare(names.EAGLE_LAST, [1, 1, 1, self._width])
            queries = ops.matmul(last, queries)
            mask = ops.matmul(last, mask)
            x = ops.matmul(ops.reshape(last, [1, 1, -1]), x)
        mask = group_mask(mask, attention.group_size)
        x = ops.add(x, attend(pool, attention, queries, cache, mask))
        x = ops.add(x, feed_forward(pool, spec.mlp, normalize(pool, spec.mlp_norm, x)))
        return scale_by(x, spec.scale)
