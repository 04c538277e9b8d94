"""Keeps other programs from writing over a mapped file while native code reads it, which would be a bus error."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator

if sys.platform == "linux":
    import fcntl


class ReadLease:
    """While it is held, Linux makes a program wait that opens the file for writing.

    It does nothing on other systems, for another user's file, or on a file system without leases.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._holders = 0
        self._lock = threading.Lock()
        self._is_available = self._take()
        self._give_back()

    @contextlib.contextmanager
    def held(self) -> Iterator[bool]:
        """Yields False if a program already has the file open for writing."""
        if not self._is_available:
            yield True
            return
        with self._lock:
            self._holders += 1
            is_taken = self._take()
        try:
            yield is_taken
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._give_back()

    def _take(self) -> bool:
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                # A waiting writer is announced by a signal. The usual one ends the process, and this one is ignored.
                fcntl.fcntl(self._descriptor, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                return True
        return False

    def _give_back(self) -> None:
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
