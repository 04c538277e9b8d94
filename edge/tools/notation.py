"""The ways in which a call's arguments are written, as rules for a schema."""

import json
import re
from collections.abc import Sequence

from edge.grammars import strings
from edge.grammars.combinations import values_of
from edge.grammars.plain import PlainSchema
from edge.grammars.schema_tree import Schema, schema_of_constant
from edge.grammars.schemas import COLON, COMMA, SPACE, ObjectSyntax, SchemaRules, StringSpec
from edge.text import python_calls, xml_calls

_ANY = "/(?s:.*)/"
_ANY_OBJECT = PlainSchema({"type": "object"}).root
_ANY_TEXT = StringSpec(patterns=[], but=[])
_NULL = '"null" | "None"'
_TRUE = '"true" | "True"'
_FALSE = '"false" | "False"'
_BARE_KEY = r'[^\s{}\[\],:"<](?:[^{}\[\],:"<]*[^\s{}\[\],:"<])?'


def literal(text: str) -> str:
    """`text` as a string in Lark."""
    return json.dumps(text, ensure_ascii=False)


class JsonArguments(SchemaRules):
    r"""The rules for arguments in JSON.

    With no schema, a string may hold a line break, which is read, or a wrong escape, which is reported. To forbid the
    `\d` of a regular expression would turn it into an escape that means something else.
    """

    def _quoted(self, text: StringSpec, quoting: strings.Quoting = strings.JSON) -> str:
        if self._plain.root == _ANY_OBJECT:
            return rf"/{quoting.quote}(?:[^{quoting.quote}\\]|\\(?s:.))*{quoting.quote}/"
        return super()._quoted(text, quoting)

    def _arguments(self, layout: ObjectSyntax) -> str:
        """The name of the rule for the whole schema, if only its outermost object has this layout."""
        root = self._plain.root
        cases = []
        for case in self._cases([root]):
            constants = self._constants(case, [root])
            cases += [case] if constants is None else [[schema_of_constant(each)] for each in constants]
        choices = [choice for case in cases if (choice := self._object(case, layout))]
        if not choices:
            raise ValueError("no value fits it")
        return self._define(" | ".join(choices))


class GemmaArguments(JsonArguments):
    """The rules for Gemma's notation: JSON, but a key may be bare, and a string unescaped between two markers.

    `term` is the marker `quote` in Lark's notation.
    """

    null = _NULL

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


class PythonArguments(JsonArguments):
    """The rules for `(key=value, ...)`, with Python's literals. Templates write a mapping with JSON's constants."""

    null = _NULL
    true = _TRUE
    false = _FALSE

    def rule(self) -> str:
        opening, comma, closing = map(self._terminal, (rf"/\({SPACE}/", COMMA, rf"/{SPACE}\)/"))
        return self._arguments(ObjectSyntax(opening, comma, closing, self._keyword, self._value))

    def string(self, text: StringSpec) -> str:
        return self._terminal(" | ".join(f"({self._quoted(text, quoting)})" for quoting in strings.PYTHON))

    def _keyword(self, text: StringSpec) -> str:
        equals = f"/{SPACE}={SPACE}/"
        if text.among is not None and not re.fullmatch(python_calls.NAME, text.among[0]):
            return f"{self.string(text)} {self._terminal(equals)}"
        return self._terminal(f"(({self._unescaped(text)}) & /{python_calls.NAME}/) {equals}")


class XmlArguments(JsonArguments):
    """The rules for `<parameter=key>` tags, up to the function's end. A string is unescaped, and other values are JSON.

    Templates write Python's constants. The lexer never backs up, so a value that a string could begin like is one
    terminal together with its closing tag.
    """

    null = _NULL
    true = _TRUE
    false = _FALSE

    def rule(self) -> str:
        closing = self._terminal(f"/{SPACE}/ {literal(xml_calls.FUNCTION_END)}")
        return self._arguments(ObjectSyntax("", "", closing, self._tag, self._parameter))

    def _tag(self, text: StringSpec) -> str:
        if text.among is not None and not re.fullmatch(xml_calls.NAME, text.among[0]):
            raise ValueError(f"the name {text.among[0]!r} cannot stand in a tag")
        name = f"(({self._unescaped(text)}) & /{xml_calls.NAME}/)"
        return self._terminal(rf'/{SPACE}/ {literal(xml_calls.PARAMETER)} {name} ">\n"')

    def _parameter(self, schemas: Sequence[Schema]) -> str | None:
        """A value with its closing tag."""
        end = literal(xml_calls.PARAMETER_END)
        loose_end = rf"/\n?/ {end}"
        choices = []
        for case in self._cases([*schemas, {"type": ["string"]}]):
            constants = self._constants(case, schemas)
            text = self._string_spec(case) if constants is None else StringSpec(among=constants)
            if text and constants != []:
                content = f"(({self._unescaped(text)}) & ~({_ANY} {end} {_ANY}))"
                # The parser drops a line break before the tag, so a string with conditions must have one there.
                choices.append(self._terminal(f"{content} {end}" if text == _ANY_TEXT else rf'{content} "\n" {end}'))
        for case in self._cases([*schemas, {"type": ["null", "boolean", "number"]}]):
            for choice in filter(None, self._choices(case, schemas)):
                if values_of(case, "multipleOf"):  # llguidance's own rule, which no terminal can hold
                    choices.append(f"({choice}) {self._terminal(loose_end)}")
                else:
                    choices.append(self._terminal(f"({choice}) {loose_end}"))
        if container := self._value([*schemas, {"type": ["array", "object"]}]):
            choices.append(f"{container} {self._terminal(loose_end)}")
        return self._define(" | ".join(dict.fromkeys(choices))) if choices else None
