"""Each family against transformers and in LiteRT-LM, from a config.json in its published spelling."""

import json

import pytest
import transformers

import edge
from edge.executor import Executor, GraphSet
from tests.support.checkpoints import (
    LLAMA,
    assert_close,
    edit_json,
    needs_transformers,
    random_ids,
    reference_greedy,
    reference_logits,
)
from tests.support.families import CONFIGS, SLIDING, SWITCH, save_published
from tests.support.litert_lm import bare_engine, chat_in_litert_lm, printable

each_family = pytest.mark.parametrize("name", CONFIGS)


def resave(folder):
    transformers.AutoConfig.from_pretrained(folder).save_pretrained(folder)


@each_family
def test_logits_are_those_of_transformers_in_the_old_and_the_new_spelling(tmp_path, load, name, caplog):
    if name == "Gemma 3n":
        needs_transformers("5.21", "fails on an id past Gemma 3n's per-layer table")
    source = save_published(tmp_path / "source", name)
    ids = random_ids(200)
    engine = load(source)
    for length in (30, 200):
        assert_close(engine.session().logits(ids[:length]), reference_logits(source, ids[:length]))
    reply = engine.session().generate(ids[:30], max_tokens=24, ignore_eos=True)
    assert reply.token_ids == reference_greedy(source, ids[:30], 24, use_cache=False)
    resave(source)
    assert_close(load(source).session().logits(ids), reference_logits(source, ids))
    assert not [record for record in caplog.records if record.name == "edge"]


@each_family
def test_litert_lm_gives_the_same_reply(tmp_path, load, name):
    engine = load(save_published(tmp_path / "source", name))
    question = "Alice counts the boats in the harbour. " * 6  # past each window and the rotary switch
    reply = engine.conversation().send(question, max_tokens=16)
    (text,) = chat_in_litert_lm(engine.path, [question], max_tokens=16, context=engine.context)
    assert len(reply.prompt_ids) > SWITCH
    assert printable(text) == printable(engine.detokenize(reply.token_ids)) != ""


class TestRotarySwitch:
    @pytest.fixture
    def source(self, tmp_path):
        return save_published(tmp_path / "source", "Phi-4-mini")

    def test_each_length_around_it_matches(self, source, load):
        session = load(source).session()
        ids = random_ids(SWITCH + 3)
        session.prefill(ids[: SWITCH - 3])
        for length in range(SWITCH - 2, SWITCH + 4):
            assert_close(session.logits([ids[length - 1]])[0], reference_logits(source, ids[:length])[-1])

    def test_the_cache_is_computed_again_only_once(self, source, load, calls):
        load(source).session().generate(random_ids(SWITCH - 4), max_tokens=10, ignore_eos=True)
        assert calls == [SWITCH - 5, *[1] * 5, SWITCH, *[1] * 5]

    def test_a_chat_that_is_cut_back_returns_to_the_short_frequencies(self, source, load):
        core = load(source).session()._core
        ids = random_ids(100)
        core.prefill(ids)
        core.prefill(ids[:20])
        assert_close(core.executor.decode(ids[20]), reference_logits(source, ids[:21])[-1])

    def test_a_cache_of_a_fixed_length_ends_there_by_default(self, source, load, monkeypatch):
        monkeypatch.setattr(GraphSet, "resizes", lambda *_: False)  # as on a GPU
        monkeypatch.setattr("converters.networks.decoder_settings.PREFILL_WIDTHS", [8])  # the cache holds the widest
        engine = load(source)
        ids = random_ids(SWITCH + 1)
        assert_close(engine.session().logits(ids[:10]), reference_logits(source, ids[:10]))
        with pytest.raises(edge.ContextError, match="load it with a larger context"):
            engine.session().logits(ids)

    def test_keys_from_a_long_fixed_cache_are_not_taken_for_short_ones(self, source, load, monkeypatch):
        engine = load(source)
        with monkeypatch.context() as patch:
            patch.setattr(GraphSet, "resizes", lambda *_: False)
            with edge.Engine(engine.path, threads=1, context=2 * SWITCH) as fixed:
                ids = random_ids(SWITCH + 5)
                assert_close(fixed.session().logits(ids), reference_logits(source, ids))
                executor = Executor(fixed._open().decoder)
                executor.prefill(ids[:20])
                snapshot = executor.snapshot()
        executor = Executor(engine._open().decoder)
        executor.load(snapshot)
        executor.advance_to(ids[:20])
        assert_close(executor.decode(ids[20]), reference_logits(source, ids[:21])[-1])

    @pytest.mark.parametrize("options", [{"context": SWITCH}, {}], ids=["bundle", "app"])
    def test_a_context_that_ends_there_has_the_short_ones_in_litert_lm(self, source, load, options):
        engine = load(source, **options)
        with (
            bare_engine(engine.path, max_num_tokens=SWITCH) as official,
            official.create_session(apply_prompt_template=False, max_output_tokens=16) as session,
        ):
            session.run_prefill(["The ferry leaves the island at seven"])
            text = session.run_decode().texts[0]
        ids = reference_greedy(source, engine.tokenize("The ferry leaves the island at seven"), 16)
        assert printable(text) == printable(engine.detokenize(ids)) != ""


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("Gemma 3", {"attn_logit_softcapping": 50.0}),
        ("Gemma 3", {"use_bidirectional_attention": True}),
        ("Granite 4 H", {"layer_types": ["mamba"] * 3}),
        ("Granite 4 H", {"mamba_n_groups": 3}),
        ("Granite 4 H", {"time_step_limit": [0.0, 0.1]}),
        ("Qwen3.5", {"attn_output_gate": False}),
        ("Qwen3", {"layer_types": [SLIDING] * 4}),
        ("Qwen3", {"partial_rotary_factor": 0.5}),
        ("Qwen2.5", {"use_mrope": True}),
        ("Qwen2.5", {"rope_scaling": {"type": "yarn", "factor": 4.0, "mscale": 0.7}}),
        ("Phi-3", {"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}}),
        ("SmolLM3", {"no_rope_layers": [1, 0]}),
    ],
    ids=str,
)
def test_a_setting_that_is_not_implemented_is_refused(tmp_path, load, name, changes):
    source = save_published(tmp_path / "source", name)
    edit_json(source / "config.json", **changes)
    with pytest.raises(edge.CheckpointError, match=next(iter(changes))):
        load(source)


def test_the_weights_of_another_family_are_refused(tmp_path, load):
    source = save_published(tmp_path / "source", "Qwen3")
    (source / "config.json").write_text(
        json.dumps(LLAMA | {"model_type": "llama", "num_hidden_layers": 4, "head_dim": 32, "tie_word_embeddings": True})
    )
    with pytest.raises(edge.CheckpointError, match="k_norm"):
        load(source)


def test_ids_that_pad_the_vocabulary_have_no_text_in_either_runtime(tmp_path, load):
    source = save_published(tmp_path / "source", "Qwen3", vocab_size=1024, tie_word_embeddings=False)
    engine = load(source)
    reply = engine.conversation().send("Who is there?", max_tokens=24)
    known = [token for token in reply.token_ids if token < 440]
    assert 0 < len(known) < len(reply.token_ids)
    (text,) = chat_in_litert_lm(engine.path, ["Who is there?"], max_tokens=24)
    assert printable(reply.text) == printable(text) == printable(engine.detokenize(known))
