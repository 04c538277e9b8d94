"""The ways in which a call's arguments are written, as rules for a schema."""

import json
import re

from edge.grammars.compiler import regex_term
from edge.grammars.patterns import RegexPart, split_pattern
from edge.grammars.schema_tree import JsonSchema
from edge.grammars.schemas import COLON, SchemaRules, StringSpec

_ANY = "/(?s:.*)/"
_BARE_KEY = r'[^\s{}\[\],:"<](?:[^{}\[\],:"<]*[^\s{}\[\],:"<])?'


def literal(text: str) -> str:
    """`text` as a string in Lark."""
    return json.dumps(text, ensure_ascii=False)


class JsonArguments(SchemaRules):
    r"""The rules for arguments in JSON.

    With no schema, a string may hold a line break, which is read, or a wrong escape, which is reported. To forbid the
    `\d` of a regular expression would turn it into an escape that means something else.
    """

    def __init__(self, schema: JsonSchema, prefix: str) -> None:
        super().__init__(schema, prefix, lenient=True)

    def _json_string(self, text: StringSpec) -> str:
        if self._root == {"type": "object"}:
            return r'/"(?:[^"\\]|\\(?s:.))*"/'
        return super()._json_string(text)


class GemmaArguments(JsonArguments):
    """The rules for Gemma's notation: JSON, but a key may be bare, and a string unescaped between two markers.

    `term` is the marker `quote` in Lark's notation.
    """

    null = '"null" | "None"'

    def __init__(self, schema: JsonSchema, prefix: str, quote: str, term: str) -> None:
        super().__init__(schema, prefix)
        self._quote = quote
        self._term = term

    def string(self, text: StringSpec) -> str:
        content = f"({_unescaped(text)}) & ~({_ANY} {literal(self._quote)} {_ANY})"
        if self._term == literal(self._quote):  # the lexer never backs up, so a marker of text is part of the string
            marked = self._terminal(f"{self._term} ({content}) {self._term}")
        else:
            marked = f"{self._term} {self._terminal(content)} {self._term}"
        return self._define(f"{marked} | {super().string(text)}")

    def key(self, text: StringSpec) -> str:
        if text.among is not None and not re.fullmatch(_BARE_KEY, text.among[0]):
            return super().key(text)
        bare = self._terminal(f"(({_unescaped(text)}) & /{_BARE_KEY}/) {COLON}")
        return self._define(f"{bare} | {super().key(text)}")


def _unescaped(text: StringSpec) -> str:
    """The Lark for the texts that meet the conditions, with neither quotes nor escapes."""
    if text.among is not None:
        return " | ".join(map(literal, text.among))
    terms = [f"/(?s:.{{{text.least},{'' if text.most is None else text.most}}})/"]
    terms += [f"({_containing(pattern)})" for pattern in text.patterns]
    terms += [f"~({_unescaped(other)})" for other in text.but]
    return " & ".join(terms)


def _containing(pattern: str) -> str:
    """The texts in which the pattern is found. An anchor within a group is left to the check of the arguments."""
    options: list[list[RegexPart]] = [[]]
    flags = ""
    depth = 0
    for part in split_pattern(pattern):
        if part.kind == "open":
            depth += 1
        elif part.kind == "close":
            depth -= 1
        if part.kind == "bar" and depth == 0:
            options.append([])
        elif part.kind == "flags" and options == [[]]:
            flags += part.text
        else:
            options[-1].append(part)
    terms = []
    for option in options:
        before = "" if option and option[0].kind == "start" else _ANY
        after = "" if option and option[-1].kind == "end" else _ANY
        inner = "".join(part.text for part in option if part.kind not in ("start", "end"))
        terms.append(f"{before} {regex_term(flags + inner)} {after}")
    return " | ".join(terms)
