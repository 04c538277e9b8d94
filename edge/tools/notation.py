"""The ways in which a call's arguments are written, as rules for a schema."""

import json
import re

from edge.grammars import strings
from edge.grammars.plain import PlainSchema
from edge.grammars.schemas import COLON, SchemaRules, StringSpec
from edge.grammars.searches import Search

_ANY = "/(?s:.*)/"
_ANY_OBJECT = PlainSchema({"type": "object"}).root
_BARE_KEY = r'[^\s{}\[\],:"<](?:[^{}\[\],:"<]*[^\s{}\[\],:"<])?'


def literal(text: str) -> str:
    """`text` as a string in Lark."""
    return json.dumps(text, ensure_ascii=False)


class JsonArguments(SchemaRules):
    r"""The rules for arguments in JSON.

    With no schema, a string may hold a line break, which is read, or a wrong escape, which is reported. To forbid the
    `\d` of a regular expression would turn it into an escape that means something else.
    """

    def _json_string(self, text: StringSpec) -> str:
        if self._plain.root == _ANY_OBJECT:
            return r'/"(?:[^"\\]|\\(?s:.))*"/'
        return super()._json_string(text)


class GemmaArguments(JsonArguments):
    """The rules for Gemma's notation: JSON, but a key may be bare, and a string unescaped between two markers.

    `term` is the marker `quote` in Lark's notation.
    """

    null = '"null" | "None"'

    def __init__(self, plain: PlainSchema, prefix: str, quote: str, term: str) -> None:
        super().__init__(plain, prefix)
        self._quote = quote
        self._term = term

    def string(self, text: StringSpec) -> str:
        content = f"({self._unescaped(text)}) & ~({_ANY} {literal(self._quote)} {_ANY})"
        if self._term == literal(self._quote):  # the lexer never backs up, so a marker of text is part of the string
            marked = self._terminal(f"{self._term} ({content}) {self._term}")
        else:
            marked = f"{self._term} {self._terminal(content)} {self._term}"
        return self._define(f"{marked} | {super().string(text)}")

    def key(self, text: StringSpec) -> str:
        if text.among is not None and not re.fullmatch(_BARE_KEY, text.among[0]):
            return super().key(text)
        bare = self._terminal(f"(({self._unescaped(text)}) & /{_BARE_KEY}/) {COLON}")
        return self._define(f"{bare} | {super().key(text)}")

    def _unescaped(self, text: StringSpec) -> str:
        """The Lark for the texts that meet the conditions, with neither quotes nor escapes."""
        if text.among is not None:
            return " | ".join(map(literal, text.among))
        search = Search(strings.verbatim, self._terminal)
        terms = [f"/(?s:.{{{text.least},{'' if text.most is None else text.most}}})/"]
        terms += [search.terminal(pattern) for pattern in text.patterns]
        terms += [f"~({self._unescaped(other)})" for other in text.but]
        return " & ".join(terms)
