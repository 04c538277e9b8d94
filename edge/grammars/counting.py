"""Tells whether enough different values fit a schema to fill a set, by listing them."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any

from edge.grammars.combinations import Case, Combinations, constants_of, kinds_of, limits_of, required_keys, values_of
from edge.grammars.compiler import starts_of
from edge.grammars.plain import PlainSchema
from edge.grammars.schema_tree import Schema, comparable, schemas_of_item

_MOST_COUNTED = 1_000  # a set that needs more items than this is taken to have them
_MOST_STEPS = 50_000  # for all the sets of a schema. A byte of a string takes one.
_STEPS_PER_VALUE = 10
_LONGEST_TEXT = 200  # bytes. A search that gets so far may never come back.
_ABSENT = object()


class _TooManyError(Exception):
    """As many values as are wanted have been found, or there are too many to try."""


class ValueCounter:
    """Counts the values within a plain schema. Where there are too many to try, it takes them to be enough.

    `strings_of` gives the grammar of a case's strings, as `has_keys` takes them, or None if it has none.
    """

    def __init__(self, plain: PlainSchema, strings_of: Callable[[Case], str | None]) -> None:
        self._plain = plain
        self._combinations = Combinations(plain)
        self._strings_of = strings_of
        self._wanted = 0
        self._steps = 0

    def has_values(self, schemas: Sequence[Schema], wanted: int) -> bool:
        """Whether that many different values fit all of the schemas."""
        self._wanted = min(wanted, _MOST_COUNTED)
        try:
            self._values(schemas)
        except (_TooManyError, RecursionError, ValueError):
            return True
        return False

    def has_keys(self, grammars: Iterable[str], wanted: int) -> bool:
        """Whether that many different strings follow any of the grammars, in each of which a string follows a `>`."""
        keys = set()
        try:
            for key in itertools.chain.from_iterable(map(self._strings, grammars)):
                keys.add(key)
                if len(keys) == min(wanted, _MOST_COUNTED):
                    return True
        except (_TooManyError, ValueError):
            return True
        return False

    def _values(self, schemas: Sequence[Schema]) -> list[Any]:
        """All the values that fit, if they are fewer than are wanted."""
        found = {}
        for case in self._combinations.cases(schemas):
            self._spend(_STEPS_PER_VALUE)
            for value in self._candidates(case):
                self._spend(_STEPS_PER_VALUE)
                if self._plain.fitting([value], schemas):
                    found[comparable(value)] = value
                if len(found) == self._wanted:
                    raise _TooManyError
        return list(found.values())

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise _TooManyError

    def _strings(self, lark: str) -> Iterator[str]:
        for text, is_complete in starts_of(lark):
            self._spend(1)
            if len(text) > _LONGEST_TEXT:
                raise _TooManyError
            if is_complete:
                yield text.removeprefix(b">").decode()

    def _candidates(self, case: Case) -> Iterator[Any]:
        """Every value that fits the case, and perhaps others."""
        constants = constants_of(case)
        if constants is not None:
            yield from constants
            return
        kinds = kinds_of(case)
        if "null" in kinds:
            yield None
        if "boolean" in kinds:
            yield from (True, False)
        if "integer" in kinds:
            yield from _numbers(case, integer="number" not in kinds)
        if "string" in kinds and (lark := self._strings_of(case)):
            yield from self._strings(lark)
        if "array" in kinds:
            yield from self._arrays(case)
        if "object" in kinds:
            yield from self._objects(case)

    def _arrays(self, case: Case) -> Iterator[list[Any]]:
        least, most = limits_of(case, "minItems", "maxItems")
        is_set = any(values_of(case, "uniqueItems"))
        places: list[list[Any]] = []  # the values for each item
        while True:
            if len(places) >= least:
                yield from map(list, itertools.product(*places))
            if len(places) == most:
                return
            places.append(self._values(schemas_of_item(case, len(places))))
            different = {comparable(value) for values in places for value in values}
            if not places[-1] or (is_set and len(places) > len(different)):
                return

    def _objects(self, case: Case) -> Iterator[dict[str, Any]]:
        closed = [part for part in case if part.get("additionalProperties") is False]
        if not closed or closed[0].get("patternProperties"):
            raise _TooManyError
        required = required_keys(case)
        members = {}
        for key in closed[0].get("properties", ()):
            values = self._values(self._combinations.schemas_of_key(case, key))
            members[key] = values if key in required else [_ABSENT, *values]
        for chosen in itertools.product(*members.values()):
            yield {key: value for key, value in zip(members, chosen, strict=True) if value is not _ABSENT}


def _numbers(case: Case, *, integer: bool) -> Iterator[float]:
    lower = values_of(case, "minimum") + values_of(case, "exclusiveMinimum")
    upper = values_of(case, "maximum") + values_of(case, "exclusiveMaximum")
    if not (lower and upper):
        raise _TooManyError
    least, most = Fraction(str(max(lower))), Fraction(str(min(upper)))
    steps = [Fraction(str(step)) for step in values_of(case, "multipleOf")] + ([Fraction(1)] if integer else [])
    if not steps:
        if least < most:
            raise _TooManyError
        yield max(lower)
        return
    step = max(steps)
    for count in range(math.ceil(least / step), math.floor(most / step) + 1):
        number = count * step
        yield int(number) if number.denominator == 1 else float(number)
