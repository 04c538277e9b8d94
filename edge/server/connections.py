"""Limits how long a slow client may keep the server waiting, and how much memory all such clients may hold.

A client holds the part of a request that it has sent so far, and the part of a response that it has not yet read. Only
the connection knows the latter, and only the connection can be cut, so this lies below the ASGI app.
"""

import asyncio
import logging
import time
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

_LOG = logging.getLogger("edge")


class ClientLimits:
    """Cuts off each client that stalls for `timeout_s`, and the longest stalled when all hold over `max_bytes`."""

    def __init__(self, timeout_s: int, max_bytes: int) -> None:
        self.timeout_s = timeout_s
        self.max_bytes = max_bytes
        self.connections: set[Connection] = set()

    def held_bytes(self) -> int:
        return sum(connection.held_bytes for connection in self.connections)

    def enforce(self, now: float) -> None:
        """Apply both limits. The server calls this several times a second."""
        for connection in list(self.connections):
            connection.note_progress(now)
            if now - connection.stalled_since > self.timeout_s:
                self._cut_off(connection, f"it has stalled for {self.timeout_s:g} s (--client-timeout)")
        self.make_room()

    def make_room(self) -> None:
        """Cut off clients until what the others hold is within the limit."""
        excess = self.held_bytes() - self.max_bytes
        if excess <= 0:
            return
        holders = [connection for connection in self.connections if connection.held_bytes]
        holders.sort(key=lambda connection: connection.stalled_since)
        for connection in holders:
            excess -= connection.held_bytes
            self._cut_off(connection, f"slow clients hold over {self.max_bytes / 1e6:g} MB (--max-buffer-mb)")
            if excess <= 0:
                return

    def _cut_off(self, connection: "Connection", reason: str) -> None:
        if connection.held_bytes:  # an idle connection loses nothing
            _LOG.warning("a client was cut off, as %s", reason)
        self.connections.discard(connection)
        connection.transport.abort()  # `close` would wait until the client has read everything


class Connection(H11Protocol):
    """uvicorn's HTTP connection, which also keeps track of what its client holds and since when it has stalled."""

    def __init__(self, limits: ClientLimits, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.stalled_since = time.monotonic()
        self._limits = limits
        self._uploaded = 0  # bytes of a request that is not yet whole
        self._unread = 0  # bytes of responses, when progress was last noted

    @property
    def held_bytes(self) -> int:
        uploaded = self._uploaded if self._is_uploading() else 0
        return uploaded + self.transport.get_write_buffer_size()

    def note_progress(self, now: float) -> None:
        """A client has not stalled if it has read something, or if it is the one that waits."""
        unread = self.transport.get_write_buffer_size()
        awaits_response = self._has_open_request() and not self._is_uploading()
        if unread < self._unread or (awaits_response and not unread):
            self.stalled_since = now
        self._unread = unread

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._limits.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._limits.connections.discard(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._is_uploading():
            self._uploaded = 0
        super().data_received(data)
        self.stalled_since = time.monotonic()
        if self._is_uploading():
            self._uploaded += len(data)
            self._limits.make_room()

    def pause_writing(self) -> None:
        """Never hold the app back. All that a client has not read then lies in the transport, where it is counted."""

    def _has_open_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _is_uploading(self) -> bool:
        """Whether a body is arriving. The rest of one that has been refused is thrown away, and does not count."""
        return self._has_open_request() and self.cycle.more_body
