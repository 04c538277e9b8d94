"""Bundles with external weights: edge-lm's own, and those that the schema's object API and Google's builder make."""

import tempfile
from pathlib import Path

import flatbuffers
import litert_lm_builder
from ai_edge_litert import schema_py_generated as schema

import converters
from edge.bundle.container import Bundle, Kind

_OPS = schema.BuiltinOperator
_WEIGHTED = (_OPS.FULLY_CONNECTED, _OPS.CONV_2D, _OPS.DEPTHWISE_CONV_2D, _OPS.EMBEDDING_LOOKUP)


def matrices(model, graph):
    """The tensors that Google's tool moves."""
    ops = (op for op in graph.operators if model.operatorCodes[op.opcodeIndex].builtinCode in _WEIGHTED)
    return [graph.tensors[op.inputs[1]] for op in ops]


def every_constant(model, graph):
    return graph.tensors


def externalise(data, choose=matrices, change=lambda model: None):
    """Give a graph without the chosen constants, and their bytes. Each tensor has an id of its own, shared or not."""
    model = schema.ModelT.InitFromPackedBuf(bytes(data))
    model.externalBufferGroups = [schema.ExternalBufferGroupT("tflite_weights")]
    model.externalBuffers = []
    weights = bytearray()
    offsets = {}
    for tensor in [tensor for graph in model.subgraphs for tensor in choose(model, graph)]:
        values = model.buffers[tensor.buffer].data
        if values is None or not len(values):
            continue
        if tensor.buffer not in offsets:
            weights += bytes(-len(weights) % 64)
            offsets[tensor.buffer] = len(weights)
            weights += bytes(values)
        tensor.externalBuffer = 0x80000000 | len(model.externalBuffers)
        entry = schema.ExternalBufferT(tensor.externalBuffer, 0, offsets[tensor.buffer], len(values), "unpacked")
        model.externalBuffers.append(entry)
        tensor.buffer = 0
    still_used = {tensor.buffer for graph in model.subgraphs for tensor in graph.tensors}
    for index in offsets.keys() - still_used:
        model.buffers[index].data = None
    change(model)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output()), bytes(weights)


def externalised(source, target, *, graphs=("prefill_decode",), weights_first=False, **options):
    """The weights sections come before all others or after them. `options` are those of `externalise`."""
    with tempfile.TemporaryDirectory() as folder:
        listing = Path(litert_lm_builder.unpack(str(source), folder))
        added = ""
        for name in graphs:
            (file,) = Path(folder).glob(f"*_TFLiteModel_tf_lite_{name}.tflite")
            graph, weights = externalise(file.read_bytes(), **options)
            assert weights
            file.write_bytes(graph)
            Path(folder, name).write_bytes(weights)
            added += f'\n[[section]]\nsection_type = "TFLiteWeights"\nmodel_type = "{name}"\ndata_path = "{name}"\n\n'
        text = listing.read_text()
        listing.write_text(text.replace("[[section]]", f"{added}[[section]]", 1) if weights_first else text + added)
        litert_lm_builder.pack(str(listing), str(target))
    return target


def through_googles_builder(source, target):
    """Unpack a bundle and pack it again."""
    with tempfile.TemporaryDirectory() as folder:
        litert_lm_builder.pack(litert_lm_builder.unpack(str(source), folder), str(target))
    return target


def both_forms(source, folder, **options):
    """A checkpoint's ordinary bundle, and the one that edge-lm writes with external weights."""
    options = {"calibration": False} | options
    ordinary = converters.convert(source, folder / "ordinary.litertlm", **options)
    external = converters.convert(source, folder / "external.litertlm", external_weights=True, **options)
    assert weights_sections(external)
    return ordinary, external


def weights_sections(path):
    return {section.name: section for section in Bundle(path).sections if section.kind == Kind.WEIGHTS}
