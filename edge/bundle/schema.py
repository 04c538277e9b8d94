"""TFLite's schema. The classes come with ai-edge-litert; a board without it has the tflite package.

That package's schema is TensorFlow 2.18's, so it knows no blockwise scales and none of the later ops and types.
"""

import re

import numpy as np

from edge.errors import BackendError

try:
    from ai_edge_litert import schema_py_generated as schema
except ImportError:
    try:
        import tflite as schema
    except ImportError as error:
        raise BackendError("no runtime is installed: install ai-edge-litert, or tflite and tflite-runtime") from error

__all__ = ["OP_NAMES", "TYPE_BITS", "TYPE_NAMES", "schema"]

OP_NAMES: dict[int, str] = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
TYPE_NAMES: dict[int, str] = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
# By the type's code. It is 0 for a type with no fixed size, such as a string.
TYPE_BITS = np.array([int(re.findall(r"\d+|$", TYPE_NAMES.get(code, ""))[0] or 0) for code in range(256)])
TYPE_BITS[schema.TensorType.BOOL] = 8
