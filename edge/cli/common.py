"""Flags and displays that several commands share."""

import contextlib
import functools
import json
import logging
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from edge.backends import choice
from edge.cli.output import echo
from edge.errors import UsageError
from edge.printable import printable_line
from edge.resolve import Progress, resolve_model
from edge.storage.texts import decode_text

if TYPE_CHECKING:
    from edge.bundle.litert_lm import LiteRtLmSupport

Command = Callable[..., None]

_LONGEST_TEXT = 64 << 20


def _show_logs(_context: click.Context, _flag: click.Parameter, wanted: bool) -> None:
    if wanted:
        logging.getLogger("edge").setLevel(logging.DEBUG)


model_argument = click.argument("model")
json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
verbose_flag = click.option(
    "--verbose", is_flag=True, expose_value=False, callback=_show_logs, help="Show LiteRT's log lines."
)
threads_option = click.option(
    "--threads",
    "--cpu-thread-count",
    type=int,
    help="CPU threads. By default one for each core up to 4, or half the cores up to 8 if that is more.",
)
_BACKEND = click.Choice(choice.KINDS)
_ENGINE_OPTIONS = {
    "runtime": click.option(
        "--runtime",
        type=click.Choice(choice.RUNTIMES),
        default="edge",
        show_default=True,
        help="litert-lm is Google's engine, which phones run.",
    ),
    "backend": click.option("--backend", type=_BACKEND, default="cpu", show_default=True, help="Runs the decoder."),
    "vision_backend": click.option("--vision-backend", type=_BACKEND, help="Runs the vision encoder."),
    "audio_backend": click.option("--audio-backend", type=_BACKEND, help="Runs the audio encoder."),
    "activation_data_type": click.option(
        "--activation-data-type", type=click.Choice(choice.ACTIVATIONS), help="The precision on a GPU."
    ),
    "threads": threads_option,
    "context": click.option("--context", "--max-num-tokens", type=int, help="A token limit below the bundle's."),
    "prefill_chunk_size": click.option("--prefill-chunk-size", type=int, help="Most tokens in one call of a graph."),
    "cache_increment": click.option("--cache-increment", type=int, help="Grow the KV cache by this many tokens."),
    "draft_model": click.option("--draft-model", metavar="MODEL", help="A smaller model to speculate with."),
}


def engine_options(*, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Add flags for the arguments of `Engine`. The command gets them in one dict, `engine_args`."""
    options = {name: option for name, option in _ENGINE_OPTIONS.items() if name not in without}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_engine_args(**given: Any) -> None:
            engine_args = {name: given.pop(name) for name in options}
            if engine_args.get("draft_model") is not None:
                engine_args["draft_model"] = bundle_path(engine_args["draft_model"])
            command(engine_args=engine_args, **given)

        decorated: Command = with_engine_args
        for option in reversed(options.values()):
            decorated = option(decorated)
        return decorated

    return decorate


def read_text(file: BinaryIO, name: str) -> str:
    data = file.read(_LONGEST_TEXT + 1)
    if len(data) > _LONGEST_TEXT:
        raise UsageError(f"{name} has more than the limit of {_LONGEST_TEXT >> 20} MiB: give a shorter text")
    return decode_text(data, name, UsageError)


def piped_text(flag: str) -> str:
    """Read standard input in place of `--flag`, without the last line break, which editors and shells add."""
    if sys.stdin is None or sys.stdin.isatty():
        state = "a terminal" if sys.stdin else "closed"
        raise UsageError(f"standard input is {state}: give the {flag} with --{flag}")
    try:
        text = read_text(sys.stdin.buffer, "the piped input")
    except OSError as error:
        raise UsageError(f"cannot read standard input ({error.strerror}): give the {flag} with --{flag}") from error
    if not text.strip():
        raise UsageError(f"the piped input is empty: give a {flag} there, or with --{flag}")
    return text.removesuffix("\n")


def print_json(value: Any) -> None:
    echo(json.dumps(value))


def size_text(count: float) -> str:
    """A number of bytes in kB, MB or GB."""
    if count >= 1e9:
        return f"{count / 1e9:,.1f} GB"
    if count >= 1e6:
        return f"{count / 1e6:,.1f} MB"
    return f"{count / 1e3:,.1f} kB"


def print_table(rows: list[list[str]]) -> None:
    rows = [[printable_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        echo("  ".join(padded).rstrip())


def print_litert_lm_support(support: "LiteRtLmSupport") -> None:
    if not support.runs:
        echo(f"It is not for LiteRT-LM, as {support.problem}.")
        return
    settings = ", ".join(f"{name} ({value})" for name, value in support.settings.items())
    lines = [f"It runs in LiteRT-LM, on these backends: {', '.join(support.backends)}."]
    lines.append(f"An app must pass: {settings}." if settings else "An app needs no settings for it.")
    if support.lost_options:
        lines.append(f"LiteRT-LM has no counterpart of the model's own {', '.join(support.lost_options)}.")
    for line in [*lines, *support.notes]:
        echo(line)


@contextlib.contextmanager
def conversion_progress(source: str) -> Iterator[Progress]:
    """Yield a callback that shows progress on standard error: a bar at a terminal, and a line elsewhere.

    Nothing is shown before its first call, so a model that needs no conversion prints nothing.
    """
    with contextlib.ExitStack() as stack:
        bar: Any = None

        def report(done: int, total: int) -> None:
            nonlocal bar
            if bar is None:
                label = printable_line(f"Converting {source}")
                bar = stack.enter_context(click.progressbar(length=total, label=label, file=sys.stderr))
            bar.update(done - bar.pos)
            if done == total:
                stack.close()  # ends the bar's line, as a warning may follow

        yield report


def bundle_path(model: str, lora: str | None = None) -> Path:
    """The bundle for a MODEL argument. A checkpoint is converted first if need be, with its progress shown."""
    with conversion_progress(model) as progress:
        return resolve_model(model, progress, lora)
