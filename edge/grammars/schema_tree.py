"""The types of JSON schemas and JSON values, and the schemas that are nested in one."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

JsonSchema = dict[str, Any]
Schema = JsonSchema | bool  # True admits any value, and False none

KINDS = ("object", "array", "string", "number", "integer", "boolean", "null")

# The keywords whose value is a schema or a list of them, and those whose value maps names to schemas.
_HOLD_SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
)
_NAME_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions")


def subschemas(schema: Any) -> Iterator[JsonSchema]:
    """The schema and all that lie within it."""
    if isinstance(schema, list):
        for item in schema:
            yield from subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in _HOLD_SCHEMAS:
                yield from subschemas(value)
            elif keyword in _NAME_SCHEMAS and isinstance(value, dict):
                yield from subschemas(list(value.values()))


def schemas_of_item(schemas: Sequence[JsonSchema], index: int) -> list[Schema]:
    """The schemas that an array's item at `index` must fit, if the array must fit all of `schemas`."""
    found = []
    for schema in schemas:
        first = schema.get("prefixItems", [])
        found.append(first[index] if index < len(first) else schema.get("items", True))
    return found


def schemas_of_member(schema: JsonSchema, key: str | None, matched: Sequence[str]) -> list[Schema]:
    """The schemas for the value under a key that matches just the patterns `matched`. None is any unlisted key."""
    found = [inner for pattern, inner in schema.get("patternProperties", {}).items() if pattern in matched]
    if key in schema.get("properties", {}):
        found.append(schema["properties"][key])
    return found or [schema.get("additionalProperties", True)]


def kind_of(value: Any) -> str:
    """The narrowest `type` that a value has."""
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return {dict: "object", list: "array", str: "string", int: "integer", bool: "boolean"}.get(type(value), "null")


def comparable(value: Any) -> Hashable:
    """A stand-in that is equal for the values that JSON Schema calls equal: 1 is 1.0, but is not true."""
    if isinstance(value, dict):
        return frozenset((key, comparable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(comparable, value))
    return str(value).encode() if isinstance(value, bool) else value


def schema_of_constant(value: dict[str, Any] | list[Any]) -> JsonSchema:
    """A schema that only this object or array fits."""
    if isinstance(value, dict):
        properties = {key: {"enum": [item]} for key, item in value.items()}
        return {"type": ["object"], "properties": properties, "required": list(value), "maxProperties": len(value)}
    items = [{"enum": [item]} for item in value]
    return {"type": ["array"], "prefixItems": items, "minItems": len(items), "maxItems": len(items)}
