"""What training tools write into config.json is no error, unless it could change the logits."""

import pytest
import torch
import transformers

import edge
from tests.support.checkpoints import assert_close, edit_json, random_ids, reference_logits
from tests.support.multimodal import save_gemma3

IDS = random_ids(12)
UNSLOTH = {"model_name": "someone/tiny", "unsloth_version": "2026.1", "unsloth_fixed": True, "max_seq_length": 2048}
LLAMA_FACTORY = {"group_size_ratio": 0.25, "classifier_dropout": 0.0, "num_labels": 1, "router_aux_loss_coef": 0.01}
MS_SWIFT = {"keys_to_ignore_at_inference": ["past_key_values"], "use_flash_attn": True, "attn_implementation": "eager"}
OTHERS = {"mask_token_id": 3, "use_qk_norm": False, "is_causal": True, "axolotl_config_path": "run.yml"}


def test_the_notes_of_training_tools_leave_the_logits_alone(editable, load):
    edit_json(editable / "config.json", **UNSLOTH, **LLAMA_FACTORY, **MS_SWIFT, **OTHERS)
    assert_close(load(editable).session().logits(IDS), reference_logits(editable, IDS))


def test_a_text_setting_that_was_copied_to_the_top_is_not_followed(tmp_path, load):
    source = save_gemma3(tmp_path / "source")
    edit_json(source / "config.json", hidden_size=64, vocab_size=9, sliding_window=2)
    model = transformers.AutoModelForImageTextToText.from_pretrained(source)
    assert_close(load(source).session().logits(IDS), model(torch.tensor([IDS])).logits[0].detach())


@pytest.mark.parametrize(
    "setting", [{"is_causal": False}, {"sliding_window": 4}, {"use_qk_norm": True}, {"clip_qkv": 0}], ids=str
)
def test_a_setting_that_may_change_the_logits_is_refused(editable, load, setting):
    edit_json(editable / "config.json", **setting)
    with pytest.raises(edge.CheckpointError, match=next(iter(setting))):
        load(editable)
