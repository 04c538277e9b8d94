"""LiteRT's profiler: where the time of a compiled model's calls goes."""

import ctypes
import re
from collections import Counter
from ctypes import c_char_p, c_int, c_uint64, c_void_p

from edge.backends import native

# LiteRtProfilerEventType
_OPERATOR = 2
_DELEGATED_OPERATOR = 8

_PARTITION = "TfLiteXNNPackDelegate"  # an operator whose time is that of the delegated ones inside it


class _Event(ctypes.Structure):
    """LiteRT's ProfiledEventData."""

    _fields_ = (
        ("tag", c_char_p),
        ("kind", c_int),
        ("start_us", c_uint64),
        ("elapsed_us", c_uint64),
        ("memory_and_metadata", c_uint64 * 8),
        ("source", c_int),
    )


class Profiler:
    """Times the operators of a model that was compiled with profiling.

    It counts whole microseconds, so tiny operators count as none.
    """

    def __init__(self, compiled: c_void_p) -> None:
        self._handle = c_void_p()
        native.call("CompiledModelGetProfiler", compiled, ctypes.byref(self._handle))
        native.call("StartProfiler", self._handle)

    def take(self) -> Counter[str]:
        """Return the microseconds in each kind of operator since the last call, and start again."""
        count = c_int()
        native.call("GetNumProfilerEvents", self._handle, ctypes.byref(count))
        events = (_Event * count.value)()
        times = Counter[str]()
        if count.value:
            native.call("GetProfilerEvents", self._handle, count, events)
        for event in events:
            if event.kind not in (_OPERATOR, _DELEGATED_OPERATOR):
                continue
            tag = event.tag.decode()
            if tag != _PARTITION:
                times[_operator_name(tag)] += event.elapsed_us
        native.call("ResetProfiler", self._handle)
        native.call("StartProfiler", self._handle)
        return times


def _operator_name(tag: str) -> str:
    """Shorten a tag such as "Delegate/Fully Connected (NC, QDU8, F32, QC8W) GEMM:3" or "EMBEDDING_LOOKUP"."""
    name = re.sub(r"^Delegate/| *[(:].*", "", tag).replace("_", " ").lower()
    return f"{name}, quantised" if re.search(r"Q[BC]\dW", tag) else name
