"""The speed of a mixture of experts beside a dense model with as many active weights, in both runtimes.

Both have random weights. The mixture has the layers of Granite 3.1 1B-A400M, in which a token chooses 8 of 32 experts.
The dense model's MLP is as wide as those 8 together. Run this on an idle machine.
"""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

import shapes
from harness import EDGE, THREADS, Figures, in_a_process, medians, print_machine, print_table, run, scratch_home

PROMPT = 256
DECODED = 64
RUNTIMES = {"edge-lm": "edge", "LiteRT-LM": "litert-lm"}


def configs(layers: int) -> dict[str, dict[str, Any]]:
    common = {
        "vocab_size": 49_155,
        "hidden_size": 1024,
        "num_hidden_layers": layers,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "attention_multiplier": 0.125,
        "tie_word_embeddings": True,
    }
    experts = {"model_type": "granitemoe", "intermediate_size": 512, "num_local_experts": 32, "num_experts_per_tok": 8}
    dense = {"model_type": "granite", "intermediate_size": 8 * 512}
    return {"Experts": common | experts, "Dense": common | dense}


def measure(bundle: Path, runtime: str) -> Figures:
    options = ["--runtime", runtime, "--threads", THREADS, "-p", PROMPT, "-d", DECODED, "--runs", 1, "--json"]
    result = json.loads(run(EDGE, "bench", bundle, *options).output)
    return {
        "File, MB": bundle.stat().st_size / 1e6,
        "Prefill, tokens/s": result["prefill_tok_s"],
        "Decode, tokens/s": result["decode_tok_s"],
        "Bandwidth, GB/s": result["bandwidth_gb_s"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12, help="the released model has 24")
    parser.add_argument("--quantize", default="int8", choices=["int8", "int4"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    with scratch_home() as folder:
        contestants = {}
        for name, config in configs(arguments.layers).items():
            source = folder / name
            bundle = folder / f"{name}.litertlm"
            in_a_process(shapes.write, source, config)
            run(EDGE, "convert", source, "-o", bundle, "--quantize", arguments.quantize, "--no-calibration")
            for title, runtime in RUNTIMES.items():
                contestants[f"{name} in {title}"] = functools.partial(measure, bundle, runtime)
        rows = medians(contestants, arguments.rounds)

    print_machine()
    print_table(f"{arguments.layers} layers in {arguments.quantize}, {PROMPT} tokens in, {DECODED} out", rows)


if __name__ == "__main__":
    main()
