"""A JSON schema as Lark rules that admit each valid value however it is spelled.

llguidance's own rules for a schema admit one order of keys, and one spelling of most strings and numbers. A model
that began another spelling would be led on to another value.
"""

import json
from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from edge.grammars import numbers, strings
from edge.grammars.lark import json_rule, problem
from edge.grammars.patterns import FORMATS, compiled
from edge.grammars.validation import Schema, Validator, resolved

# A few spaces, or a new line and its indent. Given free white space, a model that dislikes its choices writes no more.
SPACE = r"(?:[ \t]{0,4}|[ \t]?(?:\r?\n){1,2}[ \t]{0,40})"
OPEN = rf"/\{{{SPACE}/"
CLOSE = rf"/{SPACE}\}}/"
OPEN_LIST = rf"/\[{SPACE}/"
CLOSE_LIST = rf"/{SPACE}\]/"
COMMA = f"/{SPACE},{SPACE}/"
COLON = f"/{SPACE}:{SPACE}/"

_KINDS = ("object", "array", "string", "number", "integer", "boolean", "null")
_KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "array": ("items", "prefixItems", "additionalItems", "minItems", "maxItems"),
    "object": ("properties", "patternProperties", "additionalProperties", "required", "minProperties", "maxProperties"),
    "any": ("type", "const", "enum", "$ref", "allOf", "anyOf", "oneOf"),
}
_ENFORCED = {keyword for keywords in _KEYWORDS.values() for keyword in keywords}
_MOST_RULES = 50_000

# An object's rule has a parameter of 64 bits, which tells the keys that were written.
_FLAGS = 44  # one for each of the first keys
_LATER_REQUIRED = "[44:54]"  # counts the required keys that got no flag, and so must keep their order
_OPTIONAL = "[54:64]"  # counts the keys that are not required


class Text(NamedTuple):
    """The conditions on a string or a key."""

    among: Sequence[str] | None = None
    least: int = 0
    most: int | None = None
    patterns: Sequence[str] = ()
    but: Sequence["Text"] = ()


class _Member(NamedTuple):
    rule: str  # a key and its value
    required: bool
    repeats: bool = False  # the rule is for any number of keys


class SchemaRules:
    """`lines` define the rules that `rule` has named, whose names begin with `prefix`.

    Keywords that no grammar can hold are passed over, and so are such patterns if `lenient`.
    Within the class, a value is described by a list of schemas, all of which it must fit.
    """

    null = '"null"'

    def __init__(self, root: Schema, prefix: str, *, lenient: bool = False) -> None:
        self.lines: list[str] = []
        self._root = root
        self._prefix = prefix
        self._lenient = lenient
        self._values: dict[str, str | None] = {}
        self._definitions: dict[str, str] = {}

    def rule(self) -> str:
        """The name of the rule for the whole schema. Raises ValueError if there can be none."""
        try:
            name = self._value([self._root])
        except RecursionError as error:
            raise ValueError("it is nested too deeply, or is defined by itself") from error
        if name is None:
            raise ValueError("no value fits it")
        return name

    def string(self, text: Text) -> str:
        return self._terminal(self._json_string(text))

    def key(self, text: Text) -> str:
        """With its colon."""
        return f"{self.string(text)} {self._terminal(COLON)}"

    def _json_string(self, text: Text) -> str:
        if text.among is not None:
            return " | ".join(map(strings.exactly, text.among))
        terms = [strings.of_length(text.least, text.most), *map(strings.containing, text.patterns)]
        terms += [f"~({self._json_string(other)})" for other in text.but]
        return " & ".join(terms)

    def _terminal(self, body: str) -> str:
        if body not in self._definitions:
            self._definitions[body] = f"{self._prefix}_term{len(self._definitions)}".upper()
            self.lines.append(f"{self._definitions[body]}: {body}")
        return self._definitions[body]

    def _define(self, body: str) -> str:
        name = f"{self._prefix}_part{len(self.lines)}"
        self.lines.append(f"{name}: {body}")
        return name

    def _value(self, schemas: Sequence[Any]) -> str | None:
        """The name of a rule, or None if no value fits. A rule is named before it is made, as it may hold itself."""
        if any(schema is False for schema in schemas):
            return None
        enforced = [_only(schema, _ENFORCED) for schema in schemas if schema is not True]
        distinct = {json.dumps(schema): schema for schema in enforced if schema}
        key = "".join(sorted(distinct))
        if key in self._values:
            return self._values[key]
        if len(self._values) > _MOST_RULES:
            raise ValueError("it has too many combinations of options")
        name = f"{self._prefix}_value{len(self._values)}"
        self._values[key] = name
        choices = [choice for choice in self._choices(list(distinct.values())) if choice]
        if choices:
            self.lines.append(f"{name}: {' | '.join(choices)}")
        else:
            self._values[key] = None
        return self._values[key]

    def _choices(self, schemas: list[Schema]) -> list[str | None]:
        for schema in schemas:
            others = [other for other in schemas if other is not schema]
            for keyword in ("$ref", "allOf", "anyOf", "oneOf"):
                if keyword not in schema:
                    continue
                rest = [*others, _only(schema, _ENFORCED - {keyword})]
                if keyword == "$ref":
                    return [self._value([*rest, resolved(self._root, schema[keyword])])]
                if keyword == "allOf":
                    return [self._value([*rest, *schema[keyword]])]
                return [self._value([*rest, option]) for option in schema[keyword]]
        kinds = [kind for kind in _KINDS if all(_allows(schema, kind) for schema in schemas)]
        if any("const" in schema or "enum" in schema for schema in schemas):
            return self._constants(schemas, kinds)
        if "number" in kinds:
            kinds.remove("integer")
        return [self._typed(kind, schemas) for kind in kinds]

    def _typed(self, kind: str, schemas: list[Schema]) -> str | None:
        if kind in ("number", "integer"):
            return self._number(kind, schemas)
        if kind in ("boolean", "null"):
            return self.null if kind == "null" else '"true" | "false"'
        return {"object": self._object, "array": self._array, "string": self._string}[kind](schemas)

    def _constants(self, schemas: list[Schema], kinds: list[str]) -> list[str | None]:
        listing = next(schema for schema in schemas if "const" in schema or "enum" in schema)
        keyword = "const" if "const" in listing else "enum"
        values = [listing["const"]] if keyword == "const" else listing["enum"]
        values = [value for value in values if _kind_of(value) in kinds]
        others = [_only(schema, _ENFORCED - {"type", keyword if schema is listing else ""}) for schema in schemas]
        if any(others):
            validator = Validator(_only(self._root, {"$defs", "definitions"}) | {"allOf": others})
            values = [value for value in values if validator.problem(value) is None]
        choices = [self._constant(value) for value in values if _kind_of(value) not in ("string", "number", "integer")]
        if texts := [value for value in values if _kind_of(value) == "string"]:
            choices.append(self.string(Text(among=texts)))
        if amounts := [value for value in values if _kind_of(value) in ("number", "integer")]:
            choices.append(self._terminal(numbers.among(amounts)))
        return choices

    def _constant(self, value: Any) -> str | None:
        if isinstance(value, dict):
            properties = {key: {"const": item} for key, item in value.items()}
            return self._object([{"properties": properties, "required": list(value), "additionalProperties": False}])
        if isinstance(value, list):
            items = [{"const": item} for item in value]
            return self._array([{"prefixItems": items, "minItems": len(items), "items": False}])
        return self.null if value is None else f'"{json.dumps(value)}"'

    def _number(self, kind: str, schemas: list[Schema]) -> str | None:
        if _contradict(kind, schemas, _KEYWORDS["number"]):
            return None
        if any("multipleOf" in schema for schema in schemas):
            limits = [_only(schema, _KEYWORDS["number"]) for schema in schemas]
            multiple = self._define(json_rule({"type": kind, "allOf": limits}))
            return multiple + r" /\.0{1,8}/?" * (kind == "integer")
        lower = _bounds(schemas, "minimum", "exclusiveMinimum")
        upper = _bounds(schemas, "maximum", "exclusiveMaximum")
        return self._terminal(numbers.between(lower, upper, integer=kind == "integer"))

    def _string(self, schemas: list[Schema]) -> str | None:
        if _contradict("string", schemas, _KEYWORDS["string"]):
            return None
        patterns = _all(schemas, "pattern") + [FORMATS[name] for name in _all(schemas, "format") if name in FORMATS]
        least, most = _limits(schemas, "minLength", "maxLength")
        return self.string(Text(least=least, most=most, patterns=list(filter(self._holds, patterns))))

    def _holds(self, pattern: str) -> bool:
        try:
            strings.containing(pattern)
        except ValueError:
            if not self._lenient:
                raise
            return False
        return True

    def _array(self, schemas: list[Schema]) -> str | None:
        least, most = _limits(schemas, "minItems", "maxItems")
        layouts = [_items(schema) for schema in schemas]
        placed = max((len(first) for first, _ in layouts), default=0)
        items = []  # a rule for each of the first places, and one for all later ones
        for index in range(placed + 1):
            item = self._value([first[index] if index < len(first) else later for first, later in layouts])
            if item is None or index == most:
                most = index
                break
            items.append(item)
        if most is not None and least > most:
            return None
        comma = self._terminal(COMMA)
        body = ""
        if items and most != len(items):
            repeats = f"{{{max(least - len(items), 0)},{'' if most is None else most - len(items)}}}"
            body = f"({comma} {items[-1]}){repeats}"
        for index in reversed(range(len(items))):
            body = self._define(f"{comma if index else ''} {items[index]} {body}") + "?" * (index >= least)
        return f"{self._terminal(OPEN_LIST)} {body} {self._terminal(CLOSE_LIST)}"

    def _object(self, schemas: list[Schema]) -> str | None:
        required = dict.fromkeys(key for keys in _all(schemas, "required") for key in keys)
        listed = list(required | {key: None for properties in _all(schemas, "properties") for key in properties})
        members = []
        for key in listed:
            value = self._value([inner for schema in schemas for inner in _schemas_of_key(schema, key)])
            if value:
                members.append(_Member(self._define(f"{self.key(Text(among=[key]))} {value}"), key in required))
            elif key in required:
                return None
        members += self._unlisted(schemas, listed)
        least, most = _limits(schemas, "minProperties", "maxProperties")
        if most is not None and most < max(least, len(required)):
            return None
        if least > len(members) and not any(member.repeats for member in members):
            return None
        return self._any_order(members, least - len(required), None if most is None else most - len(required))

    def _unlisted(self, schemas: list[Schema], listed: list[str]) -> list[_Member]:
        """One member for the keys of each pattern, and one for all other keys."""
        patterns = list(dict.fromkeys(pattern for found in _all(schemas, "patternProperties") for pattern in found))
        taken = [Text(among=listed)] if listed else []
        if not all(map(self._holds, patterns)):
            return [_Member(self._define(f"{self.key(Text(but=taken))} {self._value([])}"), False, repeats=True)]
        members = []
        for pattern in [*patterns, None]:
            inner = [
                schema.get("patternProperties", {}).get(pattern, schema.get("additionalProperties", True))
                for schema in schemas
            ]
            if value := self._value(inner):
                own = [] if pattern is None else [pattern]
                key = self.key(Text(patterns=own, but=list(taken)))
                members.append(_Member(self._define(f"{key} {value}"), False, repeats=True))
            if pattern is not None:
                taken.append(Text(patterns=[pattern]))
        return members

    def _any_order(self, members: list[_Member], least: int, most: int | None) -> str:
        """The required members come first in the list. `least` and `most` limit the number of the others."""
        comma = self._terminal(COMMA)
        name = f"{self._prefix}_object{len(self.lines)}"
        required = sum(member.required for member in members)
        steps = []  # each is a member, the rule that goes on from it, and the condition for it
        for index, member in enumerate(members):
            conditions = []
            change = "_"
            if index < _FLAGS and not member.repeats:
                conditions.append(f"bit_clear({index})")
                change = f"set_bit({index})"
            elif member.required:
                conditions.append(f"eq({_LATER_REQUIRED}, {index - _FLAGS})")
                change = f"incr({_LATER_REQUIRED})"
            counted = not member.required and (least > 0 or most is not None)
            if counted and most is not None:
                conditions.append(f"lt({_OPTIONAL}, {most})")
            steps.append(f"{member.rule} {name}_{'count' if counted else 'more'}::{change} {_if(conditions)}")
        complete = [f"ge({_OPTIONAL}, {max(least, 0)})"]
        if required:
            complete.append(f"is_ones([0:{min(required, _FLAGS)}])")
        if required > _FLAGS:
            complete.append(f"eq({_LATER_REQUIRED}, {required - _FLAGS})")
        end = f"{self._terminal(CLOSE)} {_if(complete)}"
        self.lines.append(f"{name}::_: " + " | ".join([end, *steps]))
        self.lines.append(f"{name}_more::_: " + " | ".join([end, *(f"{comma} {step}" for step in steps)]))
        # Without a condition, llguidance would put this rule's body in its place, and lose a step's change.
        self.lines.append(f"{name}_count::_: {name}_more::incr({_OPTIONAL}) %if ge({_OPTIONAL}, 0)")
        return f"{self._terminal(OPEN)} {name}::0x0"


def _if(conditions: list[str]) -> str:
    if not conditions:
        return ""
    joined = conditions[0]
    for condition in conditions[1:]:
        joined = f"and({joined}, {condition})"
    return f"%if {joined}"


def _only(schema: Schema, keywords: Collection[str]) -> Schema:
    return {keyword: value for keyword, value in schema.items() if keyword in keywords}


def _all(schemas: list[Schema], keyword: str) -> list[Any]:
    return [schema[keyword] for schema in schemas if keyword in schema]


def _limits(schemas: list[Schema], lower: str, upper: str) -> tuple[int, int | None]:
    return max(map(int, _all(schemas, lower)), default=0), min(map(int, _all(schemas, upper)), default=None)


def _bounds(schemas: list[Schema], inclusive: str, exclusive: str) -> list[numbers.Bound]:
    """In draft 4, the exclusive keyword is a switch on the inclusive one."""
    bounds = []
    for schema in schemas:
        if inclusive in schema:
            bounds.append(numbers.Bound(Decimal(str(schema[inclusive])), schema.get(exclusive) is True))
        if not isinstance(schema.get(exclusive, False), bool):
            bounds.append(numbers.Bound(Decimal(str(schema[exclusive])), exclusive=True))
    return bounds


def _contradict(kind: str, schemas: list[Schema], keywords: Sequence[str]) -> bool:
    limits = [_only(schema, keywords) for schema in schemas]
    if sum(map(len, limits)) < 2:
        return False
    return "Unsatisfiable" in (problem(f"start: {json_rule({'type': kind, 'allOf': limits})}") or "")


def _allows(schema: Schema, kind: str) -> bool:
    named = schema.get("type", _KINDS)
    kinds = [named] if isinstance(named, str) else named
    return kind in kinds or (kind == "integer" and "number" in kinds)


def _kind_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return {dict: "object", list: "array", str: "string", int: "integer", bool: "boolean"}.get(type(value), "null")


def _items(schema: Schema) -> tuple[list[Any], Any]:
    """The schemas of the first items, and that of all later ones. Older drafts have other words for them."""
    if isinstance(schema.get("items"), list):
        return schema["items"], schema.get("additionalItems", True)
    return schema.get("prefixItems", []), schema.get("items", True)


def _schemas_of_key(schema: Schema, key: str) -> list[Any]:
    patterns = schema.get("patternProperties", {})
    try:
        found = [inner for pattern, inner in patterns.items() if compiled(pattern).search(key, timeout=1)]
    except TimeoutError as error:
        raise ValueError(f"a pattern takes too long on the key {key!r}") from error
    if key in schema.get("properties", {}):
        found.append(schema["properties"][key])
    return found or [schema.get("additionalProperties", True)]
