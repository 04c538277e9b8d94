"""Bounds the prefill calls that wait in a GPU's queue, since a call cannot be taken back."""

import math
import time

from edge.backends import device

_MOST_QUEUED_S = 0.2  # how long a cancel may wait, unless one call takes longer


class CallQueue:
    """Counts the calls that may still be running.

    The GPU is idle from the end of a wait until the next call has been queued, so waits are as few as the bound allows.
    """

    def __init__(self) -> None:
        self._count = 0
        self._first_queued = 0.0
        self._call_s = math.inf  # until one has been timed

    @property
    def is_full(self) -> bool:
        return self._count > 0 and (self._count + 1) * self._call_s > _MOST_QUEUED_S

    def add(self) -> None:
        """Count a call that is about to be queued."""
        if not self._count:
            self._first_queued = time.perf_counter()
        self._count += 1

    def wait(self) -> None:
        """Return when all have run. Raises BackendError if the GPU has failed."""
        count = self._count
        self._count = 0
        if count:
            device.wait()
            self._call_s = (time.perf_counter() - self._first_queued) / count
