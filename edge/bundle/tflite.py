"""The classes that read a TFLite flatbuffer. They come with ai-edge-litert; a board without it has the tflite package.

That package's schema is TensorFlow 2.18's, so it knows no blockwise scales and none of the later ops and types.
"""

from typing import Any

from edge.errors import BackendError

try:
    from ai_edge_litert import schema_py_generated as schema
except ImportError:
    try:
        import tflite as schema
    except ImportError as error:
        raise BackendError("no runtime is installed: install ai-edge-litert, or tflite and tflite-runtime") from error

__all__ = ["BLOCKWISE", "block_size", "schema"]

BLOCKWISE = 2  # of the union QuantizationDetails
_BLOCK_SIZE_SLOT = 8  # the third field of its table


def block_size(quantization: Any) -> int | None:
    """How many weights share a scale, if a tensor's scales are blockwise."""
    if quantization.DetailsType() != BLOCKWISE:
        return None
    table = quantization.Details()
    at = table.Pos + table.Offset(_BLOCK_SIZE_SLOT)
    return max(1, int.from_bytes(table.Bytes[at : at + 4], "little")) if at > table.Pos else 1
