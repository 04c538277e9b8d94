"""Runs the contestants in processes of their own, and reports what each took."""

import contextlib
import importlib
import json
import math
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Figures = dict[str, float]

EDGE = Path(sys.executable).with_name("edge")
ROOT = Path(__file__).parents[1]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCE = "The ferry leaves the island at seven, and Alice counts the boats. "
THREADS = 2


@dataclass(frozen=True)
class Run:
    output: str
    seconds: float
    peak_mb: float  # resident memory, with the mapped file pages that the process touched

    @property
    def result(self) -> Any:
        """What the function of `in_a_process` returned."""
        return json.loads(self.output.splitlines()[-1])


def run(*command: object) -> Run:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = subprocess.Popen([str(word) for word in command], stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{command[0]} failed:\n{errors.read()[-2000:]}")
        rss_unit = 1 if sys.platform == "darwin" else 1024  # bytes
        return Run(output.read(), seconds, usage.ru_maxrss * rss_unit / 1e6)


def in_a_process(function: Callable[..., object], *arguments: object, path: Sequence[Path] = ()) -> Run:
    """Call a function of a file in this folder, in a new process whose PYTHONPATH is `path`.

    Arguments travel as JSON, and paths as strings.
    """
    environment = ["env", f"PYTHONPATH={os.pathsep.join(map(str, path))}"] if path else []
    module = Path(function.__code__.co_filename).stem
    return run(*environment, sys.executable, __file__, module, function.__name__, json.dumps(arguments, default=str))


@contextlib.contextmanager
def scratch_home() -> Iterator[Path]:
    """A temporary folder, which is also edge-lm's cache from then on."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["EDGE_HOME"] = folder
        yield Path(folder)


def medians(contestants: Mapping[str, Callable[[], Figures]], rounds: int) -> dict[str, Figures]:
    """The contestants take turns, so that a slow minute on the machine costs them all alike."""
    samples: dict[str, list[Figures]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, measure in contestants.items():
            samples[name].append(measure())
            print(name, json.dumps(samples[name][-1]), file=sys.stderr)
    return {
        name: {key: statistics.median(row[key] for row in rows) for key in rows[0]} for name, rows in samples.items()
    }


def print_table(title: str, rows: Mapping[str, Figures]) -> None:
    columns = list(next(iter(rows.values())))
    print(f"\n| {title} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(_figure(row[key]) for key in columns)} |")


def _figure(value: float) -> str:
    if math.isnan(value):
        return ""
    if value >= 200 or value == int(value):
        decimals = 0
    elif value >= 10:
        decimals = 1
    else:
        decimals = 2
    return f"{value:,.{decimals}f}"


def print_machine() -> None:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    print(f"{model[1] if model else platform.processor()}, {os.cpu_count()} cores, {THREADS} threads")


if __name__ == "__main__":  # the other end of `in_a_process`
    _, module_name, function_name, arguments = sys.argv
    function = getattr(importlib.import_module(module_name), function_name)
    print(json.dumps(function(*json.loads(arguments))))
