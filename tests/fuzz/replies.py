"""A model's replies: thoughts, and tool calls in every notation, both whole and streamed."""

import ast
import json
import warnings
from collections import defaultdict

from edge.chat.call_stream import CallStream
from edge.templates.markup import CALL_FORMATS, THOUGHTS
from edge.text import python_calls
from edge.text.reply_parser import ReplyParser
from edge.tools.toolbox import Toolbox
from tests.fuzz.damage import edited

_SCRAPS = [*" \n\"'{}[]()<>\\:,;=é\0", '"name"', '"arguments"', '"parameters"', "call:f", "None", "1e999", "\\ud800"]
_SCRAPS += ['{"name": "f", "arguments": {"a": [1, "b"]}}', '{"name":"f","parameters":', "[" * 2000, "9" * 5000]
_SCRAPS += [
    "f(",
    "<function=f>",
    "</function>",
    "<parameter=a>",
    "</parameter>",
    "\\x4",
    "\\ud83d\\ude00",
    "\ufdd0\ufdef",
]
_TYPES = {"text": "string", "count": "integer", "items": "array", "fields": "object", "either": ["string", "null"]}
_PARAMETERS = {"type": "object", "properties": {key: {"type": kind} for key, kind in _TYPES.items()}}
_TOOLS = [{"name": "f", "parameters": _PARAMETERS}, {"name": "g"}]


def _text(random):
    return "".join(random.choices([*"ab \n\"'\\{}[](),:é😀", "None", "12"], k=random.randint(0, 6)))


def _value(random, kind=None, depth=3):
    kind = kind or random.choice(["string", "integer", "other", *(["array", "object"] if depth else [])])
    if kind == "array":
        return [_value(random, depth=depth - 1) for _ in range(random.randint(0, 3))]
    if kind == "object":
        return {key: _value(random, depth=depth - 1) for key in random.sample("abc", random.randint(0, 3))}
    if kind == "other":
        return random.choice([None, True, False, -0.5, 1e-7, 1e22])
    return random.randint(-200, 200) if kind == "integer" else _text(random)


def _call(random):
    keys = random.sample(["text", "count", "items", "fields"], random.randint(0, 4))
    return {"name": "f", "arguments": {key: _value(random, _TYPES[key]) for key in keys}}


def _in_gemmas_notation(value, quote):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_in_gemmas_notation(item, quote)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_in_gemmas_notation(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else json.dumps(value)


def _written(call, form, random):
    arguments = call["arguments"]
    if form.quote:
        body = "call:f" + _in_gemmas_notation(arguments, form.quote)
    elif form.syntax == "python":
        body = "[f(" + ", ".join(f"{key}={value!r}" for key, value in arguments.items()) + ")]"
    elif form.syntax == "xml":
        texts = {key: value if key == "text" else json.dumps(value) for key, value in arguments.items()}
        tags = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
        body = f"\n<function=f>\n{tags}</function>\n"
    elif form.inner and random.random() < 0.5:
        body = f"f[ARGS]{json.dumps(arguments)}"
    else:
        body = json.dumps([call] if form.listed else call, ensure_ascii=random.random() < 0.5)
    return form.start + body + form.end


def _read(parser, toolbox, text, cuts):
    """The reasoning, the answer and the calls. Only a valid call's deltas may join to JSON."""
    stream, parts, deltas = CallStream(toolbox), [], []
    for start, end in zip([0, *cuts], [*cuts, None], strict=True):
        parts.append(parser.push(text[start:end]))
        if cuts and (so_far := parser.calls_so_far()):
            deltas += stream.update(so_far)
    parts.append(parser.push("", last=True))
    deltas += stream.finish_round(parser.calls)
    joined = defaultdict(str)
    for delta in deltas:
        joined[delta.id] += delta.arguments
    valid = {call.id: call.arguments for call in stream.calls if not call.error}
    assert {key: json.loads(each) for key, each in joined.items() if _is_json(each)} == valid, text
    calls = [(call.name, call.arguments, call.raw, call.error) for call in stream.calls]
    json.dumps([calls, list(joined.values())], allow_nan=False, ensure_ascii=False).encode()
    return *map("".join, zip(*parts, strict=True)), calls


def _is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _compare_with_python(random):
    text = edited(repr(_value(random)), random, _SCRAPS[:22])
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of unknown escapes
            ours, pythons = python_calls.read_value(text), ast.literal_eval(text)
    except (ValueError, SyntaxError, RecursionError):
        return
    assert ours == pythons, text


def prepare(_):
    toolbox = Toolbox(_TOOLS, rounds=0)

    def attempt(random):
        _compare_with_python(random)
        thought, form, opened = random.choice(THOUGHTS), random.choice(CALL_FORMATS), random.random() < 0.2
        markers = [thought.start, thought.end, *thought.around_answer, form.start, form.end, form.quote, *form.inner]
        special = {marker for marker in markers if marker and random.random() < 0.5}
        calls = [_call(random) for _ in range(random.randint(1, 3))]
        sound = thought.end * opened + "".join(_written(call, form, random) for call in calls)
        words = random.choices([*markers * 2, form.start, *_SCRAPS], k=random.randint(1, 20))
        soup = "".join(word if random.random() < 0.9 else word[: random.randint(0, len(word))] for word in words)
        text = random.choice([sound, soup, *[edited(sound, random, markers + _SCRAPS)] * 3])
        cuts = sorted(random.choices(range(len(text) + 1), k=random.choice([5, 40])))
        whole = _read(ReplyParser(thought, form, special, opened=opened), toolbox, text, [])
        assert whole == _read(ReplyParser(thought, form, special, opened=opened), toolbox, text, cuts), text
        if text == sound:
            assert [(call[1], call[3]) for call in whole[2]] == [(call["arguments"], None) for call in calls], text

    return attempt
