"""Tensors, the ops on them, and the writer that turns them into a TFLite file."""

from converters.graph.tensor import DType, Signature, Tensor, WeightChunk, WeightStream, constant, placeholder
from converters.graph.writer import TfliteModel

__all__ = ["DType", "Signature", "Tensor", "TfliteModel", "WeightChunk", "WeightStream", "constant", "placeholder"]
