"""Time and memory for each kind of input, at a usual size and at ten times that. Run this on an idle machine.

Each figure is from a new process, whose model has already run once. Memory is what the job adds at its peak, on Linux.
Processor time counts the job's threads and child processes, and means something on a busy machine too.
"""

import argparse
import base64
import functools
import io
import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import growth_inputs
import numpy as np
import PIL.Image
import psutil
from harness import (
    ROOT,
    SENTENCE,
    SMOLLM2,
    THREADS,
    Figures,
    in_a_process,
    medians,
    print_machine,
    print_table,
    scratch_home,
)
from server import serving

import converters
import edge
from edge.chat.call_stream import CallStream
from edge.server import markdown as markdown_parser
from edge.templates.markup import CALL_FORMATS
from edge.text.reply_parser import ReplyParser
from edge.tools.toolbox import Toolbox

Job = Callable[[], object]

SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct"
HEARING = "openai/whisper-tiny"
STORED = ROOT / "tests/fixtures/format-1"
SCALES = (1, 10)
SECTION = (
    f"## Boats\n\n{SENTENCE}*So* `it` is.\n\n- one\n- **two**\n\n| a | b |\n|---|---|\n| 1 | 2 |\n\n```\ncode\n```\n\n"
)


def warm(model: str | Path) -> edge.Engine:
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
    warm(STORED / "int8-eagle.litertlm")
    return lambda: edge.Engine(folder / f"{scale}.litertlm", threads=THREADS).tokenize("a")


def conversion(source: Path, smaller: Path) -> Job:
    output = source.with_name("converted.litertlm")
    converters.convert(smaller, output, context=256)  # imports all that is needed
    return lambda: converters.convert(source, output, context=256)


def gguf(folder: Path, scale: int) -> Job:
    return conversion(folder / f"{scale}.gguf", folder / "1.gguf")


def gptq(folder: Path, scale: int) -> Job:
    return conversion(folder / f"gptq-{scale}", folder / "gptq-1")


def adapter(folder: Path, scale: int) -> Job:
    def convert(size: int) -> Path:
        return converters.convert_adapter(
            folder / f"base-{size}.litertlm", folder / f"peft-{size}", folder / "a.tflite"
        )

    convert(1)
    return lambda: convert(scale)


def examples(folder: Path, scale: int) -> Job:
    rows = [{"prompt": f"{index}. {SENTENCE}", "completion": "Yes"} for index in range(50 * scale)]
    data = folder / "examples.jsonl"
    data.write_text("\n".join(map(json.dumps, rows)))
    return lambda: edge.evaluate(folder / "chat.litertlm", data, threads=THREADS, max_tokens=4)


def batch(folder: Path, scale: int) -> Job:
    engine = warm(folder / "chat.litertlm")
    engine.batch_send(["Hi", "So"], max_tokens=2)
    prompts = [f"{index}. {SENTENCE}" for index in range(50 * scale)]
    return lambda: engine.batch_send(prompts, max_tokens=8)


def sets(folder: Path, scale: int) -> Job:
    engine = warm(folder / "chat.litertlm")
    item = {"type": "integer", "minimum": 0, "maximum": 999}

    def generate(count: int) -> object:
        numbers = {"type": "array", "items": item, "uniqueItems": True, "minItems": count, "maxItems": count}
        return json.loads(engine.session().generate("a", json_schema=numbers, max_tokens=4000).text)

    generate(2)
    return lambda: generate(20 * scale)


def call(_: Path, scale: int) -> Job:
    """With no model, whose time would hide the parser's. Four characters stand for a token."""
    form = next(form for form in CALL_FORMATS if "qwen3" in form.kinds)
    toolbox = Toolbox([{"name": "save", "parameters": {"type": "object"}}], rounds=0)
    toolbox.check_schemas()
    arguments = {"lines": [SENTENCE] * (57 * scale)}
    text = form.start + json.dumps({"name": "save", "arguments": arguments}) + form.end

    def stream() -> None:
        parser = ReplyParser(None, form)
        calls = CallStream(toolbox)
        for start in range(0, len(text), 4):
            parser.push(text[start : start + 4])
            if so_far := parser.calls_so_far():
                calls.update(so_far)
        parser.push("", last=True)
        calls.finish_round(parser.calls)

    return stream


def markdown(_: Path, scale: int) -> Job:
    markdown_parser.parse(SECTION)
    return lambda: markdown_parser.parse(SECTION * (5000 * scale // len(SECTION)))


def measured(job: Job, process: psutil.Process) -> Figures:
    def status(key: str) -> float:
        report = Path(f"/proc/{process.pid}/status").read_text()
        kibibytes = int(re.search(rf"{key}:\s+(\d+)", report)[1])
        return kibibytes * 1024 / 1e6

    def processor_s() -> float:
        times = process.cpu_times()
        return times.user + times.system + times.children_user + times.children_system

    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Linux starts the peak afresh
    before = status("VmRSS")
    processor_before = processor_s()
    started = time.perf_counter()
    job()
    return {
        "ms": 1000 * (time.perf_counter() - started),
        "processor ms": round(1000 * (processor_s() - processor_before)),
        "MB": status("VmHWM") - before,
    }


def in_the_library(name: str, folder: str, scale: int) -> Figures:
    return measured(globals()[name](Path(folder), scale), psutil.Process())


def request(_: Path, scale: int) -> Figures:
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
        return measured(send(round((750_000 * scale) ** 0.5)), process)


def responses(folder: Path, scale: int) -> Figures:
    """Each turn renders the whole chat again, so the turns are measured at the end of a chain, and not all together."""
    with serving(str(folder / "chat.litertlm")) as (process, client):
        previous = None

        def take_turns(count: int) -> None:
            nonlocal previous
            for _ in range(count):
                fields = {"input": "Who is there?", "max_output_tokens": 2, "previous_response_id": previous}
                previous = client.responses.create(model="", **fields).id

        take_turns(20 * scale)
        return measured(lambda: take_turns(5), process)


TITLES = {
    picture: "A JPEG of 12 megapixels",
    clip: "A minute's clip",
    prompt: "A prompt of 400 tokens",
    schema: "A schema of 4 objects, one in another",
    tokenizer: "A tokenizer of 26,000 tokens",
    request: "A request of 3 MB",
    gguf: "A GGUF file of 3 layers, converted",
    gptq: "A GPTQ checkpoint of 3 layers, converted",
    adapter: "An adapter of 3 layers, written for LiteRT-LM",
    examples: "50 examples, evaluated",
    batch: "A batch of 50 prompts",
    responses: "A chain of 20 responses, and five more turns",
    call: "A streamed tool call of 4,000 characters",
    markdown: "Markdown of 5,000 characters",
    sets: "A set of 20 numbers, generated",
}


def measure(row: Callable[..., Any], folder: Path, scale: int) -> Figures:
    if row in (request, responses):  # the server is the new process
        return row(folder, scale)
    return in_a_process(in_the_library, row.__name__, folder, scale).result


def main() -> None:
    by_name = {row.__name__: row for row in TITLES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", nargs="+", choices=by_name, default=list(by_name), help="by default, all")
    given = parser.parse_args()
    table = {}
    print_machine()
    with scratch_home() as folder:
        in_a_process(growth_inputs.write, given.rows, folder, SCALES)
        for row in map(by_name.get, given.rows):
            sizes = {f"{scale}x": functools.partial(measure, row, folder, scale) for scale in SCALES}
            found = medians(sizes, given.rounds)
            table[TITLES[row]] = {f"{size}, {unit}": found[size][unit] for unit in found["1x"] for size in found}
    print_table("Input", table)


if __name__ == "__main__":
    main()
