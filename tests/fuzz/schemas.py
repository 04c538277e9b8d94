"""JSON schemas, patterns and grammars. An answer that a schema's grammar admits must fit the schema."""

import json
import re

import jsonschema

from edge.decoding.options import Options
from edge.grammars.lark import lark_of
from edge.tools.toolbox import Toolbox
from tests.fuzz.damage import VALUES, changed, edited
from tests.support.grammars import LARK, Follower

_PATTERNS = ["^a+$", "b", "^[a-c]{1,3}$", "^(a|b1)*$", "^(?!a)[ab0]+$", "^(?=.*1)[ab1]{2,}$", "a$|^0", r"^\d\.?$"]
_SCRAPS = [*"ab^$()[]{}|*+?.\\-é\0/\n", r"\b", r"\p{L}", r"\x{", r"\u00e9", "(?i)", "(?<=a)", "(?!", "{2,1}", "{99999}"]
_CONSTANTS = [None, True, 0, 1, 1.0, 0.5, "", "a", "é", [], [1], {}, {"a": 1}]
_TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]


def _schema(random, depth):
    def inner():
        return _schema(random, depth - 1) if depth else random.choice([{}, {"type": random.choice(_TYPES)}])

    def several():
        return [inner() for _ in range(random.randint(1, 3))]

    def count():
        return random.randint(0, 3)

    def bound():
        return random.choice([-10, -1, 0, 0.5, 1, 2, 7, 100])

    def keys():
        return random.sample("ab0", random.randint(0, 2))

    numbers = dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], bound)
    numbers["multipleOf"] = lambda: random.choice([1, 2, 3, 0.5])
    strings = {"minLength": count, "maxLength": count, "pattern": lambda: random.choice(_PATTERNS)}
    arrays = {"items": inner, "prefixItems": several, "minItems": count, "maxItems": count, "uniqueItems": lambda: True}
    objects = {"properties": lambda: {key: inner() for key in keys()}, "required": keys, "minProperties": count}
    objects |= {"additionalProperties": lambda: random.choice([False, inner()]), "maxProperties": count}
    objects |= {"patternProperties": lambda: {random.choice(_PATTERNS): inner()}}
    objects |= {"propertyNames": lambda: {"pattern": random.choice(_PATTERNS)}}
    general = dict.fromkeys(["anyOf", "oneOf", "allOf"], several) | dict.fromkeys(["not", "if", "then"], inner)
    general |= {"enum": lambda: random.sample(_CONSTANTS, 3), "const": lambda: random.choice(_CONSTANTS)}
    general |= {"$ref": lambda: "#/$defs/a"}
    kind = random.choice(_TYPES)
    keywords = {"string": strings, "integer": numbers, "number": numbers, "array": arrays, "object": objects}
    schema = {key: make() for key, make in keywords.get(kind, {}).items() if random.random() < 0.35}
    if random.random() < 0.35:
        key = random.choice(sorted(general))
        schema[key] = general[key]()
    return schema | random.choice([{}, {"type": [kind, "null"]}, *[{"type": kind}] * 5]) if kind != "null" else schema


def prepare(_):
    def attempt(random):
        schema = _schema(random, random.randint(0, 2)) | {"$defs": {"a": {"type": ["integer", "array"]}}}
        if (kind := random.random()) < 0.1:
            option, sample = random.choice([("regex", random.choice(_PATTERNS)), ("grammar", LARK)])
            lark_of(option, edited(sample, random, _SCRAPS))
        elif kind < 0.25:
            Follower({"type": "string", "pattern": edited(random.choice(_PATTERNS), random, _SCRAPS)})
        elif kind < 0.5:
            schema = changed(schema, random, [*VALUES, "#", "#/$defs", "#/a/0", {"$ref": "#"}])
            if kind < 0.4:
                Options().overridden({"json_schema": schema})
                if isinstance(schema, dict):
                    Follower(schema)
            else:
                toolbox = Toolbox([{"name": "f", "parameters": schema}], rounds=0)
                toolbox.check_schemas()
                toolbox.problem("f", toolbox.with_types("f", {"a": json.dumps(random.choice(_CONSTANTS))}))
        else:
            follower, validator = Follower(schema), jsonschema.Draft202012Validator(schema)
            for _ in range(3):
                text = follower.walk(random, longest=60)
                if text is not None and not re.search(r"[\d.]{16}|\d[eE]", text):  # a float would round such a number
                    assert validator.is_valid(json.loads(text)), (text, schema)

    return attempt
