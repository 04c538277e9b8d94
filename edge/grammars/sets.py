"""Where in an answer nothing may come twice: in an array with `uniqueItems`, and in an object whose keys are counted.

No grammar can hold that, so `edge.constraints.distinct` watches these places as the answer is written.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

from edge.grammars.schema_tree import JsonSchema, Schema, schemas_of_item, schemas_of_member, subschemas

if TYPE_CHECKING:
    from edge.grammars.plain import PlainSchema


class Place:
    """A place in an answer, with all schemas that may apply there. If any option of a union is a set, it is one."""

    def __init__(self, plain: "PlainSchema", schemas: Sequence[Schema]) -> None:
        self._plain = plain
        self._schemas = list(_applicable(plain, schemas))
        self._keys = {key for schema in self._schemas for key in schema.get("properties", ())}
        self._patterns = [pattern for schema in self._schemas for pattern in schema.get("patternProperties", ())]
        self._placed = max((len(schema.get("prefixItems", ())) for schema in self._schemas), default=0)
        self._inner: dict[Hashable, Place] = {}
        self.distinct_items = any(schema.get("uniqueItems") for schema in self._schemas)
        self.distinct_keys = any(map(_counts_keys, self._schemas))

    def item(self, index: int) -> "Place":
        """The place of an array's item."""
        index = min(index, self._placed)
        if index not in self._inner:
            self._inner[index] = Place(self._plain, schemas_of_item(self._schemas, index))
        return self._inner[index]

    def member(self, key: str) -> "Place":
        """The place of the value under an object's key."""
        listed = key if key in self._keys else None
        matched = tuple(pattern for pattern in self._patterns if self._may_match(pattern, key))
        if (listed, matched) not in self._inner:
            schemas = [inner for schema in self._schemas for inner in schemas_of_member(schema, listed, matched)]
            self._inner[listed, matched] = Place(self._plain, schemas)
        return self._inner[listed, matched]

    def _may_match(self, pattern: str, key: str) -> bool:
        try:
            return self._plain.compile(pattern).search(key, timeout=0.1) is not None
        except TimeoutError:
            return True


class GrammarWithSets(str):
    """The Lark for a schema that also has sets. `outside` is an array whose one item is the answer."""

    outside: Place


def with_sets(lark: str, plain: "PlainSchema") -> str:
    """The schema's grammar, as a `GrammarWithSets` if the schema has any."""
    parts = subschemas([plain.root, *plain.definitions.values()])
    if not any(part.get("uniqueItems") or _counts_keys(part) for part in parts):
        return lark
    grammar = GrammarWithSets(lark)
    grammar.outside = Place(plain, [{"items": plain.root}])
    return grammar


def _counts_keys(schema: JsonSchema) -> bool:
    """Whether the object's keys are counted. A grammar would count a repeated key twice."""
    return schema.get("minProperties", 0) > 0 or "maxProperties" in schema


def _applicable(plain: "PlainSchema", schemas: Sequence[Schema]) -> Iterator[JsonSchema]:
    """The schemas, and all that their references and combinations lead to."""
    seen = set()
    queue = list(schemas)
    for schema in queue:
        if isinstance(schema, bool) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        queue += [*schema.get("allOf", ()), *schema.get("anyOf", ()), *schema.get("oneOf", ()), schema.get("not", True)]
        if "$ref" in schema:
            queue.append(plain.target(schema["$ref"]))
