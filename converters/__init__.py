"""Convert Hugging Face checkpoints to .litertlm bundles.

`convert` and `convert_adapter` are the public API; the modules behind them are not.
"""

import importlib.util

from edge.errors import UsageError

if importlib.util.find_spec("ai_edge_litert") is None:
    raise UsageError(
        "converting and checking need ai-edge-litert, which is not installed: run `edge convert` on a 64-bit machine, "
        "copy the .litertlm file here, and run it with --backend tflite"
    )

from converters.adapter import convert_adapter
from converters.pipeline import convert

__all__ = ["convert", "convert_adapter"]
