"""A set has no item twice, however it is spelled and split into tokens, and a reply never gets stuck on one."""

import json
import random

import jsonschema
import numpy as np
import pytest

from edge.constraints.distinct import DistinctMatcher, compile_for_bytes
from edge.constraints.matcher import CompiledGrammar, TokenIndex
from edge.errors import UsageError
from edge.grammars.lark import lark_of
from tests.support.grammars import Follower, tokenizer_of


def set_of(items, **more):
    return {"type": "array", "uniqueItems": True, "items": items, **more}


@pytest.mark.parametrize(
    ("first", "same", "other"),
    [
        ('"ü/😀"', r'"\u00FC\/\ud83d\ude00"', '"ü/"'),
        ("100", "1.0e2", "1000"),
        ("0", "-0.0", "false"),
        ("true", "true", "1"),
        ('{"a":1,"b":[]}', '{ "b": [], "a": 1.0 }', '{"a":1}'),
        ("[1,[2]]", "[ 1, [2] ]", "[1,[2],3]"),
    ],
)
def test_items_are_compared_by_value(first, same, other):
    follower = Follower(set_of({}))
    assert follower.admits(f"[{first}, {other}]")
    assert not follower.admits(f"[{first}, {other}, {same}]")


def test_only_the_sets_of_a_schema_are_held():
    follower = Follower({"patternProperties": {"^s": set_of({})}, "properties": {"t": {"prefixItems": [set_of({})]}}})
    assert follower.admits('{"list": [1, 1], "s": [[1, 1]], "t": [[1], [1, 1], [1, 1]]}')
    assert not follower.admits('{"s": [1, 1]}')
    assert not follower.admits('{"t": [[1, 1]]}')


def test_a_repeated_key_does_not_count_twice():
    assert not Follower({"minProperties": 2}).admits(r'{"a": 1, "\u0061": 2}')


@pytest.mark.parametrize(
    "schema",
    [
        set_of({"enum": ["a", "ab", "b"]}, minItems=3),
        set_of({"type": "string", "pattern": "^[ab]{1,2}$"}, minItems=5),
        set_of({"type": "integer", "minimum": 9, "maximum": 11}, minItems=2),
        set_of(set_of({"const": "a"})),
        {
            "type": "object",
            "properties": {"a": {"const": 1}, "b": {"const": 1}},
            "minProperties": 2,
            "additionalProperties": False,
        },
    ],
    ids=["enum", "pattern", "integers", "nested", "keys"],
)
def test_tokens_that_span_items_lead_neither_to_a_repeat_nor_to_a_dead_end(schema):
    long = [b'["a","a"', b'","', b'",', b'"]', b'"a"', b"ab", b'b","b', b"10", b"9,9", b"[],[]", b"],[", b'":1,"a']
    tokens = [*(bytes([byte]) for byte in range(128)), *long, b"\xff<end>"]
    lark = lark_of("json_schema", json.dumps(schema))
    grammars = CompiledGrammar(lark, tokenizer_of(tokens), TokenIndex(tokens)), compile_for_bytes(lark)
    rng = random.Random(0)
    for _ in range(6):
        matcher = DistinctMatcher(*grammars, lark.outside)
        text = b""
        while not matcher.is_accepting():
            allowed = np.flatnonzero(np.unpackbits(matcher.allowed(np.zeros(len(tokens))), bitorder="little"))
            (token,) = rng.choices(allowed.tolist(), [len(tokens[token].strip()) ** 3 + 0.01 for token in allowed])
            assert matcher.consume([token])
            text += tokens[token]
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    ("items", "count"),
    [
        ({"type": "string", "pattern": "^[aü]{0,2}$"}, 7),
        ({"type": "string", "pattern": "^[ab]+$", "maxLength": 2, "not": {"const": "ab"}}, 5),
        ({"anyOf": [{"enum": ["a", 1, True]}, {"type": "string", "pattern": "^[ab]$"}, {"const": 1.0}]}, 4),
        ({"type": "integer", "exclusiveMinimum": 0, "maximum": 20, "multipleOf": 5}, 4),
        ({"type": ["number", "null"], "minimum": 0.1, "maximum": 0.3, "multipleOf": 0.1}, 4),
        (set_of({"type": "boolean"}), 5),
        ({"type": "object", "properties": {"a": {"type": "boolean"}}, "additionalProperties": False}, 3),
    ],
    ids=["pattern", "length", "union", "multiples", "fractions", "arrays", "objects"],
)
def test_a_set_that_cannot_be_filled_is_refused_before_the_reply(items, count):
    lark_of("json_schema", json.dumps(set_of(items, minItems=count)))
    with pytest.raises(UsageError, match="no value fits"):
        lark_of("json_schema", json.dumps(set_of(items, minItems=count + 1)))


@pytest.mark.parametrize(
    "items", [{}, {"type": "string", "pattern": "^a*b$"}, {"type": "array", "items": {"$ref": "#"}}]
)
def test_a_set_of_endlessly_many_values_can_be_filled(items):
    lark_of("json_schema", json.dumps(set_of(items, minItems=3)))


def test_an_object_with_too_few_keys_to_choose_from_is_refused_before_the_reply():
    schema = {"type": "object", "properties": {"a": {}}, "propertyNames": {"pattern": "^[abc]$"}}
    lark_of("json_schema", json.dumps(schema | {"minProperties": 3}))
    with pytest.raises(UsageError, match="no value fits"):
        lark_of("json_schema", json.dumps(schema | {"minProperties": 4}))


def test_a_model_that_would_repeat_itself_is_led_to_another_item(engine, script):
    script(engine.tokenize('["red","red"]') * 9)
    reply = engine.session().generate("Who?", json_schema=set_of({"enum": ["red", "tan"]}, minItems=2), max_tokens=99)
    assert json.loads(reply.text) == ["red", "tan"]
