"""Checks a value against a JSON schema, in bounded time and with no use of the network."""

import copy
import functools
import re
import time
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import jsonschema
import referencing
import referencing.exceptions
import referencing.jsonschema

from edge.grammars.patterns import FORMATS, compile_pattern
from edge.grammars.schema_tree import JsonSchema, Schema, subschemas

Compile = Callable[[str], Any]  # `compile_pattern`, with its caller's own cache

_SECONDS = 2.0  # for one value
_LONGEST_MESSAGE = 500
_ANNOTATIONS = ("title", "description", "examples", "deprecated", "readOnly", "writeOnly", "$comment")
_DRAFTS = (jsonschema.Draft202012Validator, jsonschema.Draft7Validator, jsonschema.Draft4Validator)


def look_up(resolver: Any, reference: str) -> Any:
    """What a `$ref` names, and the resolver for that. Raises ValueError if it is not within the schema."""
    try:
        return resolver.lookup(reference)
    except (referencing.exceptions.Unresolvable, AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"$ref names {reference!r}, which is not within the schema") from error


class Validator:
    """Checks values against one schema. The constructor raises ValueError if nothing can be checked by it."""

    def __init__(self, schema: JsonSchema) -> None:
        self._schema = copy.deepcopy(schema)
        self._draft = _draft_of(schema)
        self._compile = functools.cache(compile_pattern)
        resolver = referencing.Registry().resolver_with_root(referencing.jsonschema.DRAFT202012.create_resource(schema))
        checked = set(map(id, subschemas(schema)))
        for part in subschemas(self._schema):
            part.pop("$schema", None)  # it would make jsonschema go on without our keywords
            if self._draft is not _DRAFTS[0]:  # an older draft's check passes over newer keywords, such as `$defs`
                _draft_of(part, [self._draft])
            if "$ref" in part and id(named := look_up(resolver, part["$ref"]).contents) not in checked:
                _draft_of(named, [self._draft])  # a reference can name any value, and not only a schema
                checked.add(id(named))
            for pattern in [part.get("pattern", ""), *part.get("patternProperties", ())]:
                self._compile(pattern)

    def problem(self, value: Any) -> str | None:
        """What is wrong with the value, if anything is."""
        run = _ValidationRun(self._draft, self._compile)
        try:
            error = run.best_error(self._schema, value)
        except TimeoutError:
            return "checking it against the schema takes too long"
        except (RecursionError, ArithmeticError, ValueError, referencing.exceptions.Unresolvable) as failure:
            return f"it cannot be checked against the schema: {failure}"[:_LONGEST_MESSAGE]
        return None if error is None else _describe(error)


def check_keywords(schema: Schema) -> None:
    """Raise ValueError if a keyword has a wrong value. Drafts may be mixed, and annotations may hold anything."""
    schema = copy.deepcopy(schema)
    for part in list(subschemas(schema)):
        for keyword in _ANNOTATIONS:
            part.pop(keyword, None)
        for keyword in ("exclusiveMinimum", "exclusiveMaximum"):
            if isinstance(part.get(keyword), bool):  # as in draft 4
                del part[keyword]
        if isinstance(part.get("items"), list):  # as up to draft 2019-09
            part["prefixItems"] = part["items"]
            part["items"] = part.get("additionalItems", True)
        if part.get("prefixItems") == []:
            del part["prefixItems"]
        if isinstance(part.get("$id"), str):  # up to draft 7, it may be an anchor
            del part["$id"]
    try:
        jsonschema.Draft202012Validator.check_schema(schema, format_checker=None)
    except jsonschema.SchemaError as error:
        raise ValueError(_describe(error)) from error


def fitting(values: Sequence[Any], schema: JsonSchema, compile: Compile) -> list[Any]:
    """The values that fit a schema that is known to be valid in draft 2020-12."""
    run = _ValidationRun(jsonschema.Draft202012Validator, compile)
    try:
        return [value for value in values if run.best_error(schema, value) is None]
    except TimeoutError as error:
        raise ValueError("checking its constants takes too long") from error


class _ValidationRun:
    """One run of jsonschema, with a deadline.

    jsonschema would search with `re`, which cannot be stopped, so patterns are searched here.
    """

    def __init__(self, draft: Any, compile: Compile) -> None:
        self._draft = draft
        self._compile = compile
        self._deadline = time.monotonic() + _SECONDS
        keywords = {"pattern": self._pattern, "format": self._format, "$ref": self._ref, "multipleOf": _multiple_of}
        self._extended = jsonschema.validators.extend(draft, keywords)

    def best_error(self, schema: JsonSchema, value: Any) -> Any:
        # Given a registry, jsonschema fetches nothing.
        validator = self._extended(self._with_keys_matched(schema, value), registry=referencing.Registry())
        return jsonschema.exceptions.best_match(validator.iter_errors(value))

    def _seconds_left(self) -> float:
        seconds = self._deadline - time.monotonic()
        if seconds <= 0:
            raise TimeoutError
        return seconds

    def _matches(self, pattern: str, text: str) -> bool:
        return self._compile(pattern).search(text, timeout=self._seconds_left()) is not None

    def _pattern(self, validator: Any, pattern: str, value: Any, schema: JsonSchema) -> Iterator[Exception]:
        if isinstance(value, str) and not self._matches(pattern, value):
            yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")

    def _format(self, validator: Any, name: str, value: Any, schema: JsonSchema) -> Iterator[Exception]:
        if isinstance(value, str) and name in FORMATS and not self._matches(FORMATS[name], value):
            yield jsonschema.ValidationError(f"{value!r} is not in the format {name}")

    def _ref(self, *arguments: Any) -> Any:
        self._seconds_left()  # references can multiply the work without end
        return self._draft.VALIDATORS["$ref"](*arguments)

    def _with_keys_matched(self, schema: JsonSchema, value: Any) -> JsonSchema:
        """A copy of the schema in which each pattern of `patternProperties` is a list of the keys that it matches.

        Several keywords read those patterns, so replacing one keyword would not keep `re` from them.
        """
        keys = sorted(set(_keys(value)))
        if not keys:
            return schema
        schema = copy.deepcopy(schema)
        for part in list(subschemas(schema)):
            listed = {}
            for index, (pattern, inner) in enumerate(part.get("patternProperties", {}).items()):
                matched = [rf"\A{re.escape(key)}\Z" for key in keys if self._matches(pattern, key)]
                listed[f"(?#{index})" + ("|".join(matched) or "(?!)")] = inner
            if listed:
                part["patternProperties"] = listed
        return schema


def _multiple_of(validator: Any, step: float, value: Any, schema: JsonSchema) -> Iterator[Exception]:
    """Check `multipleOf` on the numbers as they are written: in floats, 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")


def _keys(value: Any) -> Iterator[str]:
    """The keys of every object within `value`."""
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _keys(item)


def _draft_of(schema: JsonSchema, drafts: Sequence[Any] = _DRAFTS) -> Any:
    """The newest draft in which the schema is valid. Few schemas name theirs."""
    errors = []
    for draft in drafts:
        try:
            draft.check_schema(schema, format_checker=None)
        except jsonschema.SchemaError as error:
            errors.append(error)
        else:
            return draft
    raise ValueError(_describe(errors[0]))


def _describe(error: Any) -> str:
    place = ".".join(map(str, error.absolute_path))
    message = f"{place}: {error.message}" if place else error.message
    return message[:_LONGEST_MESSAGE]
