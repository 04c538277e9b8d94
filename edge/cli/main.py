"""Finds the subcommand, and turns each kind of failure into one line and an exit status."""

import importlib
import io
import logging
import os
import signal
import sys
import warnings
from pathlib import Path
from typing import Any, NoReturn

import click

from edge.cli.output import guard_diagnostics, print_error
from edge.errors import EdgeError

_COMMANDS = ("run", "serve", "transcribe", "speak", "convert", "adapter", "check", "eval", "inspect", "bench", "cache")
_ERROR_STATUS = 2


class _LazyGroup(click.Group):
    """Imports a command's module only when it is needed, so each starts with the least delay."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> Any:
        return importlib.import_module(f"edge.cli.{cmd_name}").command if cmd_name in _COMMANDS else None


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="edge-lm", message="edge-lm %(version)s")
def _edge() -> None:
    """Convert language models to LiteRT bundles, and run them.

    MODEL is a .litertlm bundle, a checkpoint folder, a Hugging Face id or a GGUF file. All but a bundle are converted
    into the cache that EDGE_HOME names, and again when they change.
    """


def main() -> None:
    _prepare_output()
    _exit_on_signals()
    try:
        status = _edge.main(prog_name="edge", standalone_mode=False)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = _ERROR_STATUS
    except click.UsageError as error:
        command_path = error.ctx.command_path if error.ctx else "edge"
        _fail(f"{error.format_message()} See `{command_path} --help`.")
    except EdgeError as error:
        try:
            sys.stdout.flush()
        except OSError:  # a closed pipe must not hide the error, which may be that of a save
            _drop_output()
        _fail(str(error))
    except (click.Abort, KeyboardInterrupt):
        status = 128 + signal.SIGINT
    except BrokenPipeError:
        _drop_output()
        status = 1
    except OSError as error:
        _drop_output()
        action = f"use {error.filename}" if error.filename else "write the output"
        _fail(f"cannot {action}: {error.strerror or error}")
    sys.exit(status)


def _drop_output() -> None:
    """Discard what could not be written. Python would try again as it exits, and report the failure twice."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _fail(message: str) -> NoReturn:
    print_error(f"edge: {message}", color=None)
    sys.exit(_ERROR_STATUS)


def _prepare_output() -> None:
    """Set up the standard streams, logging and warnings."""
    if sys.stderr is None:  # or click would show progress on standard output
        sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    if sys.stdout is None:
        _fail(f"standard output is closed: send it to {os.devnull} instead")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A reply may hold characters that the system's encoding lacks, and a file or a pipe must not lose them.
        keeps_encoding = sys.stdout.isatty() or os.environ.get("PYTHONIOENCODING")
        sys.stdout.reconfigure(encoding=None if keeps_encoding else "utf-8", errors="replace")
    guard_diagnostics()
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("edge: %(message)s"))
    logging.getLogger("edge").addHandler(handler)
    warnings.filterwarnings("ignore", "ai-edge-litert support for Python", FutureWarning)


def _exit_on_signals() -> None:
    """Turn SIGTERM and SIGHUP into an ordinary exit, so that a half-written file is removed.

    Windows has no SIGHUP, and nohup asks for it to be ignored.
    """
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
