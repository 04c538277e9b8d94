"""Conversion, prefill, decode and memory for SmolLM2, beside other runtimes and litert-torch.

docs/reference/performance.md describes the peers' folder. Run this on an idle machine.
"""

import argparse
import json
import math
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from fidelity import converted
from harness import EDGE, THREADS, Figures, medians, print_machine, print_table, run, scratch_home

DECODED = 64
CONTEXT = 4096

Contestants = dict[str, Callable[[], Figures]]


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


def llama_cpp(peers: Path, model: Path, prompt: int, *settings: object) -> Figures:
    command = [peers / "llama.cpp/bin/llama-bench", "-m", model, "-t", THREADS, "-r", 1, "-o", "json", *settings]
    phases = run(*command, "-p", prompt, "-n", 0), run(*command, "-p", 0, "-n", DECODED, "-d", prompt)
    prefill, decode = (json.loads(phase.output)[0]["avg_ts"] for phase in phases)
    return speeds(prefill, decode, max(phase.peak_mb for phase in phases))


def onnxruntime(peers: Path, model: Path, prompt: int) -> Figures:
    done = run(peers / "others/bin/python", Path(__file__).with_name("onnx_reply.py"), model, prompt, DECODED)
    prefill, decode = done.result
    return speeds(prefill, decode, done.peak_mb)


def mnn(peers: Path, model: Path, prompt: int, *settings: object) -> Figures:
    command = [peers / "mnn/llm_bench", "-m", model / "config.json", "-t", THREADS, "-rep", 1, "-load", "false"]
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        done = run(*command, "-pg", f"{prompt},{DECODED}", "-j", report, *settings)
        result = json.loads(report.read_text())["results"][-1]
    return speeds(result["prefill_tps"], result["decode_tps"], done.peak_mb)


def eight_bits(peers: Path, size: str, bundles: dict[str, Path], prompt: int) -> Contestants:
    """Each runtime with its defaults, and then with the settings that may be faster."""
    default, resizable = (peers / f"{size}-{kind}/model.litertlm" for kind in ("default", "resizable"))
    gguf = peers / f"{size}-Q8_0.gguf"
    by_channel = peers / f"{size}-mnn-int8-0"
    return {
        "edge-lm": lambda: ours(bundles["int8"], prompt),
        "edge-lm, int8 cache": lambda: ours(bundles["int8-cache"], prompt),
        "LiteRT-LM, Google's export": lambda: litert_lm(peers, default, prompt, CONTEXT),
        "LiteRT-LM, Google's export, context cut to fit": lambda: litert_lm(peers, resizable, prompt, prompt + 256),
        "llama.cpp, Q8_0": lambda: llama_cpp(peers, gguf, prompt),
        "llama.cpp, Q8_0, no flash attention": lambda: llama_cpp(peers, gguf, prompt, "-fa", 0),
        "llama.cpp, Q8_0, int8 cache": lambda: llama_cpp(peers, gguf, prompt, "-ctk", "q8_0", "-ctv", "q8_0"),
        "onnxruntime-genai": lambda: onnxruntime(peers, peers / f"{size}-onnx-int8-32", prompt),
        "onnxruntime-genai, blocks of 64": lambda: onnxruntime(peers, peers / f"{size}-onnx-int8-64", prompt),
        "MNN": lambda: mnn(peers, peers / f"{size}-mnn-int8-64", prompt),
        "MNN, by channel": lambda: mnn(peers, by_channel, prompt),
        "MNN, by channel, int8 cache": lambda: mnn(peers, by_channel, prompt, "-qa", 2),
    }


def four_bits(peers: Path, size: str, bundles: dict[str, Path], prompt: int) -> Contestants:
    gguf = peers / f"{size}-Q4_0.gguf"
    return {
        "edge-lm, int4": lambda: ours(bundles["int4"], prompt),
        "edge-lm, int4-fast": lambda: ours(bundles["int4-fast"], prompt),
        "llama.cpp, Q4_0": lambda: llama_cpp(peers, gguf, prompt),
        "llama.cpp, Q4_0, no flash attention": lambda: llama_cpp(peers, gguf, prompt, "-fa", 0),
        "onnxruntime-genai, int4": lambda: onnxruntime(peers, peers / f"{size}-onnx-int4-32", prompt),
        "MNN, int4": lambda: mnn(peers, peers / f"{size}-mnn-int4-64", prompt),
    }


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
    parser.add_argument("--bundles", type=Path, help="keep the conversions in this folder, and use any that it has")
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

        recipes = {"int8-cache": ["--kv-cache-type", "int8"]}
        if arguments.int4:
            recipes |= {kind: ["--quantize", kind] for kind in ("int4", "int4-fast")}
        kept = arguments.bundles or folder
        bundles = {"int8": bundle} | {kind: converted(source, kept, kind, flags) for kind, flags in recipes.items()}

        def contestants(prompt: int) -> Contestants:
            more = four_bits(peers, size, bundles, prompt) if arguments.int4 else {}
            return eight_bits(peers, size, bundles, prompt) | more

        medians(contestants(16), 1)  # builds each one's weight cache
        results = {length: medians(contestants(length), arguments.rounds) for length in arguments.prompts}

    print_machine()
    for length, rows in results.items():
        print_table(f"SmolLM2-{size}, {length:,} tokens in, {DECODED} out", rows)
    print_table(f"Converting SmolLM2-{size} to int8", converters)


if __name__ == "__main__":
    main()
