"""Parses a reply's Markdown into a tree of elements, which the chat page shows.

The tree is data and never HTML, so there is nothing to sanitise: raw HTML stays text, and a picture becomes a link.
"""

import re
import time
from collections.abc import Iterator, Sequence

import msgspec
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from edge.errors import UsageError

MOST_CHARACTERS = 100_000

_DEEPEST = 50  # levels of elements. The parser drops what lies below its own limit, which is 100.
_MOST_TOKENS = 50_000  # a table is filled up with empty cells, so a short text can make very many
_MOST_CPU_S = 1.0
_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_OPENING_FENCE = re.compile(r"( {0,16}(?:(?:[-*+]|\d{1,9}[.)]) {1,4})?)(`{3,}(?!`)(?=[^`]*$)|~{3,})")


class Element(msgspec.Struct, omit_defaults=True):
    tag: str
    children: "list[Element | str]" = msgspec.field(default_factory=list)
    line: int | None = None  # where a block of the top level begins in the text, from 0
    href: str | None = None  # of a link
    start: int | None = None  # of a numbered list
    align: str | None = None  # of a table's cell
    language: str | None = None  # of a code block


def check_length(text: str) -> None:
    if len(text) > MOST_CHARACTERS:
        raise UsageError(f"the text has more than {MOST_CHARACTERS:,} characters: show it as it is")


def parse(text: str) -> list[Element | str]:
    """The text's blocks. It is refused if it is too long or too intricate to parse quickly."""
    check_length(text)
    tokens = _PARSER.parse(_with_code_indented(text), {"deadline": time.thread_time() + _MOST_CPU_S})
    root = Element("")
    _add(tokens, [root])
    return root.children


def _with_code_indented(text: str) -> str:
    """Indent each block of code as far as its opening fence.

    Small models indent a fence within a list, but not its code. CommonMark would end the block there, and then take
    the code for prose and the prose after it for code.
    """
    result = []
    lines = iter(text.split("\n"))
    for line in lines:
        result.append(line)
        if opening := _OPENING_FENCE.match(line):
            result += _rest_of_block(lines, len(opening[1]), opening[2])
    return "\n".join(result)


def _rest_of_block(lines: Iterator[str], indent: int, fence: str) -> list[str]:
    """Take the code and its closing fence from `lines`, and indent them by at least `indent`."""
    code, closing = [], []
    for line in lines:
        marks = line.strip()
        if marks.startswith(fence) and not marks.strip(fence[0]) and _indent_of(line) < indent + 4:
            closing = [" " * indent + marks]
            break
        code.append(line)
    least = min((_indent_of(line) for line in code if line.strip()), default=indent)
    return [" " * (indent - least) + line for line in code] + closing


def _indent_of(line: str) -> int:
    spaced = line.expandtabs(4)
    return len(spaced) - len(spaced.lstrip(" "))


def _add(tokens: Sequence[Token], parents: list[Element]) -> None:
    """Add the tokens to the last of `parents`, the elements that are open."""
    for token in tokens:
        if token.hidden:  # the paragraphs of a tight list
            continue
        if token.nesting < 0:
            parents.pop()
        elif token.type == "inline":
            _add(token.children or [], parents)
        elif token.type in ("text", "text_special"):
            if token.content:
                parents[-1].children.append(token.content)
        else:
            _add_element(token, parents)


def _add_element(token: Token, parents: list[Element]) -> None:
    if len(parents) > _DEEPEST:
        raise _too_intricate()
    element = _element(token)
    if len(parents) == 1 and token.map:
        element.line = token.map[0]
    if element.href and any(parent.href for parent in parents):  # a picture within a link
        element = Element("span")
    parents[-1].children.append(element)
    if token.nesting > 0:
        parents.append(element)
    elif token.type == "image":
        _add(token.children or [], [*parents, element])
        element.children = element.children or [str(token.attrs["src"])]


def _element(token: Token) -> Element:
    if token.type in ("fence", "code_block"):
        language = next(iter(token.info.split()), None)
        return Element("pre", [token.content.removesuffix("\n")], language=language)
    if token.type == "code_inline":
        return Element("code", [token.content])
    if token.type in ("link_open", "image"):
        address = str(token.attrs["src" if token.type == "image" else "href"])
        return Element("a", href=address) if address else Element("span")
    if token.type == "ordered_list_open":
        return Element("ol", start=int(token.attrs.get("start", 1)))
    alignment = str(token.attrs.get("style", "")).removeprefix("text-align:")
    return Element(token.tag, align=alignment or None)


def _too_intricate() -> UsageError:
    return UsageError("the text's Markdown is too intricate: show it as it is")


def _check_effort(state: StateBlock | StateInline, *_: object) -> bool:
    """A rule that matches nothing. The parser tries it first at each step, so it can end a parse that runs away."""
    if len(state.tokens) > _MOST_TOKENS or time.thread_time() > state.env["deadline"]:
        raise _too_intricate()
    return False


class _Parser(MarkdownIt):
    """CommonMark with GitHub's tables and strikethrough, and with no HTML."""

    def __init__(self) -> None:
        super().__init__("js-default")
        # Definitions of links would be hidden text, and would make one block depend on another.
        self.disable("reference")
        self.block.ruler.before("table", "effort", _check_effort)
        self.inline.ruler.before("text", "effort", _check_effort)

    def validateLink(self, url: str) -> bool:
        """A link that is refused stays as it was written."""
        return bool(_LINK.match(url))


_PARSER = _Parser()
