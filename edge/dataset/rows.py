"""Splits a JSONL or CSV file into rows, each of which knows its line."""

import contextlib
import csv
import io
import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edge.dataset import columns
from edge.errors import EdgeError, UsageError
from edge.storage.files import user_path
from edge.storage.texts import decode_text

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
SUFFIXES = (*_JSON_SUFFIXES, *_TABLE_SUFFIXES)

_MOST_BYTES = 256 << 20
_MOST_COLUMNS = 1000
_DELIMITERS = ",;\t|"
_LATEST_HEADER = 10  # a spreadsheet may have a title above its header


@dataclass(frozen=True)
class Row:
    """The `fields` of one JSON object, or the cells of one row of a table. `line` is where it begins, from 1."""

    file: Path
    line: int
    fields: dict[str, Any]


@contextlib.contextmanager
def at_line(file: Path, line: int) -> Iterator[None]:
    """Blame this line for an error inside the block."""
    try:
        yield
    except EdgeError as error:
        raise UsageError(f"{file}, line {line}: {error}") from error
    except RecursionError:
        raise UsageError(f"{file}, line {line}: the row is nested too deeply: flatten it") from None


def read_rows(argument: str, file: str | os.PathLike[str]) -> list[Row]:
    """Read every row that is not blank. `argument` is the name under which the caller got the file."""
    path = user_path(argument, file)
    text = _read_text(path)
    suffix = path.suffix.lower()
    is_json = suffix in _JSON_SUFFIXES or (suffix not in _TABLE_SUFFIXES and text.lstrip().startswith(("{", "[")))
    lines = io.StringIO(text, newline=None).readlines()  # `splitlines` would also break at U+2028 within a text
    rows = list(_json_rows(path, lines) if is_json else _table_rows(path, lines))
    if not rows:
        raise UsageError(f"{path} has no examples: give a file with one in each row")
    return rows


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path} ({error.strerror}): give a JSONL or CSV file") from error
    if len(data) > _MOST_BYTES:
        raise UsageError(f"{path} has more than the limit of {_MOST_BYTES >> 20} MiB: give a sample of its rows")
    if data.startswith((b"PK\x03\x04", b"PAR1", b"\x1f\x8b")):
        raise UsageError(f"{path} is a workbook, a Parquet file or an archive: export it as JSONL or CSV")
    return decode_text(data, path, UsageError)


def _json_rows(path: Path, lines: list[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            with at_line(path, number):
                fields = _json_object(line)
            yield Row(path, number, fields)


def _json_object(line: str) -> dict[str, Any]:
    text = line.removeprefix("\ufeff").rstrip()  # files that were joined keep their byte-order marks
    if text.lstrip().startswith("["):
        raise UsageError("this is a JSON list: write one object on each line, as `jq -c '.[]'` does")
    try:
        value = json.loads(text)
    except ValueError as error:
        place = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise UsageError(f"this is not JSON ({place}): write one whole object on each line") from error
    if not isinstance(value, dict):
        raise UsageError('this is not a JSON object: write a row as {"prompt": "...", "completion": "..."}')
    # A table that is saved as JSON has null for each column that a row lacks.
    return {key: item for key, item in value.items() if item is not None}


def _table_rows(path: Path, lines: list[str]) -> list[Row]:
    if not any(line.strip() for line in lines):
        return []
    header_index, delimiter, names = _find_header(path, lines)
    first_line = header_index + 2
    reader = csv.reader(lines[header_index + 1 :], delimiter=delimiter, strict=True, skipinitialspace=True)
    rows: list[Row] = []
    earlier_limit = csv.field_size_limit(_MOST_BYTES)  # a cell may hold a picture
    try:
        while True:
            number = first_line + reader.line_num
            with at_line(path, number):
                cells = _next_cells(reader)
                if cells is None:
                    return rows
                if any(cell.strip() for cell in cells):
                    rows.append(Row(path, number, _named_cells(names, cells, delimiter)))
    finally:
        csv.field_size_limit(earlier_limit)


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's index, its delimiter and its names. The delimiter is the one that gives it known names."""
    for (index, line), delimiter in itertools.product(enumerate(lines[:_LATEST_HEADER]), _DELIMITERS):
        with contextlib.suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip().lower() for cell in cells]
            while names and not names[-1]:  # a spreadsheet may add empty cells
                names.pop()
            if not columns.are_known(names):
                continue
            if len(names) > _MOST_COLUMNS:
                raise UsageError(f"{path} has more than the limit of {_MOST_COLUMNS:,} columns: remove the spare ones")
            if repeated := [name for name in names if name and names.count(name) > 1]:
                raise UsageError(f"{path}, line {index + 1}: two columns are named {repeated[0]}: rename one")
            return index, delimiter, names
    index, line = next((index, line.strip()) for index, line in enumerate(lines) if line.strip())
    cure = "begin the file with a header that names the columns prompt and completion"
    raise UsageError(f"{path}, line {index + 1}: {line[:80]!r} names no prompt and answer: {cure}")


def _next_cells(reader: Iterator[list[str]]) -> list[str] | None:
    try:
        return next(reader, None)
    except csv.Error as error:
        cure = 'close each quoted cell, and write a quote within one as ""'
        raise UsageError(f"this is not CSV ({error}): {cure}") from error


def _named_cells(names: list[str], cells: list[str], delimiter: str) -> dict[str, str]:
    """A spreadsheet leaves out empty cells at a row's end, or adds some."""
    width = len(names)
    if any(cell.strip() for cell in cells[width:]):
        cure = f"put quotes around each cell that holds {delimiter!r}"
        raise UsageError(f"the row has {len(cells)} cells, but the header names {width}: {cure}")
    return dict(itertools.zip_longest(names, cells[:width], fillvalue=""))
