"""Input past a limit is refused before it takes memory. tests/test_media_files.py has those of pixels and hours."""

import json
import struct
import tracemalloc
import zlib

import numpy as np
import pytest

import edge
from edge.bundle.container import Kind, Part
from edge.text.tokenizer import Tokenizer
from tests.foreign import repacked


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
        lambda engine, text: engine.session().prefill(text),
        lambda engine, text: engine.session().prefill([1, text]),
        lambda engine, text: engine.session().generate("Hi", negative_prompt=text),
    ],
)
def test_a_text_that_cannot_fit_is_not_tokenized(engine, monkeypatch, use):
    real, lengths = Tokenizer.encode, [0]
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text: (lengths.append(len(text)), real(self, text))[1])
    with pytest.raises(edge.ContextError, match="1,000,000 characters"):
        use(engine, "word " * 200_000)
    assert max(lengths) < 1000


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


def test_a_clip_with_too_many_samples_is_refused(frugal):
    with pytest.raises(edge.MediaError, match="limit of 1,073,741,824 samples"):
        edge.Audio(np.broadcast_to(np.int16(0), [(1 << 30) + 1]), sample_rate=768_000)
