"""How much faster each 4-bit recipe is than int8, in edge-lm and in LiteRT-LM.

A shared machine's speed drifts by more than the recipes differ. So they stay loaded and take many short turns, and
each turn is compared with int8's just before it.
"""

import argparse
import contextlib
import statistics
import time
from pathlib import Path

from fidelity import converted
from harness import SENTENCE, SMOLLM2, THREADS, Figures, print_machine, print_table, scratch_home

import edge

KINDS = ("int8", "int4", "int4-fast")
PROMPT = 256
DECODED = 24
PAUSE_S = 0.02  # for the last engine's threads to stop spinning


def ratios(bundles: dict[str, Path], runtime: str, turns: int) -> dict[str, Figures]:
    speeds: dict[str, list[edge.Stats]] = {kind: [] for kind in bundles}
    settings = {"prefix_cache_mb": 0} if runtime == "edge" else {}
    with contextlib.ExitStack() as stack:
        engines = {
            kind: stack.enter_context(edge.Engine(path, runtime=runtime, threads=THREADS, **settings))
            for kind, path in bundles.items()
        }
        first = engines["int8"]
        text = first.detokenize(first.tokenize(SENTENCE * PROMPT)[:PROMPT])
        for _ in range(1 + turns):  # the first warms up
            for kind, engine in engines.items():
                speeds[kind].append(engine.session().generate(text, max_tokens=DECODED, speculate="off").stats)
                time.sleep(PAUSE_S)
    rows = {}
    for kind in KINDS[1:]:
        pairs = list(zip(speeds[kind], speeds["int8"], strict=True))[1:]
        rows[f"{kind}, in {runtime}"] = {
            "Prefill": statistics.median(ours.prefill_tok_s / base.prefill_tok_s for ours, base in pairs),
            "Decode": statistics.median(ours.decode_tok_s / base.decode_tok_s for ours, base in pairs),
        }
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--bundles", type=Path, help="keep the conversions in this folder, and use any that it has")
    parser.add_argument("--turns", type=int, default=40)
    arguments = parser.parse_args()
    with scratch_home() as scratch:
        folder = arguments.bundles or scratch
        bundles = {kind: converted(arguments.model, folder, kind, ["--quantize", kind]) for kind in KINDS}
        rows = ratios(bundles, "edge", arguments.turns) | ratios(bundles, "litert-lm", arguments.turns)
    print_machine()
    print_table("Times int8's speed", rows)


if __name__ == "__main__":
    main()
