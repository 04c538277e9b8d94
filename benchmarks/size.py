"""Converting and running models of real size, with random weights. Run this on an idle Linux machine.

It needs 25 GB in the temporary folder, and about 10 GB of memory.
"""

import argparse
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

import shapes
from harness import EDGE, THREADS, Figures, in_a_process, print_machine, print_table, run, scratch_home

MODELS = {"Llama 3.2 3B": (shapes.llama_3b, (7, 14, 28)), "Gemma 4 E2B": (shapes.gemma4_e2b, (10, 20, 35))}
PROMPT = "The children in the last carriage count the bridges, and there are always nine of them. " * 4
DECODED = 16
CONTEXT = 512


def ours(bundle: str) -> dict[str, object]:
    import edge

    with edge.Engine(bundle, threads=THREADS, context=CONTEXT) as engine:
        reply = engine.conversation().send(PROMPT, max_tokens=DECODED)
        return {"text": reply.text, "resident": resident_mb(bundle)}


def litert_lm(bundle: str) -> dict[str, object]:
    import litert_lm

    with (
        litert_lm.Engine(bundle, backend=litert_lm.Backend.CPU(thread_count=THREADS), max_num_tokens=CONTEXT) as engine,
        engine.create_conversation(max_output_tokens=DECODED) as chat,
    ):
        text = "".join(part["text"] for part in chat.send_message(PROMPT)["content"])
        return {"text": text, "resident": resident_mb(bundle)}


def resident_mb(bundle: str) -> float:
    """How much of the per-layer embedder's section this process has in memory."""
    from edge.bundle import names
    from edge.bundle.container import Bundle, Kind

    section = Bundle(Path(bundle)).find(Kind.GRAPH, names.PER_LAYER_EMBEDDER)
    if not section:
        return 0.0
    page = os.sysconf("SC_PAGE_SIZE")
    pages = 0
    mappings = re.findall(rf"(\w+)-(\w+) \S+ (\w+) .* {re.escape(bundle)}\n", Path("/proc/self/maps").read_text())
    with Path("/proc/self/pagemap").open("rb", buffering=0) as table:
        for mapping in mappings:
            start, end, offset = (int(field, 16) for field in mapping)
            first = max(start, start - offset + section.begin)
            last = min(end, start - offset + section.end)
            if first < last:
                entries = os.pread(table.fileno(), (last - first) // page * 8, first // page * 8)
                pages += sum(byte >> 7 for byte in entries[7::8])  # the top bit says "present"
    return pages * page / 1e6


def convert(source: Path, settings: dict[str, object], bundle: Path) -> Figures:
    weights = in_a_process(shapes.write, source, settings).result / 1e9
    os.sync()
    done = run(EDGE, "convert", source, "-o", bundle)
    shutil.rmtree(source)
    sizes = {"Weights, billions": weights, "Bundle, GB": bundle.stat().st_size / 1e9}
    return sizes | {
        "Seconds": done.seconds,
        "Seconds a billion": done.seconds / weights,
        "Peak memory, MB": done.peak_mb,
    }


def generate(runtime: Callable[[str], object], bundle: Path) -> tuple[str, Figures]:
    cold, warm = (in_a_process(runtime, bundle) for _ in range(2))
    result = warm.result
    return result["text"], {
        "First run, s": cold.seconds,
        "Its peak memory, MB": cold.peak_mb,
        "Second run, s": warm.seconds,
        "Peak memory, MB": warm.peak_mb,
        "Per-layer table resident, MB": result["resident"],
    }


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    conversions = {}
    runs = {}
    for model, (settings, depths) in MODELS.items():
        with scratch_home() as folder:
            bundle = folder.resolve() / "model.litertlm"
            for depth in depths:
                conversions[f"{model}, {depth} layers"] = convert(folder / "source", settings(depth), bundle)
            for name, runtime in {"edge-lm": ours, "LiteRT-LM": litert_lm}.items():
                text, runs[f"{model} in {name}"] = generate(runtime, bundle)
                print(f"{model} in {name} says {text!r}")
    print_machine()
    print_table("Converting to int8", conversions)
    print_table(f"Loading, and a reply of {DECODED} tokens", runs)


if __name__ == "__main__":
    main()
