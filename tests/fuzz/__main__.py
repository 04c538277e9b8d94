"""python -m tests.fuzz TARGET: tries one seed after another, and prints each that crashes, hangs or raises wrongly."""

import argparse
import contextlib
import importlib
import logging
import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import edge

TARGETS = sorted({path.stem for path in Path(__file__).parent.glob("[a-z]*.py")} - {"damage", "converting"})
_PATIENCE_S = 20  # of processor time, so that a busy machine makes no hang
_LONGEST_WAIT_S = 300
_MOST_MEMORY = 6 << 30
_ROOT = tuple(str(Path(__file__).parents[2] / package) for package in ("edge", "converters", "tests"))


def _work(attempt, seed, faults, last, deadline):
    """In a process of its own, which may die."""
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
    while seed.value < last and time.monotonic() < deadline:
        signal.setitimer(signal.ITIMER_PROF, _PATIENCE_S)
        signal.alarm(_LONGEST_WAIT_S)
        try:
            with contextlib.suppress(edge.EdgeError):
                attempt(random.Random(seed.value))
        except BaseException as error:  # a panic in Rust is no Exception
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame[0].startswith(_ROOT)]
            print(f"seed {seed.value}: {error!r:.400} at {frames[-1][0]}:{frames[-1][1]}", flush=True)
            faults.value += 1
        seed.value += 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=sys.maxsize // 2, help="the most seeds")
    given, forking = parser.parse_args(), multiprocessing.get_context("fork")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["EDGE_HOME"] = f"{folder}/home"
        os.environ["OMP_NUM_THREADS"] = "1"  # torch's threads would not survive the fork
        attempt = importlib.import_module(f"tests.fuzz.{given.target}").prepare(Path(folder))
        seed, faults = forking.RawValue("q", given.first), forking.RawValue("q", 0)
        last, deadline = given.first + given.count, time.monotonic() + given.seconds
        while seed.value < last and time.monotonic() < deadline:
            (worker := forking.Process(target=_work, args=(attempt, seed, faults, last, deadline))).start()
            worker.join()
            if worker.exitcode:
                print(f"seed {seed.value}: the process ended with {worker.exitcode}", flush=True)
                seed.value, faults.value = seed.value + 1, faults.value + 1
    print(f"{seed.value - given.first:,} seeds, {faults.value} faults")
    sys.exit(bool(faults.value))


main()
