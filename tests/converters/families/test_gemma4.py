"""Gemma 4 with its towers, in float, against transformers."""

import json

import pytest

import converters
import edge
from edge.bundle import names
from edge.bundle.container import Bundle, Kind
from tests.support.checkpoints import assert_close, edit_json, mean_kl, random_ids, reference_logits
from tests.support.gemma4 import CASES, E2B
from tests.support.multimodal import (
    OMNI,
    RATE,
    all_logprobs,
    ask,
    assert_answers_as_transformers,
    clip,
    picture,
    save_gemma4,
)

OTHERS = {
    "no per-layer inputs": {"text": {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}},
    "keys as values": {
        "text": {"attention_k_eq_v": True, "per_layer_config": None, "global_head_dim": 24}
        | {"num_global_key_value_heads": 1, "use_double_wide_mlp": False}
    },
    "biases and a low cap": {"text": {"attention_bias": True, "final_logit_softcapping": 2.0}},
    "no cap": {"text": {"final_logit_softcapping": None, "sliding_window": 100}},
    "standardised": {"vision": {"standardize": True, "use_clipped_linears": False, "num_key_value_heads": 1}},
    "other pooling": {"vision": {"pooling_kernel_size": 2}, "images": {"pooling_kernel_size": 2}},
    "long audio chunks": {"audio": {"attention_chunk_size": 16, "attention_context_left": 7, "conv_kernel_size": 3}},
    "short audio chunks": {"audio": {"attention_chunk_size": 4, "use_clipped_linears": False}},
}


def fixture_reply(engine, folder, case):
    options = {"max_tokens": len(case["greedy_ids"]), "ignore_eos": True, "logprobs": True}
    if "messages" not in case:
        return engine.session().generate(case["prompt"], **options)
    parts = [
        part | {"path": folder / part["path"]} if "path" in part else part for part in case["messages"][0]["content"]
    ]
    return engine.conversation().send(parts, **options)


@pytest.mark.parametrize(("folder", "case"), CASES)
def test_the_fixtures_give_their_recorded_answers(load, folder, case):
    reply = fixture_reply(load(folder / "checkpoint"), folder, case)
    assert (reply.prompt_ids, reply.token_ids) == (case["prompt_ids"], case["greedy_ids"])
    assert_close([step.logprob for step in reply.logprobs], case["greedy_logprobs"])


@pytest.mark.parametrize(("folder", "case"), CASES)
def test_googles_bundles_of_them_give_the_same_ids(folder, case):
    with edge.Engine(folder / "model.litertlm") as engine:
        assert fixture_reply(engine, folder, case).token_ids == case["greedy_ids"]


@pytest.mark.parametrize("settings", [E2B, *OTHERS.values()], ids=["E2B", *OTHERS])
def test_other_settings_match_transformers(tmp_path, load, settings):
    source = save_gemma4(tmp_path / "source", **settings)
    engine = load(source)
    ids = [token + 10 for token in random_ids(150)]
    assert_close(engine.session().logits(ids), reference_logits(source, ids))
    assert_answers_as_transformers(engine.conversation(), source, [picture(), "and", clip(2 * RATE), "the town"])


@pytest.fixture(scope="module")
def omni(tmp_path_factory):
    path = converters.convert(OMNI, tmp_path_factory.mktemp("omni") / "omni.litertlm", quantize="none")
    with edge.Engine(path) as engine:
        yield engine


@pytest.mark.parametrize("size", [(1, 1), (3, 200), (2000, 7), (640, 480), (333, 1001), (96, 96)], ids=str)
def test_a_picture_of_any_shape_is_prepared_as_by_its_processor(omni, size):
    assert_answers_as_transformers(omni.conversation(), OMNI, [picture(*size), "grass"])


def test_a_picture_can_have_a_budget_of_its_own(tmp_path, load):
    source = save_gemma4(tmp_path / "source", vision={"position_embedding_size": 1024}, audio=None)
    content = [picture(token_budget=140), "grass"]
    assert_answers_as_transformers(load(source).conversation(), source, content, max_soft_tokens=140)


@pytest.mark.parametrize("samples", [200, 321, 640, 641, 801, 7679, 7841, 8000, 30 * RATE])
def test_a_clips_tokens_follow_its_length(omni, samples):
    assert_answers_as_transformers(omni.conversation(), OMNI, [clip(samples), "town"])


def test_towers_keep_8_bits_beside_an_int4_decoder(load):
    int8, int4 = (Bundle(load(OMNI, quantize=quantize).path) for quantize in ("int8", "int4"))
    for name in (names.VISION_ENCODER, names.AUDIO_ENCODER, names.DECODER):
        first, second = (bytes(bundle.view(bundle.require(Kind.GRAPH, name))) for bundle in (int8, int4))
        assert (first == second) == (name != names.DECODER)


def test_int8_changes_the_answer_less_than_another_input_would(omni, load):
    engine = load(OMNI, quantize="int8")
    for given, other in ((picture(), picture(seed=1)), (clip(), clip(seed=1))):
        exact, rounded, wrong = (
            all_logprobs(ask(model.conversation(), [medium], 1))
            for model, medium in ((omni, given), (engine, given), (omni, other))
        )
        assert 0 < mean_kl(exact, rounded) < mean_kl(exact, wrong) / 2


@pytest.mark.parametrize(
    ("part", "changes"),
    [
        ("text_config", {"enable_moe_block": True}),
        ("text_config", {"use_bidirectional_attention": "all"}),
        ("text_config", {"num_kv_shared_layers": 5}),
        ("audio_config", {"attention_context_right": 2}),
        ("vision_config", {"window_size": 4}),
    ],
    ids=str,
)
def test_a_setting_that_is_not_implemented_is_refused(tmp_path, load, part, changes):
    config = save_gemma4(tmp_path / "source") / "config.json"
    edit_json(config, **{part: json.loads(config.read_text())[part] | changes})
    with pytest.raises(edge.CheckpointError, match=f"{part}.{next(iter(changes))}"):
        load(config.parent)
