"""A JSON schema as Lark rules that admit each valid value however it is spelled.

llguidance's own rules for a schema admit one order of keys, and one spelling of most strings and numbers. A model
that began another spelling would be led on to another value.
"""

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from edge.grammars import numbers, strings
from edge.grammars.combinations import (
    Case,
    Combinations,
    constants_of,
    identity,
    key_patterns,
    kinds_of,
    limits_of,
    required_keys,
    values_of,
)
from edge.grammars.compiler import grammar_error, json_rule, matches_nothing
from edge.grammars.counting import ValueCounter
from edge.grammars.objects import Member, any_order
from edge.grammars.plain import PlainSchema
from edge.grammars.schema_tree import Schema, kind_of, schema_of_constant, schemas_of_item, schemas_of_member
from edge.grammars.searches import Search

# A few spaces, or a new line and its indent. Given free white space, a model that dislikes its choices writes no more.
SPACE = r"(?:[ \t]{0,4}|[ \t]?(?:\r?\n){1,2}[ \t]{0,40})"
OPEN = rf"/\{{{SPACE}/"
CLOSE = rf"/{SPACE}\}}/"
OPEN_LIST = rf"/\[{SPACE}/"
CLOSE_LIST = rf"/{SPACE}\]/"
COMMA = f"/{SPACE},{SPACE}/"
COLON = f"/{SPACE}:{SPACE}/"

_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_MOST_RULES = 30_000  # each puts at most a few items into a row of the parser, which `LIMITS` has room for
_MOST_CASES = 1_000  # of one value
_MOST_KEY_CLASSES = 64  # sets of an object's `patternProperties` that one key can match


class StringSpec(NamedTuple):
    """The conditions on a string or a key."""

    among: Sequence[str] | None = None  # if set, it is one of these, and the other fields are ignored
    least: int = 0  # characters
    most: int | None = None
    patterns: Sequence[str] = ()  # each is found in it
    but: Sequence["StringSpec"] = ()  # it meets none of these


class ObjectSyntax(NamedTuple):
    """How an object is written, in Lark."""

    opening: str
    comma: str
    closing: str
    key: Callable[[StringSpec], str]  # with what parts it from its value
    value: Callable[[Sequence[Schema]], str | None]


class SchemaRules:
    """Builds the Lark rules for a plain schema. Call `rule`, and then find their definitions in `lines`.

    The rules' names begin with `prefix`. They let an array repeat an item: `edge.grammars.sets` sees to `uniqueItems`.
    A subclass may change how strings, keys and constants are written, and give an object another `ObjectSyntax`.

    Within the class, a value is described by a list of schemas, all of which it must fit. A method that builds Lark for
    a value returns None if no value fits.
    """

    null = '"null"'
    true = '"true"'
    false = '"false"'

    def __init__(self, plain: PlainSchema, prefix: str) -> None:
        self.lines: list[str] = []
        self._plain = plain
        self._prefix = prefix
        self._combinations = Combinations(plain)
        self._counter = ValueCounter(plain, self._strings_of)
        self._values: dict[str, str | None] = {}  # the rule for each list of schemas, by their identity
        self._terminals: dict[str, str] = {}  # the name of each terminal, by its body
        self._possible: dict[str, bool] = {}  # whether any string meets a `StringSpec`, by its JSON

    def rule(self) -> str:
        """The name of the rule for the whole schema. Raises ValueError if there can be none."""
        name = self._value([self._plain.root])
        if name is None:
            raise ValueError("no value fits it")
        return name

    def string(self, text: StringSpec) -> str:
        """The Lark for a string that meets the conditions."""
        return self._terminal(self._quoted(text))

    def key(self, text: StringSpec) -> str:
        """The Lark for an object's key, with its colon."""
        return f"{self.string(text)} {self._terminal(COLON)}"

    def _quoted(self, text: StringSpec, quoting: strings.Quoting = strings.JSON) -> str:
        if text.among is not None:
            return " | ".join(strings.exactly(each, quoting) for each in text.among)
        search = Search(functools.partial(self._plain.escaped, quoting=quoting), self._terminal)
        quote = f"/{quoting.quote}/"
        terms = [strings.of_length(text.least, text.most, quoting)]
        terms += [f"({quote} {search.terminal(pattern)} {quote})" for pattern in text.patterns]
        terms += [f"~({self._quoted(other, quoting)})" for other in text.but]
        return " & ".join(terms)

    def _unescaped(self, text: StringSpec) -> str:
        """The Lark for the texts that meet the conditions, with neither quotes nor escapes."""
        if text.among is not None:
            return " | ".join(json.dumps(each, ensure_ascii=False) for each in text.among)
        search = Search(self._plain.verbatim, self._terminal)
        terms = [f"/(?s:.{{{text.least},{'' if text.most is None else text.most}}})/"]
        terms += [search.terminal(pattern) for pattern in text.patterns]
        terms += [f"~({self._unescaped(other)})" for other in text.but]
        return " & ".join(terms)

    def _terminal(self, body: str) -> str:
        """The name of a terminal with this body, which is defined at its first use."""
        if body not in self._terminals:
            self._terminals[body] = f"{self._prefix}_term{len(self._terminals)}".upper()
            self.lines.append(f"{self._terminals[body]}: {body}")
        return self._terminals[body]

    def _define(self, body: str) -> str:
        """Define a new rule with this body, and return its name."""
        name = f"{self._prefix}_part{len(self.lines)}"
        self.lines.append(f"{name}: {body}")
        return name

    def _value(self, schemas: Sequence[Schema]) -> str | None:
        """The name of a rule, or None if no value fits. A rule is named before it is made, as it may hold itself."""
        key = identity(schemas)
        if key in self._values:
            return self._values[key]
        if len(self.lines) > _MOST_RULES:
            raise ValueError(f"it needs more than the limit of {_MOST_RULES:,} rules")
        name = f"{self._prefix}_value{len(self._values)}"
        self._values[key] = name
        choices = [choice for case in self._cases(schemas) for choice in self._choices(case, schemas) if choice]
        if choices:
            self.lines.append(f"{name}: {' | '.join(dict.fromkeys(choices))}")
        else:
            self._values[key] = None
        return self._values[key]

    def _cases(self, schemas: Sequence[Schema]) -> list[Case]:
        distinct = {json.dumps(schema): schema for schema in schemas}
        cases = list(itertools.islice(self._combinations.cases(list(distinct.values())), _MOST_CASES + 1))
        if len(cases) > _MOST_CASES:
            raise ValueError(f"a value has more than the limit of {_MOST_CASES:,} combinations of options")
        return cases

    def _choices(self, case: Case, schemas: Sequence[Schema]) -> list[str | None]:
        """The alternatives of a value's rule for one case of the schemas."""
        constants = self._constants(case, schemas)
        if constants is not None:
            return self._among(constants)
        kinds = kinds_of(case)
        if "number" in kinds:
            kinds.remove("integer")
        return [self._of_type(kind, case) for kind in kinds]

    def _of_type(self, kind: str, case: Case) -> str | None:
        if kind == "null":
            return self.null
        if kind == "boolean":
            return f"{self.true} | {self.false}"
        if kind == "string":
            text = self._string_spec(case)
            return text and self.string(text)
        for excepted in values_of(case, "except"):
            if excepted == {"type": ["integer"]} and kind == "integer":
                return None
            raise ValueError(
                f"no grammar can demand that a value breaks {next(iter(excepted))}, as not, if or oneOf does here. "
                "Use anyOf, or options that cannot overlap"
            )
        if kind == "object":
            return self._object(case, self._braces())
        return self._array(case) if kind == "array" else self._number(kind, case)

    def _constants(self, case: Case, schemas: Sequence[Schema]) -> list[Any] | None:
        """The values of the case's `enum` that also fit all other keywords, or None if it has no `enum`."""
        values = constants_of(case)
        if values is None or all(schema.keys() <= {"type", "enum"} for schema in case):
            return values
        return self._plain.fitting(values, schemas)

    def _among(self, values: list[Any]) -> list[str | None]:
        choices = [self._constant(value) for value in values if kind_of(value) not in ("string", "number", "integer")]
        if texts := [value for value in values if kind_of(value) == "string"]:
            choices.append(self.string(StringSpec(among=texts)))
        if amounts := [value for value in values if kind_of(value) in ("number", "integer")]:
            choices.append(self._terminal(numbers.among(amounts)))
        return choices

    def _constant(self, value: Any) -> str | None:
        if isinstance(value, dict | list):
            return self._value([schema_of_constant(value)])
        return {None: self.null, True: self.true, False: self.false}[value]

    def _number(self, kind: str, case: Case) -> str | None:
        limits = [{keyword: value} for keyword in _NUMBER_KEYWORDS for value in values_of(case, keyword)]
        native = json_rule({"type": kind, "allOf": limits})
        if len(limits) > 1 and "Unsatisfiable" in (grammar_error(f"start: {native}") or ""):
            return None
        if values_of(case, "multipleOf"):
            multiple = self._define(native)
            return multiple + r" /\.0{1,8}/?" if kind == "integer" else multiple
        lower = _bounds(case, "minimum", "exclusiveMinimum")
        upper = _bounds(case, "maximum", "exclusiveMaximum")
        return self._terminal(numbers.between(lower, upper, integer=kind == "integer"))

    def _string_spec(self, case: Case) -> StringSpec | None:
        least, most = limits_of(case, "minLength", "maxLength")
        if most is not None and least > most:
            return None
        but = []
        for excepted in values_of(case, "except"):
            but.append(StringSpec(among=excepted.get("enum"), patterns=values_of([excepted], "pattern")))
        text = StringSpec(least=least, most=most, patterns=values_of(case, "pattern"), but=but)
        return text if self._is_possible(text) else None

    def _is_possible(self, text: StringSpec) -> bool:
        """Whether any string meets the conditions. If a rule had one that none meets, a reply could get stuck on it."""
        if not text.patterns and text.most is None and all(other.among is not None for other in text.but):
            return True
        key = json.dumps(text)
        if key not in self._possible:
            scratch = SchemaRules(self._plain, "scratch")
            start = f"start: {scratch.string(text)}"
            self._possible[key] = not matches_nothing("\n".join([start, *scratch.lines]))
        return self._possible[key]

    def _strings_of(self, case: Case) -> str | None:
        text = self._string_spec(case)
        return text and self._grammar_of(text)

    def _grammar_of(self, text: StringSpec) -> str:
        """A whole grammar for the strings that meet the conditions. Each follows a `>`, as no terminal may be empty."""
        scratch = SchemaRules(self._plain, "scratch")
        content = scratch._unescaped(text)
        return "\n".join(["start: TEXT", f'TEXT: ">" ({content})', *scratch.lines])

    def _array(self, case: Case) -> str | None:
        least, most = limits_of(case, "minItems", "maxItems")
        placed = max(map(len, values_of(case, "prefixItems")), default=0)
        items = []  # a rule for each of the first places, and one for all later ones
        for index in range(placed + 1):
            item = None if index == most else self._value(schemas_of_item(case, index))
            if item is None:
                most = index
                break
            items.append(item)
        if most is not None and least > most:
            return None
        if least > 1 and any(values_of(case, "uniqueItems")):
            if placed:
                raise ValueError("no grammar can hold uniqueItems together with prefixItems and minItems")
            if not self._counter.has_values(schemas_of_item(case, 0), least):
                return None
        comma = self._terminal(COMMA)
        body = ""
        if items and most != len(items):
            fewest_further = max(least - len(items), 0)
            most_further = "" if most is None else most - len(items)
            body = f"({comma} {items[-1]}){{{fewest_further},{most_further}}}"
        for index in reversed(range(len(items))):  # each item's rule holds those of the later items
            separator = comma if index else ""
            body = self._define(f"{separator} {items[index]} {body}")
            if index >= least:
                body += "?"
        return f"{self._terminal(OPEN_LIST)} {body} {self._terminal(CLOSE_LIST)}"

    def _braces(self) -> ObjectSyntax:
        return ObjectSyntax(self._terminal(OPEN), self._terminal(COMMA), self._terminal(CLOSE), self.key, self._value)

    def _object(self, case: Case, layout: ObjectSyntax) -> str | None:
        required = required_keys(case)
        names = values_of(case, "propertyNames")
        named, open_names = self._key_names(names)
        described = [key for properties in values_of(case, "properties") for key in properties]
        listed = list(dict.fromkeys([*required, *described, *named]))
        allowed = set(self._plain.fitting(listed, names))
        members = []
        for index, key in enumerate(listed):
            is_required = index < len(required)
            value = layout.value(self._combinations.schemas_of_key(case, key)) if key in allowed else None
            if value:
                key_rule = layout.key(StringSpec(among=[key]))
                members.append(Member(self._define(f"{key_rule} {value}"), is_required))
            elif is_required:
                return None
        least, most = limits_of(case, "minProperties", "maxProperties")
        if most is not None and most < max(least, len(required)):
            return None
        unlisted = [] if most == len(required) else list(self._unlisted_members(case, listed, open_names, layout))
        other_keys = (self._grammar_of(text) for text, _ in unlisted)
        if least > len(members) and not self._counter.has_keys(other_keys, least - len(members)):
            return None
        members += [member for _, member in unlisted]
        most_optional = None if most is None else most - len(required)
        name = f"{self._prefix}_object{len(self.lines)}"
        self.lines += any_order(name, members, least - len(required), most_optional, layout.comma, layout.closing)
        return f"{layout.opening} {name}::0x0"

    def _key_names(self, names: list[Schema]) -> tuple[list[str], list[StringSpec]]:
        """The keys that `propertyNames` lists, and the conditions of which any other key must meet one."""
        named = []
        open_names = []
        for case in self._cases([{"type": ["string"]}, *names]):
            constants = constants_of(case)
            if constants is not None:
                named += constants
            elif text := self._string_spec(case):
                open_names.append(text)
        return named, open_names

    def _unlisted_members(
        self, case: Case, listed: list[str], open_names: list[StringSpec], layout: ObjectSyntax
    ) -> Iterator[tuple[StringSpec, Member]]:
        """One member for each set of patterns that a key can match, be it none, with the conditions on its keys."""
        taken = [StringSpec(among=listed)] if listed else []
        patterns = key_patterns(case)
        for names in open_names:
            for text, matched in self._key_classes(names._replace(but=[*names.but, *taken]), patterns):
                schemas = [inner for schema in case for inner in schemas_of_member(schema, None, matched)]
                value = layout.value(schemas)
                if value and self._is_possible(text):
                    yield text, Member(self._define(f"{layout.key(text)} {value}"), False, repeats=True)

    def _key_classes(self, keys: StringSpec, patterns: list[str]) -> list[tuple[StringSpec, list[str]]]:
        """Split the keys by which of the patterns they match. Each class comes with those patterns."""
        classes: list[tuple[StringSpec, list[str]]] = [(keys, [])]
        for pattern in patterns:
            split = []
            for text, matched in classes:
                inside = text._replace(patterns=[*text.patterns, pattern])
                outside = text._replace(but=[*text.but, StringSpec(patterns=[pattern])])
                if self._is_possible(inside):
                    split += [(inside, [*matched, pattern]), (outside, matched)]
                else:
                    split.append((text, matched))
            classes = split
            if len(classes) > _MOST_KEY_CLASSES:
                raise ValueError(f"its patternProperties combine in more than the limit of {_MOST_KEY_CLASSES} ways")
        return classes


def _bounds(case: Case, inclusive: str, exclusive: str) -> list[numbers.Bound]:
    """The bounds on one side of a number."""
    bounds = [numbers.Bound(Decimal(str(value))) for value in values_of(case, inclusive)]
    return bounds + [numbers.Bound(Decimal(str(value)), exclusive=True) for value in values_of(case, exclusive)]
