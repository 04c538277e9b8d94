"""Runs a `Trial` in a process of its own, since a process's peak memory cannot be reset for the next model.

Each request is a pickle of a method's name and its arguments. The child answers with any log messages, and then with
a value or an error. `multiprocessing` would import the caller's script again, or fork the caller's memory.
"""

import contextlib
import logging
import os
import pickle
import signal
import subprocess
import sys
from typing import IO, Any

from edge.disk_cache import home
from edge.errors import BackendError, EdgeError
from edge.evaluation.task.trial import Trial

_LOG = logging.getLogger("edge")
_PATIENCE_S = 5  # for the child to close its engine


class TrialProcess:
    """Call "start" with a `Setup`, and then the methods of `Trial`. `cache` takes the place of the disk cache."""

    def __init__(self, cache: str | None) -> None:
        python_path = os.pathsep.join(map(os.path.abspath, sys.path))
        self._child = subprocess.Popen(
            [sys.executable, __file__, str(_LOG.getEffectiveLevel())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": python_path, "EDGE_HOME": cache or str(home())},
            start_new_session=True,  # Ctrl-C is this process's to handle
        )
        self._logged: set[str] = set()

    def call(self, method: str, *arguments: Any) -> Any:
        assert self._child.stdin
        assert self._child.stdout
        try:
            _send(self._child.stdin, (method, arguments))
            kind, value = pickle.load(self._child.stdout)
            while kind == "log":
                self._log(*value)
                kind, value = pickle.load(self._child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            cure = "if it ran out of memory, close other programs or give a smaller model"
            raise BackendError(f"the model's process ended with status {self._child.wait()}: {cure}") from None
        if kind == "error":
            raise value
        return value

    def close(self) -> None:
        assert self._child.stdin
        assert self._child.stdout
        with contextlib.suppress(OSError):
            self._child.stdin.close()
        self._child.stdout.close()
        self._child.terminate()
        try:
            self._child.wait(_PATIENCE_S)
        except subprocess.TimeoutExpired:
            self._child.kill()
            self._child.wait()

    def _log(self, level: int, message: str) -> None:
        """A warning about the chat template would come again with every example."""
        if level < logging.WARNING or message not in self._logged:
            _LOG.log(level, "%s", message)
        self._logged.add(message)


class _Forwarder(logging.Handler):
    def __init__(self, pipe: IO[bytes]) -> None:
        super().__init__()
        self._pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        _send(self._pipe, ("log", (record.levelno, record.getMessage())))


def _send(pipe: IO[bytes], value: object) -> None:
    pipe.write(pickle.dumps(value))
    pipe.flush()


def _serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    with contextlib.ExitStack() as cleanup:
        trial = None
        while True:
            method, arguments = pickle.load(requests)
            try:
                if method == "start":
                    trial = cleanup.enter_context(contextlib.closing(Trial(*arguments)))
                    _send(replies, ("value", None))
                else:
                    _send(replies, ("value", getattr(trial, method)(*arguments)))
            except EdgeError as error:
                _send(replies, ("error", error))


def _main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not get among the replies
    _LOG.setLevel(int(sys.argv[1]))
    _LOG.addHandler(_Forwarder(replies))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with contextlib.suppress(EOFError, BrokenPipeError), replies:  # the parent has done, or has gone
        _serve(sys.stdin.buffer, replies)


if __name__ == "__main__":
    _main()
