"""Flags and displays that several commands share."""

import contextlib
import functools
import json
import logging
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import click

from edge.backends import choice
from edge.cli.output import echo
from edge.errors import UsageError
from edge.printable import printable_line
from edge.resolve import Progress, resolve_model
from edge.storage.texts import decoded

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
    """Flags for the arguments of `Engine`, which the command gets together as `setup`."""
    options = {name: option for name, option in _ENGINE_OPTIONS.items() if name not in without}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gathered(**given: Any) -> None:
            setup = {name: given.pop(name) for name in options}
            if setup.get("draft_model") is not None:
                setup["draft_model"] = bundle_path(setup["draft_model"])
            command(setup=setup, **given)

        return functools.reduce(lambda inner, option: option(inner), reversed(options.values()), gathered)

    return decorate


def text_in(file: BinaryIO, name: str) -> str:
    if len(data := file.read(_LONGEST_TEXT + 1)) > _LONGEST_TEXT:
        raise UsageError(f"{name} has more than the limit of {_LONGEST_TEXT >> 20} MiB: give a shorter text")
    return decoded(data, name, UsageError)


def piped_text(flag: str) -> str:
    """In place of that flag, and without the last line break, which editors and shells add."""
    if sys.stdin is None or sys.stdin.isatty():
        raise UsageError(f"standard input is {'a terminal' if sys.stdin else 'closed'}: give the {flag} with --{flag}")
    try:
        text = text_in(sys.stdin.buffer, "the piped input")
    except OSError as error:
        raise UsageError(f"cannot read standard input ({error.strerror}): give the {flag} with --{flag}") from error
    if not text.strip():
        raise UsageError(f"the piped input is empty: give a {flag} there, or with --{flag}")
    return text.removesuffix("\n")


def print_json(value: Any) -> None:
    echo(json.dumps(value))


def size_text(count: float) -> str:
    unit, scale = next((unit for unit in (("GB", 1e9), ("MB", 1e6)) if count >= unit[1]), ("kB", 1e3))
    return f"{count / scale:,.1f} {unit}"


def print_table(rows: list[list[str]]) -> None:
    rows = [[printable_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


@contextlib.contextmanager
def conversion_progress(source: str) -> Iterator[Progress]:
    """A bar at a terminal and a line elsewhere, on standard error, from the first report on."""
    with contextlib.ExitStack() as stack:
        bars: list[Any] = []

        def report(done: int, total: int) -> None:
            if not bars:
                label = printable_line(f"Converting {source}")
                bar = click.progressbar(length=total, label=label, file=sys.stderr)
                bars.append(stack.enter_context(bar))
            bars[0].update(done - bars[0].pos)

        yield report


def bundle_path(model: str, lora: str | None = None) -> Path:
    with conversion_progress(model) as progress:
        return resolve_model(model, progress, lora)
