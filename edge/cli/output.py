"""All text that the commands print goes through here, so that a stranger's words reach a terminal only as text."""

import contextlib
import logging
import sys
import traceback
import warnings
from typing import Any

import click

from edge.printable import printable, printable_line


def echo(line: str = "") -> None:
    """Print one line of a report on standard output."""
    click.echo(printable_line(line))


def print_result(text: str) -> None:
    """Print what a model wrote on standard output. A pipe or a file gets it untouched."""
    sys.stdout.write(printable(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def note(text: str = "", *, newline: bool = True) -> None:
    """Print a remark, dimmed, on standard error."""
    click.secho(printable(text), dim=True, err=True, nl=newline)


def print_error(line: str, *, color: str | None = "red") -> None:
    click.secho(printable_line(line), fg=color, err=True)


def guard_diagnostics() -> None:
    """Make log records, warnings and tracebacks printable, also those that a library prints by itself."""
    make_record = logging.getLogRecordFactory()
    format_warning = warnings.formatwarning

    def make_printable_record(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        with contextlib.suppress(TypeError, ValueError, KeyError):  # logging itself reports arguments that do not fit
            message = record.getMessage()
            if printable(message) != message:  # other records keep their arguments, which some formatters read
                record.msg = printable(message)
                record.args = ()
        if record.exc_info:
            record.exc_text = _traceback(*record.exc_info).rstrip("\n")
        return record

    logging.setLogRecordFactory(make_printable_record)
    warnings.formatwarning = lambda *arguments, **options: printable(format_warning(*arguments, **options))
    sys.excepthook = lambda *exception: sys.stderr.write(_traceback(*exception))


def _traceback(*exception: Any) -> str:
    return printable("".join(traceback.format_exception(*exception)))
