"""Each naming of the weights that transformers loads gives its logits, whatever is stored beside them."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import converters
import edge
from converters.sources.repository import StoredTensor
from converters.sources.weight_names import unaccounted
from tests.support.checkpoints import assert_close, random_ids, save_llama
from tests.support.families import save_published
from tests.support.multimodal import save_gemma3, save_idefics3
from tests.support.whisper import save_whisper

IDS = random_ids(12)


def rewrite(folder, pattern="^$", replacement="", extra=None):
    """Rename the weights, and store `extra` ones."""
    path = folder / "model.safetensors"
    weights = load_file(path)
    renamed = {re.sub(pattern, replacement, name): tensor for name, tensor in weights.items()}
    assert extra or renamed.keys() != weights.keys()
    save_file(renamed | (extra or {}), path, {"format": "pt"})


def assert_loads_alike(folder, load, kind=transformers.AutoModelForCausalLM):
    model, loading = kind.from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"]
    assert_close(load(folder).session().logits(IDS), model(torch.tensor([IDS])).logits[0].detach())


def test_a_model_that_was_saved_through_its_base_class(tmp_path, load):
    source = save_published(tmp_path / "source", "Gemma 3")
    transformers.AutoModel.from_pretrained(source).save_pretrained(source)
    assert "norm.weight" in load_file(source / "model.safetensors")
    assert_loads_alike(source, load)


@pytest.mark.parametrize(
    ("pattern", "replacement"), [("^", "model."), ("model.embed_tokens", "lm_head")], ids=["wrapped", "only the head"]
)
def test_other_names_of_a_tied_model(tmp_path, load, pattern, replacement):
    source = save_llama(tmp_path / "source", tie_word_embeddings=True)
    rewrite(source, pattern, replacement)
    assert_loads_alike(source, load)


@pytest.mark.parametrize(
    ("save", "pattern", "replacement"),
    [
        (save_gemma3, r"^(model\.)?language_model\.(model\.)?", "language_model."),
        (save_gemma3, r"^(model\.)?language_model\.(model\.)?", "model.language_model.model."),
        (save_gemma3, r"^(model\.)?vision_tower\.(vision_model\.)?", "model.vision_tower.vision_model."),
        (save_idefics3, r"^model\.", ""),
    ],
)
def test_other_layouts_of_a_model_with_a_tower(tmp_path, load, save, pattern, replacement):
    source = save(tmp_path / "source")
    rewrite(source, pattern, replacement)
    assert_loads_alike(source, load, transformers.AutoModelForImageTextToText)


def test_whisper_saved_through_its_base_class(tmp_path):
    source = save_whisper(tmp_path / "source")
    expected = converters.convert(source, tmp_path / "a.litertlm").read_bytes()
    rewrite(source, r"^model\.", "")
    assert converters.convert(source, tmp_path / "b.litertlm").read_bytes() == expected


def test_other_heads_stored_buffers_and_float64_change_nothing(editable, load):
    names = ["v_head.summary.weight", "value_head.bias", "medusa_head.0.weight", "model.rotary_emb.original_inv_freq"]
    extra = {name: torch.ones(8) for name in [*names, "model.layers.0.self_attn.rotary_emb.inv_freq"]}
    extra["lm_head.weight"] = load_file(editable / "model.safetensors")["lm_head.weight"].double()
    rewrite(editable, extra=extra)
    assert_loads_alike(editable, load)


@pytest.mark.parametrize("name", ["lm_head.bias", "model.layers.0.gate_head.weight", "soft_prompt.weight"])
def test_a_weight_that_may_belong_to_the_model_is_refused(editable, load, name):
    rewrite(editable, extra={name: torch.ones(8)})
    with pytest.raises(edge.CheckpointError, match=f"does not account for: {name}"):
        load(editable)


def test_a_head_that_is_in_use_must_be_read_whole():
    names = ["speech_head.weight", "speech_head.bias", "v_head.bias"]
    tensors = {name: StoredTensor(name, Path(), 0, "F32", (1,)) for name in names}
    assert unaccounted(tensors, {"speech_head.weight"}) == ["speech_head.bias"]


def test_two_values_for_one_weight_are_refused(editable, load):
    rewrite(editable, extra={"norm.weight": torch.ones(64)})
    with pytest.raises(edge.CheckpointError, match="two names for one weight"):
        load(editable)


@pytest.mark.parametrize("wrapper", ["_orig_mod", "module", "pretrained_model"])
def test_names_that_transformers_does_not_load_are_explained(editable, load, wrapper):
    rewrite(editable, "^", f"{wrapper}.")
    _, loading = transformers.AutoModelForCausalLM.from_pretrained(editable, output_loading_info=True)
    assert loading["missing_keys"]
    with pytest.raises(edge.CheckpointError, match=f"level {wrapper}, .*unwrap_model"):
        load(editable)
