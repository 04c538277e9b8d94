"""Follows the README in the working folder, a fresh copy of the project, and then runs the manual's Python examples."""

import contextlib
import http.client
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

ANSWERS = {"capital of France": "Paris", "make run": "Paris", "colour is the house": " red", "speech.flac": "red house"}
MANUAL = {
    "reference/python-api": "Paris",
    "run/branching-and-saving": "",
    "run/structured-output": "",
    "run/transcription": "green tree",
}
RUN_BY_CI = [["make", "test"], ["make", "apk"]]
GIVEN = "import edge; engine = edge.Engine('smol.litertlm', max_tokens=64)\n"


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", Path(page).read_text(), re.MULTILINE | re.DOTALL)
    return [code for kind, code in found if kind == language]


def output_of(*command):
    text = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    sys.stdout.write(f"{shlex.join(command)[:100]!r} gave {text[-100:]!r}\n")
    return text


def fetched(port, path, body=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        return connection.getresponse().read()


def serve(command):
    """On a free port. The page's files must have come with the wheel."""
    with subprocess.Popen([*command, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(int(match[1]) for line in server.stderr if (match := re.search(r":(\d+)/v1", line)))
            for file in Path("edge/server/page").iterdir():
                assert fetched(port, f"/page/{file.name}") == file.read_bytes()
            question = {"role": "user", "content": "What is the capital of France?"}
            assert b"Paris" in fetched(port, "/v1/chat/completions", {"messages": [question]})
        finally:
            server.terminate()


answered = set()
for line in "".join(blocks("README.md", "")).splitlines():
    words = shlex.split(line, comments=True)
    if words[:2] == ["edge", "serve"]:
        serve(words)
    elif words not in RUN_BY_CI and words[0] != "adb":  # which needs a phone
        text = output_of(*words)
        answered |= {cue for cue, answer in ANSWERS.items() if cue in line and answer.lower() in text.lower()}
assert answered == ANSWERS.keys(), answered

(example,) = blocks("README.md", "python")
assert output_of("python", "-I", "-c", example).strip()
for page, answer in MANUAL.items():
    assert answer in output_of("python", "-I", "-c", GIVEN + blocks(f"docs/{page}.md", "python")[0])
