"""Runs a bundle's graphs. Nothing else in edge-lm touches a LiteRT runtime."""

from edge.backends.choice import Backend
from edge.backends.device import DeviceTensor
from edge.backends.graph import BoundCall, Graph
from edge.backends.memory import Arrays, allocate

__all__ = ["Arrays", "Backend", "BoundCall", "DeviceTensor", "Graph", "allocate"]
