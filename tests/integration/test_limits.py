"""Input past a limit is refused before it takes memory."""

import json
import struct
import subprocess
import sys
import tracemalloc
import zlib

import numpy as np
import pytest
import soundfile

import edge
from edge.bundle.container import Kind, Part
from edge.text.tokenizer import Tokenizer
from tests.support.command import EDGE
from tests.support.foreign import repacked


def said(text, role="user", **more):
    return {"role": role, "content": text, **more}


@pytest.fixture
def frugal():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6


@pytest.fixture(scope="module")
def bomb():
    packer = zlib.compressobj(1)
    return b"".join([*(packer.compress(bytes(1 << 20)) for _ in range(200)), packer.flush()])


@pytest.mark.parametrize(("declared", "cause"), [(200 << 20, "limit of 128 MiB"), (1000, "size that it declares")])
def test_a_tokenizer_is_not_inflated_past_its_limit(bundle, bomb, tmp_path, frugal, declared, cause):
    section = Part(Kind.TOKENIZER, struct.pack("<Q", declared) + bomb)
    with pytest.raises(edge.BundleError, match=cause):
        edge.Engine(repacked(bundle, tmp_path / "bomb.litertlm", extra=[section]))


@pytest.mark.parametrize(
    "use",
    [
        lambda engine, text: engine.conversation().send(text),
        lambda engine, text: engine.conversation(system=text, drop_oldest=True).send("Hi"),
        lambda engine, text: engine.conversation(messages=[said(text[:5000])] * 199).send(text[:5000]),
        lambda engine, text: engine.conversation().send([text[:5]] * 200_000),
        lambda engine, text: engine.session().prefill(text),
        lambda engine, text: engine.session().prefill([1, text]),
        lambda engine, text: engine.session().generate("Hi", negative_prompt=text),
    ],
)
def test_a_text_that_cannot_fit_is_not_tokenized(engine, monkeypatch, use):
    real, lengths = Tokenizer.encode, [0]
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text: (lengths.append(len(text)), real(self, text))[1])
    with pytest.raises(edge.ContextError, match=r"1,000,00\d characters"):
        use(engine, "word " * 200_000)
    assert max(lengths) < 1000


def test_more_messages_than_tokens_are_not_rendered(engine):
    with pytest.raises(edge.ContextError, match="5,001 messages"):
        engine.conversation(messages=[said("")] * 5000).send("Hi")


def test_a_history_too_long_to_tokenize_can_still_lose_its_oldest_turns(engine):
    turns = [said("ferry " * 100_000), said("Yes.", "assistant"), said("Who?"), said("Alice.", "assistant")]
    chat = engine.conversation(messages=turns, drop_oldest=True)
    chat.send("Why?", max_tokens=1)
    assert chat.messages[:-1] == [*turns[2:], said("Why?")]


def test_a_history_that_does_not_fit_can_be_rewound_and_reset(engine):
    rules = [said("Be brief.", "system"), said("Be kind.", "developer")]
    chat = engine.conversation(messages=rules + [said("a"), said("b", "assistant")] * 400)
    chat.rewind(-2)
    assert len(chat.messages) == 800
    chat.reset()
    assert chat.messages == rules


def test_tools_count_in_the_length_of_the_prompt(dialects):
    tool = {"name": "f", "description": "word " * 200_000}
    with pytest.raises(edge.ContextError, match="characters"):
        dialects("qwen3")[1].conversation(tools=[tool]).send("Hi")


def nested(depth):
    schema = {"type": "null"}
    for _ in range(depth - 1):
        schema = {"type": "array", "items": schema}
    return schema


def test_a_schema_may_be_as_deep_as_its_limit(engine):
    assert json.loads(engine.session().generate("a", json_schema=nested(100) | {"maxItems": 0}).text) == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": nested(101)}, "more than 100 levels"),
        ({"json_schema": '{"items":' * 50_000 + "{}" + "}" * 50_000}, "more than 100 levels"),
        ({"json_schema": {"const": "a" * 1_000_001}}, "1,000,000 characters"),
        ({"regex": "(" * 50_000 + "a" + ")" * 50_000}, "cannot be enforced"),
        ({"grammar": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000}, "cannot be enforced"),
    ],
    ids=["deep", "very deep", "long", "regex", "grammar"],
)
def test_a_grammar_past_its_limits_is_refused(engine, frugal, options, cause):
    with pytest.raises(edge.UsageError, match=cause):
        engine.session().generate("a", **options)


def test_a_tool_may_be_as_deep_as_a_schema(dialects):
    tool = {
        "name": "f",
        "parameters": {"type": "object", "properties": {"a": json.loads('{"not":' * 97 + "{}" + "}" * 97)}},
    }
    chat = dialects("qwen3")[1].conversation(tools=[tool])
    assert len(chat.send("Hi", max_tokens=1, ignore_eos=True).token_ids) == 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tools": [{"name": "f", "parameters": nested(101)}]}, "more than 100 levels"),
        ({"tools": [{"name": "f", "parameters": nested(5000)}]}, "more than 100 levels"),
        ({"tools": [{"parameters": nested(5000)}]}, "a tool is a function or a schema"),
        ({"messages": [said("Hi", extra=nested(5000))]}, "more than 100 levels"),
        ({"messages": [said("", "assistant", tool_calls=[{"name": "f"}] * 1001)]}, "at most 1,000"),
    ],
    ids=["deep tool", "very deep tool", "nameless tool", "message", "calls"],
)
def test_tools_and_messages_past_their_limits_are_refused(dialects, settings, cause):
    with pytest.raises(edge.UsageError, match=cause):
        dialects("qwen3")[1].conversation(**settings)


def test_a_clip_with_too_many_samples_is_refused(frugal):
    with pytest.raises(edge.MediaError, match="limit of 1,073,741,824 samples"):
        edge.Audio(np.broadcast_to(np.int16(0), [(1 << 30) + 1]), sample_rate=768_000)


def huge_picture(path):
    """A whole PNG of 400 million pixels."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header, rows = struct.pack(">2I5B", 20_000, 20_000, 1, 0, 0, 0, 0), zlib.compress(bytes(2501 * 20_000), 1)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b""))


def long_clip(path):
    """A whole FLAC file of seven hours."""
    with soundfile.SoundFile(path, "w", 4000, 1, format="FLAC", compression_level=0) as file:
        for _ in range(7 * 6):
            file.write(np.zeros(600 * 4000, np.int16))


def long_text(path):
    with path.open("wb") as file:
        file.truncate(1 << 31)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the limit on data leaves out mapped memory")
@pytest.mark.parametrize(
    ("write", "flags", "cause"),
    [
        (huge_picture, "--prompt a --image", "250,000,000"),
        (long_clip, "--prompt a --audio", "6 hours"),
        (long_text, "--prompt a --json-schema", "limit of 64 MiB"),
        (long_text, "<", "limit of 64 MiB"),
    ],
    ids=["picture", "clip", "schema", "prompt"],
)
def test_the_command_refuses_a_huge_file_within_300_mb(bundle, tmp_path, monkeypatch, write, flags, cause):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # each reserves a buffer
    write(tmp_path / "huge")
    command = ["sh", "-c", f'ulimit -d 300000 && "$@" {flags} "$0"', tmp_path / "huge", *EDGE, "run", bundle]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.count("\n"), cause in done.stderr) == (2, 1, True), done.stderr
