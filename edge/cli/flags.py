"""The generation options as command-line flags."""

import dataclasses
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any

import click

from edge.cli.common import text_in
from edge.decoding.options import SAMPLING, Options
from edge.errors import UsageError
from edge.storage.files import expanded


def _biases(_context: click.Context, _flag: click.Parameter, pairs: tuple[str, ...]) -> dict[int, float] | None:
    try:
        return {int(token): float(bias) for token, bias in (pair.split("=") for pair in pairs)} or None
    except ValueError as error:
        raise click.BadParameter("write each as ID=BIAS, as in 42=-5.") from error


def _file_text(_context: click.Context, flag: click.Parameter, path: str | None) -> str | None:
    if path is None:
        return None
    try:
        with expanded(path).open("rb") as file:
            return text_in(file, path)
    except OSError as error:
        raise UsageError(f"cannot read {path!r:.200} ({error.strerror}): give {flag.opts[0]} a file's path") from error


def _flag_settings(kind: Any) -> dict[str, Any]:
    container, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind in (bool, bool | None):
        return {"is_flag": True, "default": None}
    if container is Mapping:
        return {"multiple": True, "metavar": "ID=BIAS", "callback": _biases}
    if container is tuple:
        return {"multiple": True, "type": arguments[0], "callback": lambda _context, _flag, values: values or None}
    return {"type": arguments[0] if arguments else kind}


def sampling_flags(command: Callable[..., None]) -> Callable[..., None]:
    return generation_flags(command, SAMPLING)


def generation_flags(command: Callable[..., None], only: Collection[str] = ()) -> Callable[..., None]:
    """A flag that is not given arrives as None, which leaves the bundle's value in force."""
    for option in reversed([option for option in dataclasses.fields(Options) if not only or option.name in only]):
        name = option.name.replace("_", "-")
        flag = f"--{name}/--no-{name}" if option.type == bool | None else f"--{name}"
        from_file: dict[str, Any] = {"metavar": "FILE", "callback": _file_text} if option.metadata["file"] else {}
        command = click.option(flag, help=option.metadata["help"], **_flag_settings(option.type), **from_file)(command)
    return command
