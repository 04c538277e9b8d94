"""Parses the text of tool calls into names and arguments. Each character is scanned a fixed number of times."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from edge.templates.markup import CallFormat
from edge.text import python_calls, xml_calls

_DEEPEST = 64
_STRING = r'"[^"\\]*(?:\\.[^"\\]*)*(?:"|\\?\Z)'  # one that is never closed takes the rest, or scans would repeat
_SEPARATORS = re.compile(r"[\s;,]*")
_SPACE = re.compile(r"\s*")
# The start of a call in Mistral's form `name[ARGS]{...}`, and in Gemma's form `call:name{...}`.
_NAMED = re.compile(r"\s*([^\s\[{]+)\s*(?:\[CALL_ID\][^\[{]*)?(?:\[ARGS\]\s*)?(?=\{)")
_LABELLED = re.compile(r"\s*call:([^\s{]+)\s*(?=\{)")
# `strict=False` admits a raw line break in a string, as models write them. The hook refuses two values for one key.
_JSON = json.JSONDecoder(strict=False, object_pairs_hook=python_calls.merge_pairs)


class ParsedCall(NamedTuple):
    """A call as the model wrote it. If it cannot be read, `error` says why, and its name and arguments are empty."""

    name: str
    arguments: dict[str, Any]
    raw: str
    error: str | None = None
    is_untyped: bool = False  # each value is still the text that was written, whatever its type


class CallBlock(NamedTuple):
    """The text from one opening marker on, which holds one call or several."""

    raw: str  # with its markers
    body: str  # without them
    closed: bool = False  # whether a closing marker ended it
    following: str = ""  # the text between it and the next block


def read_calls(text: str, form: CallFormat) -> Iterator[ParsedCall | str]:
    """The calls in `text`, which begins with the format's opening marker, and the texts between and after them."""
    for block in split_blocks(text, form):
        calls, rest = parse_block(block, form)
        yield from calls
        yield rest
        yield block.following


def read_bare(text: str, form: CallFormat) -> Iterator[ParsedCall | str]:
    """Read a reply that begins with a brace. It holds calls if it has their keys, and else is an answer in JSON."""
    calls, rest = parse_block(CallBlock(text, text), form) if has_keys_of_call(text) else ([], text)
    yield from calls
    yield rest


def has_keys_of_call(text: str) -> bool:
    plain = re.sub(r"\\u00([67][0-9A-Fa-f])", lambda letter: chr(int(letter[1], 16)), text)
    return bool(re.search(r'"name"\s*:', plain) and re.search(r'"(parameters|arguments)"\s*:', plain))


def split_blocks(text: str, form: CallFormat) -> Iterator[CallBlock]:
    """Cut a text that begins with the format's opening marker. A marker within a value cuts nothing."""
    markers = "|".join(re.escape(marker) for marker in (form.start, form.end) if marker)
    values = xml_calls.ARGUMENT if form.syntax == "xml" else string_pattern(form)
    scanner = re.compile(f"{values}|(?P<marker>{markers})", re.DOTALL)
    start = 0
    while start < len(text):
        opened = start + len(form.start)
        marker = next((match for match in scanner.finditer(text, opened) if match["marker"]), None)
        end = marker.start() if marker else len(text)
        closed = marker is not None and marker[0] == form.end
        after = end + len(form.end) if closed else end
        found = text.find(form.start, after)
        next_start = found if found >= 0 else len(text)
        yield CallBlock(text[start:after], text[opened:end], closed, text[after:next_start])
        start = next_start


def string_pattern(form: CallFormat) -> str:
    """A pattern for a string in the format's notation. One that is never closed takes the rest."""
    return python_calls.STRING if form.syntax == "python" else f"{_quoted_pattern(form)}|{_STRING}"


def parse_block(block: CallBlock, form: CallFormat) -> tuple[list[ParsedCall], str]:
    """The block's calls, and the text that is left.

    A mistake spoils the call that had last begun, and all that follows in the block. The calls before that one stand,
    so a stream can hand each over as soon as the next begins.
    """
    entries: list[Any] = []
    calls = []
    is_untyped = form.syntax == "xml" and xml_calls.begins_with_call(block.body)
    rest, problem = "", None
    try:
        rest = _read_entries(block.body, form, entries)
        if rest.strip() and (block.closed or rest.lstrip()[0] in "]}"):
            raise ValueError("other text follows the call")
        if not entries:
            raise ValueError("it names no tool")
    except (RecursionError, ValueError) as error:
        problem = _why_unreadable(error)
        del entries[-1:]
    try:
        for entry in entries:
            _check_writable(entry, _DEEPEST - 1)
            calls.append(ParsedCall(*_name_and_arguments(entry), block.raw, is_untyped=is_untyped))
    except (RecursionError, ValueError) as error:
        problem = _why_unreadable(error)
    if problem:
        return [*calls, ParsedCall("", {}, block.raw, problem)], ""
    return calls, rest


def _why_unreadable(error: Exception) -> str:
    cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
    return f"the call cannot be read: {cause}"


def _read_entries(body: str, form: CallFormat, entries: list[Any]) -> str:
    """Add each call to `entries` as it begins, as an object with a name and arguments. Returns the text that is left.

    Any format may fall back on JSON.
    """
    if form.syntax == "python" and python_calls.begins_with_call(body):
        return python_calls.read_calls(body, entries)
    if form.syntax == "xml" and xml_calls.begins_with_call(body):
        return xml_calls.read_calls(body, entries)
    if form.quote and (match := _LABELLED.match(body)):
        entries.append({"name": match[1], "arguments": _JSON.decode(_to_json(body[match.end() :], form))})
        return ""
    if form.inner and (match := _NAMED.match(body)):
        arguments, end = _JSON.raw_decode(body, match.end())
        entries.append({"name": match[1], "arguments": arguments})
        return body[end:]
    end = 0
    start = _skip(_SEPARATORS, body, 0)
    while body.startswith(("{", "["), start):
        read = _read_json_list if body[start] == "[" else _read_json_entry
        end = read(body, start, entries)
        start = _skip(_SEPARATORS, body, end)
    return body[end:] if start < len(body) else ""


def _read_json_list(body: str, start: int, entries: list[Any]) -> int:
    """Read the list of calls that opens at `start`, and return where it ends."""
    position = _skip(_SPACE, body, start + 1)
    has_more = not body.startswith("]", position)
    while has_more:
        end = _read_json_entry(body, position, entries)
        position = _skip(_SPACE, body, end)
        has_more = body.startswith(",", position)
        if has_more:
            position = _skip(_SPACE, body, position + 1)
    if not body.startswith("]", position):
        raise ValueError(f"',' or ']' should come at character {position}")
    return position + 1


def _read_json_entry(body: str, start: int, entries: list[Any]) -> int:
    """Read the call that opens at `start`, and return where it ends."""
    if not body.startswith("{", start):
        raise ValueError(f"a call should come at character {start}")
    entries.append({})
    entries[-1], end = _JSON.raw_decode(body, start)
    return end


def _skip(pattern: re.Pattern[str], body: str, start: int) -> int:
    match = pattern.match(body, start)
    return match.end() if match else start


def _quoted_pattern(form: CallFormat) -> str:
    """A pattern for a string between the format's own quotes. If it has none, the pattern never matches."""
    quote = re.escape(form.quote)
    return rf"{quote}(?P<text>.*?)(?:{quote}|\Z)" if quote else "(?P<text>(?!))"


def _to_json(text: str, form: CallFormat) -> str:
    """Translate Gemma's notation, which has bare keys, and strings that stand unescaped between two tokens."""

    def respell(match: re.Match[str]) -> str:
        if match["text"] is not None:
            return json.dumps(match["text"])
        if match["key"] is not None:
            return json.dumps(match["key"].strip())
        return "null" if match[0] == "None" else match[0]

    key = r'(?<=[{,])\s*(?P<key>[^\s{}\[\],:"<][^{}\[\],:"<]*)(?=:)'
    return re.sub(f"{_quoted_pattern(form)}|{_STRING}|{key}|None", respell, text, flags=re.DOTALL)


def _name_and_arguments(entry: Any) -> tuple[str, dict[str, Any]]:
    if isinstance(entry, dict) and isinstance(entry.get("function"), dict):
        entry = entry["function"]
    name = entry.get("name") if isinstance(entry, dict) else None
    if not isinstance(name, str) or not name:
        raise ValueError("it names no tool")
    key = next((key for key in ("arguments", "parameters") if key in entry), None)
    if key is None and entry.keys() - {"name", "id", "type"}:
        raise ValueError('its values are not under "arguments"')
    return name, arguments_of(entry.get(key))


def arguments_of(value: Any) -> dict[str, Any]:
    """A call's arguments, from an object or from the JSON text of one. Raises ValueError for anything else."""
    if isinstance(value, str):
        value = json.loads(value, strict=False) if value.strip() else None
    if not isinstance(value, dict | None):
        raise ValueError("its arguments are not an object")
    _check_writable(value, _DEEPEST)
    return value or {}


def value_of(text: str) -> Any:
    """The value that a text spells in JSON or in Python. Raises ValueError if it spells none."""
    try:
        try:
            value = _JSON.decode(text)
        except json.JSONDecodeError:
            value = python_calls.read_value(text)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    _check_writable(value, _DEEPEST - 1)
    return value


def _check_writable(value: Any, depth: int) -> None:
    """Refuse what Python's reader lets through, but could not be written to a prompt or as JSON again."""
    if depth == 0:
        raise ValueError("it is nested too deeply")
    if isinstance(value, str):
        value.encode()  # raises for a lone surrogate
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{value} is not a number of JSON's")
    elif isinstance(value, dict | list):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        for item in items:
            _check_writable(item, depth - 1)
