"""LiteRT-LM's GPU backend keeps weights in a cache folder, and an app reads them from there at each later launch."""

import os

import litert_lm
import numpy as np
import pytest

from converters.networks import decoder
from tests.support.checkpoints import PROSE, assert_close, distance
from tests.support.families import save_published
from tests.support.litert_lm import on_litert_lms_gpu

pytestmark = pytest.mark.gpu

PROMPTS = [" ".join(PROSE.split()[:count]) for count in (3, 7, 12, 20)]
INT4 = {"quantize": "int4", "calibration": False}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its matrices have 32, 64 and 160 rows, and some have biases."""
    return save_published(tmp_path_factory.mktemp("qwen") / "source", "Qwen2.5", num_hidden_layers=2)


@pytest.fixture
def unpadded(source, convert, monkeypatch):
    """An int4 bundle as other converters write it."""
    with monkeypatch.context() as patch:
        patch.setattr(decoder, "with_padded_int4", list)
        return convert(source, **INT4)


def scores(path, cache):
    """The log-probability of one token after each prompt."""
    litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
    backend = litert_lm.Backend.GPU(gpu_decode_steps_per_sync=1)
    found = []
    with litert_lm.Engine(str(path), backend=backend, cache_dir=str(cache)) as engine:
        for prompt in PROMPTS:
            with engine.create_session(apply_prompt_template=False) as session:
                session.run_prefill([prompt])
                found += session.run_text_scoring(["a"]).scores
    return np.array(found)


def two_loads(path, cache):
    first = scores(path, cache)
    assert list(cache.glob("*weight_cache*"))
    return first, scores(path, cache)


@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "int8"},
        {"quantize": "int4-fast"},
        INT4 | {"activation_data_type": "fp16"},
        INT4 | {"separate_embedder": True, "external_weights": True},
    ],
    ids=["int8", "int4-fast", "int4 in fp16", "int4 with an embedder and external weights"],
)
def test_the_second_load_gives_the_scores_of_the_first(source, convert, tmp_path, options):
    first, second = two_loads(convert(source, **options), tmp_path)
    assert_close(second, first)


def test_both_loads_of_int4_give_the_scores_of_the_unpadded_matrices(source, convert, unpadded, tmp_path):
    expected = scores(unpadded, ":nocache")
    for found in two_loads(convert(source, **INT4), tmp_path):
        assert_close(found, expected)


@pytest.mark.skipif("VK_DRIVER_FILES" not in os.environ, reason="not every GPU has the fault")
def test_unpadded_int4_is_wrong_on_the_second_load(unpadded, tmp_path):
    """Once this fails, the delegate has been mended and the padding can go."""
    first, second = two_loads(unpadded, tmp_path)
    assert distance(second, first) > 0.05


def test_our_runtime_is_right_for_unpadded_int4_after_its_worker_restarts(unpadded):
    def first_tokens(engine):
        return [engine.conversation().send(prompt, max_tokens=1).text for prompt in PROMPTS]

    with on_litert_lms_gpu(unpadded, regex="[a-z]") as engine:
        expected = first_tokens(engine)
        engine.release()
        assert first_tokens(engine) == expected
