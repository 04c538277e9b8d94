"""Time and memory for each kind of input, at a usual size and at ten times that. Run this on an idle machine.

Each figure is from a new process, whose model has already run once. Memory is what the job adds at its peak, on Linux.
"""

import argparse
import base64
import functools
import io
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import shapes
import soundfile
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
from server import serving

import edge

Job = Callable[[], object]

SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct"
HEARING = "openai/whisper-tiny"
STORED = ROOT / "tests/fixtures/format-1"
TINY = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "tie_word_embeddings": True}


def warm(model: str) -> edge.Engine:
    engine = edge.Engine(model, threads=THREADS, max_tokens=1)
    engine.warm_up()
    return engine


def picture(folder: Path, scale: int) -> Job:
    engine = warm(SEEING)
    engine.conversation().send([edge.Image(ROOT / "assets/house.jpg", token_budget=64), "What?"])
    return lambda: engine.conversation().send([edge.Image(folder / f"{scale}.jpg", token_budget=64), "What?"])


def clip(folder: Path, scale: int) -> Job:
    return functools.partial(warm(HEARING).transcribe, folder / f"{scale}.flac")


def prompt(_: Path, scale: int) -> Job:
    return functools.partial(warm(SMOLLM2).conversation().send, "the ferry leaves at seven " * (80 * scale - 6))


def schema(_: Path, scale: int) -> Job:
    engine = warm(SMOLLM2)
    engine.session().generate("a", regex="a")  # indexes the vocabulary
    value: dict[str, Any] = {"type": "string"}
    for level in range(4 * scale):
        fields = {f"field{level}_{index}": {"type": "integer"} for index in range(9)}
        value = {"type": "object", "properties": {"inner": value, **fields}, "required": ["inner"]}
    return lambda: engine.session().generate("a", json_schema=value)


def tokenizer(folder: Path, scale: int) -> Job:
    warm(str(STORED / "int8-eagle.litertlm"))
    return lambda: edge.Engine(folder / f"{scale}.litertlm", threads=THREADS).tokenize("a")


def measured(job: Job, process: object = "self") -> Figures:
    def status(key: str) -> float:
        report = Path(f"/proc/{process}/status").read_text()
        kibibytes = int(re.search(rf"{key}:\s+(\d+)", report)[1])
        return kibibytes * 1024 / 1e6

    Path(f"/proc/{process}/clear_refs").write_text("5")  # Linux starts the peak afresh
    before = status("VmRSS")
    started = time.perf_counter()
    job()
    return {"ms": 1000 * (time.perf_counter() - started), "MB": status("VmHWM") - before}


def in_the_library(name: str, folder: str, scale: int) -> Figures:
    return measured(globals()[name](Path(folder), scale))


def request(scale: int) -> Figures:
    """A picture of noise, which does not compress, to a tiny model, whose encoder does not hide the request's cost."""
    with serving(str(STORED / "gemma4.litertlm")) as (process, client):

        def send(side: int) -> Job:
            noise = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
            file = io.BytesIO()
            PIL.Image.fromarray(noise).save(file, "PNG", compress_level=0)
            url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
            messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
            return lambda: client.chat.completions.create(model="", messages=messages, max_tokens=1)

        send(16)()
        return measured(send(round((750_000 * scale) ** 0.5)), process.pid)


def write_inputs(folder: Path, scale: int) -> None:
    size = round(4000 * scale**0.5), round(3000 * scale**0.5)
    PIL.Image.open(ROOT / "assets/house.jpg").resize(size).save(folder / f"{scale}.jpg")
    samples, rate = soundfile.read(ROOT / "tests/fixtures/speech/long.ogg")
    soundfile.write(folder / f"{scale}.flac", np.tile(samples[: 60 * rate], scale), rate)
    shapes.write(folder / str(scale), TINY | {"vocab_size": 26_000 * scale})
    run(EDGE, "convert", folder / str(scale), "-o", folder / f"{scale}.litertlm", "--context", 256)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    rows = {}
    print_machine()
    with scratch_home() as folder:
        for scale in (1, 10):
            write_inputs(folder, scale)

        def library(name: str) -> Callable[[int], Figures]:
            return lambda scale: in_a_process(in_the_library, name, folder, scale).result

        kinds = {
            "A JPEG of 12 megapixels": library("picture"),
            "A minute's clip": library("clip"),
            "A prompt of 400 tokens": library("prompt"),
            "A schema of 4 objects, one in another": library("schema"),
            "A tokenizer of 26,000 tokens": library("tokenizer"),
            "A request of 3 MB": request,
        }
        for title, measure in kinds.items():
            found = medians({f"{scale}x": functools.partial(measure, scale) for scale in (1, 10)}, rounds)
            rows[title] = {f"{size}, {unit}": found[size][unit] for unit in ("ms", "MB") for size in found}
    print_table("Input", rows)


if __name__ == "__main__":
    main()
