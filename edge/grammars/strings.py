r"""Terminals, in Lark, for a string in each of its spellings: in JSON, `/` is also `\/`, `\u002f` and `\u002F`."""

import functools
import re
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from edge.grammars.patterns import ANY_CHARACTER, compile_pattern

CodePointRange = tuple[int, int]  # includes both ends

_CHARACTERS = ((0, 0xD7FF), (0xE000, sys.maxunicode))
_NOTHING = r"[^\s\S]"
_ASCII = "".join(map(chr, range(128)))
_ASCII_SET = re.compile(r"\[[^^\\]+\]|\\\W")  # in ASCII, a set like this has only ASCII characters
_ONE_ESCAPE = ((0, 0xD7FF), (0xE000, 0xFFFF))
_TWO_ESCAPES = ((0x10000, sys.maxunicode),)


class Quoting(NamedTuple):
    r"""A way to write strings. Any character may also be one or two `\u` escapes."""

    quote: str
    unescaped: tuple[CodePointRange, ...]  # the characters that may stand as they are
    short_escapes: tuple[tuple[str, str], ...]  # each is a character, and a pattern for what follows its backslash


_COMMON_ESCAPES = (('"', '"'), ("\\", r"\\"), ("\b", "b"), ("\f", "f"), ("\n", "n"), ("\r", "r"), ("\t", "t"))
_PAST_BACKSLASH = ((0x5D, 0xD7FF), (0xE000, sys.maxunicode))
JSON = Quoting('"', ((0x20, 0x21), (0x23, 0x5B), *_PAST_BACKSLASH), (*_COMMON_ESCAPES, ("/", r"\/")))
PYTHON = tuple(
    Quoting(
        quote,
        ((0x09, 0x0A), (0x20, ord(quote) - 1), (ord(quote) + 1, 0x5B), *_PAST_BACKSLASH),  # templates keep line breaks
        (*_COMMON_ESCAPES, ("'", "'")),
    )
    for quote in "\"'"
)


def exactly(text: str, quoting: Quoting = JSON) -> str:
    """The terminal for the string whose value is `text`."""
    content = "".join(_character(character, quoting) for character in text)
    return f"/{quoting.quote}{content}{quoting.quote}/"


def of_length(least: int = 0, most: int | None = None, quoting: Quoting = JSON) -> str:
    """The terminal for the strings of `least` to `most` characters."""
    content = f"{_any_character(quoting)}{{{least},{'' if most is None else most}}}"
    return f"/{quoting.quote}{content}{quoting.quote}/"


def escaped(pattern: str, quoting: Quoting = JSON) -> str:
    """A regular expression for the spellings of the characters that `pattern` matches."""
    return _one_of(_ranges(pattern), quoting)


def verbatim(pattern: str) -> str:
    """A regular expression for the characters that `pattern` matches, each as itself."""
    return _class_of(_intersect(_ranges(pattern), _CHARACTERS)) or _NOTHING


def _character(character: str, quoting: Quoting) -> str:
    code = ord(character)
    return _ascii_characters(quoting)[code] if character.isascii() else _one_of([(code, code)], quoting)


@functools.cache
def _ascii_characters(quoting: Quoting) -> list[str]:
    return [_one_of([(code, code)], quoting) for code in range(len(_ASCII))]


@functools.cache
def _any_character(quoting: Quoting) -> str:
    return _one_of([(0, sys.maxunicode)], quoting)


@functools.cache
def _all_characters() -> str:
    return np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


def _ranges(pattern: str) -> tuple[CodePointRange, ...]:
    """The characters that match `pattern`, which stands for one character."""
    if len(pattern) == 1 and pattern != ".":
        return ((ord(pattern), ord(pattern)),)
    if pattern == ANY_CHARACTER:
        return ((0, sys.maxunicode),)
    is_ascii = pattern.isascii() and _ASCII_SET.fullmatch(pattern) and "[:" not in pattern
    runs = compile_pattern(f"{pattern}+").finditer(_ASCII if is_ascii else _all_characters())
    return tuple((run.start(), run.end() - 1) for run in runs)


def _class_of(ranges: Sequence[CodePointRange]) -> str:
    return "[" + "".join(rf"\x{{{first:x}}}-\x{{{last:x}}}" for first, last in ranges) + "]" if ranges else ""


def _one_of(ranges: Sequence[CodePointRange], quoting: Quoting) -> str:
    r"""A pattern for any character in the ranges: as itself, as a short escape, or as one or two `\u` escapes."""
    spellings = []
    if unescaped := _intersect(ranges, quoting.unescaped):
        spellings.append(_class_of(unescaped))
    for character, letter in quoting.short_escapes:
        if any(first <= ord(character) <= last for first, last in ranges):
            spellings.append(rf"\\{letter}")
    escapes = [_hex_range(first, last) for first, last in _intersect(ranges, _ONE_ESCAPE)]
    for first, last in _intersect(ranges, _TWO_ESCAPES):
        for (high, low), (last_high, last_low) in _split_range(first - 0x10000, last - 0x10000, 0x400):
            high_surrogates = _hex_range(0xD800 + high, 0xD800 + last_high)
            low_surrogates = _hex_range(0xDC00 + low, 0xDC00 + last_low)
            escapes.append(rf"{high_surrogates}\\u{low_surrogates}")
    if escapes:
        spellings.append(rf"\\u(?:{'|'.join(escapes)})")
    return f"(?:{'|'.join(spellings)})" if spellings else _NOTHING


def _intersect(ranges: Sequence[CodePointRange], limits: Sequence[CodePointRange]) -> list[CodePointRange]:
    overlaps = [(max(first, low), min(last, high)) for first, last in ranges for low, high in limits]
    return [(first, last) for first, last in overlaps if first <= last]


def _split_range(first: int, last: int, base: int) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """Cuts a range of two-digit numbers into ranges in which each digit varies freely between its two ends."""
    while first <= last:
        if first % base or last - first < base:
            end = min(last, first - first % base + base - 1)
        else:
            end = last - (last + 1) % base
        yield divmod(first, base), divmod(end, base)
        first = end + 1


def _hex_range(first: int, last: int, digits: int = 4) -> str:
    """A pattern for the hexadecimal numbers of a range, in upper or lower case."""
    if digits == 0:
        return ""
    options = []
    for (head, rest), (last_head, last_rest) in _split_range(first, last, 16 ** (digits - 1)):
        heads = "".join(f"{digit:x}{digit:X}" if digit > 9 else str(digit) for digit in range(head, last_head + 1))
        first_digit = f"[{heads}]" if len(heads) > 1 else heads
        options.append(first_digit + _hex_range(rest, last_rest, digits - 1))
    return f"(?:{'|'.join(options)})" if len(options) > 1 else options[0]
