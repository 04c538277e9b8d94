"""The generation options as command-line flags."""

import dataclasses
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any

import click

from edge.cli.common import read_text
from edge.decoding.options import SPEECH_OPTIONS, Options
from edge.errors import UsageError
from edge.storage.files import expand_home


def _parse_biases(_context: click.Context, _flag: click.Parameter, pairs: tuple[str, ...]) -> dict[int, float] | None:
    biases = {}
    try:
        for pair in pairs:
            token, bias = pair.split("=")
            biases[int(token)] = float(bias)
    except ValueError as error:
        raise click.BadParameter("write each as ID=BIAS, as in 42=-5.") from error
    return biases or None


def _read_file(_context: click.Context, flag: click.Parameter, path: str | None) -> str | None:
    if path is None:
        return None
    try:
        with expand_home(path).open("rb") as file:
            return read_text(file, path)
    except OSError as error:
        raise UsageError(f"cannot read {path!r:.200} ({error.strerror}): give {flag.opts[0]} a file's path") from error


def _click_arguments(kind: Any) -> dict[str, Any]:
    """The arguments of `click.option` for a generation option of this type."""
    container = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if kind in (bool, bool | None):
        return {"is_flag": True, "default": None}
    if container is Mapping:
        return {"multiple": True, "metavar": "ID=BIAS", "callback": _parse_biases}
    if container is tuple:
        return {"multiple": True, "type": arguments[0], "callback": lambda _context, _flag, values: values or None}
    return {"type": arguments[0] if arguments else kind}


def speech_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Add only the flags that speech takes."""
    return generation_flags(command, SPEECH_OPTIONS)


def generation_flags(command: Callable[..., None], only: Collection[str] = ()) -> Callable[..., None]:
    """Add a flag for each generation option, or for those in `only`.

    A flag that is not given arrives as None, which leaves the bundle's value in force.
    """
    for option in reversed(dataclasses.fields(Options)):
        if only and option.name not in only:
            continue
        name = option.name.replace("_", "-")
        flag = f"--{name}/--no-{name}" if option.type == bool | None else f"--{name}"
        arguments = _click_arguments(option.type)
        if option.metadata["file"]:
            arguments |= {"metavar": "FILE", "callback": _read_file}
        add_flag = click.option(flag, help=option.metadata["help"], **arguments)
        command = add_flag(command)
    return command
