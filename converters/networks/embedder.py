"""Token ids to embeddings, inside the decoder or as graphs of their own."""

from converters import layers, specs
from converters.graph import DType, Signature, Tensor, TfliteModel, ops, placeholder
from converters.quantize import ConstantPool
from converters.weights import Weight
from edge.bundle import names


def embed(store: ConstantPool, spec: specs.Embedding, tokens: Tensor) -> Tensor:
    """T ids, in any shape, to [1, T, D]."""
    rows = ops.lookup(store.table(spec.table), ops.reshape(tokens, [-1]))
    return layers.scaled(ops.reshape(rows, [1, -1, spec.table.shape[1]]), spec.scale)


def row_of(spec: specs.Embedding, token: int, *shape: int) -> Weight:
    """One token's embedding, unrounded."""
    return Weight.computed(f"{spec.table.name}.{token}", shape, lambda: spec.table.rows(token, token + 1) * spec.scale)


def embedder(store: ConstantPool, spec: specs.Embedding) -> TfliteModel:
    tokens = placeholder([1, 1], DType.INT32)
    return TfliteModel([Signature("embedder", {"token_ids": tokens}, {names.EMBEDDINGS: embed(store, spec, tokens)})])


def per_layer_embedder(store: ConstantPool, spec: specs.PerLayerEmbedding) -> TfliteModel:
    tokens = placeholder([1, 1], DType.INT32)
    rows = embed(store, spec.embedding, tokens)
    rows = ops.reshape(rows, [1, -1, rows.shape[2] // spec.width, spec.width])
    return TfliteModel([Signature("per_layer_embedder", {"token_ids": tokens}, {names.EMBEDDINGS: rows})])


def end_of_media(store: ConstantPool, spec: specs.Embedding, token: int) -> TfliteModel:
    """The graph with no input from which LiteRT-LM takes the embedding that closes a picture or a clip."""
    row = store.exact(row_of(spec, token, spec.table.shape[1]))
    return TfliteModel([Signature("end", {}, {names.EMBEDDINGS: ops.reshape(row, [1, 1, -1])})])
