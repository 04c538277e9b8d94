"""What is not the model's arithmetic: starting, Python's share of a step, and memory. Run this on an idle machine.

docs/reference/performance.md describes the peers' folder.
"""

import argparse
import compileall
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import shapes
from harness import (
    EDGE,
    ROOT,
    SMOLLM2,
    THREADS,
    Figures,
    in_a_process,
    medians,
    print_machine,
    print_table,
    run,
    scratch_home,
)

QUESTION = "What is the capital of France?"
OUR_FLAGS = ["--prompt", QUESTION, "--threads", THREADS]
SAMPLING = {"greedy": {"temperature": 0}, "top-p 0.9": {"temperature": 0.8, "top_k": 0, "top_p": 0.9}}


def first_text(*command: object) -> Figures:
    started = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        if not process.stdout.read(1):
            sys.exit(f"{command[0]} printed nothing")
        seconds = time.perf_counter() - started
        process.stdout.read()
    return {"Seconds": seconds}


def python_share(bundle: str, options: dict[str, float]) -> Figures:
    """Everything in a streamed step but LiteRT's own call."""
    import edge
    from edge.backends.compiled import CompiledModel

    real = CompiledModel.run
    inside = [0.0]

    def timed(*arguments: object) -> None:
        started = time.perf_counter()
        real(*arguments)
        inside[0] += time.perf_counter() - started

    with edge.Engine(bundle, threads=THREADS) as engine:
        stream = engine.session().stream(QUESTION, max_tokens=257, ignore_eos=True, seed=0, speculate="off", **options)
        next(stream)
        CompiledModel.run = timed
        started = time.perf_counter()
        steps = len(stream.reply.token_ids) - 1
        seconds = time.perf_counter() - started
    return {
        "Step, ms": 1e3 * seconds / steps,
        "Python, %": 100 * (1 - inside[0] / seconds),
        "Sampling, %": 100 * stream.reply.stats.sampling_s / seconds,
    }


def starts(peers: Path, bundle: Path) -> dict[str, Callable[[], Figures]]:
    theirs = [peers / "runtime/bin/litert-lm", "run", "--prompt", QUESTION, "--cpu-thread-count", THREADS]
    export = [peers / "135M-resizable/model.litertlm", "--no-template"]  # its template cannot chat
    return {
        "`edge run`, a bundle": lambda: first_text(EDGE, "run", bundle, *OUR_FLAGS),
        "`edge run`, a Hub id": lambda: first_text(EDGE, "run", SMOLLM2, *OUR_FLAGS),
        "`litert-lm run`, our bundle, context 512": lambda: first_text(*theirs, bundle, "--max-num-tokens", 512),
        "`litert-lm run`, Google's export, context 512": lambda: first_text(*theirs, *export, "--max-num-tokens", 512),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    compileall.compile_dir(ROOT / "edge", quiet=1)  # as pip does when it installs
    with scratch_home() as folder:
        small, large, gemma = (folder / f"{name}.litertlm" for name in ("small", "large", "gemma"))
        run(EDGE, "convert", SMOLLM2, "-o", small)
        run(EDGE, "convert", SMOLLM2, "-o", large, "--context", 32_768)
        in_a_process(shapes.write, folder / "source", shapes.GEMMA_270M)
        run(EDGE, "convert", folder / "source", "-o", gemma)
        tables = {
            "From the command to its first text": starts(arguments.peers, small),
            "A short chat": {
                f"context {context}": lambda path=path: {"Peak memory, MB": run(EDGE, "run", path, *OUR_FLAGS).peak_mb}
                for context, path in (("4,096", small), ("32,768", large))
            },
            "A decode step": {
                f"{model}, {name}": lambda path=path, options=options: in_a_process(python_share, path, options).result
                for model, path in (("SmolLM2-135M", small), ("Gemma 3 270M's shape", gemma))
                for name, options in SAMPLING.items()
            },
        }
        print_machine()
        for title, contestants in tables.items():
            medians(contestants, 1)  # builds the caches
            print_table(title, medians(contestants, arguments.rounds))


if __name__ == "__main__":
    main()
