"""A `pattern` as a terminal in Lark, for the texts in which it is found.

llguidance has no anchors and no look-ahead, but it can intersect terminals. So a pattern is built from its end: each
part is given the terminal for all of the text that follows it, and a look-ahead or a `$` narrows that terminal.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from edge.grammars.patterns import ANY_CHARACTER, RegexPart, compile_pattern, split_pattern

_EMPTY = '""'
_MOST_PARTS = 20_000  # groups with anchors are written out several times


class _Node(NamedTuple):
    """A part of a pattern."""

    kind: str  # "set", "start", "end", "group", "repeat", "ahead" or "not_ahead"
    text: str = ""  # of a set
    options: tuple[tuple["_Node", ...], ...] = ()  # the alternatives within it, each a sequence
    least: int = 1
    most: int | None = 1


_Sequence = tuple[_Node, ...]


def check_search(pattern: str) -> None:
    """Raise ValueError if the pattern is wrong, or if no grammar can hold it."""
    compile_pattern(pattern)
    Search(lambda characters: "x", lambda body: "X").terminal(pattern)


class Search:
    """Builds terminals for patterns.

    `spell` turns a pattern for one character into a regular expression for its spellings. `define` names a terminal.

    A method returns None where no text matches. Its `at_start` tells whether the part is at the start of the text,
    and is None if that depends on the text.
    """

    def __init__(self, spell: Callable[[str], str], define: Callable[[str], str]) -> None:
        self._spell = spell
        self._define = define
        self._anything = f"/{spell(ANY_CHARACTER)}*/"
        self._parts = 0

    def terminal(self, pattern: str) -> str:
        """The name of the terminal for the texts in which a well-formed pattern is found."""
        self._parts = 0
        try:
            options = _parse(iter(split_pattern(pattern)), "")
            first = self._options(options, self._anything, at_start=True)
            later = self._options(options, self._anything, at_start=False)
        except ValueError as error:
            raise ValueError(f"the pattern {pattern[:100]!r} has {error}") from error
        found = self._either([first, later and f"/{self._spell(ANY_CHARACTER)}+/ {later}"])
        return found or self._define(r"/[^\s\S]/")

    def _either(self, terms: list[str | None]) -> str | None:
        body = " | ".join(filter(None, terms))
        return self._define(body) if body else None

    def _options(self, options: tuple[_Sequence, ...], rest: str, at_start: bool | None) -> str | None:
        return self._either([self._sequence(option, rest, at_start) for option in options])

    def _sequence(self, nodes: _Sequence, rest: str, at_start: bool | None) -> str | None:
        placed = []
        for node in nodes:
            if node.kind == "start" and at_start is False:
                return None
            placed.append((node, at_start))
            if _must_consume(node):
                at_start = False
            elif at_start and node.kind in ("group", "repeat"):
                at_start = None
        text = ""  # a regular expression for the nodes that come before `rest`
        for node, node_at_start in reversed(placed):
            if _is_regular(node):
                text = self._regular(node) + text
                continue
            narrowed = self._irregular(node, self._joined(text, rest), node_at_start)
            if narrowed is None:
                return None
            text, rest = "", narrowed
        return self._joined(text, rest)

    def _joined(self, text: str, rest: str) -> str:
        if not text:
            return rest
        return self._define(f"/{text}/" if rest == _EMPTY else f"/{text}/ {rest}")

    def _regular(self, node: _Node) -> str:
        """The regular expression for a node that has no anchor and no look-ahead."""
        if node.kind == "set":
            return self._spell(node.text)
        options = "|".join("".join(map(self._regular, option)) for option in node.options)
        return f"(?:{options}){_counts(node.least, node.most)}"

    def _irregular(self, node: _Node, rest: str, at_start: bool | None) -> str | None:
        self._parts += 1
        if self._parts > _MOST_PARTS:
            raise ValueError("too many anchors within repeats")
        if node.kind == "start":
            if at_start is None:
                raise ValueError("a ^ after a part that may be empty")
            return rest
        if node.kind == "end":
            return _EMPTY if rest in (self._anything, _EMPTY) else self._define(f"{_EMPTY} & {rest}")
        if node.kind == "group":
            return self._options(node.options, rest, at_start)
        if node.kind == "repeat":
            return self._options(_written_out(node), rest, at_start)
        ahead = self._options(node.options, self._anything, at_start)
        if node.kind == "ahead":
            return ahead and self._define(f"{rest} & {ahead}")
        return self._define(f"{rest} & ~{ahead}") if ahead else rest


def _parse(parts: Iterator[RegexPart], flags: str) -> tuple[_Sequence, ...]:
    """The alternatives of a pattern or a group. It takes the parts up to the group's end."""
    options: list[list[_Node]] = [[]]
    previous = ""
    for kind, text in parts:
        nodes = options[-1]
        if kind == "close":
            break
        if kind == "special":
            raise ValueError("a look-behind, a word boundary, a back-reference or a flag other than i and s")
        if kind == "bar":
            options.append([])
        elif kind == "flags":
            flags += text
        elif kind == "open":
            own = f"{text[:-1]})" if text.endswith(":") and text != "(?:" else ""
            nodes.append(_Node("group", options=_parse(parts, flags + own)))
        elif kind in ("ahead", "not_ahead"):
            nodes.append(_Node(kind, options=_parse(parts, flags)))
        elif kind != "repeat":
            nodes.append(_Node(kind, flags + text))
        elif previous != "repeat" and nodes:
            nodes.append(_repeated(nodes.pop(), text))
        elif text != "?":  # a lazy repeat finds the same texts
            raise ValueError("a possessive repeat")
        previous = kind
    return tuple(map(tuple, options))


def _repeated(node: _Node, text: str) -> _Node:
    counts = {"*": "0,", "+": "1,", "?": "0,1"}.get(text, text[1:-1]).split(",")
    most = int(counts[-1]) if counts[-1] else None
    return _Node("repeat", options=((node,),), least=int(counts[0]), most=most)


def _counts(least: int, most: int | None) -> str:
    return "" if least == most == 1 else f"{{{least},{'' if most is None else most}}}"


def _written_out(repeat: _Node) -> tuple[_Sequence, ...]:
    """A repeat as alternatives: no round, one round, or a first and a last round with others between them.

    An anchor cannot match in a round between two others.
    """
    ((node,),) = repeat.options
    options: list[_Sequence] = []
    if repeat.least == 0:
        options.append(())
    if repeat.least <= 1 and repeat.most != 0:
        options.append((node,))
    if repeat.most is None or repeat.most >= 2:
        if repeat.least >= 2 and not _must_consume(node):
            raise ValueError("an anchor in a counted repeat that may be empty")
        least = max(repeat.least - 2, 0)
        most = None if repeat.most is None else repeat.most - 2
        between = _Node("repeat", options=((_without_anchors(node),),), least=least, most=most)
        options.append((node, between, node))
    return tuple(options)


def _without_anchors(node: _Node) -> _Node:
    """The node with a set that matches nothing in the place of each anchor."""
    if node.kind in ("ahead", "not_ahead"):
        raise ValueError("a look-ahead within a repeat")
    if node.kind in ("start", "end"):
        return _Node("set", r"[^\s\S]")
    return node._replace(options=tuple(tuple(map(_without_anchors, option)) for option in node.options))


def _is_regular(node: _Node) -> bool:
    inner = (part for option in node.options for part in option)
    return node.kind in ("set", "group", "repeat") and all(map(_is_regular, inner))


def _must_consume(node: _Node) -> bool:
    """Whether each match of the node has at least one character."""
    if node.kind not in ("group", "repeat"):
        return node.kind == "set"
    return node.least > 0 and all(any(map(_must_consume, option)) for option in node.options)
