"""Messages and tools as common clients send them are answered, and nothing in them is lost."""

import base64

import pytest

from tests.edge.server.conftest import user
from tests.support.checkpoints import TEMPLATE, reference_prompt, save_llama
from tests.support.dialects import WEATHER
from tests.support.server_requests import ASK, CLIP, DRAWN, PICTURE, audio_part, image_part


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def called(arguments='{"city": "Oslo"}', call_id="c1"):
    function = {"name": "weather", "arguments": arguments}
    return assistant(None, tool_calls=[{"id": call_id, "type": "function", "function": function}])


def result(content, call_id="c1"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def prompt(server, messages, **fields):
    """The text that the model read for these messages."""
    server.chat(messages=messages, max_tokens=1, **fields)
    chat = server.served.latest
    return server.engine.detokenize(chat._prompt(chat._core, chat.messages[:-1]))


@pytest.fixture
def qwen(serve, dialects):
    return serve(dialects("qwen3")[1])


def test_two_messages_of_the_user_reach_a_strict_template_in_one_turn(serve, load, tmp_path):
    check = "{{ raise_exception('alternate') if messages | length > 1 and messages[1].role == 'user' }}"
    source = save_llama(tmp_path / "source", text={"template": check + TEMPLATE})
    server = serve(load(source))
    expected = server.engine.detokenize(reference_prompt(source, [user("Hello\n\nWho?")]))
    assert prompt(server, [user("Hello"), user("Who?")]) == expected


def test_tools_that_may_not_be_called_need_no_place_in_the_template(server, qwen):
    off = {"tools": [WEATHER], "tool_choice": "none"}
    assert server.chat(**DRAWN, **off).choices == server.chat(**DRAWN).choices
    assert "How far ahead." in prompt(qwen, [user(ASK)], **off)


def test_a_model_without_tools_reads_another_models_calls_as_text(server):
    text = prompt(server, [user(ASK), called(), result("grey")], tools=[WEATHER], tool_choice="none")
    assert '{"name": "weather", "arguments": {"city": "Oslo"}}' in text
    assert "user\nResult of weather:\n\ngrey" in text


@pytest.mark.parametrize("dialect", ["qwen3", "gemma4", "granite3.3"])
@pytest.mark.parametrize("arguments", ['{"city": "Oslo"', '["Oslo"]', "city=Oslo"])
def test_an_earlier_call_with_broken_arguments_is_shown_with_its_error(serve, dialects, dialect, arguments):
    messages = [user(ASK), called(arguments), result("Error: not JSON")]
    text = prompt(serve(dialects(dialect)[1]), messages, tools=[WEATHER]).replace('\\"', '"')
    assert arguments in text.partition("invalid_json")[2].partition("Error: not JSON")[0]
    assert "Error: not JSON" in text


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ([user(["Who is ", {"type": "input_text", "text": "there?"}])], [user(ASK)]),
        (
            [user("a"), assistant([{"type": "output_text", "text": "b"}]), user("c")],
            [user("a"), assistant("b"), user("c")],
        ),
        ([{"role": "system", "content": None}, user([])], [{"role": "system", "content": ""}, user("")]),
        ([user(ASK), assistant("")], [user(ASK)]),
        ([user(ASK), called(), result(None)], [user(ASK), called(), result("")]),
        ([user(ASK), called(), result({"sky": "grå"})], [user(ASK), called(), result('{"sky": "grå"}')]),
        ([user(ASK), called(call_id=""), result("b", call_id="")], [user(ASK), called(), result("b")]),
        (
            [
                user(ASK),
                called() | {"content": [{"type": "thinking", "thinking": "Ask."}, {"type": "redacted_thinking"}]},
                result("b"),
            ],
            [user(ASK), called() | {"reasoning_content": "Ask."}, result("b")],
        ),
    ],
    ids=["texts", "output_text", "null", "a placeholder", "no result", "an object", "empty ids", "thinking parts"],
)
def test_other_spellings_of_a_message_give_the_same_prompt(qwen, sent, meant):
    assert prompt(qwen, sent) == prompt(qwen, meant)


def test_other_spellings_of_pictures_and_clips(serve, omni):
    picture = "data:image/png;base64," + base64.b64encode(PICTURE.read_bytes()).decode()
    clip = base64.b64encode(CLIP.read_bytes()).decode()
    theirs = [
        {"type": "input_image", "image_url": picture},
        {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{clip}"}},
    ]
    expected = serve(omni).chat([image_part(picture), audio_part(clip)], **DRAWN)
    got = serve(omni).chat(theirs, **DRAWN)
    assert (got.choices, got.usage.prompt_tokens) == (expected.choices, expected.usage.prompt_tokens)
