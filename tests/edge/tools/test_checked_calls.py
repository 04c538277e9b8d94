"""A call's arguments are the model's own, and are checked before anything runs."""

import dataclasses
import datetime
import json
from typing import Literal

import pytest

import edge
from edge.grammars import validation
from edge.tools.toolbox import Toolbox
from tests.support.checkpoints import END
from tests.support.dialects import CALLERS, DIALECTS, hermes, turns
from tests.support.tools import say as say

ROOM = {"type": "object", "properties": {"room": {"enum": ["kitchen", "bedroom"]}}, "required": ["room"]}
LIGHTS = {"name": "lights", "description": ".", "parameters": ROOM}
GARAGE = {"name": "lights", "arguments": {"room": "garage"}}
KITCHEN = {"name": "lights", "arguments": {"room": "kitchen"}}


def roles(chat):
    return [message["role"] for message in chat.messages]


def problem(parameters, arguments):
    return Toolbox([{"name": "f", "parameters": parameters}], 0).problem("f", arguments)


@pytest.fixture
def lit():
    return []


@pytest.fixture
def lights(lit):
    def lights(room: Literal["kitchen", "bedroom"]):
        lit.append(room)

    return lights


@pytest.mark.parametrize("strict", [None, True])
def test_an_escaped_letter_reaches_the_function(say, strict):
    def weather(city: str):
        seen.append(city)

    seen = []
    engine = say(r'<tool_call>{"arguments": {"city": "Z\u00fcrich"}, "name": "weather"}</tool_call>', "Grey.")
    engine.conversation(tools=[weather]).send("Rain?", strict_tools=strict)
    assert seen == ["Zürich"]


@pytest.mark.parametrize("choice", ["auto", "required", "lights"])
def test_a_wrong_value_is_reported_and_goes_back_to_the_model(dialects, script, lights, lit, choice):
    _, engine = dialects("qwen3")
    ending = [] if choice == "lights" else [END]  # a reply that can grow no more ends with no token
    for tool in (lights, LIGHTS):
        script(engine.tokenize(hermes(GARAGE)) + ending + turns(engine, "There is none."))
        chat = engine.conversation(tools=[tool])
        reply = chat.send("Light the garage.", tool_choice=choice)
        (call,) = reply.tool_calls
        assert (call.name, call.arguments, reply.text, lit) == ("lights", {"room": "garage"}, "There is none.", [])
        assert "'garage' is not one of" in call.error
        assert chat.messages[2]["content"] == f"Error: {call.error}"


def test_the_model_may_try_again(say, lights, lit):
    chat = say(hermes(GARAGE), hermes(KITCHEN), "Done.").conversation(tools=[lights])
    assert (chat.send("Go.").text, lit) == ("Done.", ["kitchen"])


@pytest.mark.parametrize("name", CALLERS)
@pytest.mark.parametrize("automatic", [True, False])
def test_in_each_format_a_name_is_not_forced_and_the_chat_goes_on(dialects, script, name, automatic):
    _, engine = dialects(name)
    script(turns(engine, DIALECTS[name].calls, "Sorry.", "Sorry."))
    chat = engine.conversation(tools=[LIGHTS], automatic_tool_calling=automatic)
    calls = chat.send("Rain?").tool_calls
    assert [(call.name, call.error) for call in calls] == [
        ("weather", "there is no tool weather; the tools are: lights")
    ] * 2
    assert roles(chat) == ["user", "assistant", *["tool", "tool", "assistant"] * automatic]
    assert engine.detokenize(chat.send("Well?").prompt_ids).count("Rome") == 1


def test_the_manual_loop_answers_only_the_sound_calls(say):
    chat = say(hermes(GARAGE, KITCHEN), "One is on.").conversation(tools=[LIGHTS], automatic_tool_calling=False)
    reply = chat.send("Go.")
    wrong, _ = reply.tool_calls
    while calls := [call for call in reply.tool_calls if not call.error]:
        reply = chat.send([{"role": "tool", "tool_call_id": call.id, "content": "on"} for call in calls])
    assert [message["content"] for message in chat.messages[2:]] == [f"Error: {wrong.error}", "on", "One is on."]


def test_a_strict_tool_is_forced_and_the_one_beside_it_is_not(dialects, script):
    _, engine = dialects("qwen3")
    tools = [LIGHTS | {"strict": True}, LIGHTS | {"name": "lamps"}]

    def written(name):
        text = hermes(GARAGE | {"name": name})
        script(turns(engine, text) + [END] * 500)
        chat = engine.conversation(tools=tools, automatic_tool_calling=False)
        return chat.send("Go.", max_tokens=500).tool_calls[0]

    forced = written("lights")
    assert (forced.error, forced.arguments["room"] in ("kitchen", "bedroom")) == (None, True)
    assert written("lamps").arguments == {"room": "garage"}


def test_an_answer_that_begins_like_a_bare_call_stays_an_answer(dialects, script):
    _, engine = dialects("llama3")
    script(turns(engine, text := '{"name": "Ada", "age": 36}'))
    assert engine.conversation(tools=[LIGHTS]).send("Who?").text == text


@pytest.mark.parametrize("arguments", [r'{"room": "C:\dir"}', '{"room": "garage", "room": "kitchen"}'])
def test_a_call_with_no_one_meaning_is_not_given_one(say, lights, lit, arguments):
    raw = f'<tool_call>{{"name": "lights", "arguments": {arguments}}}</tool_call>'
    (call,) = say(raw).conversation(tools=[lights]).send("Go.").tool_calls
    assert (call.raw, "cannot be read" in call.error, lit) == (raw, True, [])


def test_a_call_that_is_cut_off_anywhere_never_runs(say, lights, lit):
    text = hermes(KITCHEN)
    for limit in range(1, len(say().tokenize(text)), 3):
        say(text).conversation(tools=[lights]).send("Go.", max_tokens=limit)
    say("Stop. " + text).conversation(tools=[lights]).send("Go.", stop="Stop.")
    say(text + " Stop.").conversation(tools=[lights]).send("Go.", stop="Stop.")
    assert lit == []


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "string", "enum": ["a"], "nullable": True}, None, "b"),
        ({"type": "integer"}, 2.0, True),
        ({"multipleOf": 0.01}, 19.99, 19.999),
        ({"format": "date"}, "2024-02-29", "tomorrow"),
        ({"type": "string", "format": "colour"}, "red", 1),
        ({"pattern": r"^\d+$"}, "12", "12\n"),
        ({"pattern": r"^\p{Lu}[\w.-]$"}, "Éa", "Éé"),
        ({"patternProperties": {"^a": {"type": "null"}}, "additionalProperties": False}, {"ab": None}, {"b": None}),
        ({"properties": {"a": {}}}, {"a": 1}, {"b": 1}),
        ({"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {"const": 1}}}]}, {"a": 1, "b": 1}, {"b": 2}),
        ({"items": [{"type": "null"}]}, [None, 1], [1]),
        ({"minimum": 1, "exclusiveMinimum": True}, 2, 1),
    ],
    ids=str,
)
def test_what_a_schema_means(schema, valid, invalid):
    parameters = {"properties": {"v": schema}}
    assert problem(parameters, {"v": valid}) is None
    assert problem(parameters, {"v": invalid})


@pytest.mark.parametrize("keyword", ["pattern", "patternProperties"])
def test_a_pattern_that_would_run_for_ever_is_given_up(monkeypatch, keyword):
    monkeypatch.setattr(validation, "_SECONDS", 0.05)
    pattern, text = "^(a|aa)+$", "a" * 200 + "b"
    schema = {"$schema": "http://json-schema.org/draft-07/schema#"}
    schema[keyword] = pattern if keyword == "pattern" else {pattern: {}}
    assert "too long" in problem({"properties": {"v": schema}}, {"v": text if keyword == "pattern" else {text: 1}})


@pytest.mark.parametrize(
    ("schema", "cause"),
    [({"type": "whole"}, "whole"), ({"pattern": "(a"}, "is wrong"), ({"pattern": "((a{999}){999}){9}"}, "too much")],
)
def test_a_schema_that_is_not_valid_is_refused_before_the_reply(say, schema, cause):
    chat = say().conversation(tools=[{"name": "f", "parameters": {"properties": {"v": schema}}}])
    with pytest.raises(edge.UsageError, match=f"the schema of the tool f.*{cause}"):
        chat.send("Go.")
    assert chat.messages == []


@pytest.mark.parametrize(
    "parameters",
    [
        {"$ref": "#/$defs/a", "$defs": {"a": {"type": "whole"}}},
        {"propertyNames": {"pattern": 7}},
        {"$ref": "#/required", "required": ["a"]},
    ],
    ids=str,
)
def test_a_mistake_is_refused_where_the_check_of_a_draft_does_not_look(parameters):
    with pytest.raises(edge.UsageError, match="the schema of the tool f is not valid"):
        problem(parameters, {})


def test_a_reference_to_another_document_is_not_followed(tmp_path):
    (other := tmp_path / "other.json").write_text(json.dumps({"type": "integer"}))
    with pytest.raises(edge.UsageError, match="not within the schema"):
        problem({"properties": {"v": {"$ref": other.as_uri()}}}, {"v": 1})
    assert "cannot be checked" in problem({"properties": {"v": {"$dynamicRef": other.as_uri()}}}, {"v": 1})


@dataclasses.dataclass
class Node:
    size: int | None = None
    inner: "Node | None" = None


def test_no_argument_is_converted_to_another_meaning():
    def f(node: Node, counts: dict[int, bool], day: datetime.datetime | None = None):
        return [repr(node.size), counts]

    toolbox = Toolbox([f], 1)
    sound = {"node": {"size": 2.0}, "counts": {"3": True}}
    assert toolbox.problem("f", sound) is None
    assert toolbox.result(edge.ToolCall("id", "f", sound)) == '["2", {"3": true}]'
    for wrong in [{"node": {"inner": {"size": "null"}}}, {"node": {"sise": 1}}, {"counts": {"3": 1}}, {"day": "0"}]:
        assert toolbox.problem("f", sound | wrong), wrong
