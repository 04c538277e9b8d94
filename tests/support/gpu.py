"""Runs a command that uses the GPU in a process of its own."""

import json
import subprocess
import sys

from tests.support.paths import ROOT


def in_a_process(code, *arguments):
    """The `result` that the code leaves."""
    script = f"import json, sys\narguments = json.loads(sys.argv[1])\n{code}\nprint('RESULT', json.dumps(result))"
    command = [sys.executable, "-c", script, json.dumps(arguments, default=str)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=200, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout.partition(b"RESULT")[2].splitlines()[0])
