"""The released weights of SmolLM2 and Granite, against transformers and in LiteRT-LM."""

import numpy as np
import pytest
import torch

from tests.support.checkpoints import mean_kl, reference, reference_greedy, reference_logits, reference_prompt
from tests.support.command import edge_command
from tests.support.litert_lm import chat_in_litert_lm
from tests.support.released import GRANITE, SMALL, TEXT

pytestmark = pytest.mark.models

QUESTIONS = ["What is the capital of France? Answer in one sentence.", "And of Italy?", "Which did I ask about first?"]
MOST_KL = {"int8": 0.03, "int4": 0.35}


@pytest.fixture(autouse=True)
def _free_the_reference():
    yield
    reference.cache_clear()


@pytest.mark.parametrize(("model", "contexts"), [(SMALL, [None, 512]), (GRANITE, [512])], ids=[SMALL, GRANITE])
def test_float_logits_and_three_turns_are_those_of_transformers_also_in_litert_lm(model, contexts, load):
    engine = load(model)
    ids = engine.tokenize(TEXT)
    logits, expected = engine.session().logits(ids), reference_logits(model, ids)
    np.testing.assert_allclose(logits, expected, atol=2e-3, rtol=0)  # these logits reach 30
    chat = engine.conversation()
    replies = []
    for question in QUESTIONS:
        reply = chat.send(question)
        assert reply.prompt_ids == reference_prompt(model, chat.messages[:-1])
        assert reply.token_ids[:32] == reference_greedy(model, reply.prompt_ids, len(reply.token_ids[:32]))
        replies.append(reply.text)
    for context in contexts:
        assert chat_in_litert_lm(engine.path, QUESTIONS, context=context) == replies


def test_float_logits_hold_to_the_end_of_the_context(load):
    engine = load(SMALL)
    ids = engine.tokenize(" ".join([TEXT] * 40))[:4096]
    session = engine.session()
    session.prefill(ids[:-32])
    with torch.no_grad():
        expected = reference(SMALL)(torch.tensor([ids]), logits_to_keep=32, use_cache=False).logits[0].numpy()
    assert mean_kl(expected, session.logits(ids[-32:])) < 1e-6


@pytest.mark.parametrize(("quantize", "separate"), [("int8", False), ("int4", False), ("int4", True)])
def test_a_quantised_bundle_stays_near_and_gives_the_same_replies_in_litert_lm(load, quantize, separate):
    engine = load(SMALL, calibration=False, quantize=quantize, separate_embedder=separate)
    ids = engine.tokenize(TEXT)
    assert mean_kl(reference_logits(SMALL, ids), engine.session().logits(ids)) < MOST_KL[quantize]
    chat, questions = engine.conversation(), QUESTIONS[:2]
    replies = [chat.send(question).text for question in questions]
    assert "Paris" in replies[0]
    assert chat_in_litert_lm(engine.path, questions, context=512) == replies


def test_the_main_job(home):
    assert "Paris" in edge_command("run", SMALL, "--prompt", "What is the capital of France?")[0]
