"""The opposite of a plain schema, which `not`, `if` and `oneOf` need.

A value breaks a schema if it breaks any one keyword. Where no other keyword says how, the result has the keyword
`except`, which holds the keyword to break.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from edge.grammars.plain import PlainSchema
from edge.grammars.schema_tree import KINDS, JsonSchema, Schema, kind_of, schema_of_constant

_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_COUNTED = {"Length": "string", "Items": "array", "Properties": "object"}
_WITHOUT_OPPOSITE = {
    "pattern": "string",
    "multipleOf": "number",
    "items": "array",
    "uniqueItems": "array",
    "additionalProperties": "object",
    "patternProperties": "object",
    "propertyNames": "object",
}


def breaches(plain: PlainSchema, schema: Schema) -> list[Schema]:
    """The ways to break `schema`: a value fits one of these if, and only if, it does not fit that."""
    if isinstance(schema, bool):
        return [not schema]
    return [breach for keyword, value in schema.items() for breach in _breaches_of_keyword(plain, keyword, value)]


def _breaches_of_keyword(plain: PlainSchema, keyword: str, value: Any) -> Iterator[Schema]:
    if keyword == "$ref":
        yield {"not": plain.target(value)}
    elif keyword == "not":
        yield value
    elif keyword == "allOf":
        yield from ({"not": inner} for inner in value)
    elif keyword in ("anyOf", "oneOf"):
        yield {"allOf": [{"not": option} for option in value]}
        if keyword == "oneOf":
            yield from ({"allOf": list(pair)} for pair in itertools.combinations(value, 2))
    elif keyword == "type":
        yield from _other_kinds(value)
    elif keyword == "enum":
        yield from _other_values(value)
    elif keyword in _OPPOSITE_BOUNDS:
        yield {"type": ["number"], _OPPOSITE_BOUNDS[keyword]: value}
    elif keyword == "required":
        yield from ({"type": ["object"], "properties": {key: False}} for key in value)
    elif keyword == "properties":
        for key, inner in value.items():
            yield {"type": ["object"], "required": [key], "properties": {key: {"not": inner}}}
    elif keyword == "prefixItems":
        for index, inner in enumerate(value):
            yield {"type": ["array"], "minItems": index + 1, "prefixItems": [*[True] * index, {"not": inner}]}
    elif keyword in _WITHOUT_OPPOSITE:
        asks_nothing = value in (False, None) if keyword == "uniqueItems" else value is True or value == {}
        if not asks_nothing:
            yield {"type": [_WITHOUT_OPPOSITE[keyword]], "except": {keyword: value}}
    else:
        yield _other_counts(keyword, value)


def _other_counts(keyword: str, limit: int) -> Schema:
    """The opposite of `minLength`, `maxItems` and their like."""
    side, counted = keyword[:3], keyword[3:]
    kinds = [_COUNTED[counted]]
    if side == "max":
        return {"type": kinds, f"min{counted}": limit + 1}
    return {"type": kinds, f"max{counted}": limit - 1} if limit else False


def _other_kinds(kinds: list[str]) -> Iterator[Schema]:
    taken = set(kinds)
    if taken & {"number", "integer"}:
        taken |= {"number", "integer"}
    yield {"type": [kind for kind in KINDS if kind not in taken]}
    if "integer" in kinds and "number" not in kinds:
        yield {"type": ["number"], "except": {"type": ["integer"]}}


def _other_values(values: list[Any]) -> Iterator[Schema]:
    yield {"enum": [word for word in (True, False, None) if not any(word is value for value in values)]}
    texts = [value for value in values if isinstance(value, str)]
    yield {"type": ["string"], "except": {"enum": texts}} if texts else {"type": ["string"]}
    amounts = sorted({value for value in values if kind_of(value) in ("number", "integer")})
    for below, above in itertools.pairwise([None, *amounts, None]):
        gap: JsonSchema = {"exclusiveMinimum": below, "exclusiveMaximum": above}
        yield {"type": ["number"]} | {keyword: bound for keyword, bound in gap.items() if bound is not None}
    containers = [value for value in values if isinstance(value, dict | list)]
    yield {"type": ["object", "array"], "allOf": [{"not": schema_of_constant(value)} for value in containers]}
