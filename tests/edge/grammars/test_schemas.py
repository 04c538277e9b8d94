"""What pydantic, Zod and people write is enforced. jsonschema, and pydantic itself, are the judges."""

import datetime
import decimal
import enum
import json
import pathlib
import random
import re
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from edge.errors import UsageError
from tests.support.grammars import Follower


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    toys: set[Colour] = set()


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"
    friend: "Dog | None" = None


PYDANTIC = [
    (dict[Colour, bool], {"green": True}),
    (dict[pydantic.UUID4, bool], {"123e4567-e89b-42d3-a456-426614174000": True}),
    (dict[Annotated[str, pydantic.Field(max_length=2)], None], {"ab": None}),
    (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], {"friend": {}, "kind": "dog"}),
    (set[Colour], ["green", "red"]),
    (Annotated[set[bool | None], pydantic.Field(min_length=3)], [None, True, False]),
    (frozenset[tuple[bool, Colour]], [[True, "red"], [True, "green"]]),
    (tuple[bool, datetime.date], [True, "2024-02-29"]),
    (pathlib.Path, "a/b"),
    (pydantic.IPvAnyAddress, "::1"),
    (pydantic.Base64Bytes, "YQ=="),
]


def closed(properties, *optional):
    required = [key for key in properties if key not in optional]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


TEXT, FLAG = {"type": "string", "maxLength": 3}, {"type": "boolean"}
SAFE = {"type": "integer", "minimum": -(2**53 - 1), "maximum": 2**53 - 1}
RECORD = {"type": "object", "additionalProperties": FLAG}
# Each schema with some valid values and some others. The first ones are in the shapes that Zod writes.
SHAPES = {
    "record": (RECORD | {"propertyNames": {"type": "string"}}, [{"a": True}], [{"a": 1}]),
    "record by pattern": (RECORD | {"propertyNames": {"pattern": "^[ab]+$"}}, [{"ab": True}], [{"c": True}]),
    "record by enum": (
        RECORD | {"propertyNames": {"enum": ["a", "b"]}, "required": ["a"]},
        [{"b": True, "a": True}],
        [{"b": True}, {"a": True, "c": True}],
    ),
    "unknown format": (TEXT | {"format": "nanoid"}, ["a b"], [1]),
    "never": (closed({"a": {"not": {}}, "b": FLAG}, "a"), [{"b": True}], [{"a": 1, "b": True}]),
    "optional": ({"anyOf": [{"not": {}}, TEXT]}, ["a"], [None]),
    "steps": (SAFE | {"multipleOf": 5}, [-15, 9007199254740990], [7, 9007199254740995]),
    "cents": ({"type": "number", "multipleOf": 0.01, "minimum": 0, "maximum": 20}, [19.99], [0.001, 21]),
    "old tuple": (
        {"type": "array", "items": [FLAG, {"$ref": "#/items/0"}], "additionalItems": False},
        [[True, False]],
        [[True, 1], [True] * 3],
    ),
    "shared part": (
        closed({"a": TEXT, "b": {"$ref": "#/properties/a", "enum": ["x", "long"]}}),
        [{"a": "", "b": "x"}],
        [{"a": "", "b": "long"}],
    ),
    "intersection": (
        {"allOf": [RECORD | {"required": ["a"]}, {"required": ["b"]}], "maxProperties": 2},
        [{"b": True, "a": False}],
        [{"a": True}],
    ),
    "closed intersection": (
        {
            "type": "object",
            "allOf": [{"properties": {"a": FLAG}}, {"properties": {"b": TEXT}}],
            "unevaluatedProperties": False,
        },
        [{"a": True, "b": ""}],
        [{"c": True}],
    ),
    "either key": (
        closed({"a": FLAG, "b": FLAG}, "a", "b") | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": True}, {"b": True}],
        [{}, {"a": True, "b": True}],
    ),
    "either range": ({"type": "integer", "oneOf": [{"maximum": 5}, {"minimum": 3, "maximum": 9}]}, [2, 6], [3, 5, 10]),
    "condition": (
        closed({"a": FLAG, "b": TEXT}, "b")
        | {"if": {"properties": {"a": {"const": True}}}, "then": {"required": ["b"]}, "else": {"maxProperties": 1}},
        [{"a": True, "b": ""}, {"a": False}],
        [{"a": True}, {"a": False, "b": ""}],
    ),
    "dependency": (
        closed({"a": FLAG, "b": FLAG}, "a", "b") | {"dependentRequired": {"a": ["b"]}},
        [{"b": True}, {"a": True, "b": True}],
        [{"a": True}],
    ),
    "all but": (TEXT | {"not": {"anyOf": [{"enum": ["a", 1]}, {"pattern": "b$"}]}}, ["aa", "ba"], ["a", "ab"]),
    "counted keys": (
        RECORD | {"required": ["a"], "minProperties": 3},
        [dict.fromkeys("cab", True)],
        [dict.fromkeys("ab", True)],
    ),
    "overlapping patterns": (
        {
            "type": "object",
            "patternProperties": {"^a": {"enum": [1, 2]}, "b$": {"enum": [2, 3]}},
            "additionalProperties": False,
        },
        [{"a": 1, "b": 3, "ab": 2}],
        [{"ab": 1}, {"ab": 3}],
    ),
    "an impossible option": (closed({"a": TEXT | {"pattern": "^(?!a)a"}}, "a"), [{}], [{"a": "a"}]),
    "anchor": ({"$ref": "#flag", "$defs": {"a": FLAG | {"$anchor": "flag", "description": None}}}, [True], [1]),
}


def answers(follower, count=6):
    rng = random.Random(0)
    texts = list(filter(None, (follower.walk(rng) for _ in range(count))))
    assert texts
    return texts


@pytest.mark.parametrize(("annotation", "example"), PYDANTIC, ids=lambda value: str(value)[:40])
def test_pydantic_reads_each_answer_to_its_schema(annotation, example):
    adapter = pydantic.TypeAdapter(annotation)
    follower = Follower(adapter.json_schema())
    assert follower.admits(json.dumps(example))
    for text in answers(follower):
        jsonschema.validate(json.loads(text), adapter.json_schema())
        adapter.validate_json(text)


@pytest.mark.parametrize("name", SHAPES)
def test_just_the_valid_values_are_admitted(name):
    schema, valid, invalid = SHAPES[name]
    follower = Follower(schema)
    assert [value for value in valid + invalid if follower.admits(json.dumps(value))] == valid
    exact = json.loads(json.dumps(schema), parse_float=decimal.Decimal)  # in floats, 19.99 is no multiple of 0.01
    draft = jsonschema.Draft7Validator if name == "old tuple" else jsonschema.Draft202012Validator
    for text in answers(follower):
        draft(exact).validate(json.loads(text, parse_float=decimal.Decimal if name == "cents" else float))


@pytest.mark.parametrize(
    ("pattern", "letters"),
    [
        (r"^(?!\.)(?!.*\.\.)[a.]*a@a+$", "aa.@"),  # an e-mail address
        (r"^(?!^[-.]*$)-?0*\d*\.?\d*$", "-.01"),  # a decimal
        (r"^0*(?:\d{0,1}|(?=[\d.]{1,3}0*$)\d{0,1}\.\d{0,2}0*$)$", "01."),  # one with few digits
        (r"^P(?:\dW|(?!.*W)(?=\d|T\d)(\dD)?(T(?=\d)(\dH)?)?)$", "PP1WDTH"),  # a duration
        (r"^(?=.*A)(?=.*\d).{3,}?$", "Aa1"),  # a password
        (r"a(?!b)|(?=c$)", "abc"),
        (r"(^|,)(a(,|$)){2,3}", "aa,"),
        (r"a[^\s\S]|b[^\w\W]|c", "abc"),  # sets of no character
        (r"(?i)^(?!a)(?:b$)?$", "aAbB"),
    ],
)
def test_a_pattern_is_found_where_python_finds_it(pattern, letters):
    follower = Follower({"type": "string", "pattern": pattern, "maxLength": 8})
    rng = random.Random(1)
    texts = {"".join(rng.choices(letters, k=rng.randrange(6))) for _ in range(300)}
    texts |= {json.loads(text) for text in answers(follower)}
    found = {text for text in texts if re.search(pattern.replace("$", r"\Z"), text, re.ASCII)}
    assert found not in (set(), texts)
    assert {text for text in texts if follower.admits(json.dumps(text))} == found


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"contains": FLAG}, "contains"),
        ({"pattern": "^((?!a).)*$"}, "look-ahead within a repeat"),
        ({"not": {"items": FLAG}}, "breaks items"),
        ({"anyOf": [{"properties": {"a": FLAG}}], "unevaluatedProperties": False}, "unevaluatedProperties"),
        ({"$ref": "other.json"}, "not within the schema"),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"type": "text"}}}, "'text' is not valid"),
        ({"$ref": "#/parts/a", "parts": {"a": {"required": 1}}}, "required: 1 is not"),
        ({"anyOf": [{"$ref": "#"}], "minimum": 1}, "limit of 1,000,000 steps"),
        ({"dependentRequired": {f"a{index}": ["b"] for index in range(10)}}, "limit of 1,000 combinations"),
        (
            {"type": "array", "items": SAFE | {"minimum": 1, "maximum": 2}, "uniqueItems": True, "minItems": 3},
            "no value",
        ),
        ({"maximum": float("inf")}, "JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_with_its_cause(schema, cause):
    with pytest.raises(UsageError, match=cause):
        Follower(schema)
