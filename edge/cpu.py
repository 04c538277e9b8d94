"""What this machine's processor is, and what it can do."""

import contextlib
import functools
import itertools
import platform
from pathlib import Path

import numpy as np

_CPU_INFO = Path("/proc/cpuinfo")


def is_x86() -> bool:
    return platform.machine() in ("x86_64", "AMD64")


def has_wide_vectors() -> bool:
    """Whether it has AVX-512. NumPy knows that on every system."""
    found = np.show_config(mode="dicts").get("SIMD Extensions", {})
    names = [*found.get("baseline", ()), *found.get("found", ())]
    return any(name.startswith(("AVX512", "X86_V4")) for name in names)


def extensions() -> set[str]:
    """Its extensions under Linux's names, or none on another system."""
    fields = _first_core()
    return set(fields.get("flags", fields.get("Features", "")).split())


def identity() -> list[str]:
    """All that a library may choose its kernels by."""
    fields = _first_core()
    name = fields.get("model name") or fields.get("CPU part") or platform.processor()
    return [platform.machine(), name, *sorted(extensions())]


@functools.cache
def _first_core() -> dict[str, str]:
    fields = {}
    with contextlib.suppress(OSError), _CPU_INFO.open(errors="replace") as lines:
        for line in itertools.takewhile(str.strip, lines):
            name, _, value = line.partition(":")
            fields[name.strip()] = value.strip()
    return fields
