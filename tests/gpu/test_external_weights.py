"""External weights on a GPU, in edge-lm and in LiteRT-LM."""

import numpy as np
import pytest

import edge
from tests.gpu.compare import last_logits
from tests.support.checkpoints import PROSE, save_llama
from tests.support.external import both_forms, externalised
from tests.support.foreign import assert_gives_recorded_logprobs, fixture
from tests.support.litert_lm import in_litert_lm, on_litert_lms_gpu
from tests.support.multimodal import OMNI, all_logprobs, ask, clip, picture

pytestmark = pytest.mark.gpu


def assert_same_first_tokens(load, paths, messages, **settings):
    """Only a reply's first token is compared, since the later ones meet the data race of LiteRT-LM's GPU."""
    replies = []
    for path in paths:
        with load(path, max_tokens=1, **settings) as engine:
            replies.append([engine.conversation().send(message).text for message in messages])
    assert replies[1] == replies[0]
    assert len(set(replies[0])) > 1


@pytest.mark.parametrize("separate_embedder", [False, True], ids=["tokens", "embedder"])
@pytest.mark.parametrize("quantize", ["none", "int8", "int4"])
def test_both_runtimes_give_what_they_do_for_the_ordinary_form(tmp_path, quantize, separate_embedder):
    source = save_llama(tmp_path / "source", tie_word_embeddings=True)
    paths = both_forms(source, tmp_path, quantize=quantize, separate_embedder=separate_embedder, context=256)
    logits = []
    for path in paths:
        with edge.Engine(path, backend="gpu") as engine:
            logits.append(last_logits(engine))
    np.testing.assert_array_equal(logits[1], logits[0])
    assert_same_first_tokens(on_litert_lms_gpu, paths, PROSE.split()[:12])


def test_the_encoders_do_too(tmp_path):
    paths = both_forms(OMNI, tmp_path, quantize="none", context=512)
    logprobs = []
    for path in paths:
        with edge.Engine(path, threads=1, vision_backend="gpu", audio_backend="gpu") as engine:
            logprobs.append(all_logprobs(ask(engine.conversation(), [picture(), clip(), "Who is there?"])))
    np.testing.assert_array_equal(logprobs[1], logprobs[0])
    messages = [[picture(108, 84, seed), "Who?"] for seed in range(12)]
    assert_same_first_tokens(in_litert_lm, paths, messages, vision_backend="gpu")


def test_googles_export_gives_the_answers_of_transformers(tmp_path):
    path = externalised(fixture("llama-static"), tmp_path / "b.litertlm", weights_first=True)
    assert_gives_recorded_logprobs(path, "llama-static", backend="gpu", activation_data_type="fp32")
