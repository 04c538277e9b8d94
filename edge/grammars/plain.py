"""Rewrites a JSON schema of any draft in a few keywords of draft 2020-12, so that each idea has one spelling.

A plain schema has no annotations. Its `type` is a list, a `const` is an `enum`, a `format` is a `pattern`, and
conditions are spelled out with `anyOf` and `not`.
"""

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import referencing
import referencing.jsonschema

from edge.grammars import strings
from edge.grammars.patterns import FORMATS, compile_pattern
from edge.grammars.schema_tree import JsonSchema, Schema, subschemas
from edge.grammars.searches import check_search
from edge.grammars.validation import check_keywords, fitting, look_up

_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_COPIED = (*_COUNTS, "enum", "multipleOf", "required", "uniqueItems")
_REFUSED = ("contains", "$dynamicRef", "$recursiveRef")
_CONDITIONAL = ("anyOf", "oneOf", "if", "dependentSchemas", "dependencies")
_DESCRIBE_PARTS = ("properties", "patternProperties", "additionalProperties", "prefixItems", "items", "$ref")
_DEFINITIONS = "#/$defs/"


class PlainSchema:
    """The plain form of `schema`, in `root`. Raises ValueError if it is wrong, or asks what no grammar can hold.

    If `lenient`, it asks less instead: it leaves out what no grammar can hold, and all that would need a negation.
    """

    def __init__(self, schema: Schema, *, lenient: bool = False) -> None:
        self.definitions: dict[str, Schema] = {}  # all that references lead to
        # What is worked out for a pattern is kept with its schema, so that no other caller's request gets faster.
        self.compile = functools.cache(compile_pattern)
        self.escaped = functools.cache(strings.escaped)
        self.verbatim = functools.cache(strings.verbatim)
        self._check_search = functools.cache(check_search)
        self._lenient = lenient
        self._names: dict[int, str] = {}  # of the definitions, by the id of what they were made from
        self._checked = {id(part) for part in subschemas(schema)}
        check_keywords(schema)
        is_old = any(map(_is_in_draft_7, subschemas(schema)))
        self._dialect = referencing.jsonschema.DRAFT7 if is_old else referencing.jsonschema.DRAFT202012
        resolver = referencing.Registry().resolver_with_root(self._dialect.create_resource(schema))
        self.root = self._rewrite(schema, resolver)
        # JSON has no NaN and no half of a surrogate pair. For those, this raises.
        json.dumps([self.root, self.definitions], allow_nan=False, ensure_ascii=False).encode()

    def target(self, reference: str) -> Schema:
        """What a `$ref` of the plain schema leads to."""
        return self.definitions[reference.removeprefix(_DEFINITIONS)]

    def fitting(self, values: Sequence[Any], schemas: Sequence[Schema]) -> list[Any]:
        """The values that fit all of these plain schemas."""
        if not schemas:
            return list(values)
        return fitting(values, {"$defs": self.definitions, "allOf": list(schemas)}, self.compile)

    def _nested(self, schema: Schema, resolver: Any) -> Schema:
        """Rewrite a schema within another. If it has an `$id`, its references are relative to that."""
        return self._rewrite(schema, self._entered(schema, resolver))

    def _entered(self, schema: Schema, resolver: Any) -> Any:
        if isinstance(schema, bool):
            return resolver
        return resolver.in_subresource(self._dialect.create_resource(schema))

    def _rewrite(self, schema: Schema, resolver: Any) -> Schema:
        if isinstance(schema, bool):
            return schema
        for keyword in _REFUSED:
            if keyword in schema:
                self._refuse(f"no grammar can hold {keyword}")
        parts = [
            *self._scalar_parts(schema),
            *self._array_parts(schema, resolver),
            *self._object_parts(schema, resolver),
            *self._combined_parts(schema, resolver),
            *self._conditional_parts(schema, resolver),
            *self._unevaluated_parts(schema, resolver),
        ]
        plain = {keyword: schema[keyword] for keyword in _COPIED if keyword in schema}
        for part in parts:
            if part is False:
                return False
            if part is not True:
                plain.setdefault("allOf", []).append(part)
        return plain or True

    def _refuse(self, reason: str) -> None:
        if not self._lenient:
            raise ValueError(reason)

    def _can_hold(self, pattern: str) -> bool:
        try:
            self._check_search(pattern)
        except ValueError as error:
            self._refuse(str(error))
            return False
        return True

    def _scalar_parts(self, schema: JsonSchema) -> Iterator[Schema]:
        if "type" in schema:
            kinds = schema["type"]
            yield {"type": [kinds] if isinstance(kinds, str) else kinds}
        if "const" in schema:
            yield {"enum": [schema["const"]]}
        if "pattern" in schema and self._can_hold(schema["pattern"]):
            yield {"pattern": schema["pattern"]}
        if schema.get("format") in FORMATS:
            yield {"pattern": FORMATS[schema["format"]]}
        for inclusive, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if inclusive in schema:  # in draft 4, the exclusive keyword is a switch on the inclusive one
                keyword = exclusive if schema.get(exclusive) is True else inclusive
                yield {keyword: schema[inclusive]}
            if not isinstance(schema.get(exclusive, False), bool):
                yield {exclusive: schema[exclusive]}

    def _array_parts(self, schema: JsonSchema, resolver: Any) -> Iterator[Schema]:
        first, later = _item_schemas(schema)
        if first or later is not None:
            first = [self._nested(item, resolver) for item in first]
            later = True if later is None else self._nested(later, resolver)
            yield {"prefixItems": first, "items": later} if first else {"items": later}

    def _object_parts(self, schema: JsonSchema, resolver: Any) -> Iterator[Schema]:
        members: JsonSchema = {}
        if "properties" in schema:
            members["properties"] = {key: self._nested(inner, resolver) for key, inner in schema["properties"].items()}
        patterns = schema.get("patternProperties", {})
        if all(map(self._can_hold, patterns)):
            if patterns:
                members["patternProperties"] = {key: self._nested(inner, resolver) for key, inner in patterns.items()}
            if "additionalProperties" in schema:
                members["additionalProperties"] = self._nested(schema["additionalProperties"], resolver)
        yield members or True
        if "propertyNames" in schema:
            yield {"propertyNames": self._nested(schema["propertyNames"], resolver)}
        # OpenAPI's keyword. pydantic cannot read a value without its tag, even where the tag has a default.
        discriminator = schema.get("discriminator")
        if isinstance(discriminator, dict) and isinstance(discriminator.get("propertyName"), str):
            yield {"required": [discriminator["propertyName"]]}

    def _combined_parts(self, schema: JsonSchema, resolver: Any) -> Iterator[Schema]:
        if "$ref" in schema:
            yield {"$ref": self._define(schema["$ref"], resolver)}
        for inner in schema.get("allOf", ()):
            yield self._nested(inner, resolver)
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                options = [self._nested(option, resolver) for option in schema[keyword]]
                yield {"anyOf" if self._lenient else keyword: options}
        if "not" in schema and not self._lenient:
            inner = self._nested(schema["not"], resolver)
            yield not inner if isinstance(inner, bool) else {"not": inner}

    def _conditional_parts(self, schema: JsonSchema, resolver: Any) -> Iterator[Schema]:
        if "if" in schema and not self._lenient:
            test, then, otherwise = (self._nested(schema.get(key, True), resolver) for key in ("if", "then", "else"))
            if not (then is True and otherwise is True):
                yield {"anyOf": [{"allOf": [test, then]}, {"allOf": [{"not": test}, otherwise]}]}
        for keyword in ("dependentRequired", "dependentSchemas", "dependencies"):
            for key, needs in schema.get(keyword, {}).items():
                needs = {"required": needs} if isinstance(needs, list) else self._nested(needs, resolver)
                present = {"type": ["object"], "required": [key], "allOf": [needs]}
                yield {"anyOf": [{"properties": {key: False}}, present]}

    def _unevaluated_parts(self, schema: JsonSchema, resolver: Any) -> Iterator[Schema]:
        """`unevaluatedProperties` is an `additionalProperties` that also knows the keys of `allOf` and `$ref`."""
        for keyword in ("unevaluatedProperties", "unevaluatedItems"):
            if schema.get(keyword, True) is True:
                continue
            applied = list(self._always_applied(schema, resolver))
            if any(keyword in part for part in applied[1:]):
                continue  # that one leaves nothing unevaluated
            if any(map(_describes_parts_conditionally, applied)):
                self._refuse(f"no grammar can hold {keyword} beside anyOf, oneOf or a condition")
                continue
            rest = self._nested(schema[keyword], resolver)
            if keyword == "unevaluatedItems":
                layouts = [_item_schemas(part) for part in applied]
                placed = max(len(first) for first, _ in layouts)
                if all(later is None for _, later in layouts):
                    yield {"prefixItems": [True] * placed, "items": rest} if placed else {"items": rest}
            elif not any("additionalProperties" in part for part in applied):
                keys = {key: True for part in applied for key in part.get("properties", ())}
                patterns = {pattern: True for part in applied for pattern in part.get("patternProperties", ())}
                if all(map(self._can_hold, patterns)):
                    yield {"properties": keys, "patternProperties": patterns, "additionalProperties": rest}

    def _always_applied(self, schema: Schema, resolver: Any) -> Iterator[JsonSchema]:
        """The schema, and those that its `$ref` and `allOf` apply to the same value."""
        if isinstance(schema, bool):
            return
        yield schema
        if "$ref" in schema:
            found = self._look_up(schema["$ref"], resolver)
            yield from self._always_applied(found.contents, found.resolver)
        for inner in schema.get("allOf", ()):
            yield from self._always_applied(inner, self._entered(inner, resolver))

    def _look_up(self, reference: str, resolver: Any) -> Any:
        found = look_up(resolver, reference)
        if id(found.contents) not in self._checked:  # it lies under a key that is no keyword
            check_keywords(found.contents)
            self._checked.add(id(found.contents))
        return found

    def _define(self, reference: str, resolver: Any) -> str:
        """The plain reference for `reference`. Its target is named before it is rewritten, as it may hold itself."""
        found = self._look_up(reference, resolver)
        if id(found.contents) not in self._names:
            name = str(len(self._names))
            self._names[id(found.contents)] = name
            self.definitions[name] = self._rewrite(found.contents, found.resolver)
        return _DEFINITIONS + self._names[id(found.contents)]


def _is_in_draft_7(schema: JsonSchema) -> bool:
    """Whether it has a spelling that references could not be followed through in draft 2020-12."""
    return isinstance(schema.get("items"), list) or schema.get("$id", "").startswith("#")


def _item_schemas(schema: JsonSchema) -> tuple[list[Schema], Schema | None]:
    """The schemas of the first items, and that of all later ones, if any. Older drafts have other words for them."""
    if isinstance(schema.get("items"), list):
        return schema["items"], schema.get("additionalItems")
    return schema.get("prefixItems", []), schema.get("items")


def _describes_parts_conditionally(schema: JsonSchema) -> bool:
    """Whether it depends on the value which of its keys or items the schema describes."""
    if not schema.keys() & set(_CONDITIONAL):
        return False
    branches = {keyword: schema[keyword] for keyword in (*_CONDITIONAL, "then", "else") if keyword in schema}
    describing = {*_DESCRIBE_PARTS, "unevaluatedProperties", "unevaluatedItems", "contains"}
    return any(part.keys() & describing for part in subschemas(branches))
