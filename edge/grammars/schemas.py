"""A JSON schema as Lark rules that admit each valid value however it is spelled.

llguidance's own rules for a schema admit one order of keys, and one spelling of most strings and numbers. A model
that began another spelling would be led on to another value.
"""

import json
from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from edge.grammars import numbers, strings
from edge.grammars.compiler import grammar_error, json_rule
from edge.grammars.patterns import FORMATS, compile_pattern
from edge.grammars.schema_tree import JsonSchema
from edge.grammars.validation import Validator, resolve_ref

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


class StringSpec(NamedTuple):
    """The conditions on a string or a key."""

    among: Sequence[str] | None = None  # if set, it is one of these, and the other fields are ignored
    least: int = 0  # characters
    most: int | None = None
    patterns: Sequence[str] = ()  # each is found in it
    but: Sequence["StringSpec"] = ()  # it meets none of these


class _Member(NamedTuple):
    rule: str  # a key and its value
    required: bool
    repeats: bool = False  # the rule is for any number of keys


class SchemaRules:
    """Builds the Lark rules for the schema `root`. Call `rule`, and then find their definitions in `lines`.

    The rules' names begin with `prefix`. Keywords that no grammar can hold are passed over, and so are such patterns if
    `lenient`. A subclass may change how strings, keys and null are written.

    Within the class, a value is described by a list of schemas, all of which it must fit. A method that builds Lark for
    a value returns None if no value fits.
    """

    null = '"null"'

    def __init__(self, root: JsonSchema, prefix: str, *, lenient: bool = False) -> None:
        self.lines: list[str] = []
        self._root = root
        self._prefix = prefix
        self._lenient = lenient
        self._values: dict[str, str | None] = {}  # the rule for each list of schemas, by their JSON
        self._terminals: dict[str, str] = {}  # the name of each terminal, by its body

    def rule(self) -> str:
        """The name of the rule for the whole schema. Raises ValueError if there can be none."""
        try:
            name = self._value([self._root])
        except RecursionError as error:
            raise ValueError("it is nested too deeply, or is defined by itself") from error
        if name is None:
            raise ValueError("no value fits it")
        return name

    def string(self, text: StringSpec) -> str:
        """The Lark for a string that meets the conditions."""
        return self._terminal(self._json_string(text))

    def key(self, text: StringSpec) -> str:
        """The Lark for an object's key, with its colon."""
        return f"{self.string(text)} {self._terminal(COLON)}"

    def _json_string(self, text: StringSpec) -> str:
        if text.among is not None:
            return " | ".join(map(strings.exactly, text.among))
        terms = [strings.of_length(text.least, text.most), *map(strings.containing, text.patterns)]
        terms += [f"~({self._json_string(other)})" for other in text.but]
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

    def _value(self, schemas: Sequence[Any]) -> str | None:
        """The name of a rule, or None if no value fits. A rule is named before it is made, as it may hold itself."""
        if any(schema is False for schema in schemas):
            return None
        enforced = [_keep_keywords(schema, _ENFORCED) for schema in schemas if schema is not True]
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

    def _choices(self, schemas: list[JsonSchema]) -> list[str | None]:
        """The alternatives of a value's rule. References and combinations are expanded first, one at a time."""
        for schema in schemas:
            others = [other for other in schemas if other is not schema]
            for keyword in ("$ref", "allOf", "anyOf", "oneOf"):
                if keyword not in schema:
                    continue
                rest = [*others, _keep_keywords(schema, _ENFORCED - {keyword})]
                if keyword == "$ref":
                    return [self._value([*rest, resolve_ref(self._root, schema[keyword])])]
                if keyword == "allOf":
                    return [self._value([*rest, *schema[keyword]])]
                return [self._value([*rest, option]) for option in schema[keyword]]
        kinds = [kind for kind in _KINDS if all(_allows(schema, kind) for schema in schemas)]
        if any("const" in schema or "enum" in schema for schema in schemas):
            return self._constants(schemas, kinds)
        if "number" in kinds:
            kinds.remove("integer")
        return [self._of_type(kind, schemas) for kind in kinds]

    def _of_type(self, kind: str, schemas: list[JsonSchema]) -> str | None:
        if kind in ("number", "integer"):
            return self._number(kind, schemas)
        if kind == "null":
            return self.null
        if kind == "boolean":
            return '"true" | "false"'
        builders = {"object": self._object, "array": self._array, "string": self._string}
        return builders[kind](schemas)

    def _constants(self, schemas: list[JsonSchema], kinds: list[str]) -> list[str | None]:
        """The alternatives for the values of a `const` or an `enum` that also fit all other keywords."""
        listing = next(schema for schema in schemas if "const" in schema or "enum" in schema)
        keyword = "const" if "const" in listing else "enum"
        values = [listing["const"]] if keyword == "const" else listing["enum"]
        values = [value for value in values if _kind_of(value) in kinds]
        others = []  # the keywords that are still to be checked
        for schema in schemas:
            applied = {"type", keyword} if schema is listing else {"type"}
            others.append(_keep_keywords(schema, _ENFORCED - applied))
        if any(others):
            validator = Validator(_keep_keywords(self._root, {"$defs", "definitions"}) | {"allOf": others})
            values = [value for value in values if validator.problem(value) is None]
        choices = [self._constant(value) for value in values if _kind_of(value) not in ("string", "number", "integer")]
        if texts := [value for value in values if _kind_of(value) == "string"]:
            choices.append(self.string(StringSpec(among=texts)))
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

    def _number(self, kind: str, schemas: list[JsonSchema]) -> str | None:
        if _contradict(kind, schemas, _KEYWORDS["number"]):
            return None
        if any("multipleOf" in schema for schema in schemas):
            limits = [_keep_keywords(schema, _KEYWORDS["number"]) for schema in schemas]
            multiple = self._define(json_rule({"type": kind, "allOf": limits}))
            return multiple + r" /\.0{1,8}/?" if kind == "integer" else multiple
        lower = _bounds(schemas, "minimum", "exclusiveMinimum")
        upper = _bounds(schemas, "maximum", "exclusiveMaximum")
        return self._terminal(numbers.between(lower, upper, integer=kind == "integer"))

    def _string(self, schemas: list[JsonSchema]) -> str | None:
        if _contradict("string", schemas, _KEYWORDS["string"]):
            return None
        patterns = _values_of(schemas, "pattern")
        patterns += [FORMATS[name] for name in _values_of(schemas, "format") if name in FORMATS]
        least, most = _limits(schemas, "minLength", "maxLength")
        return self.string(StringSpec(least=least, most=most, patterns=list(filter(self._can_enforce, patterns))))

    def _can_enforce(self, pattern: str) -> bool:
        try:
            strings.containing(pattern)
        except ValueError:
            if not self._lenient:
                raise
            return False
        return True

    def _array(self, schemas: list[JsonSchema]) -> str | None:
        least, most = _limits(schemas, "minItems", "maxItems")
        layouts = [_item_schemas(schema) for schema in schemas]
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
            fewest_further = max(least - len(items), 0)
            most_further = "" if most is None else most - len(items)
            body = f"({comma} {items[-1]}){{{fewest_further},{most_further}}}"
        for index in reversed(range(len(items))):  # each item's rule holds those of the later items
            separator = comma if index else ""
            body = self._define(f"{separator} {items[index]} {body}")
            if index >= least:
                body += "?"
        return f"{self._terminal(OPEN_LIST)} {body} {self._terminal(CLOSE_LIST)}"

    def _object(self, schemas: list[JsonSchema]) -> str | None:
        required = dict.fromkeys(key for keys in _values_of(schemas, "required") for key in keys)
        described = dict.fromkeys(key for properties in _values_of(schemas, "properties") for key in properties)
        listed = list(required | described)
        members = []
        for key in listed:
            value = self._value([inner for schema in schemas for inner in _schemas_of_key(schema, key)])
            if value:
                key_rule = self.key(StringSpec(among=[key]))
                members.append(_Member(self._define(f"{key_rule} {value}"), key in required))
            elif key in required:
                return None
        members += self._unlisted_members(schemas, listed)
        least, most = _limits(schemas, "minProperties", "maxProperties")
        if most is not None and most < max(least, len(required)):
            return None
        if least > len(members) and not any(member.repeats for member in members):
            return None
        most_optional = None if most is None else most - len(required)
        return self._any_order(members, least - len(required), most_optional)

    def _unlisted_members(self, schemas: list[JsonSchema], listed: list[str]) -> list[_Member]:
        """One member for the keys of each pattern, and one for all other keys."""
        by_pattern = _values_of(schemas, "patternProperties")
        patterns = list(dict.fromkeys(pattern for properties in by_pattern for pattern in properties))
        taken = [StringSpec(among=listed)] if listed else []
        if not all(map(self._can_enforce, patterns)):
            key = self.key(StringSpec(but=taken))
            any_value = self._value([])
            return [_Member(self._define(f"{key} {any_value}"), False, repeats=True)]
        members = []
        for pattern in [*patterns, None]:
            inner = [
                schema.get("patternProperties", {}).get(pattern, schema.get("additionalProperties", True))
                for schema in schemas
            ]
            if value := self._value(inner):
                own = [] if pattern is None else [pattern]
                key = self.key(StringSpec(patterns=own, but=list(taken)))
                members.append(_Member(self._define(f"{key} {value}"), False, repeats=True))
            if pattern is not None:
                taken.append(StringSpec(patterns=[pattern]))
        return members

    def _any_order(self, members: list[_Member], least: int, most: int | None) -> str:
        """The Lark for an object whose members may come in any order.

        The required members come first in the list. `least` and `most` limit the number of the others.
        """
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
            next_rule = f"{name}_count" if counted else f"{name}_more"
            steps.append(f"{member.rule} {next_rule}::{change} {_guard(conditions)}")
        complete = [f"ge({_OPTIONAL}, {max(least, 0)})"]
        if required:
            complete.append(f"is_ones([0:{min(required, _FLAGS)}])")
        if required > _FLAGS:
            complete.append(f"eq({_LATER_REQUIRED}, {required - _FLAGS})")
        end = f"{self._terminal(CLOSE)} {_guard(complete)}"
        self.lines.append(f"{name}::_: " + " | ".join([end, *steps]))
        self.lines.append(f"{name}_more::_: " + " | ".join([end, *(f"{comma} {step}" for step in steps)]))
        # Without a condition, llguidance would put this rule's body in its place, and lose a step's change.
        self.lines.append(f"{name}_count::_: {name}_more::incr({_OPTIONAL}) %if ge({_OPTIONAL}, 0)")
        return f"{self._terminal(OPEN)} {name}::0x0"


def _guard(conditions: list[str]) -> str:
    """The `%if` clause that demands all of the conditions."""
    if not conditions:
        return ""
    joined = conditions[0]
    for condition in conditions[1:]:
        joined = f"and({joined}, {condition})"
    return f"%if {joined}"


def _keep_keywords(schema: JsonSchema, keywords: Collection[str]) -> JsonSchema:
    return {keyword: value for keyword, value in schema.items() if keyword in keywords}


def _values_of(schemas: list[JsonSchema], keyword: str) -> list[Any]:
    return [schema[keyword] for schema in schemas if keyword in schema]


def _limits(schemas: list[JsonSchema], lower: str, upper: str) -> tuple[int, int | None]:
    """The tightest limits on a count that the keywords `lower` and `upper` set."""
    least = max(map(int, _values_of(schemas, lower)), default=0)
    most = min(map(int, _values_of(schemas, upper)), default=None)
    return least, most


def _bounds(schemas: list[JsonSchema], inclusive: str, exclusive: str) -> list[numbers.Bound]:
    """The bounds on one side of a number. In draft 4, the exclusive keyword is a switch on the inclusive one."""
    bounds = []
    for schema in schemas:
        if inclusive in schema:
            bounds.append(numbers.Bound(Decimal(str(schema[inclusive])), schema.get(exclusive) is True))
        if not isinstance(schema.get(exclusive, False), bool):
            bounds.append(numbers.Bound(Decimal(str(schema[exclusive])), exclusive=True))
    return bounds


def _contradict(kind: str, schemas: list[JsonSchema], keywords: Sequence[str]) -> bool:
    """Whether llguidance finds that no value of this kind can meet all of the schemas' `keywords`."""
    limits = [_keep_keywords(schema, keywords) for schema in schemas]
    if sum(map(len, limits)) < 2:
        return False
    error = grammar_error(f"start: {json_rule({'type': kind, 'allOf': limits})}")
    return error is not None and "Unsatisfiable" in error


def _allows(schema: JsonSchema, kind: str) -> bool:
    named = schema.get("type", _KINDS)
    kinds = [named] if isinstance(named, str) else named
    return kind in kinds or (kind == "integer" and "number" in kinds)


def _kind_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return {dict: "object", list: "array", str: "string", int: "integer", bool: "boolean"}.get(type(value), "null")


def _item_schemas(schema: JsonSchema) -> tuple[list[Any], Any]:
    """The schemas of the first items, and that of all later ones. Older drafts have other words for them."""
    if isinstance(schema.get("items"), list):
        return schema["items"], schema.get("additionalItems", True)
    return schema.get("prefixItems", []), schema.get("items", True)


def _schemas_of_key(schema: JsonSchema, key: str) -> list[Any]:
    """The schemas that the value under an object's `key` must fit."""
    patterns = schema.get("patternProperties", {})
    try:
        found = [inner for pattern, inner in patterns.items() if compile_pattern(pattern).search(key, timeout=1)]
    except TimeoutError as error:
        raise ValueError(f"a pattern takes too long on the key {key!r}") from error
    if key in schema.get("properties", {}):
        found.append(schema["properties"][key])
    return found or [schema.get("additionalProperties", True)]
