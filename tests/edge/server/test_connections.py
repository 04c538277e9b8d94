"""Slow clients have a deadline, and a bound on what they hold in all. The tests move the clock themselves."""

import contextlib
import json
import socket
import time

import pytest

from tests.edge.server.conftest import PATIENCE_S, Running, until
from tests.support.server_access import BRIEF, CHAT

KB = 1000
WORDY = {"prompt": "a", "max_tokens": 100, "ignore_eos": True, "logprobs": 20, "n": 4}  # about 200 kB in answer


def head(path, length):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


class Clients:
    """Raw connections to one server, with the smallest buffers in the kernel."""

    def __init__(self, server, sockets):
        self.server, self._sockets = server, sockets

    def connect(self, data=b""):
        """Gives the client's socket and the server's connection."""
        client = self._sockets.enter_context(socket.socket())
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.settimeout(PATIENCE_S)
        client.connect(("127.0.0.1", self.server.port))

        def accepted():
            return [each for each in list(self.server.limits.connections) if each.client == client.getsockname()]

        until(accepted)
        (connection,) = accepted()
        connection.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        client.sendall(data)
        return client, connection

    def stalled_upload(self, size):
        client, connection = self.connect(head(CHAT, size + 1) + json.dumps(BRIEF).encode().ljust(size))
        until(lambda: connection.held_bytes >= size)
        return client, connection

    def unread_answer(self, **fields):
        body = json.dumps(WORDY | fields).encode()
        client, connection = self.connect(head("/v1/completions", len(body)) + body)
        until(lambda: connection.cycle and (connection.cycle.response_complete or connection.cycle.disconnected))
        return client, connection


def is_cut(connection):
    return connection.transport.is_closing()


@pytest.fixture(scope="module")
def bounded(engine):
    server = Running(engine, buffer_bytes=1000 * KB)
    yield server
    server.close()


@pytest.fixture
def clients(bounded):
    with contextlib.ExitStack() as sockets:
        yield Clients(bounded, sockets)
    until(lambda: not any(each.held_bytes for each in list(bounded.limits.connections)))


def test_stalled_uploads_make_room_for_a_lively_one(clients, caplog):
    stalled = [clients.stalled_upload(300 * KB)[1] for _ in range(4)]
    client, _ = clients.stalled_upload(300 * KB)
    assert list(map(is_cut, stalled)) == [True, True, False, False]
    assert "--max-buffer-mb" in caplog.text
    client.sendall(b" ")
    assert client.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize("stream", [True, False])
def test_an_unread_answer_counts_towards_the_same_bound(clients, stream):
    _, reader = clients.unread_answer(stream=stream)
    assert reader.held_bytes > 100 * KB
    _, upload = clients.stalled_upload(950 * KB)
    until(lambda: is_cut(reader))
    assert not is_cut(upload)


@pytest.mark.parametrize("sent", [b"", head(CHAT, 9)[:20], head(CHAT, 9) + b"{"], ids=["nothing", "head", "body"])
def test_a_request_that_stalls_is_cut_off(clients, sent):
    client, connection = clients.connect()
    connected = connection.stalled_since
    client.sendall(sent)
    until(lambda: not sent or connection.stalled_since > connected)
    connection.stalled_since -= clients.server.limits.timeout_s + 1
    assert client.recv(1) == b""


def test_a_client_that_reads_a_little_is_kept_and_one_that_stops_is_cut_off(clients):
    client, connection = clients.unread_answer(stream=True)
    unread = connection.held_bytes
    stalled_since = connection.stalled_since = time.monotonic() - PATIENCE_S
    while connection.held_bytes > unread - 20 * KB or connection.stalled_since == stalled_since:
        assert client.recv(4096)
        time.sleep(0.02)
    assert not is_cut(connection)

    def cut_after_ageing():
        connection.stalled_since -= clients.server.limits.timeout_s + 1
        return is_cut(connection)

    until(cut_after_ageing)


def test_a_client_that_waits_for_the_model_has_no_deadline(clients, gate):
    body = json.dumps(BRIEF).encode()
    client, connection = clients.connect(head(CHAT, len(body)) + body)
    assert gate.reached.wait(PATIENCE_S)
    long_ago = connection.stalled_since = time.monotonic() - 2 * clients.server.limits.timeout_s
    until(lambda: connection.stalled_since > long_ago or is_cut(connection))
    gate.open.set()
    assert client.recv(12) == b"HTTP/1.1 200"
