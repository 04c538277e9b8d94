"""Arrays that a graph can read and write directly."""

import contextlib
import math
import mmap
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from edge.errors import BackendError

Arrays = Mapping[str, NDArray[Any]]

# Without it, Linux refuses more than it has memory for. Python names the flag only from 3.13.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000) if sys.platform == "linux" else 0
_LEAST_LARGE = 16 << 20
_SLACK = 64  # XNNPACK's kernels may read this far past a tensor's end


def allocate(shape: Sequence[int], dtype: DTypeLike, *, large: bool = False) -> NDArray[Any]:
    """Zeros on a page boundary. A page becomes resident only when it is written, and is returned when freed.

    `large` is for an array that fills from its front, and may never fill. It asks for huge pages, to spare faults.
    """
    count = math.prod(shape)
    size = count * np.dtype(dtype).itemsize + _SLACK
    try:
        if sys.platform == "win32":
            memory = mmap.mmap(-1, size)
        else:
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | (_NO_RESERVE if large else 0))
    except (OSError, OverflowError) as error:
        advice = "choose a smaller context, or fewer candidates"
        raise BackendError(f"the system refuses {size / 1e9:,.1f} GB of address space: {advice}") from error
    if sys.platform == "linux" and large and size >= _LEAST_LARGE:
        with contextlib.suppress(AttributeError, OSError):  # the kernel may be built without them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype, count).reshape(shape)
