"""Tiny checkpoints of each kind, the jobs to run on them, and a graph of one op."""

import functools

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

import converters
from tests.support.checkpoints import save_llama
from tests.support.families import save_published
from tests.support.multimodal import save_gemma3, save_gemma4, save_idefics3
from tests.support.whisper import save_whisper

Op, Type = schema.BuiltinOperator, schema.TensorType


def _family(name):
    return functools.partial(save_published, name=name)


# How to save the checkpoint, the conversion's options, and the jobs.
CASES = {
    "Llama with biases": (functools.partial(save_llama, attention_bias=True, mlp_bias=True), {}, ["text", "batch"]),
    "adapter inputs": (save_llama, {"lora_rank": 4}, ["adapted"]),
    "separate embedder": (save_llama, {"separate_embedder": True}, ["text"]),
    "int8 cache": (save_llama, {"kv_cache_type": "int8"}, ["text", "batch"]),
    "Qwen3": (_family("Qwen3"), {}, ["text"]),
    "Gemma 3": (_family("Gemma 3, scaled"), {}, ["text", "batch"]),
    "Phi-4-mini": (_family("Phi-4-mini"), {}, ["text"]),
    "Granite": (_family("Granite 3"), {}, ["text"]),
    "Idefics 3": (save_idefics3, {}, ["picture"]),
    "Gemma 3 with vision": (save_gemma3, {}, ["picture"]),
    "Gemma 4": (save_gemma4, {}, ["text", "picture", "clip"]),
    "Whisper": (save_whisper, {}, ["speech"]),
}


def converted(case, folder, *kinds):
    """The case's jobs, and its bundle with each kind of weights."""
    save, options, jobs = CASES[case]
    source = save(folder / "source")
    return jobs, [converters.convert(source, folder / f"{q}.litertlm", quantize=q, **options) for q in kinds]


def one_op(code=Op.FULLY_CONNECTED, dtype=Type.INT8, zeros=(0, 0, 0, 0), axis=0, version=12):
    """A graph as other converters write it, with its weights inside the flatbuffer: relu(x @ weight.T + bias)."""
    scales = schema.QuantizationParametersT(scale=[0.5, 1, 2, 4], zeroPoint=list(zeros), quantizedDimension=axis)
    stored = np.arange(-8, 0 if dtype == Type.INT4 else 8, dtype=np.int8), np.float32([30, -1, 2, -200])
    tensors = [
        schema.TensorT(shape=[1, 4], name="x"),
        schema.TensorT(shape=[4, 4], type=dtype, buffer=1, quantization=scales),
        schema.TensorT(shape=[4], buffer=2),
        schema.TensorT(shape=[1, 4], name="y"),
    ]
    op = schema.OperatorT(inputs=[0, 1, 2], outputs=[3], builtinOptionsType=schema.BuiltinOptions.FullyConnectedOptions)
    op.builtinOptions = schema.FullyConnectedOptionsT(fusedActivationFunction=schema.ActivationFunctionType.RELU)
    sides = {"inputs": [schema.TensorMapT("x", 0)], "outputs": [schema.TensorMapT("y", 3)]}
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(deprecatedBuiltinCode=min(code, 127), builtinCode=code, version=version)],
        subgraphs=[schema.SubGraphT(tensors=tensors, inputs=[0], outputs=[3], operators=[op])],
        buffers=[schema.BufferT(), *(schema.BufferT(data=array.view(np.uint8)) for array in stored)],
        signatureDefs=[schema.SignatureDefT(**sides, signatureKey="main")],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return memoryview(bytes(builder.Output()))
