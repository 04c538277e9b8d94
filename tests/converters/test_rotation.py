"""The change of bases that comes before rounding to int8."""

import pytest

from converters import pipeline
from tests.support.checkpoints import assert_close, mean_kl, random_ids, reference_logits
from tests.support.families import CONFIGS, save_published
from tests.support.multimodal import assert_answers_as_transformers, picture, save_idefics3
from tests.support.released import GRANITE, SMALL, TEXT

FAMILIES = [*(name for name in CONFIGS if not name.startswith(("Phi-", "Gemma 3n"))), "Phi-3"]


@pytest.mark.parametrize(("name", "width"), [*((name, 192) for name in FAMILIES), ("Qwen3", 64), ("Phi-3", 64)])
def test_the_float_logits_stay_as_they_are(tmp_path, load, unrounded, name, width):
    source = save_published(tmp_path / "source", name, hidden_size=width)
    ids = random_ids(40)
    engine = unrounded(source)
    assert_close(engine.session().logits(ids), reference_logits(source, ids))
    assert (engine.path.stat().st_size == load(source).path.stat().st_size) == name.startswith("Gemma")


def test_a_pictures_rows_are_rotated_with_the_rest(tmp_path, unrounded):
    source = save_idefics3(tmp_path / "source")
    assert_answers_as_transformers(unrounded(source).conversation(), source, [picture(), "Who is there?"])


@pytest.mark.models
@pytest.mark.parametrize("model", [SMALL, GRANITE])
def test_a_real_model_loses_at_most_a_quarter_of_what_plain_rounding_does(load, monkeypatch, model):
    engine = load(model, quantize="int8")
    monkeypatch.setattr(pipeline, "rotate_model", lambda spec: spec)
    monkeypatch.setattr(pipeline, "smooth_model", lambda spec: spec)
    plain = load(model, quantize="int8")
    ids = engine.tokenize(TEXT)
    expected = reference_logits(model, ids)
    assert mean_kl(expected, engine.session().logits(ids)) < 0.25 * mean_kl(expected, plain.session().logits(ids))
