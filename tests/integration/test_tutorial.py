"""The commands of docs/ship/fine-tune.md, taken from the page and run on the real model."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support.command import EDGE
from tests.support.paths import ROOT
from tests.support.released import SMALL

pytestmark = pytest.mark.models

PAGE = ROOT / "docs" / "ship" / "fine-tune.md"
PROGRAMS = {"python": [sys.executable], "edge": EDGE}
ORDER = {"item": "lamp", "colour": "red", "count": 6, "day": "Friday"}


def commands_on_the_page():
    """The words of each command in a block that names no language. The others hold the install, data and output."""
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    script = "".join(text for language, text in blocks if not language)
    return [shlex.split(line) for line in script.replace("\\\n", " ").splitlines()]


def output_of(command, folder):
    program, *arguments = command
    done = subprocess.run([*PROGRAMS[program], *arguments], cwd=folder, capture_output=True, timeout=900, check=False)
    assert done.returncode == 0, (command, done.stdout.decode(), done.stderr.decode())
    return done.stdout.decode()


def row(output, label):
    """Each model's figure in one row of the table that `edge eval` prints."""
    header, *lines = output.splitlines()
    line = next(line for line in lines if line.startswith(label))
    figures = re.findall(r"\d+\.\d+", line)
    return dict(zip(header.split(), map(float, figures), strict=True))


def test_the_tuned_bundles_do_the_task_and_the_base_model_does_not(tmp_path):
    folder = shutil.copytree(ROOT / "examples" / "orders", tmp_path / "orders")
    outputs = [(command[1], output_of(command, folder)) for command in commands_on_the_page()]
    comparison, in_litert_lm = (output for name, output in outputs if name == "eval")
    merged_reply, adapter_reply = (output for name, output in outputs if name == "run")

    assert row(comparison, "Exact match")[SMALL] == 0
    assert row(comparison, "Loss")[SMALL] > 1
    # Half of the orders have a wording whose item is a near tie, which another processor's training may tip.
    for table, bundle in (comparison, "int8.litertlm"), (comparison, "int4.litertlm"), (in_litert_lm, "int4.litertlm"):
        assert row(table, "Exact match")[bundle] >= 50
        assert row(table, "Valid JSON")[bundle] >= 90
        assert row(table, "Loss")[bundle] < 0.2
    assert row(comparison, "Size")["int4.litertlm"] < 0.8 * row(comparison, "Size")["int8.litertlm"]
    assert json.loads(merged_reply) == ORDER
    assert json.loads(adapter_reply) == ORDER
