"""Conversion, prefill, decode and memory for SmolLM2, beside LiteRT-LM, llama.cpp and litert-torch.

docs/reference/performance.md describes the peers' folder. Run this on an idle machine.
"""

import argparse
import functools
import json
import math
import re
from collections.abc import Callable
from pathlib import Path

from harness import EDGE, THREADS, Figures, medians, print_machine, print_table, run, scratch_home

DECODED = 64
CONTEXT = 4096


def speeds(prefill: float, decode: float, peak_mb: float, load_s: float = math.nan) -> Figures:
    return {"Prefill, tokens/s": prefill, "Decode, tokens/s": decode, "Peak memory, MB": peak_mb, "Load, s": load_s}


def ours(bundle: Path, prompt: int) -> Figures:
    done = run(EDGE, "bench", bundle, "-p", prompt, "-d", DECODED, "--threads", THREADS, "--runs", 2, "--json")
    result = json.loads(done.output)
    return speeds(result["prefill_tok_s"], result["decode_tok_s"], done.peak_mb, result["load_s"])


def litert_lm(peers: Path, bundle: Path, prompt: int, context: int) -> Figures:
    flags = ["-p", prompt, "-d", DECODED, "--max-num-tokens", context, "--cpu-thread-count", THREADS, "--runs", 2]
    done = run(peers / "runtime/bin/litert-lm", "benchmark", bundle, *flags)
    found = dict(re.findall(r"(Prefill|Decode|Init) (?:speed|time):\s*([\d.]+)", done.output))
    return speeds(float(found["Prefill"]), float(found["Decode"]), done.peak_mb, float(found["Init"]))


def llama_cpp(peers: Path, model: Path, prompt: int) -> Figures:
    """Run with flash attention on and off, and take the better speed of each phase."""
    command = [peers / "llama.cpp/bin/llama-bench", "-m", model, "-t", THREADS, "-r", 2, "-fa", "0,1", "-o", "json"]
    phases = run(*command, "-p", prompt, "-n", 0), run(*command, "-p", 0, "-n", DECODED, "-d", prompt)
    prefill, decode = (max(row["avg_ts"] for row in json.loads(phase.output)) for phase in phases)
    return speeds(prefill, decode, max(phase.peak_mb for phase in phases))


def runtimes(peers: Path, size: str, bundle: Path, prompt: int) -> dict[str, Callable[[], Figures]]:
    default, resizable = (peers / f"{size}-{kind}/model.litertlm" for kind in ("default", "resizable"))
    return {
        "edge-lm": lambda: ours(bundle, prompt),
        "LiteRT-LM, Google's export": lambda: litert_lm(peers, default, prompt, CONTEXT),
        "LiteRT-LM, Google's export, context cut to fit": lambda: litert_lm(peers, resizable, prompt, prompt + 256),
        "llama.cpp, Q8_0": lambda: llama_cpp(peers, peers / f"{size}-Q8_0.gguf", prompt),
    }


def four_bits(peers: Path, size: str, bundles: dict[str, Path], prompt: int) -> dict[str, Callable[[], Figures]]:
    """`bundles` has ours by their quantisation."""
    contestants: dict[str, Callable[[], Figures]] = {}
    for kind, bundle in bundles.items():
        contestants[f"edge-lm, {kind}"] = functools.partial(ours, bundle, prompt)
        contestants[f"LiteRT-LM, our {kind}"] = functools.partial(litert_lm, peers, bundle, prompt, CONTEXT)
    contestants["llama.cpp, Q4_0"] = lambda: llama_cpp(peers, peers / f"{size}-Q4_0.gguf", prompt)
    return contestants


def conversion(*command: object) -> Figures:
    done = run(*command)
    return {"Seconds": done.seconds, "Peak memory, MB": done.peak_mb}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--size", default="135M", choices=["135M", "360M"])
    parser.add_argument("--prompts", type=int, nargs="+", default=[256], help="their lengths")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--skip-export", action="store_true", help="do not time litert-torch, which takes minutes")
    parser.add_argument("--int4", action="store_true", help="also time 4 bits, whose calibration takes minutes")
    arguments = parser.parse_args()
    peers = arguments.peers
    size = arguments.size
    source = f"HuggingFaceTB/SmolLM2-{size}-Instruct"

    with scratch_home() as folder:
        bundle = folder / "model.litertlm"
        convert = [EDGE, "convert", source, "-o", bundle, "--context", CONTEXT]
        run(*convert)  # the download is not timed
        converters = medians({"edge-lm": lambda: conversion(*convert)}, arguments.rounds)
        export = [peers / "exporter/bin/litert-torch", "export_hf", source, folder / "export"]
        export += ["--prefill_lengths=128", f"--cache_length={CONTEXT}"]
        if not arguments.skip_export:
            converters["litert-torch"] = conversion(*export)
            converters["litert-torch, lightweight"] = conversion(*export, "--experimental_lightweight_conversion=True")

        bundles = {"int8": bundle}
        for kind in ("int4", "int4-fast") if arguments.int4 else ():
            bundles[kind] = folder / f"{kind}.litertlm"
            run(EDGE, "convert", source, "-o", bundles[kind], "--context", CONTEXT, "--quantize", kind)

        def contestants(prompt: int) -> dict[str, Callable[[], Figures]]:
            more = four_bits(peers, size, bundles, prompt) if arguments.int4 else {}
            more.pop("edge-lm, int8", None)  # which is the first of the others
            return runtimes(peers, size, bundle, prompt) | more

        medians(contestants(16), 1)  # builds each one's weight cache
        results = {length: medians(contestants(length), arguments.rounds) for length in arguments.prompts}

    print_machine()
    for length, rows in results.items():
        print_table(f"SmolLM2-{size}, {length:,} tokens in, {DECODED} out", rows)
    print_table(f"Converting SmolLM2-{size} to int8", converters)


if __name__ == "__main__":
    main()
