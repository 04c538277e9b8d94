"""The bodies of requests to a server in this process, in OpenAI's spelling and in other servers'."""

import base64
import contextlib
import functools
import json

import converters
import edge
from edge.decoding.options import Options
from edge.server import spellings
from tests.edge.server.conftest import Running
from tests.fuzz.damage import VALUES, changed, damaged
from tests.support.dialects import WEATHER, save_dialect
from tests.support.multimodal import OMNI
from tests.support.server_requests import CLIP, PICTURE, audio_part, image_part

_PICTURE = "data:image/png;base64," + base64.b64encode(PICTURE.read_bytes()).decode()
_SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
_CALL = {"name": "weather", "arguments": '{"city": "Oslo"}'}
_MESSAGES = [
    {"role": "system", "content": "Hi"},
    {"role": "user", "content": [{"type": "text", "text": "Oslo?"}], "name": "a"},
    {"role": "assistant", "reasoning_content": "a", "tool_calls": [{"id": "1", "type": "function", "function": _CALL}]},
    {"role": "tool", "tool_call_id": "1", "content": "rain"},
]
_ITEMS = [
    {"role": "developer", "content": "Hi"},
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Oslo?"}]},
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "a"}]},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "So"}]},
    {"type": "function_call", "call_id": "1", **_CALL},
    {"type": "function_call_output", "call_id": "1", "output": "rain"},
]
_NAMED = {"type": "function", "name": "weather"}
_TEXT_BODIES = [
    ("chat/completions", {"messages": _MESSAGES, "tools": [WEATHER], "tool_choice": "required"}),
    ("chat/completions", {"messages": _MESSAGES[:2], "logprobs": True, "top_logprobs": 2, "n": 2}),
    (
        "chat/completions",
        {"messages": _MESSAGES[:2], "response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}},
    ),
    ("completions", {"prompt": ["Hi", "So"], "echo": True, "logprobs": 2, "stop": ["a"], "logit_bias": {"7": 1}}),
    ("completions", {"prompt": [[7, 8]]}),
    ("responses", {"input": _ITEMS, "tools": [{"type": "function", **WEATHER["function"]}], "tool_choice": _NAMED}),
    (
        "responses",
        {"input": "Hi", "text": {"format": {"type": "json_schema", "schema": _SCHEMA}}, "metadata": {"a": "b"}},
    ),
    ("responses", {"input": _ITEMS[:2], "instructions": "Hi", "include": ["message.output_text.logprobs"]}),
]
_PARTS = [image_part(_PICTURE), audio_part(base64.b64encode(CLIP.read_bytes()).decode())]
_MEDIA_BODIES = [
    ("chat/completions", {"messages": [{"role": "user", "content": _PARTS}]}),
    ("responses", {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": _PICTURE}]}]}),
]
_FIELDS = sorted({*spellings.RESPONSES, *vars(Options()), "stream", "echo", "tools", "tool_choice", "model", "user"})
_FIELDS += ["chat_template_kwargs", "chat_template_kwargs.messages", "continue_final_message", "add_generation_prompt"]
_VALUES = [*VALUES, "assistant", "tool", "none", "low", "json", "function", "item_reference", "data:,", {"7": 1e300}]
_VALUES += [[[7, False]], [[1e300, 1]], {"type": "json_object"}, {"$ref": "#"}, {"id": "a"}, _SCHEMA, -2, -1e300]


def _with_field(body, random):
    outer, _, inner = random.choice(_FIELDS).partition(".")
    value = random.choice(_VALUES)
    return body | {outer: {inner: value} if inner else value}


def prepare(folder):
    tools = converters.convert(save_dialect(folder / "tools", "qwen3"), folder / "tools.litertlm", context=1024)
    omni = converters.convert(OMNI, folder / "omni.litertlm")
    last_response = {}

    @functools.cache
    def server(bundle):  # its threads would not survive the fork
        return Running(edge.Engine(bundle, threads=1, max_tokens=2))

    def attempt(random):
        bundle, bodies = (omni, _MEDIA_BODIES) if random.random() < 0.1 else (tools, _TEXT_BODIES)
        route, body = random.choice(bodies)
        body = body | {"stream": random.random() < 0.3}
        if route == "responses" and random.random() < 0.2 and bundle in last_response:
            body["previous_response_id"] = last_response[bundle]
        for _ in range(random.choice([1, 1, 2, 3])):
            if isinstance(body, dict):
                body = _with_field(body, random) if random.random() < 0.4 else changed(body, random, _VALUES)
        data = json.dumps(body).replace("Infinity", "1e999").encode()
        if random.random() < 0.05:
            data = bytes(damaged(data, random))
        with contextlib.closing(server(bundle).begin(f"/v1/{route}", data)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        has_failed = response.status >= 500 or "server_error" in text  # a stream has sent its status already
        assert not has_failed, (text[-150:], route, data[-200:])
        if not text.startswith(("data:", "event:")) and json.loads(text).get("store"):
            last_response[bundle] = json.loads(text)["id"]

    return attempt
