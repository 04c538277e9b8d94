"""Chat completions through OpenAI's client, whole and streamed, beside the library's replies."""

import base64
import json
import math
from typing import Literal

import openai
import pydantic
import pytest

import edge
from tests.edge.chat.test_call_stream import is_json
from tests.edge.server.conftest import user
from tests.support.checkpoints import END
from tests.support.dialects import DIALECTS, OSLO, ROME, WEATHER, hermes, turns
from tests.support.server_requests import ASK, CLIP, DRAWN, PICTURE, audio_part, image_part

SAID = {"role": "assistant", "content": None}


def encoded(path):
    return base64.b64encode(path.read_bytes()).decode()


def calls_of(choice):
    """The calls that a client could run. In a stream, one that proved invalid has arguments that are not JSON."""
    functions = [call.function for call in choice.message.tool_calls or []]
    return [{"name": one.name, "arguments": json.loads(one.arguments)} for one in functions if is_json(one.arguments)]


def bell(name, strict):
    parameters = {"type": "object", "properties": {"bell": {"enum": ["front"]}}, "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


@pytest.fixture
def qwen(serve, dialects):
    return serve(dialects("qwen3")[1])


def test_a_chat_gets_the_reply_of_the_library(server, engine, way):
    earlier = [user("Hello"), {"role": "assistant", "content": "Yes?"}]
    expected = engine.conversation(system="Be brief.", messages=earlier).send(ASK, max_tokens=9)
    parts = [{"type": "text", "text": "Who is "}, {"type": "text", "text": "there?"}]
    got = way(server, messages=[{"role": "developer", "content": "Be brief."}, *earlier, user(parts)], max_tokens=9)
    assert (got.model, got.choices[0].message.content) == ("org/tiny", expected.text)
    assert (got.usage.prompt_tokens, got.usage.completion_tokens) == (len(expected.prompt_ids), 9)
    assert got.usage.total_tokens == len(expected.prompt_ids) + 9


def test_an_earlier_refusal_is_what_the_assistant_said(server):
    def after(said):
        return server.chat(messages=[user("a"), SAID | said, user(ASK)], max_tokens=1).usage.prompt_tokens

    assert after({"refusal": "I cannot."}) == after({"content": "I cannot."}) > after({})


def test_a_system_message_at_the_end_is_answered(server):
    alone = server.chat(messages=[{"role": "system", "content": ASK}], max_tokens=5)
    assert alone.choices == server.chat(max_tokens=5).choices


@pytest.mark.parametrize(
    "option",
    [
        {"top_p": 0.2},
        {"seed": 4},
        {"presence_penalty": -9},
        {"frequency_penalty": -9},
        {"logit_bias": {70: 100}},
        {"top_k": 2},
        {"min_p": 0.7},
        {"regex": "[ab]{5}"},
        {"negative_prompt": "No.", "guidance_scale": 9},
    ],
    ids=lambda option: next(iter(option)),
)
def test_each_option_has_the_effect_that_it_has_in_the_library(server, engine, option):
    expected = engine.conversation().send(ASK, **DRAWN | option).text
    assert expected != engine.conversation().send(ASK, **DRAWN).text
    assert server.chat(extra_body=DRAWN | option).choices[0].message.content == expected


def test_nulls_and_the_fields_of_other_servers_change_nothing(server, caplog):
    extras = {"stop": None, "tools": None, "n": None, "user": "me", "store": False, "cache_prompt": True}
    assert server.chat(extra_body=DRAWN | extras).choices == server.chat(**DRAWN).choices
    assert [record.args for record in caplog.records if record.name == "edge"] == [("cache_prompt",)]
    assert server.chat(**DRAWN | {"seed": -7}).choices == server.chat(**DRAWN | {"seed": -7}).choices


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({}, "Ærø\u2028 is far", "stop"),
        ({"stop": " is"}, "Ærø\u2028", "stop"),
        ({"stop": ["x", "far"]}, "Ærø\u2028 is ", "stop"),
        ({"max_tokens": 2}, "Æ", "length"),
        ({"max_completion_tokens": 2, "max_tokens": 50}, "Æ", "length"),
    ],
)
def test_finish_reasons(server, engine, script, way, fields, text, reason):
    script(turns(engine, "Ærø\u2028 is far"))
    (choice,) = way(server, **fields).choices
    assert (choice.message.content, choice.finish_reason) == (text, reason)


def test_a_full_context_is_length_and_a_prompt_that_does_not_fit_is_a_400(server, engine, way):
    got = way(server, "x" * (engine.context - 30), logit_bias={END: -100})
    assert (got.choices[0].finish_reason, got.usage.total_tokens) == ("length", engine.context)
    with pytest.raises(openai.BadRequestError, match="the context holds 512") as refusal:
        way(server, "x" * engine.context)
    assert (refusal.value.code, refusal.value.type) == ("context_length_exceeded", "invalid_request_error")


@pytest.mark.parametrize(("n", "extra"), [(10, {}), (2, {"negative_prompt": "No."})])
def test_choice_i_is_drawn_with_seed_plus_i(server, engine, way, n, extra):
    expected = [engine.conversation().send(ASK, **DRAWN | extra | {"seed": 3 + index}) for index in range(n)]
    got = way(server, n=n, extra_body=extra, **DRAWN)
    assert [(one.index, one.message.content) for one in got.choices] == list(enumerate(one.text for one in expected))
    assert got.usage.prompt_tokens == len(expected[0].prompt_ids)
    assert got.usage.completion_tokens == sum(len(reply.token_ids) for reply in expected)


def test_logprobs_are_those_of_the_library(server, engine, way):
    expected = engine.conversation().send(ASK, top_logprobs=3, **DRAWN).logprobs
    got = way(server, logprobs=True, top_logprobs=3, **DRAWN).choices[0].logprobs.content
    assert [entry.logprob for entry in got] == pytest.approx([entry.logprob for entry in expected], abs=1e-4)
    tops = [(token, value) for entry in expected for token, value in entry.top.items()]
    assert len(tops) == 36
    for top, (token, value) in zip((top for entry in got for top in entry.top_logprobs), tops, strict=True):
        assert top.token == (engine.detokenize([token]) or f"<[{token}]>")  # the logits are wider than the tokenizer
        assert math.isclose(top.logprob, value, abs_tol=1e-4)


def test_an_empty_reply_has_an_empty_list_of_logprobs(server):
    assert server.chat(logprobs=True, logit_bias={END: 100}).choices[0].logprobs.content == []


def test_the_bytes_of_tokens_spell_characters_that_they_split(server, engine, script, way):
    script(turns(engine, "世界 👩‍🚀"))
    entries = way(server, logprobs=True).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "世界 👩‍🚀"


def test_response_format(server):
    class Verdict(pydantic.BaseModel):
        wet: bool
        sky: Literal["grey", "blue"]

    parsed = server.client.chat.completions.parse(model="any", messages=[user(ASK)], response_format=Verdict)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    closing = dict.fromkeys(server.engine.tokenize("}"), 100)
    assert server.chat(response_format={"type": "json_object"}, logit_bias=closing).choices[0].message.content == "{}"


def test_reasoning_comes_apart_from_the_answer(qwen, script, way):
    script(turns(qwen.engine, "<think>\nthe ferry\n</think>\n\nAlice"))
    got = way(qwen)
    assert (got.choices[0].message.reasoning_content, got.choices[0].message.content) == ("the ferry", "Alice")
    assert got.usage.completion_tokens_details.reasoning_tokens == len(qwen.engine.tokenize("the ferry"))


def test_reasoning_effort_is_a_thinking_budget(qwen, script):
    for effort, length in (("minimal", 128), ("low", 150)):
        script(turns(qwen.engine, "<think>" + "x" * 150))
        assert qwen.chat(reasoning_effort=effort).choices[0].message.reasoning_content == "x" * length
    script([END] * 3)
    off = qwen.engine.conversation().send(ASK, thinking=False).prompt_ids
    assert qwen.chat(reasoning_effort="none").usage.prompt_tokens == len(off) != qwen.chat().usage.prompt_tokens


def test_tool_calls_go_out_and_their_results_come_back(qwen, script, way):
    script(turns(qwen.engine, hermes(OSLO, ROME), "Grey.", hermes(OSLO, ROME), "Grey."))
    (choice,) = way(qwen, tools=[WEATHER]).choices
    assert (choice.finish_reason, calls_of(choice)) == ("tool_calls", [OSLO, ROME])
    assert not choice.message.content
    results = [{"role": "tool", "tool_call_id": call.id, "content": call.id} for call in choice.message.tool_calls]
    messages = [user(ASK), choice.message.model_dump(), *reversed(results)]
    got = qwen.streamed(messages=messages, tools=[WEATHER])
    assert [(one.message.content, one.finish_reason) for one in got.choices] == [("Grey.", "stop")]

    chat = qwen.engine.conversation(tools=[WEATHER])
    chat.send(ASK)
    assert got.usage.prompt_tokens == len(chat.send(results).prompt_ids)
    assert qwen.served.latest.messages == chat.messages


def test_a_streamed_call_has_its_id_and_name_first_and_then_its_arguments_in_parts(qwen, script):
    script(turns(qwen.engine, hermes(OSLO, ROME)))
    chunks = qwen.chat(tools=[WEATHER], stream=True)
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    for index, call in enumerate([OSLO, ROME]):
        first, *rest = (delta for delta in deltas if delta.index == index)
        assert (bool(first.id), first.type, first.function.name) == (True, "function", "weather")
        assert {(delta.id, delta.function.name) for delta in rest} == {(None, None)}
        assert len(rest) > 3
        assert json.loads("".join(delta.function.arguments for delta in rest)) == call["arguments"]


@pytest.mark.parametrize("parallel", [True, False])
def test_a_wrong_call_is_left_out_of_a_whole_reply_and_spoiled_in_a_stream(qwen, script, parallel):
    wrong = {"name": "weather", "arguments": {"city": "Oslo", "days": "two"}}
    script(turns(qwen.engine, *[hermes(wrong, ROME, OSLO)] * 2))
    (whole,) = qwen.chat(tools=[WEATHER], parallel_tool_calls=parallel).choices
    (streamed,) = qwen.streamed(tools=[WEATHER], parallel_tool_calls=parallel).choices
    assert calls_of(whole) == calls_of(streamed) == ([ROME, OSLO] if parallel else [ROME])
    assert whole.message.content == streamed.message.content == hermes(wrong)
    spoiled, *valid = streamed.message.tool_calls
    assert len(whole.message.tool_calls) == len(valid)
    assert '"invalid_call": "weather was not run' in spoiled.function.arguments


@pytest.mark.parametrize("name", ["lfm2", "qwen3.5"])
def test_calls_in_python_and_in_xml_go_out_as_json_with_their_types(serve, dialects, script, name):
    server = serve(dialects(name)[1])
    script(turns(server.engine, DIALECTS[name].calls))
    (choice,) = server.streamed(tools=[WEATHER]).choices
    assert (choice.finish_reason, calls_of(choice)) == ("tool_calls", [OSLO, ROME])


def test_each_choice_has_its_own_calls(qwen, way):
    tools = [bell("ring", strict=True), bell("chime", strict=True)]
    fields = {"tool_choice": "required", "temperature": 1.5, "max_tokens": 400, "logit_bias": {END: 100}}
    chats = [qwen.engine.conversation(tools=tools) for _ in range(3)]
    replies = [chat.send(ASK, seed=seed, thinking=False, **fields) for seed, chat in enumerate(chats)]
    expected = [[(call.id, call.name, call.arguments) for call in reply.tool_calls] for reply in replies]
    assert len({calls[0][0] for calls in expected}) == 3
    got = way(qwen, tools=tools, n=3, seed=0, reasoning_effort="none", **fields)
    for choice, calls in zip(got.choices, expected, strict=True):
        made = [(one.id, one.function.name, json.loads(one.function.arguments)) for one in choice.message.tool_calls]
        assert (made, choice.finish_reason) == (calls, "tool_calls")


def test_wrong_calls_in_one_list_show_their_text_once(serve, dialects, script, way):
    server = serve(dialects("phi4")[1])
    text = DIALECTS["phi4"].calls.replace("city", "town")
    script(turns(server.engine, text))
    assert way(server, tools=[WEATHER]).choices[0].message.content == text


def test_tool_choice(qwen, script):
    ring, knock = ({"type": "function", "function": {"name": name}} for name in ("ring", "knock"))
    call = turns(qwen.engine, hermes({"name": "ring", "arguments": {}}))
    no_call = [END, *call[1:]]  # the model would end its turn, and opens the call only if it must
    fields = {"tools": [ring, knock], "max_tokens": 150, "reasoning_effort": "none", "logit_bias": {call[0]: 10}}

    def called(choice, wanted):
        script(wanted + [END] * 200)
        return [call["name"] for call in calls_of(qwen.chat(tool_choice=choice, **fields).choices[0])]

    def subset(tool):
        return {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool]}}

    assert (called("auto", call), called("none", call), called("auto", no_call)) == (["ring"], [], [])
    assert called("required", no_call) == called(ring, no_call) == called(subset(ring), no_call) == ["ring"]
    assert called("any", no_call) == ["ring"]
    assert "ring" not in called(knock, call) + called(subset(knock), call)


@pytest.mark.parametrize("call", [{"name": "knock", "arguments": {}}, {"name": "ring", "arguments": {"bell": "side"}}])
def test_a_call_that_fits_no_tool_stays_text_though_another_tool_is_strict(qwen, script, way, call):
    script(turns(qwen.engine, hermes(call)) + [END] * 200)
    tools = [bell("ring", strict=False), bell("chime", strict=True)]
    (choice,) = way(qwen, tools=tools, max_tokens=150).choices
    assert (calls_of(choice), choice.finish_reason) == ([], "stop")
    assert json.dumps(call) in choice.message.content


def test_a_strict_tool_is_held_to_its_schema(qwen, script):
    script(turns(qwen.engine, hermes({"name": "ring", "arguments": {"bell": "side"}})) + [END] * 200)
    (choice,) = qwen.chat(tools=[bell("ring", strict=True)], max_tokens=150).choices
    assert calls_of(choice) == [{"name": "ring", "arguments": {"bell": "front"}}]


def test_one_call_only_and_a_call_that_is_cut_off(qwen, script, way):
    script(turns(qwen.engine, hermes(OSLO, ROME), hermes(OSLO)))
    assert calls_of(way(qwen, tools=[WEATHER], parallel_tool_calls=False).choices[0]) == [OSLO]
    (choice,) = way(qwen, tools=[WEATHER], max_tokens=9).choices
    assert (choice.finish_reason, calls_of(choice)) == ("length", [])
    assert '{"na' in choice.message.content


def test_inline_pictures_and_clips_reach_the_model(serve, omni, way):
    expected = omni.conversation().send([edge.Image(PICTURE), edge.Audio(CLIP), ASK], max_tokens=4, logprobs=True)
    parts = [image_part(f"data:image/png;base64,{encoded(PICTURE)}"), audio_part(encoded(CLIP))]
    got = way(serve(omni), [*parts, {"type": "text", "text": ASK}], max_tokens=4, logprobs=True)
    assert got.usage.prompt_tokens == len(expected.prompt_ids)
    logprobs = [entry.logprob for entry in got.choices[0].logprobs.content]
    assert logprobs == pytest.approx([entry.logprob for entry in expected.logprobs], abs=1e-4)


def test_a_picture_that_cannot_be_read_is_named(serve, omni):
    for data in ("AAAA", encoded(PICTURE)[:400]):
        with pytest.raises(openai.BadRequestError, match="the picture is") as refusal:
            serve(omni).chat([{"type": "text", "text": ASK}, image_part(f"data:image/png;base64,{data}")])
        assert refusal.value.param == "messages[0].content[1]"


def test_no_path_or_url_is_opened(serve, omni, monkeypatch):
    opened, server = [], serve(omni)
    monkeypatch.setattr("edge.media.files._open_path", lambda *arguments: opened.append(arguments))
    places = [str(PICTURE), PICTURE.as_uri(), f"{server.url}/page/icon.svg", f"data:image/png;base64,{PICTURE}"]
    parts = [*map(image_part, places), *map(audio_part, [str(CLIP), CLIP.as_uri()])]
    ours = [{"type": "image", "image": str(PICTURE)}, {"type": "audio", "path": str(CLIP)}]
    for role in ("user", "assistant", "tool"):
        for part in [*parts, *ours]:
            with pytest.raises(openai.BadRequestError, match="opens no URL or path" if part in parts else "not valid"):
                server.chat(messages=[{"role": role, "content": [part]}, user(ASK)])
    assert not opened


@pytest.mark.parametrize(
    ("fields", "cause", "param"),
    [
        ({"messages": []}, "length >= 1", "messages"),
        ({"messages": [{"role": "robot", "content": ""}]}, "robot", "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "needs content", "messages[0].content"),
        ({"messages": [{"role": "assistant", "content": "a"}]}, "nothing to reply to", None),
        ({"messages": [{"role": "tool", "content": "a", "tool_call_id": "b"}]}, "answers no tool call", None),
        ({"messages": [{"content": "a"}]}, "missing required field", "messages[0].role"),
        ({"messages": None}, "missing required field", "messages"),
        ({"messages": [SAID | {"function_call": {"name": "f"}}, user(ASK)]}, "tool_calls", "messages[0].function_call"),
        ({"messages": [SAID | {"audio": {"id": "a"}}, user(ASK)]}, "transcript", "messages[0].audio"),
        ({"messages": [user([audio_part(encoded(CLIP))])]}, "takes no audio", "messages[0].content[0]"),
        ({"messages": [user("x" * 70_000)]}, "70,000 characters", None),
        ({"n": 129}, "<= 128", "n"),
        ({"temperature": -1}, "temperature must be 0 or more", "temperature"),
        ({"temperature": 10**400}, "0 or more", "temperature"),
        ({"logit_bias": {"1": "a"}}, "must be a number", "logit_bias"),
        ({"web_search_options": {}}, "opens no URL", "web_search_options"),
        ({"tool_choice": {"type": "function", "function": {"name": "none"}}}, "rename it", "tool_choice"),
        ({"temprature": 1}, "did you mean temperature", "temprature"),
        ({"top_logprobs": 21}, "at most 20", "top_logprobs"),
        ({"logit_bias": {"a": 1}}, "token ids", "logit_bias"),
        ({"logit_bias": {"9999": 1}}, "token id 9999", None),
        ({"functions": [{"name": "f"}]}, "use tools", "functions"),
        ({"modalities": ["audio"]}, "audio", "modalities[0]"),
        ({"tools": [WEATHER]}, "ignores tools", None),
        ({"tool_choice": "required"}, "no tools", None),
        ({"reasoning_effort": "utmost"}, "one of none", "reasoning_effort"),
        ({"messages": [user({"text": "a"})]}, "a text or a list", "messages[0].content"),
        ({"messages": [user([{"type": "thinking", "thinking": "a"}])]}, "only the assistant", "messages[0].content"),
        ({"response_format": {"type": "json_schema"}}, "needs json_schema", "response_format"),
        ({"regex": "("}, "regex", "regex"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_a_400_even_in_a_stream(server, fields, cause, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.chat(stream=True, extra_body=fields)
    assert cause in refusal.value.body["message"]
    assert refusal.value.param == param


class TestTheStartOfAReply:
    MESSAGES = (user("Où?"), {"role": "assistant", "content": "Près du"})

    @pytest.mark.parametrize("fields", [{}, {"continue_final_message": True, "add_generation_prompt": False}])
    def test_it_is_continued_in_each_choice(self, server, engine, fields):
        expected = engine.conversation().send(list(self.MESSAGES), max_tokens=6)
        for ask in (server.chat, server.streamed):
            got = ask(messages=self.MESSAGES, max_tokens=6, n=2, extra_body=fields)
            assert [choice.message.content for choice in got.choices] == [expected.text] * 2
            assert got.usage.prompt_tokens == len(expected.prompt_ids)

    @pytest.mark.parametrize(
        ("count", "fields"),
        [
            (2, {"continue_final_message": False}),
            (2, {"add_generation_prompt": True}),
            (1, {"continue_final_message": True}),
        ],
    )
    def test_a_field_that_contradicts_the_messages_is_refused(self, server, count, fields):
        with pytest.raises(openai.BadRequestError) as raised:
            server.chat(messages=self.MESSAGES[:count], extra_body=fields)
        assert raised.value.param in fields
