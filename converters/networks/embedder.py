"""Token ids to embeddings, inside the decoder or as graphs of their own."""

from converters import specs
from converters.graph import DType, Signature, Tensor, TfliteModel, ops, placeholder
from converters.layers.activations import scale_by
from converters.quantize import ConstantPool
from converters.weights import Weight
from edge.bundle import names


def embed(pool: ConstantPool, spec: specs.Embedding, tokens: Tensor) -> Tensor:
    """Look up T ids, in any shape, and return [1, T, D]."""
    rows = ops.lookup(pool.table(spec.table), ops.reshape(tokens, [-1]))
    return scale_by(ops.reshape(rows, [1, -1, spec.table.shape[1]]), spec.scale)


def embedding_row(spec: specs.Embedding, token: int, *shape: int) -> Weight:
    """Return one token's embedding, unrounded."""
    return Weight.computed(f"{spec.table.name}.{token}", shape, lambda: spec.table.rows(token, token + 1) * spec.scale)


def embedder_graph(pool: ConstantPool, spec: specs.Embedding) -> TfliteModel:
    tokens = placeholder([1, 1], DType.INT32)
    rows = embed(pool, spec, tokens)
    return TfliteModel([Signature("embedder", {"token_ids": tokens}, {names.EMBEDDINGS: rows})])


def per_layer_embedder_graph(pool: ConstantPool, spec: specs.PerLayerEmbedding) -> TfliteModel:
    tokens = placeholder([1, 1], DType.INT32)
    rows = embed(pool, spec.embedding, tokens)
    rows = ops.reshape(rows, [1, -1, rows.shape[2] // spec.width, spec.width])
    return TfliteModel([Signature("per_layer_embedder", {"token_ids": tokens}, {names.EMBEDDINGS: rows})])


def end_of_media_graph(pool: ConstantPool, spec: specs.Embedding, token: int) -> TfliteModel:
    """Build the graph with no input from which LiteRT-LM takes the embedding that closes a picture or a clip."""
    row = pool.exact(embedding_row(spec, token, spec.table.shape[1]))
    return TfliteModel([Signature("end", {}, {names.EMBEDDINGS: ops.reshape(row, [1, 1, -1])})])
