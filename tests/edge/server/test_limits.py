"""A request past a limit gets a 4xx before it takes memory, and the server goes on."""

import base64
import contextlib
import io
import itertools
import json
import struct
import tracemalloc

import numpy as np
import openai
import pytest
from PIL import Image, ImageFile

from edge.errors import UsageError
from edge.media import audio
from edge.server import wire
from edge.text.tokenizer import Tokenizer
from tests.edge.server.conftest import user
from tests.support.dialects import WEATHER
from tests.support.media_files import muxed, png, recorded, saved
from tests.support.server_access import BRIEF, CHAT
from tests.support.server_requests import audio_part, image_part

TRANSCRIBE = "/v1/audio/transcriptions"
FORM = {"Content-Type": "multipart/form-data; boundary=b"}
UPLOAD = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
MB = 1_000_000


@contextlib.contextmanager
def within(megabytes):
    """The server is a thread of this process, so its memory counts."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes * MB
    finally:
        tracemalloc.stop()


def picture(data):
    return image_part(f"data:image/png;base64,{base64.b64encode(data).decode()}")


def silence(seconds, rate=16_000):
    return recorded(np.zeros(seconds * rate, np.int16), rate, "FLAC")


def assert_too_large(ask, param):
    with pytest.raises(openai.APIStatusError, match="max-media-mb") as refusal:
        ask()
    assert (refusal.value.status_code, refusal.value.code, refusal.value.param) == (413, "request_too_large", param)


@pytest.fixture(params=[CHAT, TRANSCRIBE])
def door(request, serve, engine, whisper):
    """A server that takes a megabyte, one of its routes, the start of a body, and headers."""
    if request.param == CHAT:
        return serve(engine, max_bytes=MB), CHAT, b'{"user": "', {}
    return serve(whisper, max_bytes=MB), TRANSCRIBE, UPLOAD, FORM


@pytest.mark.parametrize("declared", [True, False], ids=["with a length", "chunked"])
def test_a_body_past_the_limit_is_not_held(door, declared):
    (server, path, start, headers), block = door, b"a" * MB
    length = {"Content-Length": len(start) + 60 * MB} if declared else {}
    with within(10):
        status, answer = server.request(path, itertools.chain([start], [block] * 60), headers | length)
    assert (status, answer["error"]["code"]) == (413, "request_too_large")
    server.wait_for(running=0)


@pytest.mark.parametrize("declared", [True, False], ids=["with a length", "chunked"])
def test_the_refusal_does_not_wait_for_the_rest_of_the_body(door, declared):
    server, path, start, headers = door
    framing = {"Content-Length": 10**12} if declared else {"Transfer-Encoding": "chunked"}
    sent = b"" if declared else b"%x\r\n%b%b" % (10**12, start, b"a" * MB)
    assert server.request(path, sent, headers | framing)[0] == 413


@pytest.mark.parametrize("value", [b"[],", b"{},", b'"",', b"["], ids=bytes.decode)
def test_json_that_would_swell_is_not_parsed(server, value):
    body = b'{"user": [' + value * 2_500_000 + b"0]}"
    with within(50):
        status, answer = server.request(CHAT, body)
    assert (status, answer["error"]["message"]) == (400, "the request has more than 1,000,000 JSON values: send fewer")


def test_brackets_in_strings_are_no_levels():
    def nested(levels):
        return json.dumps(["\\", '"' + "[" * 300, '\\"{', json.loads("[" * (levels - 1) + "]" * (levels - 1))]).encode()

    wire.check_shape(nested(200))
    with pytest.raises(UsageError, match="200 levels"):
        wire.check_shape(nested(201))


def deep(levels):
    return json.loads('{"items":' * levels + "{}" + "}" * levels)


def called(count=1, **function):
    calls = [{"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"} | function}] * count
    return [user("a"), {"role": "assistant", "tool_calls": calls}, user("b")]


LONG = "word " * 110_000
EXCESSES = {
    "depth": ({"metadata": deep(300)}, "200 levels"),
    "depth of a schema": ({"json_schema": deep(150)}, "100 levels"),
    "depth of arguments": ({"messages": called(arguments="[" * 30_000)}, "needs a JSON object"),
    "messages": ({"messages": [user("")] * 4097}, "<= 4096"),
    "parts": ({"messages": [user([{"type": "text", "text": ""}] * 1025)]}, "<= 1024"),
    "tools": ({"tools": [WEATHER] * 513}, "<= 512"),
    "calls": ({"messages": called(513)}, "<= 512"),
    "stops": ({"stop": ["a"] * 257}, "at most 256"),
    "n": ({"n": 10**9}, "<= 128"),
    "a tool's text": ({"tools": [{"function": {"name": "f", "description": LONG}}]}, "characters"),
    "a call's text": ({"messages": called(name=LONG)}, "characters"),
    "a thought": ({"messages": [{"role": "assistant", "reasoning_content": LONG}, user("a")]}, "characters"),
    "an option's text": ({"draft_tree": " " * 1_000_001}, "1,000,000 characters"),
    "a value that is quoted": ({"temperature": LONG}, "temperature must be"),
}


@pytest.mark.parametrize("name", EXCESSES)
def test_too_much_of_anything_is_a_400_before_it_is_tokenized(serve, dialects, monkeypatch, name):
    server, (fields, cause) = serve(dialects("qwen3")[1]), EXCESSES[name]
    real, lengths = Tokenizer.encode, [0]
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text: (lengths.append(len(text)), real(self, text))[1])
    status, answer = server.request(CHAT, BRIEF | fields)
    assert status == 400
    assert cause in answer["error"]["message"]
    assert max(*lengths, len(answer["error"]["message"])) < 3000
    assert server.chat(**BRIEF).choices


def test_the_most_choices_and_stops_are_served(server):
    assert len(server.chat(n=128, stop=["never"] * 256, **BRIEF).choices) == 128


@pytest.mark.parametrize(
    "sizes", [[(8160, 6120)] * 6, [(16_320, 12_240)] * 2, [(20_000_000, 1)]], ids=["50 MP", "200 MP", "thin"]
)
def test_pictures_past_the_limit_are_refused_before_any_is_decoded(serve, omni, monkeypatch, sizes):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: 1 / 0)
    parts = [picture(png(*size)) for size in sizes]
    assert_too_large(lambda: serve(omni).chat(parts), f"messages[0].content[{len(parts) - 1}]")
    with pytest.raises(openai.BadRequestError, match="division by zero"):  # one fewer gets as far as the decoder
        serve(omni).chat(parts[1:] or [picture(png(15_000_000, 1))])


def test_pictures_and_clips_share_the_limit(serve, omni):
    server = serve(omni, media_bytes=100_000)
    clip, square = audio_part(base64.b64encode(silence(1)).decode()), picture(saved(Image.new("L", (100, 100)), "PNG"))
    for parts in ([clip], [square, square]):
        assert server.chat(parts, max_tokens=1).choices
    for parts in ([clip, clip], [square, clip]):
        assert_too_large(lambda: server.chat(parts), "messages[0].content[1]")  # noqa: B023
    with pytest.raises(openai.BadRequestError, match="at most 256"):
        server.chat([picture(png(1, 1))] * 257)


def test_a_clip_that_declares_too_much_is_not_decoded(serve, whisper, monkeypatch, tmp_path):
    def transcribe(server, data):
        return server.client.audio.transcriptions.create(model="any", file=data)

    def declaring(minutes, rate):
        return (data := silence(1, rate))[:22] + struct.pack(">I", minutes * 60 * rate) + data[26:]

    with pytest.raises(openai.BadRequestError, match="cut short"):  # so it passes the limit
        transcribe(serve(whisper), declaring(86, 48_000))
    monkeypatch.setattr(audio, "_mixed", lambda *_: 1 / 0)
    assert_too_large(lambda: transcribe(serve(whisper), declaring(87, 48_000)), "file")
    assert_too_large(lambda: transcribe(serve(whisper), declaring(300, 1000)), "file")
    m4a = muxed(tmp_path / "clip", "ipod", "aac", np.zeros(48_000, np.float32)).read_bytes()
    assert_too_large(lambda: transcribe(serve(whisper, media_bytes=100_000), m4a), "file")


def test_a_clip_that_declares_no_length_is_decoded_only_to_the_limit(serve, whisper):
    server, data = serve(whisper, media_bytes=2 * MB), silence(600)
    file = io.BytesIO(data[:22] + bytes(4) + data[26:])
    with within(20):  # the whole takes 38 MB
        assert_too_large(lambda: server.client.audio.transcriptions.create(model="any", file=file), "file")
