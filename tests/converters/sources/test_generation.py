"""A checkpoint's generation_config.json changes our replies as it changes those of transformers, or is refused."""

import json
import math

import pytest
import torch
import transformers

import converters
import edge
from converters.sources.generation import UNSUPPORTED
from tests.support.checkpoints import END, edit_json, random_ids, reference_greedy, reference_logits
from tests.support.command import edge_json
from tests.support.litert_lm import chat_in_litert_lm, printable

PROMPT = random_ids(12)
CARRIED = {
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "no_repeat_ngram_size"),
    *("max_length", "max_new_tokens", "min_new_tokens", "stop_strings", "eos_token_id", "cache_implementation"),
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"),
}
HARMLESS = {
    # For beam search, which is refused
    *("early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups", "low_memory"),
    # For speed and memory
    *("use_cache", "cache_config", "max_cache_len", "compile_config", "disable_compile", "prefill_chunk_size"),
    *("continuous_batching_config", "use_mtp", "is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule"),
    *("assistant_confidence_threshold", "prompt_lookup_num_tokens", "max_matching_ngram_size", "speculation_type"),
    *("assistant_early_exit", "assistant_lookbehind", "target_lookbehind"),
    # For what else `generate` returns, for batches, and for a call with no prompt
    *("num_return_sequences", "output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "renormalize_logits", "pad_token_id", "bos_token_id", "decoder_start_token_id"),
    # For logits that are not numbers, which are an error here
    "remove_invalid_values",
    "transformers_version",
}


def generated(source, **options):
    """With the settings in the folder, and without the end token."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    ids = model.generate(torch.tensor([PROMPT]), pad_token_id=0, **options)[0, len(PROMPT) :].tolist()
    ends = model.generation_config.eos_token_id
    return ids[:-1] if ids[-1] in (ends if isinstance(ends, list) else [ends]) else ids


@pytest.fixture(scope="module")
def usual(checkpoint):
    return reference_greedy(checkpoint, PROMPT, 60)


def test_every_setting_of_transformers_is_accounted_for():
    known = {key for key in transformers.GenerationConfig().to_dict() if not key.startswith("_")}
    assert known - CARRIED - HARMLESS - UNSUPPORTED.keys() == set()


SETTINGS = {
    "suppress_tokens": lambda usual: {"suppress_tokens": [usual[2], 100_000]},
    "begin_suppress_tokens": lambda usual: {"begin_suppress_tokens": usual[:6]},
    "bad_words_ids": lambda usual: {"bad_words_ids": [[usual[1]], [usual[4]]]},
    "a bad word that ends a reply": lambda usual: {"bad_words_ids": [[usual[3]]], "eos_token_id": [END, usual[3]]},
    "sequence_bias": lambda usual: {"sequence_bias": [[[usual[0]], -9.0], [[77], 3.0]], "repetition_penalty": 1.3},
    "no repeated token": lambda _: {"no_repeat_ngram_size": 1},
    "no repeated triple": lambda _: {"no_repeat_ngram_size": 3, "sequence_bias": [[[77], 9.0], [[PROMPT[3]], 9.0]]},
    "min_new_tokens": lambda usual: {"min_new_tokens": 3, "eos_token_id": [END, usual[2]]},
    "min_new_tokens, just reached": lambda usual: {"min_new_tokens": 2, "eos_token_id": [END, usual[2]]},
    "max_new_tokens": lambda _: {"max_new_tokens": 7, "max_length": 14},
    "max_length": lambda _: {"max_new_tokens": None, "max_length": 17},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_gives_the_reply_of_transformers(editable, load, usual, name):
    edit_json(editable / "generation_config.json", **{"max_new_tokens": 60} | SETTINGS[name](usual))
    expected = generated(editable)
    assert expected != usual
    assert load(editable).session().generate(PROMPT).token_ids == expected


def test_a_stop_string_ends_the_reply_unless_the_caller_has_others(editable, load, usual):
    tokenizer = transformers.AutoTokenizer.from_pretrained(editable)
    word = next(text for text in map(tokenizer.decode, usual[3:]) if len(text) > 2 and text.isascii())
    edit_json(editable / "generation_config.json", stop_strings=word, max_new_tokens=60)
    engine = load(editable)
    assert engine.session().generate(PROMPT).token_ids == generated(editable, tokenizer=tokenizer) != usual
    assert engine.session().generate(PROMPT, stop=[]).token_ids == usual


def test_a_callers_bans_and_biases_add_to_the_checkpoints(editable, load, usual):
    edit_json(editable / "generation_config.json", bad_words_ids=[usual[:1]], sequence_bias=[[[77], 3.0]])
    expected = generated(editable, max_new_tokens=30, suppress_tokens=[9])
    reply = load(editable).session().generate(PROMPT, max_tokens=30, suppress_tokens=[9], logit_bias={9: -1})
    assert reply.token_ids == expected != usual[:30]


def test_old_turns_are_dropped_to_stay_within_max_length(editable, load):
    edit_json(editable / "generation_config.json", max_length=60)
    chat = load(editable).conversation(drop_oldest=True)
    for _ in range(3):
        assert chat.send("Who is there?").token_ids
        assert chat.position <= 60


def test_max_tokens_takes_the_place_of_max_length(editable, load, usual):
    edit_json(editable / "generation_config.json", max_length=len(PROMPT))
    engine = load(editable)
    with pytest.raises(edge.ContextError, match="max_length is 12: shorten it, or give max_tokens"):
        engine.session().generate(PROMPT)
    assert engine.session().generate(PROMPT, max_tokens=9).token_ids == usual[:9]


@pytest.mark.parametrize("setting", [{"top_k": 2}, {"top_p": 0.01}, {"min_p": 0.9}])
def test_a_filter_without_do_sample_holds_once_the_caller_gives_a_temperature(editable, load, usual, setting):
    edit_json(editable / "generation_config.json", **setting)
    engine = load(editable)
    model = transformers.AutoModelForCausalLM.from_pretrained(editable, dtype=torch.float32)
    options = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True, "pad_token_id": 0}
    top_k = {"top_k": setting.get("top_k", 0)}
    (scores,) = model.generate(torch.tensor([PROMPT]), do_sample=True, temperature=1.5, **top_k, **options).scores
    allowed = set(scores[0].isfinite().nonzero().flatten().tolist())
    replies = engine.session().candidates(PROMPT, 64, temperature=1.5, seed=0, max_tokens=1, ignore_eos=True)
    assert {reply.token_ids[0] for reply in replies} == allowed
    assert engine.session().generate(PROMPT, max_tokens=9).token_ids == usual[:9]


@pytest.mark.parametrize("has_own_file", [False, True])
def test_config_json_counts_only_without_a_generation_config(editable, load, usual, has_own_file):
    (editable / "generation_config.json").unlink()
    if has_own_file:
        (editable / "generation_config.json").write_text(json.dumps({"eos_token_id": END}))
    edit_json(editable / "config.json", suppress_tokens=usual[:1], max_length=20)
    expected = generated(editable, max_new_tokens=30)
    assert (expected == usual[:30]) == has_own_file
    assert load(editable).session().generate(PROMPT).token_ids[:30] == expected


@pytest.mark.parametrize(
    "setting",
    [
        {"num_beams": 4},
        {"typical_p": 0.5},
        {"forced_bos_token_id": 0},
        {"guidance_scale": 2.0},
        {"bad_words_ids": [[7, 8]]},
        {"sequence_bias": [[[7, 8], 1.0]]},
        {"cache_implementation": "quantized"},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_any_other_setting_is_refused_unless_it_is_ignored(editable, load, tmp_path, usual, setting):
    (key,) = setting
    edit_json(editable / "generation_config.json", **setting)
    with pytest.raises(edge.CheckpointError, match=f"generation_config.json has {key} = .* --ignore-setting {key}"):
        converters.convert(editable, tmp_path / "out.litertlm")
    assert not (tmp_path / "out.litertlm").exists()
    assert load(editable, ignore_settings=[key]).session().generate(PROMPT, max_tokens=9).token_ids == usual[:9]


def test_settings_that_are_switched_off_convert(editable, load, usual):
    off = {"num_beams": 1, "typical_p": 1.0, "suppress_tokens": [], "bad_words_ids": None, "min_length": 0}
    edit_json(editable / "generation_config.json", **off, chat_format="chatml")
    assert load(editable).session().generate(PROMPT, max_tokens=9).token_ids == usual[:9]


@pytest.mark.parametrize(
    "setting",
    [
        *({"suppress_tokens": ["a"]}, {"stop_strings": [""]}, {"sequence_bias": [7]}, {"bad_words_ids": [[10**6]]}),
        *({"repetition_penalty": 10**400}, {"sequence_bias": [[[7], 10**400]]}, {"sequence_bias": [[[7], math.nan]]}),
        *({"eos_token_id": 1 << 40}, {"no_repeat_ngram_size": 257}),
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_malformed_setting_is_named(editable, tmp_path, setting):
    edit_json(editable / "generation_config.json", **setting)
    with pytest.raises(edge.CheckpointError, match=f"has {next(iter(setting))} = .* should be"):
        converters.convert(editable, tmp_path / "out.litertlm")


def test_a_top_k_that_no_bundle_can_store_is_refused(editable, tmp_path):
    edit_json(editable / "generation_config.json", do_sample=True, top_k=1 << 31)
    with pytest.raises(edge.CheckpointError, match=r"has top_k = .* out of range"):
        converters.convert(editable, tmp_path / "out.litertlm")


def test_the_command_and_litert_lm_suppress_tokens_too(editable, engine, load):
    plain = engine.conversation().send("Who is there?", max_tokens=8)
    edit_json(editable / "generation_config.json", suppress_tokens=plain.token_ids[:2], max_new_tokens=8)
    path = load(editable).path
    reply = edge_json("run", path, "--prompt", "Who is there?", "--logit-bias", "9=-1")
    scores = reference_logits(editable, plain.prompt_ids)[-1]
    scores[plain.token_ids[:2]] = -100
    assert reply["token_ids"][0] == scores.argmax()
    assert len(reply["token_ids"]) == 8
    (theirs,) = chat_in_litert_lm(path, ["Who is there?"], max_tokens=8)
    assert printable(theirs) == printable(reply["text"]) != printable(plain.text)
