"""A graph of one op."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

Op, Type = schema.BuiltinOperator, schema.TensorType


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
