"""Checks that the `server` extra is enough to serve, and that the page's files came with the wheel."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[2] / "edge/server/page"


def fetched(port, path, body=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        return connection.getresponse().read()


command = [Path(sys.executable).with_name("edge"), "serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--port", "0"]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
    try:
        port = next(int(match[1]) for line in server.stderr if (match := re.search(r":(\d+)/v1", line)))
        for file in PAGE.iterdir():
            assert fetched(port, f"/page/{file.name}") == file.read_bytes()
        question = {"role": "user", "content": "What is the capital of France?"}
        assert b"Paris" in fetched(port, "/v1/chat/completions", {"messages": [question]})
    finally:
        server.terminate()
