"""The Llama family against transformers, and what quantisation does to it."""

import json

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from converters import quantize
from converters.weights import Weight
from tests.support.checkpoints import (
    assert_close,
    edit_json,
    mean_kl,
    random_ids,
    reference_greedy,
    reference_logits,
    save_llama,
)

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "grouped queries": {},
    "one head for each key": {"num_key_value_heads": 4},
    "one key head": {"num_key_value_heads": 1},
    "one head": {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1},
    "wide heads": {"head_dim": 24},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "large epsilon": {"rms_norm_eps": 0.01},
    "linear rotary": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}},
    "llama3 rotary": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500_000.0, **LLAMA3}},
    "float16": {"dtype": torch.float16},
    "bfloat16 in shards": {"dtype": torch.bfloat16, "shard": "100KB"},
}
IDS = random_ids(150)


@pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)
def test_float_logits_and_greedy_ids_are_those_of_transformers(settings, tmp_path, load):
    source = save_llama(tmp_path / "source", **settings)
    engine = load(source)
    logits = engine.session().logits(IDS)
    assert logits.dtype == np.float32
    assert_close(logits, reference_logits(source, IDS))
    reply = engine.session().generate(IDS[:50], max_tokens=24, ignore_eos=True)
    assert reply.token_ids == reference_greedy(source, IDS[:50], 24)


def test_a_separate_embedder_gives_the_same_model(checkpoint, load):
    engine = load(checkpoint, separate_embedder=True)
    session = engine.session()
    session.prefill(IDS[:140])
    assert_close(session.logits(IDS[140:]), reference_logits(checkpoint, IDS)[140:])
    assert session.generate(max_tokens=8, ignore_eos=True).token_ids == reference_greedy(checkpoint, IDS, 8)


def test_the_old_spelling_of_rotary_settings_is_read(editable, load):
    config = json.loads((editable / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"rope_theta": 900, "rope_scaling": {"type": "linear", "factor": 4}}
    (editable / "config.json").write_text(json.dumps(config))
    assert_close(load(editable).session().logits(IDS), reference_logits(editable, IDS))


def test_a_stored_head_that_differs_wins_over_the_setting_that_ties_it(editable, load):
    edit_json(editable / "config.json", tie_word_embeddings=True)
    assert_close(load(editable).session().logits(IDS), reference_logits(editable, IDS))


def test_a_tied_head_is_stored_once(editable, load):
    untied = load(editable).path.stat().st_size
    weights = load_file(editable / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    save_file(weights, editable / "model.safetensors")
    edit_json(editable / "config.json", tie_word_embeddings=True)
    assert untied - load(editable).path.stat().st_size >= weights["lm_head.weight"].nbytes


@pytest.mark.parametrize("separate_embedder", [False, True])
def test_quantised_models_stay_near_the_float_one(checkpoint, load, separate_embedder):
    expected = reference_logits(checkpoint, IDS)
    engines = [load(checkpoint, quantize=kind, separate_embedder=separate_embedder) for kind in ("int8", "int4")]
    int8, int4 = (mean_kl(expected, engine.session().logits(IDS)) for engine in engines)
    unrelated = mean_kl(expected, np.roll(expected, 1, axis=0))
    assert 0 < int8 < unrelated / 200
    assert int8 < int4 < unrelated / 5
    assert engines[1].path.stat().st_size < engines[0].path.stat().st_size


def test_int4_takes_widths_that_blocks_do_not_divide(tmp_path, load):
    source = save_llama(tmp_path / "source", intermediate_size=100)
    assert mean_kl(reference_logits(source, IDS), load(source, quantize="int4").session().logits(IDS)) < 0.3


def awkward_rows():
    rows = np.random.default_rng(0).standard_normal((6, 64), np.float32)
    rows[0] = 0
    rows[1] *= 1e-9
    rows[2, :32] = -np.abs(rows[2, :32])
    return rows, Weight("w", rows.shape, lambda start, stop: rows[start:stop])


def test_int8_is_off_by_half_a_step_at_most():
    rows, weight = awkward_rows()
    ((values, scales),) = quantize.int8(weight).source.pieces()
    assert (scales > 0).all()
    assert (np.abs(values * scales[:, None] - rows) <= scales[:, None] * 0.5001).all()


def test_the_scales_of_int4_beat_those_that_clip_nothing():
    rows, weight = awkward_rows()
    ((values, scales),) = quantize.Int4(32)(weight).source.pieces()
    levels = np.stack([(values << 4).view(np.int8) >> 4, values.view(np.int8) >> 4], -1).reshape(-1, 32)
    blocks = rows.reshape(-1, 32)
    steps = scales.astype(np.float32)[:, None]
    assert (steps >= np.finfo(np.float16).smallest_normal).all()
    assert (steps.astype(ml_dtypes.bfloat16) == steps).all()
    plain = np.maximum(np.maximum(blocks.max(1) / 7.5, blocks.min(1) / -8.5), 2**-14)[:, None]
    plain = plain.astype(ml_dtypes.bfloat16).astype(np.float32)
    ours = np.square(levels * steps - blocks).sum(1)
    theirs = np.square(np.rint(blocks / plain).clip(-8, 7) * plain - blocks).sum(1)
    assert (ours <= theirs).all()
    assert ours.sum() < theirs.sum()
