"""An int8 cache is a quarter of the size, close to the float one, and serves every signature in both runtimes."""

import pytest

import converters
import edge
from tests.support.agreement import assert_same_chat, logits_along
from tests.support.assistants import save_assistant
from tests.support.checkpoints import distance, random_ids, reference, reference_logits
from tests.support.drafting import REPEATING, assert_same
from tests.support.eagles import random_head
from tests.support.families import save_published
from tests.support.foreign import as_litert_lm_sees
from tests.support.multimodal import OMNI

INT8 = {"quantize": "none", "kv_cache_type": "int8"}
OPTIONS = {"max_tokens": 20, "ignore_eos": True, "logprobs": True}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its sliding layers get rings."""
    settings = {"max_position_embeddings": 700, "num_hidden_layers": 3}
    return save_published(tmp_path_factory.mktemp("int8") / "source", "Gemma 3", **settings)


@pytest.fixture(scope="module")
def path(source):
    return converters.convert(source, source.with_name("b.litertlm"), **INT8)


def test_the_logits_are_close_to_those_of_transformers(source, path):
    ids = random_ids(150)
    with edge.Engine(path, threads=1) as engine:
        assert 1e-4 < distance(engine.session().logits(ids), reference_logits(source, ids)) < 0.03


def test_a_head_takes_a_byte_for_each_entry_and_two_for_its_scales(path):
    info = edge.inspect(path)
    assert info.memory.cache_per_token == 3 * 2 * (2 * 24 + 2)
    assert info.litert_lm.backends == ["cpu"]


def test_xnnpack_repacks_floats_and_not_integers(path, monkeypatch):
    monkeypatch.setattr("edge.cpu.has_wide_vectors", lambda: True)
    with edge.Engine(path, threads=1) as engine:
        session = engine.session()
        graph = engine._open().decoder.graph
        graph.profile()
        session.generate("Who is there?", **OPTIONS)
        assert {name for name in graph.profile() if name.startswith("batch matrix")} == {"batch matrix multiply"}


def test_litert_lm_rounds_alike(path, tmp_path):
    seen = as_litert_lm_sees(path, tmp_path / "seen.litertlm")
    lengths = [5, 30, 128, 8, 32]
    assert distance(logits_along(seen, 700, lengths), logits_along(path, 700, lengths)) < 0.003
    assert_same_chat(path, ["7" * length for length in (108, 200, 128)])


def test_a_dynamic_bundle_has_it_too(source, tmp_path):
    assert_same_chat(converters.convert(source, tmp_path / "b", dynamic=True, **INT8), ["7" * 108, "Zürich"])


def test_a_saved_chat_and_candidates_go_on_from_it(path, tmp_path):
    with edge.Engine(path, threads=1) as engine:
        chat = engine.conversation()
        chat.send("Who is there?", **OPTIONS)
        chat.save(tmp_path / "chat")
        loaded = engine.restore(tmp_path / "chat")
        expected = chat.fork().send("And now?", **OPTIONS)
        assert loaded.send("And now?", **OPTIONS).token_ids == expected.token_ids
        assert [reply.token_ids for reply in chat.candidates("And now?", 2, **OPTIONS)] == [expected.token_ids] * 2


@pytest.mark.parametrize("speculate", ["ngram", "mtp", "eagle"])
def test_drafts_change_no_reply(checkpoint, tmp_path, speculate):
    source, drafter = checkpoint, None
    if speculate == "mtp":
        source, drafter = OMNI, save_assistant(tmp_path / "drafter")
    elif speculate == "eagle":
        drafter = tmp_path / "drafter"
        random_head(reference(checkpoint)).save(drafter)
    with edge.Engine(converters.convert(source, tmp_path / "b", drafter=drafter, **INT8), threads=1) as engine:
        plain = engine.session().generate(REPEATING, speculate="off", **OPTIONS)
        assert_same(engine.session().generate(REPEATING, speculate=speculate, draft_tokens=4, **OPTIONS), plain)


def test_int4_is_calibrated_through_it(tmp_path):
    """Gemma 4's later layers read the cache of earlier ones."""
    paths = [
        converters.convert(OMNI, tmp_path / kind, quantize="int4", kv_cache_type=kind) for kind in ("fp32", "int8")
    ]
    ids = [token + 10 for token in random_ids(60)]
    errors = []
    for path in paths:
        with edge.Engine(path, threads=1) as engine:
            errors.append(distance(engine.session().logits(ids), reference_logits(OMNI, ids)))
    assert errors[1] < 1.2 * errors[0]
