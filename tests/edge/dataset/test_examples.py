"""The forms in which trainers take an example."""

import json
from pathlib import Path

import pytest

import edge
from edge.dataset import Row, example_of
from tests.support.dialects import OSLO, WEATHER
from tests.support.examples import assistant, user

FOLDER = Path("data")
SYSTEM = {"role": "system", "content": "s"}
PLACE = {"type": "image"}


def read(**fields):
    return example_of(Row(FOLDER / "a.jsonl", 7, fields))


def text(words):
    return {"type": "text", "text": words}


def picture(source):
    return {"type": "image", "image": source}


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [SYSTEM, user("q"), assistant("a", tool_calls=None)], "prompt": "other"},
        {"messages": json.dumps([SYSTEM, user([text("q")]), assistant([text("a")])])},
        {"prompt": [SYSTEM, user("q")], "completion": [assistant("a")]},
        {"prompt": [SYSTEM, user("q")], "completion": "a"},
        {"system": "s", "prompt": "q", "completion": "a", "id": 3, "tools": "", "image": ""},
        {"system": "s", "question": "q", "answer": "a"},
        {"system": "s", "instruction": "q", "input": "", "output": "a"},
        {"system": "s", "conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
    ],
)
def test_each_form_gives_the_same_chat(fields):
    assert read(**fields).messages == [SYSTEM, user("q"), assistant("a")]


def test_alpacas_input_follows_its_instruction():
    assert read(instruction="q", input="i", output="a").messages[0] == user("q\n\ni")


@pytest.mark.parametrize("value", [0, False, {"city": "Malmö"}, [{"role": "cook"}]])
def test_an_answer_that_is_no_string_stands_for_its_json(value):
    expected = assistant(json.dumps(value, ensure_ascii=False))
    assert read(prompt="q", completion=value).messages[1] == expected
    assert read(messages=[user("q"), assistant(value)]).messages[1] == expected


@pytest.mark.parametrize(
    ("call", "tools"),
    [
        ({"type": "function", "function": OSLO}, [WEATHER]),
        ({"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}, json.dumps([WEATHER])),
        (OSLO, [WEATHER["function"]]),
    ],
)
def test_calls_and_tools_may_be_objects_or_their_text(call, tools):
    example = read(messages=[user("q"), assistant(None, tool_calls=[call])], tools=tools)
    assert example.messages[1] == assistant("", tool_calls=[{"type": "function", "function": OSLO}])
    assert example.tools == [WEATHER]


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "q", "images": ["a.png"]},
        {"prompt": "q", "images": '["a.png"]'},
        {"prompt": "<image>q", "image": "a.png"},
        {"prompt": [user([PLACE | {"text": None}, text("q")])], "images": [{"bytes": None, "path": "a.png"}]},
        {"prompt": [user([{"type": "image", "path": "a.png"}, text("q")])]},
        {"prompt": [user([{"type": "image_url", "image_url": {"url": "a.png"}}, text("q")])]},
    ],
)
def test_a_pictures_path_starts_at_the_files_folder(fields):
    assert read(**fields, completion="a").messages[0] == user([picture(FOLDER / "a.png"), text("q")])


def test_pictures_take_their_places_in_order():
    chat = [user([text("q"), PLACE]), assistant("a"), user([PLACE]), assistant("b")]
    messages = read(messages=chat, images=["a.png", "data:image/png;base64,YWJj"]).messages
    assert messages[0] == user([text("q"), picture(FOLDER / "a.png")])
    assert messages[2] == user([picture(b"abc")])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"text": "a"}, "the row has text: give it messages"),
        ({"messages": []}, "messages is empty"),
        ({"messages": "hello"}, "messages is not JSON"),
        ({"messages": ["hello"]}, "write each message as"),
        ({"messages": [{"role": "bot", "content": "a"}]}, "a message's role is 'bot'"),
        ({"messages": [{"role": "user"}]}, "the user's message has no content"),
        ({"messages": [user(3)]}, "the user's content must be a string"),
        ({"messages": [user([{"type": "input_audio"}])]}, "the part .* cannot be read"),
        ({"messages": [assistant("", tool_calls=[{}])]}, "write each tool call as"),
        ({"messages": [assistant("", tool_calls=[{"name": "f", "arguments": "{"}])]}, ".* call of f is not JSON"),
        ({"messages": [user([PLACE])]}, "the row's images has 0, and its messages have places for 1"),
        ({"messages": [user("q")], "tools": ["f"]}, "each of the tools must be a schema"),
        ({"messages": [user("q")], "images": ["https://example.invalid/a.png"]}, "no picture is fetched"),
        ({"messages": [user("q")], "images": ["data:image/png;base64,@"]}, "a picture's data URL cannot be read"),
        ({"messages": [user("q")], "images": [3]}, "a picture must be a path"),
        ({"prompt": " ", "completion": "a"}, "the prompt is empty"),
        ({"prompt": "\ud83d", "completion": "a"}, ".* is half of a character"),
        ({"messages": '[{"role": "user", "content": "\\ud83d"}]'}, ".* is half of a character"),
    ],
)
def test_a_bad_row_is_named_by_its_line(fields, message):
    with pytest.raises(edge.UsageError, match=f"a.jsonl, line 7: {message}"):
        read(**fields)
