"""Tool calls held to their schemas, in each format, on models that would write anything."""

import functools
import json

import jsonschema
import llguidance
import pytest

import converters
import edge
from edge.executor import Executor
from edge.grammars import compiler
from tests.support.checkpoints import END, byte_level_tokenizer, save_llama, save_tokenizer
from tests.support.dialects import CALLERS, DIALECTS, OSLO, WEATHER, hermes, turns, weather

SHORT = {"type": "string", "maxLength": 4}
PLACE = {"type": "object", "properties": {"x": {"type": "boolean"}, "y": {"enum": [1.5, "é"]}}, "required": ["y"]}
PARAMETERS = {
    "book": {
        "type": "object",
        "properties": {
            "who": SHORT,
            "code": {"type": "string", "pattern": "^[A-C]{2}$"},
            "seats": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 9}, "maxItems": 2},
            "place": {"$ref": "#/$defs/place"},
            "note": {"anyOf": [SHORT, {"type": "null"}]},
        },
        "required": ["who", "place"],
        "$defs": {"place": PLACE},
    },
    "book.all": {"type": "object", "properties": {}},
}
TOOLS = [{"name": name, "description": ".", "parameters": parameters} for name, parameters in PARAMETERS.items()]
# A random model may list many calls.
RANDOM = {"temperature": 1.5, "max_tokens": 3000, "thinking": False, "strict_tools": True}
FORMATS = [*CALLERS, "qwen3 as text", "functiongemma as text"]


@pytest.fixture(scope="module")
def engines(dialects, tmp_path_factory):
    @functools.cache
    def engine(name):
        if name in DIALECTS:
            return dialects(name)[1]
        source = save_llama(tmp_path_factory.mktemp("text"), max_position_embeddings=4096)
        tokenizer = byte_level_tokenizer()
        tokenizer.add_tokens([">!"])  # ends a marker, and goes on with what no call begins with
        save_tokenizer(source, tokenizer, DIALECTS[name.split()[0]].template)
        return edge.Engine(converters.convert(source, source / "float.litertlm", quantize="none"), threads=1)

    return engine


@pytest.fixture
def nudge(monkeypatch, no_drafts):
    """Makes every model prefer these ids, one for each step, and then go its own way."""
    real = Executor.decode

    def nudge(ids):
        queue = iter(ids)

        def decode(self, token):
            logits = real(self, token).copy()
            if (wanted := next(queue, None)) is not None:
                logits[wanted] = 1000
            return logits

        monkeypatch.setattr(Executor, "decode", decode)

    return nudge


def assert_valid(reply):
    assert reply.tool_calls, reply
    for call in reply.tool_calls:
        assert call.error is None, call.raw
        jsonschema.validate(call.arguments, PARAMETERS[call.name] | {"additionalProperties": False})


def opening(name):
    calls = DIALECTS[name.removesuffix(" as text")].calls
    return '{"name"' if calls[0] == "{" else calls[: calls.index(">" if calls[0] == "<" else "]") + 1]


@pytest.mark.parametrize("name", FORMATS)
def test_a_forced_call_fits_its_schema(engines, name):
    for seed, choice in enumerate(["required", "book.all", *["book"] * 6]):
        chat = engines(name).conversation(tools=TOOLS)
        reply = chat.send("Go.", tool_choice=choice, seed=seed, logit_bias={END: 100}, **RANDOM)
        assert_valid(reply)
        assert (reply.text, reply.finish_reason) == ("", "stop")
        assert choice == "required" or [call.name for call in reply.tool_calls] == [choice]


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_that_the_model_opens_fits_its_schema(engines, nudge, name):
    engine = engines(name)
    for seed in range(5):
        nudge(engine.tokenize(opening(name)))
        assert_valid(engine.conversation(tools=TOOLS).send("Go.", seed=seed, logit_bias={END: 100}, **RANDOM))


@pytest.mark.parametrize("name", FORMATS)
def test_with_a_choice_of_none_no_call_is_opened(engines, nudge, name):
    engine = engines(name)
    nudge(ids := turns(engine, DIALECTS[name.removesuffix(" as text")].calls))
    reply = engine.conversation(tools=[WEATHER]).send("Go.", tool_choice="none", max_tokens=len(ids))
    assert reply.tool_calls == []
    assert not engine.detokenize(reply.token_ids).startswith(opening(name))


def test_a_token_cannot_carry_a_marker_into_a_broken_call(engines, nudge):
    engine = engines("qwen3 as text")
    nudge(engine.tokenize("<tool_call>!"))
    bias = {END: 100, engine.tokenize(">")[0]: 200}
    reply = engine.conversation(tools=TOOLS).send(
        "Go.", logit_bias=bias, max_tokens=len(engine.tokenize("<tool_call>!"))
    )
    assert engine.detokenize(reply.token_ids) == "<tool_call>"


def test_a_second_call_after_text_is_held_too(engines, nudge):
    engine, first = engines("qwen3"), hermes({"name": "book.all", "arguments": {}})
    nudge(engine.tokenize(f"One. {first} Two. <tool_call>"))
    reply = engine.conversation(tools=TOOLS).send("Go.", seed=0, logit_bias={END: 100}, **RANDOM)
    assert_valid(reply)
    assert (len(reply.tool_calls), reply.text.split()) == (2, ["One.", "Two."])


@pytest.mark.parametrize("options", [{"tool_choice": "required"}, {}], ids=str)
def test_after_a_round_of_calls_the_model_answers_in_the_grammar(engines, script, options):
    engine = engines("qwen3")
    script(turns(engine, f"<think>Ask.</think>\n\n{hermes(OSLO)}") + turns(engine, '"grey"'))
    chat = engine.conversation(tools=[weather])
    reply = chat.send("Rain?", json_schema={"const": "grey"}, **options)
    assert (reply.reasoning, json.loads(reply.text), chat.messages[2]["role"]) == ("Ask.", "grey", "tool")


@pytest.mark.parametrize("name", ["qwen3", "gemma4"])
def test_what_cannot_be_forced_is_checked(engines, script, name):
    engine = engines(name)
    properties = {"a": {"type": "array", "uniqueItems": True}, "b": {"type": "string", "pattern": "(?<!x)$"}}
    tool = {"name": "f", "description": ".", "parameters": {"type": "object", "properties": properties}}
    for arguments, sound in [({"a": [1, 2], "b": "y"}, True), ({"a": [1, 1]}, False), ({"b": "x"}, False)]:
        gemma = f"<|tool_call>call:f{json.dumps(arguments)}<tool_call|>"
        script(turns(engine, gemma if name == "gemma4" else hermes({"name": "f", "arguments": arguments})))
        chat = engine.conversation(tools=[tool], automatic_tool_calling=False)
        (call,) = chat.send("Go.", strict_tools=True).tool_calls
        assert (call.arguments, call.error is None) == (arguments, sound)


def test_strict_tools_that_are_too_large_together_are_refused_before_the_reply(engines, monkeypatch):
    monkeypatch.setattr(compiler, "LIMITS", llguidance.LLParserLimits(max_grammar_size=900))
    tools = [
        {"name": f"f{number}", "parameters": {"properties": {f"k{index}": {} for index in range(8)}}}
        for number in range(12)
    ]
    engine = engines("qwen3")
    engine.conversation(tools=tools[:2]).send("Go.", strict_tools=True, max_tokens=1)
    with pytest.raises(edge.UsageError, match="too much together"):
        engine.conversation(tools=tools).stream("Go.", strict_tools=True)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_arguments_may_be_a_string_that_holds_their_object(engines, script, choice):
    engine = engines("qwen3")
    text = hermes({"name": "weather", "arguments": json.dumps({"city": "Malmö"})})
    script(turns(engine, text))
    stream = engine.conversation(tools=[WEATHER]).stream("Go.", tool_choice=choice)
    streamed = "".join(delta.arguments for piece in stream for delta in piece.call_deltas)
    (call,) = stream.reply.tool_calls
    assert (call.raw, call.arguments, json.loads(streamed)) == (text, {"city": "Malmö"}, {"city": "Malmö"})


def test_an_unknown_choice_is_named(engines):
    chat = engines("qwen3").conversation(tools=[weather])
    with pytest.raises(edge.UsageError, match="required, weather, not 'rain'"):
        chat.send("Go.", tool_choice="rain")
    assert chat.messages == []
