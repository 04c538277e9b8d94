"""Multiplies out the references and combinations of plain schemas.

The result is a list of cases, of which a value must fit one. A case is a list of schemas, all of which it must fit,
and none of which has `$ref`, `allOf`, `anyOf`, `oneOf` or `not`.
"""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from edge.grammars.negation import breaches
from edge.grammars.plain import PlainSchema
from edge.grammars.schema_tree import KINDS, JsonSchema, Schema, comparable, kind_of, schemas_of_member

Case = list[JsonSchema]

_CHOICES = ("anyOf", "oneOf", "not")
_MOST_STEPS = 1_000_000
_DEPTH = 3  # levels of required keys in which a contradiction is looked for


class Combinations:
    """Finds the cases within one plain schema. Raises ValueError once that has taken too many steps."""

    def __init__(self, plain: PlainSchema) -> None:
        self._plain = plain
        self._steps = 0

    def cases(self, schemas: Sequence[Schema], depth: int = _DEPTH) -> Iterator[Case]:
        """The cases of a value that fits all of the schemas, without those that plainly contradict themselves."""
        pending: list[tuple[Case, Sequence[Schema]]] = [([], schemas)]  # a case so far, and what is still to be added
        while pending:
            known, further = pending.pop()
            self._steps += len(known) + len(further)
            if self._steps > _MOST_STEPS:
                raise ValueError(f"to combine its options takes more than the limit of {_MOST_STEPS:,} steps")
            found, choices = self._gather(further)
            case = [*known, *found]
            if self._is_contradictory(case, depth):
                continue
            if not choices:
                yield case
                continue
            choice, *later = choices
            pending += [(case, [option, *later]) for option in reversed(self._options(case, choice, depth))]

    def schemas_of_key(self, case: Case, key: str) -> list[Schema]:
        """The schemas that the value under an object's `key` must fit."""
        try:
            matched = [pattern for pattern in key_patterns(case) if self._plain.compile(pattern).search(key, timeout=1)]
        except TimeoutError as error:
            raise ValueError(f"a pattern takes too long on the key {key!r}") from error
        return [inner for schema in case for inner in schemas_of_member(schema, key, matched)]

    def _gather(self, schemas: Sequence[Schema]) -> tuple[Case, list[JsonSchema]]:
        """Follow `$ref` and `allOf`. Returns what holds for certain, and one schema for each choice that is left."""
        certain: Case = []
        choices: list[JsonSchema] = []
        followed = set()
        queue = list(schemas)
        for schema in queue:
            if schema is False:
                return [{"type": []}], []
            if schema is True:
                continue
            if "$ref" in schema and schema["$ref"] not in followed:
                followed.add(schema["$ref"])
                queue.append(self._plain.target(schema["$ref"]))
            queue += schema.get("allOf", ())
            choices += [{keyword: schema[keyword]} for keyword in _CHOICES if keyword in schema]
            if own := {key: value for key, value in schema.items() if key not in ("$ref", "allOf", *_CHOICES)}:
                certain.append(own)
        return certain, choices

    def _options(self, case: Case, choice: JsonSchema, depth: int) -> list[Schema]:
        """The schemas of which a value must fit at least one, to meet the choice."""
        if "not" in choice:
            return breaches(self._plain, choice["not"])
        if "anyOf" in choice:
            return list(choice["anyOf"])
        options = choice["oneOf"]
        demands = [[option] for option in options]
        for first, second in itertools.combinations(range(len(options)), 2):
            if self._may_fit([*case, options[first], options[second]], depth):
                demands[first].append({"not": options[second]})
                demands[second].append({"not": options[first]})
        return [{"allOf": demand} for demand in demands]

    def _may_fit(self, schemas: Sequence[Schema], depth: int) -> bool:
        return next(self.cases(schemas, depth), None) is not None

    def _is_contradictory(self, case: Case, depth: int) -> bool:
        """Whether the types, the constants or the required keys show that no value fits. Others may also not."""
        kinds = kinds_of(case)
        if not kinds or constants_of(case) == []:
            return True
        if kinds != ["object"] or depth == 0:
            return False
        for key in required_keys(case):
            inner = [schema for schema in self.schemas_of_key(case, key) if schema is not True]
            can_clash = len(inner) > 1 or False in inner
            if can_clash and not self._may_fit(inner, depth - 1):
                return True
        return False


def values_of(case: Case, keyword: str) -> list[Any]:
    """The keyword's value in each schema that has it."""
    return [schema[keyword] for schema in case if keyword in schema]


def limits_of(case: Case, lower: str, upper: str) -> tuple[int, int | None]:
    """The tightest limits on a count that the keywords `lower` and `upper` set."""
    least = max(map(int, values_of(case, lower)), default=0)
    most = min(map(int, values_of(case, upper)), default=None)
    return least, most


def kinds_of(case: Case) -> list[str]:
    """The types that all of the schemas allow. With "number" comes "integer"."""
    kinds = list(KINDS)
    for named in values_of(case, "type"):
        kinds = [kind for kind in kinds if kind in named or (kind == "integer" and "number" in named)]
    return kinds


def constants_of(case: Case) -> list[Any] | None:
    """The values that are in each `enum` and have an allowed type, or None if there is no `enum`."""
    listings = values_of(case, "enum")
    if not listings:
        return None
    kinds = kinds_of(case)
    values = [value for value in listings[0] if kind_of(value) in kinds]
    for listing in listings[1:]:
        listed = set(map(comparable, listing))
        values = [value for value in values if comparable(value) in listed]
    for excepted in values_of(case, "except"):
        values = [value for value in values if value not in excepted.get("enum", ())]
    return values


def required_keys(case: Case) -> list[str]:
    return list(dict.fromkeys(key for keys in values_of(case, "required") for key in keys))


def key_patterns(case: Case) -> list[str]:
    return list(dict.fromkeys(pattern for patterns in values_of(case, "patternProperties") for pattern in patterns))


def identity(schemas: Sequence[Schema]) -> str:
    """A text that is the same for lists with the same schemas."""
    return "".join(sorted({json.dumps(schema) for schema in schemas if schema is not True}))
