"""Google's export with `odml.cache_update`, with its attention rewritten in each form that reads such a cache."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import Builder, flexbuffers

from edge.bundle.container import Bundle, Kind, Part, write_bundle
from tests.support.foreign import fixture

MAGIC = fixture("llama-magic")
COUNTER = "kv_cache_c_3"
_FUSED = b"odml.sdpa_transposed"
_CODES, _TYPES = schema.BuiltinOperator, schema.TensorType


class Editor:
    """Appends tensors and ops to one subgraph."""

    def __init__(self, model, graph):
        self.model, self.graph = model, graph

    def shape(self, tensor):
        return [int(size) for size in self.graph.tensors[tensor].shape]

    def tensor(self, shape, kind=_TYPES.FLOAT32, buffer=0):
        name = f"added_{len(self.graph.tensors)}"
        self.graph.tensors.append(schema.TensorT(shape=list(shape), type=kind, buffer=buffer, name=name))
        return len(self.graph.tensors) - 1

    def constant(self, values, dtype):
        array = np.array(values, dtype)
        self.model.buffers.append(schema.BufferT(data=array.view(np.uint8)))
        return self.tensor(array.shape, getattr(_TYPES, dtype.upper()), len(self.model.buffers) - 1)

    def opcode(self, name):
        code = getattr(_CODES, name)
        self.model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), None, 1, code))
        return len(self.model.operatorCodes) - 1

    def op(self, name, inputs, shape, options=None, kind=_TYPES.FLOAT32):
        op = schema.OperatorT(self.opcode(name), inputs, [self.tensor(shape, kind)], builtinOptions=options)
        if options:
            op.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
        self.graph.operators.append(op)
        return op.outputs[0]

    def reshape(self, x, shape):
        return self.op("RESHAPE", [x, self.constant(shape, "int32")], shape)

    def composite(self, name, inputs, shape, attributes, fallback):
        """`fallback` takes an editor and the inputs."""
        body = Editor(self.model, schema.SubGraphT(tensors=[], operators=[], name=name))
        body.graph.inputs = [body.tensor(self.shape(x), self.graph.tensors[x].type) for x in inputs]
        body.graph.outputs = [fallback(body, *body.graph.inputs)]
        self.model.subgraphs.append(body.graph)
        result, op = self.op("STABLEHLO_COMPOSITE", inputs, shape), self.graph.operators[-1]
        op.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
        packed = list(flexbuffers.Dumps(attributes))
        op.builtinOptions2 = schema.StableHLOCompositeOptionsT(name, len(self.model.subgraphs) - 1, packed)
        return result


def _product(editor, a, b, *_):
    shape = [*editor.shape(a)[:3], editor.shape(b)[2]]
    return editor.op("BATCH_MATMUL", [a, b], shape, schema.BatchMatMulOptionsT(adjY=True))


def _folded(editor, queries, keys):
    """The query heads that share keys become further rows."""
    (_, heads, rows, size), groups = editor.shape(queries), editor.shape(keys)[1]
    return editor.reshape(queries, [1, groups, heads // groups * rows, size])


def _repeated(editor, mask, times, *, added):
    """The mask for folded heads, as floats to add or as bools."""
    shape, (zero, one, far) = editor.shape(mask), (editor.constant([value], "float32") for value in (0, 1, 1e4))
    mask, rows = editor.op("CAST", [mask], shape), [1, 1, times * shape[2], shape[3]]
    if added:
        mask = editor.op("SUB", [mask, one], shape, schema.SubOptionsT())
        mask = editor.op("MUL", [mask, far], shape, schema.MulOptionsT())
    mask = editor.op("CONCATENATION", [mask] * times, rows, schema.ConcatenationOptionsT(2))
    return mask if added else editor.op("NOT_EQUAL", [mask, zero], rows, kind=_TYPES.BOOL)


def _weights(editor, scores, mask):
    shape = editor.shape(scores)
    if editor.graph.tensors[mask].type == _TYPES.BOOL:
        scores = editor.op("SELECT_V2", [mask, scores, editor.constant([-1e4], "float32")], shape)
    else:
        scores = editor.op("ADD", [scores, mask], shape, schema.AddOptionsT())
    return editor.op("SOFTMAX", [scores], shape, schema.SoftmaxOptionsT(1.0))


def two_products(editor, queries, keys, values, mask, parameters, *, added=False):
    """With `odml.runtime_bmm`."""

    def product(a, b, is_src):
        attributes = {"is_global": True, "is_src": is_src, "rhs_cache_update": True}
        shape = [*editor.shape(a)[:3], editor.shape(b)[2]]
        return editor.composite("odml.runtime_bmm", [a, b, parameters], shape, attributes, _product)

    mask = _repeated(editor, mask, editor.shape(queries)[1] // editor.shape(keys)[1], added=added)
    scores = product(_folded(editor, queries, keys), keys, is_src=False)
    return product(_weights(editor, scores, mask), values, is_src=True)


def with_added_mask(*operands):
    return two_products(*operands, added=True)


def ungrouped(editor, queries, keys, *others):
    """With an `odml.sdpa_transposed` for each query head of a group, as in a model whose heads share no keys."""

    def fallback(body, queries, keys, values, mask, _):
        return _product(body, _weights(body, _product(body, queries, keys), mask), values)

    (_, heads, rows, size), groups = editor.shape(queries), editor.shape(keys)[1]
    shape, piece, results = [1, groups, rows, size], [groups, 1, rows, size], []
    queries = editor.reshape(queries, [groups, heads // groups, rows, size])
    attributes = {"from_cache_update": True, "is_causal": True, "k_ts_idx": 2, "v_ts_idx": 3}
    for member in range(heads // groups):
        bounds = [editor.constant(values, "int32") for values in ([0, member, 0, 0], piece)]
        part = editor.reshape(editor.op("SLICE", [queries, *bounds], piece), shape)
        results.append(
            editor.reshape(editor.composite(_FUSED, [part, keys, *others], shape, attributes, fallback), piece)
        )
    return editor.op("CONCATENATION", results, editor.shape(queries), schema.ConcatenationOptionsT(1))


def _count_calls(editor, signature):
    """Adds a state that ordinary ops update."""
    graph, old = editor.graph, editor.tensor([1, 1, 1, 4])
    new = editor.op("ADD", [old, editor.constant([1], "float32")], [1, 1, 1, 4], schema.AddOptionsT())
    graph.tensors[old].name, graph.tensors[new].name = COUNTER, f"{COUNTER}_output"
    graph.inputs, graph.outputs = [*graph.inputs, old], [*graph.outputs, new]
    signature.inputs.append(schema.TensorMapT(COUNTER, old))
    signature.outputs.append(schema.TensorMapT(COUNTER, new))


def rewritten(target, attention=None, *, counter=False):
    """Its table is also gathered, since LiteRT-LM's GPU backend aborts at a lookup of floats."""
    bundle = Bundle(MAGIC)
    data = bytes(bundle.view(section := bundle.require(Kind.GRAPH)))
    model, builder = schema.ModelT.InitFromPackedBuf(data), Builder()
    for buffer in model.buffers:
        if buffer.offset:
            buffer.data, buffer.offset, buffer.size = np.frombuffer(data, np.uint8, buffer.size, buffer.offset), 0, 0
    for signature in model.signatureDefs:
        graph = model.subgraphs[signature.subgraphIndex]
        editor, old, graph.operators = Editor(model, graph), graph.operators, []
        for op in old:
            inputs, shape = op.inputs.tolist(), editor.shape(op.outputs[0])
            if model.operatorCodes[op.opcodeIndex].builtinCode == _CODES.EMBEDDING_LOOKUP:
                editor.op("GATHER", inputs[::-1], shape, schema.GatherOptionsT())
            elif attention and getattr(op.builtinOptions2, "name", None) == _FUSED:
                editor.reshape(attention(editor, *inputs), shape)
            else:
                graph.operators.append(op)
                continue
            graph.operators[-1].outputs = op.outputs
        if counter:
            _count_calls(editor, signature)
    builder.Finish(model.Pack(builder), b"TFL3")
    parts = {each.begin: Part(each.kind, bytes(bundle.view(each)), each.items) for each in bundle.sections}
    parts[section.begin] = Part(Kind.GRAPH, bytes(builder.Output()), section.items)
    write_bundle(target, list(parts.values()))
    return target
