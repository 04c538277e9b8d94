"""How far each way of storing weights takes a model's predictions from float, beside llama.cpp and Google's export.

docs/reference/performance.md describes the method and the peers' folder. The figures do not depend on the machine being
idle.
"""

import argparse
import contextlib
import json
import re
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from harness import EDGE, SMOLLM2, THREADS, Figures, run, scratch_home
from numpy.typing import NDArray

import edge

TEXT = Path(__file__).with_name("fidelity.txt")
WINDOW = 512
SCORED = slice(WINDOW // 2, WINDOW - 1)  # the positions of each whole window that llama-perplexity scores
OURS = {
    "edge-lm, int8": ("int8", ["--quantize", "int8"]),
    "edge-lm, int4": ("int4", ["--quantize", "int4"]),
    "edge-lm, int4-fast": ("int4-fast", ["--quantize", "int4-fast"]),
    "edge-lm, int4, no calibration": ("int4-uncalibrated", ["--quantize", "int4", "--no-calibration"]),
}


def figures(file: Path, mean_kl: float, top1_agreement: float) -> Figures:
    return {"megabytes": file.stat().st_size / 1e6, "mean_kl": mean_kl, "top1_agreement": top1_agreement}


def converted(model: str, folder: Path, kind: str, flags: list[str]) -> Path:
    bundle = folder / f"{Path(model).name}-{kind}.litertlm"
    if not bundle.exists():
        print(run(EDGE, "convert", model, "-o", bundle, *flags).output, end="", file=sys.stderr)
    return bundle


def log_probabilities(engine: edge.Engine, window: list[int]) -> NDArray[np.float64]:
    session = engine.session()
    session.prefill(window[: SCORED.start])
    logits = session.logits(window[SCORED]).astype(np.float64)
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def in_our_runtime(exact: Path, bundles: Mapping[str, Path], threads: int) -> tuple[dict[str, Figures], int]:
    """Each bundle's figures, and the number of windows."""
    with contextlib.ExitStack() as stack:
        reference, *engines = (
            stack.enter_context(edge.Engine(path, threads=threads, prefix_cache_mb=0))
            for path in (exact, *bundles.values())
        )
        ids = reference.tokenize(TEXT.read_text(encoding="utf-8"))
        windows = [ids[first : first + WINDOW] for first in range(0, len(ids) - WINDOW + 1, WINDOW)]
        means = np.zeros((len(engines), 2))
        for window in windows:
            p = log_probabilities(reference, window)
            for row, engine in zip(means, engines, strict=True):
                q = log_probabilities(engine, window)
                mean_kl = (np.exp(p) * (p - q)).sum(axis=1).mean()
                top1_agreement = (p.argmax(axis=1) == q.argmax(axis=1)).mean()
                row += (mean_kl, top1_agreement)
    rows = zip(bundles.items(), (means / len(windows)).tolist(), strict=True)
    return {name: figures(path, *row) for (name, path), row in rows}, len(windows)


def in_llama_cpp(peers: Path, scratch: Path, windows: int, threads: int) -> dict[str, Figures]:
    """The figures of llama.cpp's quantisations, measured against its own float16 model."""
    command = [peers / "llama.cpp/bin/llama-perplexity", "-t", threads, "-c", WINDOW, "-b", WINDOW]
    command += ["--kl-divergence-base", scratch / "float.logits"]
    run(*command, "-m", peers / "135M-F16.gguf", "-f", TEXT, "--chunks", windows)
    rows = {}
    for kind in ("Q8_0", "Q4_0"):
        model = peers / f"135M-{kind}.gguf"
        output = run(*command, "-m", model, "--kl-divergence").output
        found = dict(re.findall(r"(Mean +KLD|Same top p): +([\d.]+)", output))
        mean_kl, percent = map(float, found.values())
        rows[f"llama.cpp, {kind}"] = figures(model, mean_kl, percent / 100)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, nargs="?", help="without it, only edge-lm's rows")
    parser.add_argument("--model", default=SMOLLM2, help="another model, which has only edge-lm's rows")
    parser.add_argument("--bundles", type=Path, help="keep the conversions in this folder, and use any that it has")
    parser.add_argument("--threads", type=int, default=THREADS)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    model = arguments.model
    peers = arguments.peers if arguments.model == SMOLLM2 else None

    with scratch_home() as scratch:
        folder = arguments.bundles or scratch
        exact = converted(model, folder, "float", ["--quantize", "none"])
        bundles = {name: converted(model, folder, *recipe) for name, recipe in OURS.items()}
        if peers:
            bundles["Google's export, int8"] = peers / "135M-default/model.litertlm"
        rows, windows = in_our_runtime(exact, bundles, arguments.threads)
        if peers:
            rows |= in_llama_cpp(peers, scratch, windows, arguments.threads)

    positions = windows * (SCORED.stop - SCORED.start)
    print(f"| {Path(model).name}, {positions:,} positions | File, MB | Mean KL | Top-1 agreement |\n|---|--:|--:|--:|")
    for name, row in rows.items():
        print(f"| {name} | {row['megabytes']:.1f} | {row['mean_kl']:.4f} | {row['top1_agreement']:.1%} |")
    if arguments.json:
        arguments.json.write_text(json.dumps({"model": model, "positions": positions, "rows": rows}, indent=2) + "\n")


if __name__ == "__main__":
    main()
