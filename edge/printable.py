"""Text from a bundle, a checkpoint, a file's name or a model, made safe for a terminal to show."""

import re

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but the tab and the line feed


def printable(text: str) -> str:
    r"""Spell out each control character, as in `\x1b`, so that none can drive the terminal."""
    text = text.replace("\r\n", "\n")
    return _CONTROL_CHARACTER.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def printable_line(text: str) -> str:
    """Like `printable`, and also without line breaks, which would let the text pass for a line of our own."""
    return printable(" ".join(text.splitlines()))
