"""`edge convert` turns a checkpoint into a bundle."""

import time
from pathlib import Path
from typing import Any

import click

from edge.bundle.container import Bundle
from edge.bundle.litert_lm import litert_lm_support
from edge.bundle.metadata import read_metadata
from edge.cli.common import conversion_progress, print_litert_lm_support, size_text, verbose_flag
from edge.cli.output import echo
from edge.errors import UsageError
from edge.evaluation.inspection import inspect
from edge.resolve import convert


@click.command("convert")
@click.argument("source")
@click.option("-o", "--output", required=True, metavar="OUT.litertlm", help="The bundle to write.")
@click.option("--revision", metavar="REV", help="The branch, tag or commit of a Hub id.")
@click.option("--system", metavar="TEXT", help="The system message of every chat that has none, in every runtime.")
@click.option("--max-memory", metavar="SIZE", help="Choose the quantization and context that fit in this, such as 3GB.")
@click.option(
    "--quantize",
    type=click.Choice(["int8", "int4", "int4-fast", "none"]),
    help="By default int8, or int4 to keep a source's 4-bit blocks.",
)
@click.option(
    "--calibration", metavar="FILE", help="Text or examples to calibrate int4 on. By default the model writes its own."
)
@click.option("--no-calibration", is_flag=True, help="Make int4 in seconds, and less true to the model.")
@click.option("--context", type=int, help="Most tokens in a chat. By default 4096, or the model's limit if less.")
@click.option("--image-tokens", type=int, help="Most tokens for a picture, in every runtime. Fewer is faster.")
@click.option("--lora", metavar="DIR", help="A PEFT adapter, as a folder or a Hub id, to merge into the weights.")
@click.option("--lora-rank", type=int, help="Add inputs for adapters of up to this rank, to switch at run time.")
@click.option("--drafter", metavar="DIR", help="A Gemma 4 assistant or an EAGLE head, as a folder or a Hub id.")
@click.option("--separate-embedder", is_flag=True, help="Look tokens up in a graph of their own.")
@click.option("--external-weights", is_flag=True, help="Keep each graph's weights in a section of their own.")
@click.option("--dynamic", is_flag=True, help="Let LiteRT-LM's cache grow with the chat. Only a CPU runs the bundle.")
@click.option(
    "--kv-cache-type",
    type=click.Choice(["fp32", "int8"]),
    default="fp32",
    help="int8 makes the cache about a quarter of the size. Only a CPU runs the bundle.",
)
@click.option(
    "--sliding-cache",
    type=click.Choice(["auto", "ring", "full"]),
    default="auto",
    help="What LiteRT-LM keeps for sliding layers. A ring saves memory, but cannot be rewound far.",
)
@click.option(
    "--activation-data-type",
    type=click.Choice(["fp32", "fp16"]),
    default="fp32",
    help="The decoder's precision on a GPU. fp16 is faster, but some models outgrow it.",
)
@click.option("--edge-only", is_flag=True, help="Convert a model that LiteRT-LM would run wrongly, for edge-lm alone.")
@click.option(
    "--ignore-setting",
    "ignore_settings",
    multiple=True,
    metavar="KEY",
    help="Convert without a setting that is refused.",
)
@verbose_flag
def command(
    source: str, output: str, quantize: str | None, calibration: str | None, no_calibration: bool, **options: Any
) -> None:
    """Convert a model to a bundle.

    SOURCE is a checkpoint folder, a Hugging Face id or a GGUF file.
    """
    if no_calibration and calibration is not None:
        raise UsageError("--calibration and --no-calibration contradict each other: give one of them")
    if calibration is None:
        options["calibration"] = not no_calibration
    else:
        options["calibration"] = calibration
    if quantize is not None:
        options["quantize"] = quantize
    started = time.perf_counter()
    with conversion_progress(source) as progress:
        path = convert(source, output, progress=progress, **options)
    echo(f"Wrote {path} ({size_text(path.stat().st_size)}) in {time.perf_counter() - started:.1f} s")
    if options["max_memory"] is not None:
        _show_choice(path)
    bundle = Bundle(path)
    print_litert_lm_support(litert_lm_support(bundle, read_metadata(bundle)))


def _show_choice(path: Path) -> None:
    info = inspect(path)
    peak = info.memory.peak
    in_litert_lm = f" and {size_text(peak.litert_lm)} in LiteRT-LM" if peak.litert_lm else ""
    echo(f"Chose --quantize {info.quantization} and --context {info.context}.")
    echo(f"At a full context it takes about {size_text(peak.edge_lm)} in edge-lm{in_litert_lm}.")
