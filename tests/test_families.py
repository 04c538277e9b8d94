"""Each family against transformers and in LiteRT-LM, from a config.json in its published spelling."""

import json

import pytest
import transformers

import edge
from tests.checkpoints import (
    LLAMA,
    assert_close,
    edit_json,
    needs_transformers,
    random_ids,
    randomize_decoder,
    reference_greedy,
    reference_logits,
    save_tokenizer,
)
from tests.official import chat_in_litert_lm, official_engine, printable

SLIDING, FULL = "sliding_attention", "full_attention"
SWITCH = 40
LONGROPE = {"short_factor": [1, 1.05, 1.1, 1.2, 1.3, 1.5], "long_factor": [1, 2, 4, 9, 20, 40]}
PHI = {"model_type": "phi3", "attention_bias": False, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "rope_theta": 10000.0}
QWEN = {"max_window_layers": 2, "use_sliding_window": False, "rope_theta": 1_000_000, "tie_word_embeddings": True}
GEMMA = {"model_type": "gemma3_text", "head_dim": 24, "sliding_window": 12, "query_pre_attn_scalar": 32}
GRANITE = {"attention_multiplier": 0.11, "embedding_multiplier": 12, "logits_scaling": 4, "residual_multiplier": 0.26}
CONFIGS = {
    "Llama 3.2": {
        "model_type": "llama",
        "head_dim": 16,
        "pretraining_tp": 1,
        "rope_theta": 500_000.0,
        "rope_scaling": {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | {"original_max_position_embeddings": 64},
        "tie_word_embeddings": True,
    },
    "Mistral 0.1": {"model_type": "mistral", "sliding_window": 20, "rope_theta": 10000.0},
    "Mistral 0.3": {"model_type": "mistral", "sliding_window": None, "rope_theta": 1e6},
    "Ministral": {
        "model_type": "mistral",
        "sliding_window": 9,
        "head_dim": 8,
        "layer_types": [FULL, SLIDING, SLIDING, SLIDING],
    },
    "Qwen2.5": QWEN | {"model_type": "qwen2", "sliding_window": 16, "use_mrope": False},
    "Qwen2, sliding": QWEN | {"model_type": "qwen2", "sliding_window": 16, "use_sliding_window": True},
    "Qwen2.5, YaRN": QWEN
    | {"model_type": "qwen2", "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}},
    "Qwen3": QWEN | {"model_type": "qwen3", "head_dim": 32, "sliding_window": None, "rope_scaling": None},
    "Qwen3, its own head size": {"model_type": "qwen3", "attention_bias": True},
    "Gemma 3": GEMMA
    | {"attn_logit_softcapping": None, "final_logit_softcapping": None, "cache_implementation": "hybrid"}
    | {"rope_local_base_freq": 10000, "rope_scaling": None, "rope_theta": 1_000_000, "sliding_window_pattern": 3},
    "Gemma 3, scaled": GEMMA
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "final_logit_softcapping": 3.0}
    | {"layer_types": [SLIDING, FULL] * 2, "_sliding_window_pattern": 6, "use_bidirectional_attention": False},
    "Phi-3": PHI | {"sliding_window": 31, "rope_scaling": None, "num_key_value_heads": 4},
    "Phi-3, su": PHI
    | {"hidden_size": 48, "original_max_position_embeddings": SWITCH, "rope_scaling": LONGROPE | {"type": "su"}},
    "Phi-4-mini": PHI
    | {"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False, "mlp_bias": False, "sliding_window": 262_144}
    | {"partial_rotary_factor": 0.75, "original_max_position_embeddings": SWITCH, "tie_word_embeddings": True}
    | {"rope_scaling": LONGROPE | {"type": "longrope"}}
    | {"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}},
    "SmolLM3": {"model_type": "smollm3", "no_rope_layer_interval": 4, "no_rope_layers": [1, 0, 1, 0]}
    | {"layer_types": [FULL] * 4, "max_window_layers": 28, "pretraining_tp": 2, "sliding_window": None},
    "SmolLM3, sliding": {"model_type": "smollm3", "use_sliding_window": True, "sliding_window": 10},
    "Granite 3": GRANITE | {"model_type": "granite", "tie_word_embeddings": True, "rope_theta": 1e7},
    "Granite 3, biases": GRANITE | {"model_type": "granite", "attention_bias": True, "mlp_bias": True},
    "Granite 4": GRANITE
    | {"model_type": "granitemoehybrid", "layer_types": ["attention"] * 4, "position_embedding_type": "rope"}
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 96, "init_method": "mup"},
}
each_family = pytest.mark.parametrize("name", CONFIGS)


def save_published(folder, name, **changes):
    """Leaves the config as it is given here. `resave` turns it into the newest spelling."""
    if name == "Phi-3, su":
        needs_transformers("5.27", "may not read this config")
    folder.mkdir()
    settings = json.dumps(LLAMA | {"num_hidden_layers": 4, "pad_token_id": 0} | CONFIGS[name] | changes)
    (folder / "config.json").write_text(settings)
    config = transformers.AutoConfig.from_pretrained(folder)
    randomize_decoder(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    (folder / "config.json").write_text(settings)
    save_tokenizer(folder)
    return folder


def resave(folder):
    transformers.AutoConfig.from_pretrained(folder).save_pretrained(folder)


@each_family
def test_logits_are_those_of_transformers_in_the_old_and_the_new_spelling(tmp_path, load, name, caplog):
    source, ids = save_published(tmp_path / "source", name), random_ids(200)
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
    (text,) = chat_in_litert_lm(engine.path, [question], max_output_tokens=16)
    assert len(reply.prompt_ids) > SWITCH
    assert printable(text) == printable(engine.detokenize(reply.token_ids)) != ""


class TestRotarySwitch:
    @pytest.fixture
    def source(self, tmp_path):
        return save_published(tmp_path / "source", "Phi-4-mini")

    def test_each_length_around_it_matches(self, source, load):
        session, ids = load(source).session(), random_ids(SWITCH + 3)
        session.prefill(ids[: SWITCH - 3])
        for length in range(SWITCH - 2, SWITCH + 4):
            assert_close(session.logits([ids[length - 1]])[0], reference_logits(source, ids[:length])[-1])

    def test_the_cache_is_computed_again_only_once(self, source, load, calls):
        load(source).session().generate(random_ids(SWITCH - 4), max_tokens=10, ignore_eos=True)
        assert calls == [SWITCH - 5, *[1] * 5, SWITCH, *[1] * 5]

    def test_a_chat_that_is_cut_back_returns_to_the_short_frequencies(self, source, load):
        turns, ids = load(source).session()._turns, random_ids(100)
        turns.prefill(ids)
        turns.prefill(ids[:20])
        assert_close(turns.executor.decode(ids[20]), reference_logits(source, ids[:21])[-1])

    @pytest.mark.parametrize("options", [{"context": SWITCH}, {}], ids=["bundle", "app"])
    def test_a_context_that_ends_there_has_the_short_ones_in_litert_lm(self, source, load, options):
        engine = load(source, **options)
        with (
            official_engine(engine.path, max_num_tokens=SWITCH) as official,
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
        ("Granite 4", {"layer_types": ["mamba", "attention"] * 2}),
        ("Granite 4", {"num_local_experts": 4}),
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
    (text,) = chat_in_litert_lm(engine.path, ["Who is there?"], max_output_tokens=24)
    assert printable(reply.text) == printable(text) == printable(engine.detokenize(known))
