"""A grammar admits each spelling of a valid value, and none of an invalid one. json and jsonschema are the judges."""

import datetime
import ipaddress
import json
import random
from decimal import Decimal

import jsonschema
import llguidance
import numpy as np
import pytest

from edge.grammars.compiler import LIMITS, pack_grammar
from edge.grammars.lark import lark_of
from edge.text.tool_parser import read_calls
from edge.tools.toolbox import Toolbox
from tests.support.dialects import WEATHER

TEXTS = ["", "a", "Zürich", "Zurich", "a/b", "😀", "😀é\n", 'q"\\', "\x00\x7f", "日本語", "ab12", "AB", "b\n", "xa"]
NUMBERS = [0, 1, -1, 2, 7, 10, 99, 100, 120, 121, 3000, -40, -41, 0.5, 0.25, -0.5, 1.5, 1e-05, 0.001, 99.99, 1e22]
SCALARS = [*TEXTS, *NUMBERS, True, False, None]
PAIR = {"a": {"type": "integer"}, "é/": {"enum": ["Zürich", None]}}
SCHEMAS = [
    {},
    {"type": "string", "minLength": 1, "maxLength": 3},
    {"enum": ["Zürich", "a/b", "😀", "", 120, 0, 0.25, -40, None, True, [1, "a"], {"a": 1, "b": "a"}]},
    {"type": "string", "enum": ["a", "Zürich", 1], "maxLength": 2},
    {"type": "string", "pattern": "^.{2,6}$", "maxLength": 5},
    {"type": "string", "pattern": "^[a-zà-ÿZ/😀-😎]+$"},
    {"type": "string", "pattern": r"^a|ü|\d$"},
    {"type": "string", "pattern": "(?i)^(ab|[^a-z])"},
    {"type": "string", "pattern": "^(?!.*[0-9])(?=.*[aü]).{2,}$"},
    {"type": "object", "propertyNames": {"maxLength": 1}, "maxProperties": 2},
    {"type": "integer"},
    {"type": "integer", "minimum": -40, "exclusiveMaximum": 121},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    {"type": ["number", "null"], "minimum": -0.5, "exclusiveMaximum": 99.99},
    {"type": "number", "minimum": 0.001},
    {"type": "array", "prefixItems": [{"type": "integer"}, {"type": "string"}], "items": {"type": "number"}},
    {"type": "array", "items": {"type": ["integer", "string"]}, "minItems": 1, "maxItems": 2},
    {"type": "object", "properties": PAIR, "required": ["a"]},
    {"type": "object", "properties": PAIR | {"b": {}}, "additionalProperties": False},
    {"type": "object", "properties": {"a": False}, "minProperties": 1, "maxProperties": 2},
    {"type": "object", "patternProperties": {"^é": {"type": "string"}}, "additionalProperties": {"type": "number"}},
    {"allOf": [{"properties": PAIR}, {"type": "object", "required": ["b"], "properties": {"a": {"minimum": 2}}}]},
    {"anyOf": [{"type": "integer", "maximum": 7}, {"type": "array", "items": {"$ref": "#"}}]},
]
SHORT_ESCAPES = {'"': '"', "\\": "\\", "/": "/", "\n": "n"}


def any_value(rng, depth=2):
    kind = rng.choice(["scalar", "scalar", "array", "object"]) if depth else "scalar"
    if kind == "array":
        return [any_value(rng, rng.randrange(depth)) for _ in range(rng.randrange(4))]
    if kind == "object":
        return {key: any_value(rng, rng.randrange(depth)) for key in rng.sample(["a", "b", "é/"], rng.randrange(4))}
    return rng.choice(SCALARS)


def spelled_character(rng, character):
    units = character.encode("utf-16-be").hex()
    digits = "".join(rng.choice([digit, digit.upper()]) for digit in units)
    options = ["".join(f"\\u{digits[start : start + 4]}" for start in range(0, len(digits), 4))]
    if character in SHORT_ESCAPES:
        options.append("\\" + SHORT_ESCAPES[character])
    if character >= " " and character not in '"\\':
        options.append(character)
    return rng.choice(options)


def spelled_number(rng, number):
    exact = Decimal(str(number)).normalize()
    plain = f"{exact:f}"
    options = [plain, plain + ("0" if "." in plain else ".0")]
    mantissa, _, power = f"{exact:e}".partition("e")
    if number == 0:
        options += ["-0", "-0.0"]
    elif number % 1 or "." not in mantissa:
        options += [f"{mantissa}e{int(power)}", f"{mantissa}E{int(power):+03}"]
    return rng.choice(options)


def spelled(rng, value, quote=""):
    """With `quote`, in Gemma's notation."""

    def space():
        return rng.choice(["", "", " ", "\n    ", "\r\n\t"])

    def key(text):
        return text if quote and rng.random() < 0.5 else spelled(rng, text, quote)

    if isinstance(value, dict):
        pairs = rng.sample(list(value.items()), len(value))
        items = [f"{space()}{key(name)}{space()}:{space()}{spelled(rng, item, quote)}{space()}" for name, item in pairs]
        return "{" + (",".join(items) or space()) + "}"
    if isinstance(value, list):
        return "[" + (",".join(space() + spelled(rng, item, quote) + space() for item in value) or space()) + "]"
    if isinstance(value, str):
        if quote and rng.random() < 0.7:
            return quote + value + quote
        return '"' + "".join(spelled_character(rng, character) for character in value) + '"'
    return json.dumps(value) if value is None or isinstance(value, bool) else spelled_number(rng, value)


def admits(engine, lark, text):
    matcher = engine._model.vocabulary.matcher(lark)
    return matcher.consume(engine.tokenize(text)) and matcher.is_accepting()


def answers(engine, schema, text):
    return admits(engine, lark_of("json_schema", json.dumps(schema)), text)


def samples(rng, schema):
    """Values, each with whether it is valid. In Python alone, `$` also matches before a last line break."""
    judge = jsonschema.Draft202012Validator(json.loads(json.dumps(schema).replace('$"', '\\\\Z"')))
    values = [*SCALARS, *schema.get("enum", ()), *(any_value(rng) for _ in range(200))]
    values[:0] = [{"a": 7, "é/": "Zürich", "b": None}, {"a": 2}, {"é/": None, "a": 0}]
    return [(value, judge.is_valid(value)) for value in values]


@pytest.mark.parametrize("schema", SCHEMAS, ids=json.dumps)
def test_an_answer_is_admitted_in_any_spelling_if_it_is_valid(engine, schema):
    rng = random.Random(0)
    found = samples(rng, schema)
    assert any(valid for _, valid in found)
    for value, valid in found:
        text = spelled(rng, value)
        assert json.loads(text) == value
        assert answers(engine, schema, text) == valid, text


@pytest.mark.parametrize("schema", SCHEMAS, ids=json.dumps)
def test_random_bytes_that_a_grammar_allows_end_in_a_valid_value(schema):
    rng = random.Random(4)
    grammar = pack_grammar(lark_of("json_schema", json.dumps(schema)))
    start = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, limits=LIMITS)
    favourites = dict.fromkeys(b'"]}ab', 100)
    ended = 0
    for _ in range(10):
        matcher = start.deep_copy()
        text = bytearray()
        while len(text) < 600:
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            allowed = np.flatnonzero(mask[:255]).tolist()
            if matcher.is_accepting() and (not allowed or rng.random() < 0.3):
                break
            text += bytes(rng.choices(allowed, [favourites.get(byte, 1) for byte in allowed]))
            assert matcher.consume_token(text[-1])
        if matcher.is_accepting():
            jsonschema.validate(json.loads(text), schema)
            ended += 1
    assert ended


def call_grammar(engine, tools, strict):
    toolbox = Toolbox(tools, 0)
    model = engine._model
    return toolbox.grammar(model.text.markup.calls, model.vocabulary.term, toolbox.strict_names(strict)).opened()


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("name", ["qwen3", "gemma4"])
def test_a_call_is_admitted_in_any_spelling_and_if_not_strict_with_any_values(dialects, name, strict):
    _, engine = dialects(name)
    form = engine._model.text.markup.calls
    rng = random.Random(1)
    for schema in SCHEMAS[:-1]:
        if "properties" in schema:
            schema = {"additionalProperties": True} | schema
        parameters = {"type": "object", "properties": {"v": schema}}
        lark = call_grammar(engine, [{"name": "é/f", "parameters": parameters}, WEATHER], strict)
        for value, valid in samples(rng, schema)[:90]:
            if form.quote:
                text = "call:é/f" + spelled(rng, {"v": value}, form.quote) + form.end
            else:
                text = spelled(rng, {"name": "é/f", "arguments": {"v": value}}) + form.end
            assert admits(engine, lark, text) == (valid or not strict), (schema, text)
            if valid:
                assert next(read_calls(form.start + text, form))[:2] == ("é/f", {"v": value})


@pytest.mark.parametrize(
    ("name", "valid", "invalid"),
    [
        ("date-time", "2024-02-29T23:59:01.5+01:00", "2023-02-29T23:59:01Z"),
        ("time", "08:30:00Z", "24:30:00Z"),
        ("duration", "P1DT2H", "PT"),
        ("email", "a.b+c/d@example.org", "a..b@example.org"),
        ("hostname", "a-b.example.org", "-a.org"),
        ("ipv4", "192.0.2.255", "192.0.2.256"),
        ("uuid", "123e4567-e89b-12d3-A456-426614174000", "123e4567"),
        ("uri", "https://example.org/a%20b?c=d#e", "example.org/a b"),
    ],
)
def test_a_format_is_admitted_in_any_spelling(engine, name, valid, invalid):
    rng = random.Random(2)
    for _ in range(5):
        assert answers(engine, {"type": "string", "format": name}, spelled(rng, valid))
        assert not answers(engine, {"type": "string", "format": name}, spelled(rng, invalid))


def test_dates_and_addresses_are_those_of_pythons_own_readers(engine):
    rng = random.Random(3)
    years = (1900, 2000, 2023, 2024)
    dates = [f"{year}-{month:02}-{day:02}" for year in years for month in range(14) for day in (0, 28, 29, 30, 31)]
    groups = ["1", "aF", "0", "ffff", "2", "", "192.0.2.1"]
    addresses = [":".join(rng.choices(groups, k=rng.randrange(3, 10))) for _ in range(400)]
    for name, read, texts in [("date", datetime.date.fromisoformat, dates), ("ipv6", ipaddress.IPv6Address, addresses)]:
        for text in texts:
            try:
                valid = bool(read(text))
            except ValueError:
                valid = False
            assert answers(engine, {"type": "string", "format": name}, f'"{text}"') == valid, text


@pytest.mark.parametrize("text", [r'"\ud83d"', r'"\ude00a"', r'"\x"', '"\n"', "01", "1.", "[1,]", '{"a"}', "[ 1 2]"])
def test_what_is_not_json_is_not_admitted(engine, text):
    assert not answers(engine, {}, text)


def test_a_listed_key_comes_once_however_it_is_spelled(engine):
    schema = {"properties": {"a": {"type": "integer"}}}
    assert not answers(engine, schema, r'{"a": 1, "\u0061": 2}')
    assert not answers(engine, schema, r'{"\u0061": "text"}')


def test_a_large_object_takes_its_optional_keys_in_any_order(engine):
    required = [f"r{index}" for index in range(50)]
    optional = [f"o{index}" for index in range(200)]
    properties = {key: {"type": "integer"} for key in optional + required}
    schema = {"properties": properties, "required": required, "additionalProperties": False}
    assert answers(engine, schema, json.dumps(dict.fromkeys(optional[::-7] + required + ["o0"], 1)))
    assert not answers(engine, schema, json.dumps(dict.fromkeys(required[:-1], 1)))


def test_a_long_list_of_numbers_is_admitted(engine):
    schema = {"enum": list(range(1000))}
    assert [answers(engine, schema, text) for text in ("999", "9.99e2", "1000")] == [True, True, False]


def test_fixed_text_may_be_written_in_any_tokens(engine, script):
    text = " the weather in the town"
    ids = [token for character in text for token in engine.tokenize(character)]
    assert ids != engine.tokenize(text)
    script(ids)
    assert engine.session().generate("Who?", regex=text).token_ids == ids
