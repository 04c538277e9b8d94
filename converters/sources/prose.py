"""Reads a user's text file."""

import os

from edge.errors import UsageError
from edge.storage.files import user_path
from edge.storage.texts import decode_text


def read_prose(option: str, file: str | os.PathLike[str]) -> str:
    """Read UTF-8 or UTF-16 text, with or without a byte-order mark. `option` is the flag that named the file."""
    try:
        text = decode_text(user_path(option, file).read_bytes(), file, UsageError)
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from error
    if "\0" in text:
        raise UsageError(f"{file} is not UTF-8 or UTF-16 text: save it as UTF-8")
    if not text.strip():
        raise UsageError(f"{file} is empty: give a file with some text, or leave out --{option}")
    return text
