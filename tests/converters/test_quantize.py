"""A factor that is folded into small weights must not push them under the least scale that a quantised row can have."""

import numpy as np
import safetensors.torch

from converters.families import FAMILIES
from converters.quantize import RECIPES, ConstantPool
from converters.sources.checkpoint import Checkpoint
from tests.support.checkpoints import assert_close, needs_transformers, random_ids, reference_logits
from tests.support.families import save_published


def resize_weights(source, endings, deviation):
    weights = safetensors.torch.load_file(source / "model.safetensors")
    for name, weight in weights.items():
        if name.endswith(endings):
            weight *= deviation / weight.std()
    safetensors.torch.save_file(weights, source / "model.safetensors", {"format": "pt"})


def highest_levels(linear):
    """Of each row, in int8 as a decoder stores it."""
    stored = ConstantPool(RECIPES["int8"], fp16_safe=True).linear(linear.weight)
    return np.concatenate([np.abs(piece.values).max(axis=1) for piece in stored.source.pieces()])


def test_queries_and_keys_keep_their_levels_under_granites_small_scale(tmp_path):
    source = save_published(tmp_path / "source", "Granite 3", attention_multiplier=1 / 64)
    resize_weights(source, ("q_proj.weight", "k_proj.weight"), 0.03)  # a row's largest is as in Granite 4.0 350M
    (projection,) = FAMILIES["granite"](Checkpoint(source)).decoder.blocks[0].mixer.projections
    assert highest_levels(projection).min() > 64


def test_gemmas_projection_to_per_layer_inputs_keeps_its_levels_and_its_epsilon(tmp_path, load):
    source = save_published(tmp_path / "source", "Gemma 3n")
    resize_weights(source, "per_layer_model_projection.weight", 0.003)
    projection = FAMILIES["gemma3n_text"](Checkpoint(source)).decoder.per_layer.projection
    assert highest_levels(projection).min() > 64
    needs_transformers("5.21", "fails on an id past Gemma 3n's per-layer table")
    ids = random_ids(20)
    assert_close(load(source).session().logits(ids), reference_logits(source, ids))
