"""The `edge` command, in a process of its own."""

import json
import subprocess
import sys

EDGE = [sys.executable, "-c", "from edge.cli import main; main()"]


def edge_command(*arguments, piped=b"", status=0):
    done = subprocess.run([*EDGE, *map(str, arguments)], input=piped, capture_output=True, timeout=300, check=False)
    assert done.returncode == status, done.stderr.decode()
    return done.stdout.decode(), done.stderr.decode()


def edge_json(*arguments, **options):
    return json.loads(edge_command(*arguments, "--json", **options)[0])
