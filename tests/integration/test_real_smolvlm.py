"""SmolVLM's released weights, against transformers and in LiteRT-LM."""

import numpy as np
import pytest

import edge
from tests.support.checkpoints import mean_kl
from tests.support.litert_lm import chat_in_litert_lm
from tests.support.multimodal import all_logprobs, ask, reference_model, reference_reply
from tests.support.paths import ASSETS

pytestmark = pytest.mark.models

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
HOUSE = ASSETS / "house.jpg"


@pytest.fixture(scope="module", autouse=True)
def _free_the_reference():
    yield
    reference_model.cache_clear()


def test_float_logits_and_greedy_ids_are_those_of_transformers(load):
    """With four tiles, and the view of the whole."""
    chat = load(MODEL).conversation()
    reply = ask(chat, [edge.Image(HOUSE, token_budget=320), "Describe this picture."], 12)
    prompt, ids, logprobs = reference_reply(MODEL, chat.messages[:-1], 12, size={"longest_edge": 1024})
    assert (reply.prompt_ids, reply.token_ids) == (prompt, ids)
    np.testing.assert_allclose(all_logprobs(reply), logprobs, atol=2e-3, rtol=0)  # these reach -40


def test_int8_stays_near_float(load):
    exact, rounded = load(MODEL), load(MODEL, quantize="int8")
    prompt = [
        "<|im_start|>User:",
        edge.Image(HOUSE, token_budget=64),
        "Describe this picture.<end_of_utterance>\nAssistant:",
    ]
    ids = exact.session().generate(prompt, max_tokens=64).token_ids
    logits = (engine.session().logits([*prompt, *ids])[-len(ids) :] for engine in (exact, rounded))
    assert mean_kl(*logits) < 0.03  # as for SmolLM2


def test_it_reads_small_print_in_litert_lm(load):
    """With one view of the whole, it gets the total and the date wrong."""
    answers = {"What is the total?": "63.19", "What is the date?": "2031-03-17", "How much is the coffee?": "7.85"}
    first, *later = answers
    engine = load(MODEL, quantize="int8", context=2048, image_tokens=320)
    replies = chat_in_litert_lm(engine.path, [[ASSETS / "receipt.jpg", first], *later], max_tokens=20)
    assert [answer in reply for answer, reply in zip(answers.values(), replies, strict=True)] == [True] * 3
