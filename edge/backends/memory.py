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

# Without this flag, Linux refuses a mapping that is larger than its memory. Python names it only from 3.13.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000) if sys.platform == "linux" else 0
_MIN_HUGE_PAGE_BYTES = 16 << 20
_SLACK = 64  # XNNPACK's kernels may read this far past a tensor's end


def allocate(shape: Sequence[int], dtype: DTypeLike, *, large: bool = False) -> NDArray[Any]:
    """Allocate zeros on a page boundary. A page becomes resident only when written, and is returned when freed.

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
    if sys.platform == "linux" and large and size >= _MIN_HUGE_PAGE_BYTES:
        with contextlib.suppress(AttributeError, OSError):  # the kernel may be built without them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype, count).reshape(shape)
