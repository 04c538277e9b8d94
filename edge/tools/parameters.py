"""What the schema of a tool's parameters means, in JSON Schema's own terms."""

import contextlib
import copy
import functools
import json
from collections.abc import Mapping
from typing import Any

from edge.grammars.combinations import Combinations, kinds_of
from edge.grammars.plain import PlainSchema
from edge.grammars.schema_tree import JsonSchema, subschemas
from edge.grammars.validation import Validator
from edge.text.python_calls import CONSTANTS
from edge.text.tool_parser import value_of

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


class Parameters:
    """Checks a tool's arguments, and gives them their types. Raises ValueError for a schema that is not valid."""

    def __init__(self, parameters: JsonSchema | None) -> None:
        Validator(parameters or {})  # `to_standard_schema` takes a valid schema
        self._schema = to_standard_schema(parameters)
        self.validator = Validator(self._schema)
        self._kinds: dict[str, frozenset[str]] = {}

    def with_types(self, texts: Mapping[str, str]) -> dict[str, Any]:
        """Give each argument, of a format that writes them all as text, the type that its schema asks for.

        A text that spells a number, a constant, a list or an object becomes that, unless only a string is right there.
        """
        arguments: dict[str, Any] = dict(texts)
        for key, text in texts.items():
            with contextlib.suppress(ValueError, RecursionError):  # it stays text, and the validator has the last word
                value = value_of(text)
                if not isinstance(value, str) and not self._wants_text(key, text, value):
                    arguments[key] = value
        return arguments

    def stays_text(self, key: str, start: str) -> bool:
        """Whether `with_types` leaves this argument a string in a valid call, however its text goes on from `start`."""
        word = start.strip()
        if any(constant.startswith(word) for constant in CONSTANTS):
            return False
        may_be_value = word[0] in "[{+-." or word[0].isdigit()
        try:
            return not may_be_value or self._kinds_of_key(key) <= {"string", "null"}
        except (ValueError, RecursionError):  # the schema is too involved to tell
            return False

    def _wants_text(self, key: str, text: str, value: Any) -> bool:
        schemas = [self._schema_of_key(key)]
        if self._plain.fitting([value], schemas):
            return False
        return self._kinds_of_key(key) == {"string"} or bool(self._plain.fitting([text], schemas))

    def _kinds_of_key(self, key: str) -> frozenset[str]:
        """The types that an argument may have."""
        if key not in self._kinds:
            cases = Combinations(self._plain).cases([self._schema_of_key(key)])
            self._kinds[key] = frozenset(kind for case in cases for kind in kinds_of(case))
        return self._kinds[key]

    def _schema_of_key(self, key: str) -> JsonSchema:
        combinations = Combinations(self._plain)
        options = [combinations.schemas_of_key(case, key) for case in combinations.cases([self._plain.root])]
        return {"anyOf": [False, *({"allOf": [True, *schemas]} for schemas in options)]}

    @functools.cached_property
    def _plain(self) -> PlainSchema:
        try:
            return PlainSchema(self._schema)
        except ValueError:
            return PlainSchema(self._schema, lenient=True)


def read_parameters(parameters: JsonSchema | None, cache_salt: str | None) -> Parameters:
    """A server is sent the same tools with each request, so they are kept, for callers with the same salt."""
    try:
        return _read_parameters(json.dumps(parameters), cache_salt)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


@functools.lru_cache(maxsize=256)
def _read_parameters(text: str, _cache_salt: str | None) -> Parameters:
    return Parameters(json.loads(text))


def _combines(schema: JsonSchema) -> bool:
    """Whether it describes one object by several schemas, so that no one list of properties is complete."""
    several = len(schema.keys() & _COMBINE) > 1 or len(schema.get("allOf", ())) > 1
    return several or bool(schema.keys() & _ALWAYS_COMBINE)
