"""Adapters that train single tokens or resize the tables, against PEFT."""

import pytest
import torch
import transformers

import edge
from tests.support.checkpoints import LLAMA, assert_close, save_llama
from tests.support.lora import IDS, save_adapter
from tests.support.multimodal import save_gemma3

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

NEW = LLAMA["vocab_size"]  # the first id that the base model lacks
GROWN = {"rows": NEW + 2}
WITHOUT_TABLES = {"saving": {"save_embedding_layers": False}}
BOTH_TABLES = ["embed_tokens", "lm_head"]
UNTIED = {
    "old tokens": {"trainable_token_indices": [IDS[3], IDS[0]]},
    "new tokens": GROWN | {"trainable_token_indices": [NEW + 1, IDS[0]]},
    "resized only": GROWN,
    "shrunk": {"rows": NEW - 8, "trainable_token_indices": [IDS[0]]},
    "whole tables": GROWN | {"modules_to_save": BOTH_TABLES},
    "factors of both tables": GROWN | {"target_modules": BOTH_TABLES},
    "TRL's way": GROWN | {"trainable_token_indices": {"embed_tokens": [NEW]}, "modules_to_save": ["lm_head"]},
    "only the new rows": GROWN
    | WITHOUT_TABLES
    | {"trainable_token_indices": {table: [NEW + 1, NEW] for table in BOTH_TABLES}},
    "no LoRA": {"token_indices": [IDS[0]]},
}
TIED = {
    "old tokens": UNTIED["old tokens"],
    "new tokens": UNTIED["new tokens"],
    "whole embedding": GROWN | {"modules_to_save": ["embed_tokens"]},
    "by module": GROWN | {"trainable_token_indices": {"embed_tokens": [NEW]}},
    "only the new rows": GROWN | WITHOUT_TABLES | {"trainable_token_indices": [NEW + 1, NEW]},
    "no LoRA": GROWN | {"token_indices": [NEW]},
}
# PEFT's merge writes these into the one table, and so changes the model that was trained.
TIED_BUT_TRAINED_APART = {
    "factors of the embedding": GROWN | {"target_modules": ["embed_tokens"]},
    "other tokens in the head": GROWN | {"trainable_token_indices": {"embed_tokens": [NEW], "lm_head": [NEW + 1, 9]}},
    "factors of the head": {"trainable_token_indices": [IDS[0]], "target_modules": ["lm_head"]},
}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


def assert_logits(engine, model):
    ids = [*IDS[:8], engine.vocabulary_size - 1, engine.vocabulary_size - 2]
    assert_close(engine.session().logits(ids), model(torch.tensor([ids])).logits[0])


@pytest.mark.parametrize("name", UNTIED)
def test_the_logits_are_those_of_pefts_merge(checkpoint, tmp_path, load, monkeypatch, name):
    monkeypatch.setattr("converters.weights._PIECE_ELEMENTS", 6400)
    model = save_adapter(checkpoint, tmp_path / "adapter", **UNTIED[name])
    assert_logits(load(checkpoint, lora=tmp_path / "adapter"), model.merge_and_unload())


@pytest.mark.parametrize("name", TIED)
def test_a_tied_head_gives_the_logits_of_pefts_merge(tied, tmp_path, load, name):
    model = save_adapter(tied, tmp_path / "adapter", **TIED[name])
    assert_logits(load(tied, lora=tmp_path / "adapter"), model.merge_and_unload())


@pytest.mark.parametrize("name", TIED_BUT_TRAINED_APART)
def test_tied_tables_that_were_trained_apart_give_the_logits_of_training(tied, tmp_path, load, name):
    model = save_adapter(tied, tmp_path / "adapter", **TIED_BUT_TRAINED_APART[name])
    assert_logits(load(tied, lora=tmp_path / "adapter"), model)


def test_a_model_with_a_tower_and_a_scaled_embedding_takes_new_tokens(tmp_path, load):
    source = save_gemma3(tmp_path / "source")
    settings = {"rows": 514, "trainable_token_indices": [512, 513], "target_modules": ["up_proj"]}
    model = save_adapter(source, tmp_path / "adapter", transformers.AutoModelForImageTextToText, **settings)
    assert_logits(load(source, lora=tmp_path / "adapter"), model.merge_and_unload())


def test_a_tied_table_with_new_tokens_is_stored_once_and_passes_the_check(tied, tmp_path, load):
    save_adapter(tied, tmp_path / "adapter", **TIED["new tokens"])
    bundle = load(tied, lora=tmp_path / "adapter").path
    table_bytes = 4 * NEW * LLAMA["hidden_size"]
    assert bundle.stat().st_size < load(tied).path.stat().st_size + table_bytes / 2
    assert edge.check(bundle, tied, lora=tmp_path / "adapter", reference="transformers").failures == []


@pytest.mark.parametrize(
    "settings",
    [
        {"trainable_token_indices": [NEW, NEW + 1]},
        {"modules_to_save": ["embed_tokens"]},
        {"target_modules": BOTH_TABLES},
    ],
    ids=str,
)
def test_new_rows_that_were_not_saved_are_not_made_up(checkpoint, tmp_path, load, settings):
    save_adapter(checkpoint, tmp_path / "adapter", **GROWN | WITHOUT_TABLES | settings)
    with pytest.raises(edge.CheckpointError, match="save_embedding_layers=True"):
        load(checkpoint, lora=tmp_path / "adapter")
