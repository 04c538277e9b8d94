"""What the schema of a tool's parameters means, in JSON Schema's own terms."""

import copy
import functools
import json

from edge.grammars.schema_tree import JsonSchema, subschemas
from edge.grammars.validation import Validator

_ALWAYS_COMBINE = {"not", "if", "contains", "dependentSchemas", "dependencies", "unevaluatedProperties"}
_COMBINE = {"properties", "$ref", "allOf", "anyOf", "oneOf"}


def to_standard_schema(parameters: JsonSchema | None) -> JsonSchema:
    """Spell out, in JSON Schema, what a tool's parameters imply.

    An object that lists its properties takes no others unless it says so, and `nullable` admits null.
    """
    schema = copy.deepcopy(parameters or {"properties": {}})
    schema["type"] = "object"
    schema.pop("nullable", None)
    found = list(subschemas(schema))
    closes = not any(map(_combines, found))
    for part in found:
        if closes and "properties" in part and (part["properties"] or part is schema):
            part.setdefault("additionalProperties", False)
            if part["additionalProperties"] is False:
                for key in part.get("required", ()):
                    part["properties"].setdefault(key, {})
        if part.pop("nullable", None) is True:
            inner = dict(part)
            part.clear()
            part["anyOf"] = [inner, {"type": "null"}]
    return schema


def validator_of(parameters: JsonSchema | None) -> Validator:
    """The validator for a tool's arguments. Raises ValueError for a schema that is not valid."""
    try:
        return _validator(json.dumps(parameters))
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


@functools.lru_cache(maxsize=256)  # a server is sent the same tools with each request
def _validator(text: str) -> Validator:
    parameters = json.loads(text)
    Validator(parameters or {})  # `to_standard_schema` takes a valid schema
    return Validator(to_standard_schema(parameters))


def _combines(schema: JsonSchema) -> bool:
    """Whether it describes one object by several schemas, so that no one list of properties is complete."""
    several = len(schema.keys() & _COMBINE) > 1 or len(schema.get("allOf", ())) > 1
    return several or bool(schema.keys() & _ALWAYS_COMBINE)
