"""Starts the worker in which LiteRT-LM runs, sends it requests, and turns its failures into errors."""

import contextlib
import itertools
import json
import logging
import os
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from pathlib import Path
from typing import IO, Any

from edge.bundle.litert_lm import INSTALL, cpu_problem, is_installed
from edge.errors import BackendError, UsageError

Json = dict[str, Any]
Events = queue.SimpleQueue[Json]

_LOG = logging.getLogger("edge")
_ERROR_LINE = re.compile(r"^[EF]\d+ [^\]]*\] (.+)$", re.MULTILINE)
_LONGEST_CAUSE = 300  # characters
_ENDED = {"ended": True}  # the event that every open request gets when the worker is gone


class WorkerProcess:
    """A running worker. It ends with `close`, when nothing refers to it, or with this process."""

    def __init__(self) -> None:
        if not is_installed():
            raise BackendError(f"the runtime litert-lm needs Google's package litert-lm-api: run `{INSTALL}`")
        if problem := cpu_problem():
            raise BackendError(f"the runtime litert-lm cannot start: {problem}. Use --runtime edge")
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115  (it lasts as long as the worker)
        self._log_read = 0
        self._log_lock = threading.Lock()
        flags = ["--verbose"] if _LOG.isEnabledFor(logging.DEBUG) else []
        self._child = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("worker.py"), *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C is this process's to handle
        )
        self._ids = itertools.count(1)
        self._open_requests: dict[int, Events] = {}
        self._ended = threading.Event()
        # Finalizers send requests too. They may run at any point, so a request must need no lock.
        self._outbox: queue.SimpleQueue[Json | None] = queue.SimpleQueue()
        threading.Thread(target=_write_requests, args=(self._outbox, self._child.stdin), daemon=True).start()
        reading = (self._child.stdout, self._open_requests, self._ended)
        threading.Thread(target=_read_events, args=reading, daemon=True).start()
        self.close = weakref.finalize(self, _stop, self._child, self._outbox, self._log)

    @property
    def is_running(self) -> bool:
        return not self._ended.is_set() and self._child.poll() is None

    def request(self, method: str, **arguments: Any) -> "PendingRequest":
        request = PendingRequest(self, next(self._ids))
        self._open_requests[request.id] = request.events
        if self._ended.is_set():
            request.events.put(_ENDED)
        self._outbox.put({"id": request.id, "method": method, "arguments": arguments})
        return request

    def call(self, method: str, **arguments: Any) -> Json:
        """Make a request that has one result, and wait for it."""
        request = self.request(method, **arguments)
        result = request.next_event()
        assert result is not None
        return result

    def notify(self, method: str, **arguments: Any) -> None:
        """Make a request whose events nobody waits for."""
        self._outbox.put({"id": 0, "method": method, "arguments": arguments})

    def failure(self, message: str | None) -> BackendError | UsageError:
        """The error for a request that failed with `message` or, without one, because the worker has ended."""
        if not self.close.alive:
            return UsageError("the engine is closed")
        causes = _ERROR_LINE.findall(log := self.new_log())
        if message is not None:
            # Most of the library's exceptions only say that it failed, and its log says why.
            cause = causes[-1] if causes and "failed" in message.lower() and ":" not in message else message
            return BackendError(f"LiteRT-LM failed: {_one_line(cause)}")
        status = self._child.wait()
        how = f"signal {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"
        last_words = causes[-1:] or log.strip().splitlines()[-1:]
        said = "".join(f" ({_one_line(words)})" for words in last_words)
        return BackendError(f"LiteRT-LM crashed with {how}{said}, as it would in an app. The next call starts it again")

    def new_log(self) -> str:
        """What the worker has printed since the last call. It is also logged."""
        with self._log_lock, contextlib.suppress(ValueError):  # the file is closed with the engine
            self._log.seek(self._log_read)
            data = self._log.read()
            self._log_read += len(data)
            text = data.decode(errors="replace")
            for line in text.splitlines():
                _LOG.debug("%s", line)
            return text
        return ""


class PendingRequest:
    """The events of one request, as they arrive."""

    def __init__(self, process: WorkerProcess, request_id: int) -> None:
        self.id = request_id
        self.events = Events()
        self._process = process

    def next_event(self, timeout: float | None = None) -> Json | None:
        """The next event, or None after the last. Raises queue.Empty if none comes in time."""
        event = self.events.get(timeout=timeout)
        if "error" in event or event is _ENDED:
            raise self._process.failure(event.get("error"))
        if "text" not in event:
            self._process.new_log()
        return None if "done" in event else event


def _one_line(text: str) -> str:
    return " ".join(text.partition("=== Source Location")[0].split())[:_LONGEST_CAUSE]


def _write_requests(outbox: "queue.SimpleQueue[Json | None]", pipe: IO[bytes]) -> None:
    with contextlib.suppress(OSError), pipe:  # if the worker has ended, the reader reports it
        while request := outbox.get():
            pipe.write(json.dumps(request).encode() + b"\n")
            pipe.flush()


def _read_events(pipe: IO[bytes], open_requests: dict[int, Events], ended: threading.Event) -> None:
    with contextlib.suppress(ValueError), pipe:  # a crash may cut a line short
        for line in pipe:
            event = json.loads(line)
            is_last = "done" in event or "error" in event
            events = open_requests.pop(event["id"], None) if is_last else open_requests.get(event["id"])
            if events is not None:
                events.put(event)
    ended.set()
    for events in list(open_requests.values()):
        events.put(_ENDED)


def _stop(child: "subprocess.Popen[bytes]", outbox: "queue.SimpleQueue[Json | None]", log: IO[bytes]) -> None:
    outbox.put(None)
    child.kill()
    child.wait()
    log.close()
