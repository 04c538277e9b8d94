"""The type of a JSON schema, and the schemas that are nested in one."""

from collections.abc import Iterator
from typing import Any

JsonSchema = dict[str, Any]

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
