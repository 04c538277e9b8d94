"""Gemma's tokenizer with plain spaces gives the ids of the original, and LiteRT-LM's grammars then see those spaces."""

import json
import random
import re

import pytest
import tokenizers
import transformers

import converters
import edge
from converters.respelling import with_plain_spaces
from converters.sources.tokenizer import SourceTokenizer, load_tokenizer
from tests.support.checkpoints import PROSE, SPECIAL, byte_fallback_tokenizer, byte_level_tokenizer, save_llama
from tests.support.litert_lm import in_litert_lm

WORDS = [f"▁{word}" for word in PROSE.split()[:12]]


@pytest.fixture(scope="module")
def gemmas():
    """With transformers' steps for Gemma. As in the real one, each way to cut a piece in two is a merge."""
    parts = {word[start:end] for word in WORDS for start in range(len(word)) for end in range(start + 1, len(word) + 1)}
    pieces = sorted({*parts, *'"ã é\nNYPSaeklorsuw'.replace(" ", "▁"), "▁▁", "▁▁▁"})
    random.Random(0).shuffle(pieces)
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    cuts = [(piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece))]
    merges = [cut for cut in cuts if set(cut) <= set(pieces)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    steps = transformers.GemmaTokenizer().backend_tokenizer
    tokenizer.normalizer, tokenizer.pre_tokenizer = steps.normalizer, steps.pre_tokenizer
    tokenizer.decoder = steps.decoder
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


@pytest.fixture(scope="module")
def source(gemmas, tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("gemmas"), text={"tokenizer": gemmas})


@pytest.fixture(scope="module")
def respelled(source):
    return converters.convert(source, source / "float.litertlm", quantize="none")


def test_every_text_keeps_its_ids_with_fewer_merges(gemmas):
    original = json.loads(gemmas.to_str())
    definition = with_plain_spaces(original)
    assert len(definition["model"]["merges"]) < len(original["model"]["merges"])
    plain = tokenizers.Tokenizer.from_str(SourceTokenizer(definition, {}).serialized().decode())
    rng = random.Random(0)
    fragments = [*gemmas.get_vocab(), *[" ", "  ", "▁", "\n", "河"] * 30]
    for _ in range(2000):
        text = "".join(rng.choices(fragments, k=rng.randrange(1, 9)))
        ids = gemmas.encode(text).ids
        assert (plain.encode(text).ids, plain.decode(ids)) == (ids, gemmas.decode(ids))


@pytest.mark.parametrize(
    "token",
    ["▁▁", "  ", tokenizers.AddedToken("<note>", normalized=True, lstrip=True)],
    ids=["with marks", "with the spaces of a piece", "that takes spaces"],
)
def test_an_added_token_that_would_change_keeps_the_marks(gemmas, token):
    tokenizer = tokenizers.Tokenizer.from_str(gemmas.to_str())
    tokenizer.add_tokens([token])
    definition = json.loads(tokenizer.to_str())
    assert with_plain_spaces(definition) is definition


def renamed(model, old, new):
    """The model with another spelling for one piece, and without the merges that had it."""
    vocabulary = {new if piece == old else piece: token for piece, token in model["vocab"].items()}
    return {"vocab": vocabulary, "merges": [merge for merge in model["merges"] if old not in (*merge, "".join(merge))]}


@pytest.mark.parametrize(
    "change",
    [
        lambda model: renamed(model, "▁", "<unused>"),
        lambda model: renamed(model, "▁▁", "  ") | {"ignore_merges": True},
        lambda model: {"merges": ["#version: 0.2", *map(" ".join, model["merges"])]},
    ],
    ids=["no piece for a space", "a piece with spaces that is found whole", "the heading of a merges.txt"],
)
def test_an_unusual_model_with_gemmas_steps_keeps_its_ids(gemmas, change):
    original = json.loads(gemmas.to_str())
    original["model"] |= change(original["model"])
    before, after = (load_tokenizer(each) for each in (original, with_plain_spaces(original)))
    for text in ("  ", "São  Paulo"):
        assert after.encode(text).ids == before.encode(text).ids


@pytest.mark.parametrize("make", [byte_level_tokenizer, byte_fallback_tokenizer])
def test_other_tokenizers_stay_as_they_are(make):
    definition = json.loads(make().to_str())
    assert with_plain_spaces(definition) is definition


def test_in_litert_lm_a_grammar_can_demand_a_space_and_forbid_one(respelled):
    cities = ["New York", "São Paulo"]
    with in_litert_lm(respelled) as phone:
        assert json.loads(phone.conversation().send("Where?", json_schema={"enum": cities}).text) in cities
        for pattern in (r"[a-z]{2} [a-z]{2}\né", r"[a-z▁]{30}"):
            assert re.fullmatch(pattern, phone.conversation().send("Where?", regex=pattern).text)


def test_under_a_grammar_the_runtimes_differ_only_by_byte_tokens(gemmas, respelled):
    byte_tokens = [gemmas.token_to_id(f"<0x{byte:02X}>") for byte in range(256)]
    with in_litert_lm(respelled) as phone, edge.Engine(respelled) as engine:
        expected = phone.conversation().send("Where?", regex="[a-z ]{24}").text
        assert engine.conversation().send("Where?", regex="[a-z ]{24}", suppress_tokens=byte_tokens).text == expected


def test_the_bundle_passes_its_check_and_drafts_with_one_that_has_the_marks(source, respelled, tmp_path, monkeypatch):
    assert edge.check(respelled, source).passed
    monkeypatch.setattr("converters.portability.with_plain_spaces", lambda definition: definition)
    marked = converters.convert(source, tmp_path / "marked.litertlm", quantize="none")
    with edge.Engine(marked) as plain, edge.Engine(respelled, draft_model=marked) as drafting:
        expected = plain.conversation().send("Où est  le café?", max_tokens=12).text
        assert drafting.conversation().send("Où est  le café?", max_tokens=12).text == expected
