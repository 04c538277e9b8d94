"""Adapters that are merged during conversion, against PEFT running them unmerged."""

import numpy as np
import peft
import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.numpy import load_file, save_file

import converters
import edge
from tests.support.checkpoints import (
    TEMPLATE,
    assert_close,
    edit_json,
    reference_logits,
    reference_prompt,
    save_llama,
    save_tokenizer,
)
from tests.support.command import edge_command
from tests.support.families import save_published
from tests.support.lora import IDS, save_adapter
from tests.support.multimodal import OMNI, all_logprobs, ask, picture, reference_inputs, save_gemma3

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ADAPTERS = {
    "queries and values": {"target_modules": ["q_proj", "v_proj"]},
    "all linear": {"r": 3, "lora_alpha": 12},
    "rank-stabilised": {"use_rslora": True},
    "patterns": {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"^model.layers.1.mlp.up_proj": 30, "o_proj": 1}},
    "one layer": {"target_modules": ["up_proj"], "layers_to_transform": [1]},
    "DoRA": {"use_dora": True},
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head"]},
    "whole modules": {"modules_to_save": ["lm_head", "input_layernorm"]},
    "whole embedding": {"modules_to_save": ["embed_tokens"]},
    "kept tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "factors kept tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "biases": {"bias": "all"},
}


def assert_merged(source, folder, load, **settings):
    expected = save_adapter(source, folder, **settings)(torch.tensor([IDS])).logits[0].numpy()
    assert abs(expected - reference_logits(source, IDS)).max() > 0.01
    assert_close(load(source, lora=folder).session().logits(IDS), expected)


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("name", ADAPTERS)
def test_the_logits_are_those_of_peft(tmp_path, load, name, tied, monkeypatch):
    monkeypatch.setattr("converters.weights._PIECE_ELEMENTS", 1000)
    source = save_llama(tmp_path / "source", tie_word_embeddings=tied, attention_bias=True)
    assert_merged(source, tmp_path / "adapter", load, **ADAPTERS[name])


@pytest.mark.parametrize("family", ["Phi-4-mini", "Granite 4", "Gemma 3"])
def test_fused_and_scaled_weights_take_an_adapter(tmp_path, load, family):
    assert_merged(save_published(tmp_path / "source", family), tmp_path / "adapter", load)


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_towers_take_an_adapter_whatever_their_weights_are_called(tmp_path, load, family):
    source = save_gemma3(tmp_path / "source") if family == "gemma3" else OMNI
    model = save_adapter(source, tmp_path / "adapter", transformers.AutoModelForImageTextToText)
    chat = load(source, lora=tmp_path / "adapter").conversation()
    reply = ask(chat, [picture(), "grass"], 1)
    assert_close(
        all_logprobs(reply), model(**reference_inputs(source, chat.messages[:1])).logits[:, -1].log_softmax(-1)
    )


@pytest.fixture
def adapter(checkpoint, tmp_path):
    save_adapter(checkpoint, tmp_path / "adapter")
    return tmp_path / "adapter"


def test_a_tied_head_that_the_adapter_leaves_alone_is_still_stored_once(tmp_path, load):
    source = save_llama(tmp_path / "source", tie_word_embeddings=True)
    save_adapter(source, tmp_path / "adapter")
    assert load(source, lora=tmp_path / "adapter").path.stat().st_size == load(source).path.stat().st_size


@pytest.mark.parametrize(
    "settings",
    [{"lora_bias": True, "target_modules": ["q_proj"]}, {"init_lora_weights": "mica"}, {"init_lora_weights": "nora"}],
    ids=str,
)
def test_variants_that_leave_the_base_model_alone_are_merged(tmp_path, load, settings):
    if "nora" in settings.values() and Version(peft.__version__) < Version("0.22"):
        pytest.skip("PEFT before 0.22 has no NoRA")
    assert_merged(save_llama(tmp_path / "source", attention_bias=True), tmp_path / "adapter", load, **settings)


def test_what_peft_passes_over_is_passed_over(checkpoint, adapter, load):
    notes = {"lora_dtype": "float32", "lorap_lr_ratio": 16, "unsloth_training_method": "qlora", "fan_in_fan_out": True}
    edit_json(adapter / "adapter_config.json", **notes)
    weights = adapter / "adapter_model.safetensors"
    save_file(load_file(weights) | {"v_head.summary.weight": np.ones((1, 64), np.float32)}, weights)
    model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(checkpoint), adapter)
    assert_close(load(checkpoint, lora=adapter).session().logits(IDS), model(torch.tensor([IDS])).logits[0].detach())


def test_a_template_that_was_saved_with_the_adapter_is_used(checkpoint, adapter, load):
    save_tokenizer(adapter, template="{{ bos_token }}Alice" + TEMPLATE)
    reply = load(checkpoint, lora=adapter).conversation().send("Who?", max_tokens=1)
    messages = [{"role": "user", "content": "Who?"}]
    assert reference_prompt(checkpoint, messages) != reply.prompt_ids == reference_prompt(adapter, messages)


@pytest.mark.parametrize(
    "changes",
    [
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa_niter_4"},
        {"alora_invocation_tokens": [5]},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"trainable_token_indices": [-1]},
        {"alpha_pattern": {"(": 1}},
        {"a_later_variant": {"on": True}},
    ],
    ids=str,
)
def test_a_variant_that_is_not_implemented_is_refused(checkpoint, adapter, load, changes):
    edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(edge.CheckpointError, match=next(iter(changes))):
        load(checkpoint, lora=adapter)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"hidden_size": 32}, "the model calls for \\[rank, 32\\]"), ({"num_hidden_layers": 1}, "layers.1.*has no place")],
    ids=["narrower", "shallower"],
)
def test_another_models_adapter_is_refused(adapter, tmp_path, load, settings, message):
    with pytest.raises(edge.CheckpointError, match=message):
        load(save_llama(tmp_path / "other", **settings), lora=adapter)


def test_a_missing_factor_or_a_pickle_is_refused(checkpoint, adapter, load):
    weights = adapter / "adapter_model.safetensors"
    save_file({name: value for name, value in load_file(weights).items() if "o_proj.lora_B" not in name}, weights)
    with pytest.raises(edge.CheckpointError, match=r"lacks the weight .*o_proj\.lora_B"):
        load(checkpoint, lora=adapter)
    weights.rename(adapter / "adapter_model.bin")
    with pytest.raises(edge.CheckpointError, match="never reads pickles"):
        load(checkpoint, lora=adapter)


def test_the_command_merges_and_says_how_to(checkpoint, adapter, tmp_path):
    _, error = edge_command("convert", adapter, "-o", tmp_path / "a.litertlm", status=2)
    assert f"edge convert {checkpoint} --lora {adapter}" in error
    edge_command("convert", checkpoint, "--lora", adapter, "-o", tmp_path / "a.litertlm")
    expected = converters.convert(checkpoint, tmp_path / "b.litertlm", lora=adapter)
    assert (tmp_path / "a.litertlm").read_bytes() == expected.read_bytes()


def test_the_check_passes_an_adapter_on_a_tied_head(tmp_path, load):
    source = save_llama(tmp_path / "source", tie_word_embeddings=True)
    save_adapter(source, tmp_path / "adapter", target_modules=["q_proj", "lm_head"])
    bundle = load(source, lora=tmp_path / "adapter").path
    edge_command("check", bundle, "--against", source, "--lora", tmp_path / "adapter")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_adapter_and_a_shard_index_from_a_windows_editor_give_the_same_bundle(checkpoint, tmp_path, encoding):
    source = save_llama(tmp_path / "source", shard="200KB")
    adapter = tmp_path / "адаптер [1]"
    save_adapter(checkpoint, adapter)
    save_tokenizer(adapter, template=f"née\n{TEMPLATE}")
    expected = converters.convert(source, tmp_path / "a.litertlm", lora=adapter).read_bytes()
    for path in [*source.glob("*.index.json"), *adapter.glob("*.json"), *adapter.glob("*.jinja")]:
        path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert converters.convert(source, tmp_path / "b.litertlm", lora=adapter).read_bytes() == expected
