"""Runs a bundle's graphs on LiteRT: on the CPU, on a GPU, or on the older TFLite Interpreter.

No other package in `edge` calls a LiteRT runtime. The converter does, in `converters.calibration.blocks`.
"""

from edge.backends.choice import Backend
from edge.backends.device import DeviceTensor, on_host
from edge.backends.graph import BoundCall, Graph
from edge.backends.memory import Arrays, allocate

__all__ = ["Arrays", "Backend", "BoundCall", "DeviceTensor", "Graph", "allocate", "on_host"]
