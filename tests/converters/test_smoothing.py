"""Large channels of the stream are shrunk before int8 rounds them."""

import pytest

from converters import pipeline
from converters.families import FAMILIES
from converters.rotation import rotate_model
from converters.smoothing import smooth_model
from converters.sources.checkpoint import Checkpoint
from tests.support.agreement import assert_same_chat
from tests.support.checkpoints import assert_close, distance, random_ids, reference_logits
from tests.support.families import save_published, with_outliers
from tests.support.multimodal import assert_answers_as_transformers, picture, save_idefics3


def smoothed_spec(source):
    checkpoint = Checkpoint(source)
    return smooth_model(FAMILIES[checkpoint.config.get("model_type", str)](checkpoint))


def is_smoothed(source):
    return smoothed_spec(source).decoder.norm.outliers is not None


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return with_outliers(save_published(tmp_path_factory.mktemp("outliers") / "source", "Mistral 0.3"))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Mistral 0.3", {"tie_word_embeddings": True}),
        ("Mistral 0.3", {"tie_word_embeddings": False}),
        ("Llama 3.2", {"attention_bias": True, "mlp_bias": True}),
        ("Phi-3", {}),
    ],
)
def test_the_float_logits_stay_as_they_are(tmp_path, unrounded, name, settings):
    source = with_outliers(save_published(tmp_path / "source", name, **settings))
    assert is_smoothed(source)
    ids = random_ids(40)
    assert_close(unrounded(source).session().logits(ids), reference_logits(source, ids))


def test_a_pictures_rows_are_smoothed_with_the_rest(tmp_path, unrounded):
    source = with_outliers(save_idefics3(tmp_path / "source"))
    assert is_smoothed(source)
    assert_answers_as_transformers(unrounded(source).conversation(), source, [picture(), "Who is there?"])


def test_litert_lm_gives_the_same_chat(source, unrounded):
    assert_same_chat(unrounded(source, separate_embedder=True).path, ["Zürich", "And then?"])


def test_int8_loses_less_than_with_rotation_alone(source, load, monkeypatch):
    ids = random_ids(60)
    expected = reference_logits(source, ids)
    smoothed = load(source, quantize="int8").session().logits(ids)
    monkeypatch.setattr(pipeline, "smooth_model", lambda spec: spec)
    rotated = load(source, quantize="int8").session().logits(ids)
    assert distance(smoothed, expected) < 0.7 * distance(rotated, expected)


def test_all_the_norms_share_one_matrix(source):
    decoder = rotate_model(smoothed_spec(source)).decoder
    norms = [norm for block in decoder.blocks for norm in (block.attention_norm, block.mlp_norm)]
    assert {norm.outliers for norm in norms} == {decoder.norm.outliers}


def test_a_model_without_large_channels_gets_no_ops_for_them(tmp_path):
    assert not is_smoothed(save_published(tmp_path / "source", "Mistral 0.3"))
