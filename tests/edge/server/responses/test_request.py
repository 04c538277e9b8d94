"""A request for a response asks what the same chat completion asks."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.edge.server.conftest import user
from tests.edge.server.responses.conftest import TOOL, whole
from tests.edge.server.test_chat import encoded
from tests.support.checkpoints import END
from tests.support.dialects import OSLO, ROME, WEATHER, hermes, turns
from tests.support.server_requests import ASK, CLIP, DRAWN, PICTURE, audio_part, image_part


def picture(url):
    return {"type": "input_image", "image_url": url, "detail": "auto"}


def test_a_response_is_the_reply_of_the_library(server, engine, respond):
    earlier = [user("Hello"), {"role": "assistant", "content": "Yes?"}]
    expected = engine.conversation(system="Be brief.", messages=earlier).send(ASK, top_k=9, **DRAWN)
    parts = [{"type": "input_text", "text": "Who is "}, {"type": "input_text", "text": "there?"}]
    options = {"max_output_tokens": DRAWN["max_tokens"], "temperature": DRAWN["temperature"]}
    extra = {"seed": DRAWN["seed"], "top_k": 9}
    got = respond(server, [*earlier, user(parts)], instructions="Be brief.", extra_body=extra, **options)
    assert (got.model, got.output_text, got.instructions) == ("org/tiny", expected.text, "Be brief.")
    assert (got.usage.input_tokens, got.usage.output_tokens) == (len(expected.prompt_ids), len(expected.token_ids))
    assert got.usage.total_tokens == len(expected.prompt_ids) + len(expected.token_ids)
    assert {name: getattr(got, name) for name in options} == options


def test_a_turn_that_is_sent_back_is_the_same_turn_of_a_chat(qwen, script, respond):
    turn = f"<think>\nAsk.\n</think>\n\nOne moment.\n{hermes(OSLO, ROME)}"
    script(turns(qwen.engine, turn, "Grey.", turn, "Grey."))
    first = respond(qwen, tools=[TOOL])
    calls = [item for item in first.output if item.type == "function_call"]
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": call.arguments} for call in calls]
    got = respond(qwen, [user(ASK), *first.output, *reversed(results)], tools=[TOOL])
    seen = qwen.served.latest.messages
    assert [message["role"] for message in seen] == ["user", "assistant", "tool", "tool", "assistant"]
    assert (seen[1]["reasoning_content"], json.loads(seen[2]["content"])) == ("Ask.", OSLO["arguments"])

    said = qwen.chat(tools=[WEATHER]).choices[0].message
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": call.function.arguments} for call in said.tool_calls
    ]
    expected = qwen.chat(messages=[user(ASK), said.model_dump(), *results], tools=[WEATHER])
    assert (got.output_text, got.usage.input_tokens) == ("Grey.", expected.usage.prompt_tokens)


def test_two_messages_of_the_assistant_stay_two(server):
    messages = [user("a"), {"role": "assistant", "content": "b"}, {"role": "assistant", "content": "c"}, user(ASK)]
    expected = server.chat(messages=messages, max_tokens=1).usage.prompt_tokens
    assert whole(server, messages, max_output_tokens=1).usage.input_tokens == expected


def test_tool_choice(qwen, script):
    ring, knock = ({"type": "function", "name": name} for name in ("ring", "knock"))
    call = turns(qwen.engine, hermes({"name": "ring", "arguments": {}}))
    no_call = [END, *call[1:]]  # the model would end its turn, and opens the call only if it must
    fields = {"tools": [ring, knock], "max_output_tokens": 60, "reasoning": {"effort": "none"}}

    def called(choice, wanted):
        script(wanted + [END] * 200)
        got = whole(qwen, tool_choice=choice, extra_body={"logit_bias": {call[0]: 10}}, **fields)
        assert got.to_dict()["tool_choice"] == choice
        return [item.name for item in got.output if item.type == "function_call"]

    def subset(tool):
        return {"type": "allowed_tools", "mode": "required", "tools": [tool]}

    assert (called("auto", call), called("none", call), called("auto", no_call)) == (["ring"], [], [])
    assert called("required", no_call) == called(ring, no_call) == called(subset(ring), no_call) == ["ring"]
    assert "ring" not in called(knock, call) + called(subset(knock), call)


def test_the_client_parses_structured_output(server):
    class Verdict(pydantic.BaseModel):
        wet: bool
        sky: Literal["grey", "blue"]

    fields = {"model": "any", "input": ASK, "text_format": Verdict}
    parsed = server.client.responses.parse(**fields).output_parsed
    assert isinstance(parsed, Verdict)
    with server.client.responses.stream(**fields) as stream:
        assert stream.get_final_response().output_parsed == parsed
    closing = {"logit_bias": dict.fromkeys(server.engine.tokenize("}"), 100)}
    assert whole(server, text={"format": {"type": "json_object"}}, extra_body=closing).output_text == "{}"


def test_the_client_parses_a_streamed_call_of_a_strict_tool(qwen, script):
    class Ring(pydantic.BaseModel):
        bell: Literal["front"]

    script(turns(qwen.engine, hermes({"name": "Ring", "arguments": {"bell": "side"}})) + [END] * 200)
    with qwen.client.responses.stream(model="any", input=ASK, tools=[openai.pydantic_function_tool(Ring)]) as stream:
        assert stream.get_final_response().output[0].parsed_arguments == Ring(bell="front")


def test_an_effort_is_a_thinking_budget(qwen, script):
    script(turns(qwen.engine, "<think>" + "x" * 150))
    got = whole(qwen, reasoning={"effort": "minimal", "summary": "auto"})
    assert (got.output[0].content[0].text, got.reasoning.effort) == ("x" * 128, "minimal")


def test_pictures_and_clips_reach_the_model_also_from_a_stored_turn(serve, omni):
    server, url, clip = serve(omni), f"data:image/png;base64,{encoded(PICTURE)}", audio_part(encoded(CLIP))
    first = whole(server, [user([picture(url), clip])], max_output_tokens=3)
    logprobs = {"max_output_tokens": 4, "include": ["message.output_text.logprobs"]}
    got = whole(server, previous_response_id=first.id, **logprobs)
    messages = [user([image_part(url), clip]), {"role": "assistant", "content": first.output_text}, user(ASK)]
    expected = server.chat(messages=messages, max_tokens=4, logprobs=True)
    assert got.usage.input_tokens == expected.usage.prompt_tokens
    assert got.output[0].content[0].logprobs[0].logprob == pytest.approx(
        expected.choices[0].logprobs.content[0].logprob, abs=1e-4
    )


def test_no_path_or_url_is_opened(serve, omni):
    server = serve(omni)
    for url in (str(PICTURE), PICTURE.as_uri(), f"{server.url}/page/icon.svg"):
        with pytest.raises(openai.BadRequestError, match="opens no URL or path") as refusal:
            whole(server, [user("a"), user([picture(url)])], instructions="Look.")
        assert refusal.value.param == "input[1].content[0]"


def test_fields_that_ask_for_nothing_pass_without_a_warning(server, caplog):
    neutral = {"background": False, "truncation": "disabled", "conversation": None, "service_tier": "auto"}
    hints = {"text": {"verbosity": "low"}, "include": ["reasoning.encrypted_content"], "max_tool_calls": 3}
    records = {"stream_options": {"include_obfuscation": False}, "metadata": {"a": "b"}, "user": "me"}
    got = whole(server, max_output_tokens=4, **neutral, **hints, **records)
    assert (got.output_text, got.metadata) == (whole(server, max_output_tokens=4).output_text, {"a": "b"})
    assert not [record for record in caplog.records if record.name == "edge"]


CALL = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
RESULT = {"type": "function_call_output", "call_id": "a", "output": "b"}


@pytest.mark.parametrize(
    ("fields", "cause", "param"),
    [
        ({"input": None}, "nothing to reply to", "input"),
        ({"input": []}, "nothing to reply to", "input"),
        ({"input": ["a"]}, "Expected `object`", "input[0]"),
        ({"input": [{"role": "tool", "content": "a"}]}, "'tool'", "input[0].role"),
        ({"input": [{"role": "user"}]}, "missing required field", "input[0].content"),
        ({"input": [{"type": ["message"]}]}, "not supported", "input[0].type"),
        ({"input": [{"type": "web_search_call", "id": "a"}]}, "not supported", "input[0].type"),
        ({"input": [user([{"type": "input_file", "file_data": "a"}])]}, "is a file", "input[0].content[0]"),
        ({"input": [user([{"type": "input_image", "file_id": "a"}])]}, "is a file", "input[0].content[0]"),
        ({"input": [CALL, RESULT | {"output": [picture("data:;base64,AAAA")]}]}, "no image", "input[1].output[0]"),
        ({"input": [user(ASK), RESULT]}, "answers no tool call", None),
        ({"input": [CALL | {"status": "incomplete"}]}, "nothing to reply to", "input"),
        ({"input": [CALL] * 513}, "more than 512", "input[512]"),
        ({"input": [user("a")] * 4097}, "at most 4,096", "input"),
        ({"input": "x" * 600}, "the context holds 512", None),
        ({"tools": [{"type": "web_search"}]}, "runs no tools itself", "tools[0].type"),
        ({"tools": [{"type": "custom", "name": "f"}]}, "runs no tools itself", "tools[0].type"),
        ({"tools": [WEATHER]}, "missing required field", "tools[0].name"),
        ({"tool_choice": {"type": "file_search"}}, "runs no tools itself", "tool_choice.type"),
        ({"tool_choice": "weather"}, "'weather'", "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "missing required", "text.format.schema"),
        ({"text": {"format": {"type": "json_object"}}, "json_schema": {}}, "give one", "text.format"),
        ({"background": True}, "stream it instead", "background"),
        ({"conversation": "conv_1"}, "previous_response_id", "conversation"),
        ({"prompt": {"id": "a"}}, "no stored prompts", "prompt"),
        ({"truncation": "auto"}, "shorten it first", "truncation"),
        ({"context_management": [{"type": "compaction"}]}, "shorten it first", "context_management"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.effort", "reasoning.mode"),
        ({"messages": [user(ASK)]}, "use input", "messages"),
        ({"response_format": {"type": "json_object"}}, "text.format", "response_format"),
        ({"n": 2}, "one reply", "n"),
        ({"temperature": -1}, "0 or more", "temperature"),
        ({"instuctions": "a"}, "did you mean instructions", "instuctions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_a_400_even_in_a_stream(server, fields, cause, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.client.responses.create(model="any", input=ASK, stream=True, extra_body=fields)
    assert cause in refusal.value.body["message"]
    assert refusal.value.param == param
