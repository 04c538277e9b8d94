"""How much memory a served model takes, how much the machine has, and how it is given back."""

import contextlib
import ctypes
import dataclasses
import gc
import math
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from edge.bundle import footprint, names
from edge.bundle.container import Bundle, Kind
from edge.bundle.contents import read_contents
from edge.bundle.metadata import read_metadata
from edge.bundle.signatures import read_signatures

_DEFAULT_SHARE = 0.75  # of the machine's memory; the rest is for the system, and for requests' media
_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def model_bytes(path: Path, context: int | None, adapters: int = 0) -> int:
    """What a model adds to a process at its peak: `edge inspect`'s estimate at this context, and the adapters."""
    bundle = Bundle(path)
    metadata = read_metadata(bundle)
    if context:
        metadata = dataclasses.replace(metadata, context=context)
    peak = footprint.estimate(bundle, metadata, read_contents(bundle)).peak.edge_lm
    return peak - footprint.PROCESS_BYTES + (adapters and adapters * _adapter_bytes(bundle))


def _adapter_bytes(bundle: Bundle) -> int:
    """Every adapter is padded to the bundle's inputs, which are in float32."""
    signatures = read_signatures(bundle, bundle.require(Kind.GRAPH, names.DECODER))
    decode = signatures.get(names.ADAPTED + names.DECODE)
    inputs = decode.inputs if decode else {}
    return sum(4 * math.prod(info.shape) for name, info in inputs.items() if name.startswith(names.ADAPTED))


def default_bound() -> int:
    """A share of the machine's memory, or of what a container or a service may use if that is less."""
    total: int = psutil.virtual_memory().total
    return round(_DEFAULT_SHARE * min([total, *_group_limits()]))


def _group_limits() -> Iterator[int]:
    """The limits of the process's control groups on Linux, in either version, and of the groups above them."""
    try:
        lines = _OWN_GROUPS.read_text(errors="replace").splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        file = "memory.limit_in_bytes" if controllers else "memory.max"
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # a group with no limit has "max" there
                yield int((_GROUPS / controllers / folder / file).read_text())


def return_freed_memory() -> None:
    """Give the system what closed engines have left. glibc would keep it for the threads that freed it."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
