"""Reads tool calls that are still being written.

There is no parser here. The text is given the ending that it lacks, and `tool_parser` reads it as it reads any other.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from edge.templates.markup import CallFormat
from edge.text import xml_calls
from edge.text.tool_parser import CallBlock, ParsedCall, has_keys_of_call, parse_block, split_blocks, string_pattern

# Stands where an unfinished string goes on. It is made of noncharacters, which need no escape in any notation.
UNFINISHED = "\ufdd0\ufdef"

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_UNFINISHED_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]?|u[0-9a-fA-F]{0,3}|U[0-9a-fA-F]{0,7}|[0-7]{0,2})\Z")
_XML_PART = re.compile(rf"{xml_calls.ARGUMENT}|{xml_calls.FUNCTION}{xml_calls.NAME}>", re.DOTALL)


class CallsSoFar(NamedTuple):
    """`finished` are the calls that no further text can change, and `current` is the one after them, if it has a name.

    Its arguments are those written so far. The last may be a list or an object that will grow, or a string that ends
    with `UNFINISHED`.
    """

    finished: list[ParsedCall]
    current: ParsedCall | None = None


def read_so_far(text: str, form: CallFormat) -> CallsSoFar:
    """Read the text of a reply from the opening of its first call on."""
    if text.startswith(form.start):
        *ended, last = split_blocks(text, form)
    elif has_keys_of_call(text):
        ended, last = [], CallBlock(text, text)
    else:
        return CallsSoFar([])
    finished = [call for block in ended for call in parse_block(block, form)[0]]
    if last.closed:
        return CallsSoFar(finished + parse_block(last, form)[0])

    is_xml = form.syntax == "xml" and xml_calls.begins_with_call(last.body)
    earlier: list[ParsedCall] = []
    for body in _xml_completions(last.body) if is_xml else _completions(last.body, form):
        *earlier, current = parse_block(CallBlock(last.raw, body), form)[0]
        if not current.error:
            return CallsSoFar(finished + earlier, current)
    return CallsSoFar(finished + earlier)


def _completions(body: str, form: CallFormat) -> Iterator[str]:
    """Whole texts that keep only what is certain of `body`, the longest first.

    The first closes a string that is open, which reads only if that is a value and no key. The second ends at the last
    bracket or comma, as a number or a word after that may yet grow.
    """
    marks = r"[{}\[\](),]" if form.syntax == "python" else r"[{}\[\],]"
    closers = []
    certain = 0
    quote = ""
    # With `UNFINISHED` at its end, the text ends in a string only if that is open.
    for match in re.finditer(f"{string_pattern(form)}|(?P<mark>{marks})", body + UNFINISHED, re.DOTALL):
        if mark := match["mark"]:
            certain = match.start() if mark == "," else match.end()
            if mark in _CLOSERS:
                closers.append(_CLOSERS[mark])
            elif mark != "," and closers:
                closers.pop()
        elif match.end() > len(body):
            quote = form.quote if form.quote and match[0].startswith(form.quote) else match[0][0]
    ending = "".join(reversed(closers))
    if quote == form.quote != "":
        yield _without_start_of(quote, body) + UNFINISHED + quote + ending
    elif quote and not _UNFINISHED_ESCAPE.search(body[-10:]):
        yield body + UNFINISHED + quote + ending
    yield body[:certain] + ending


def _xml_completions(body: str) -> Iterator[str]:
    """The same for tags: first with an open parameter closed, and then up to the last tag that is whole."""
    certain = 0
    for match in _XML_PART.finditer(body):
        if match[0].startswith(xml_calls.FUNCTION) or match[0].endswith(xml_calls.PARAMETER_END):
            certain = match.end()
        else:
            written = _without_start_of(xml_calls.PARAMETER_END, body).removesuffix("\n")
            yield written + UNFINISHED + xml_calls.PARAMETER_END + xml_calls.FUNCTION_END
    yield body[:certain] + xml_calls.FUNCTION_END


def _without_start_of(marker: str, text: str) -> str:
    """The text, less an ending that could grow into the marker."""
    starts = (marker[:size] for size in range(len(marker) - 1, 0, -1))
    return text.removesuffix(next((start for start in starts if text.endswith(start)), ""))
