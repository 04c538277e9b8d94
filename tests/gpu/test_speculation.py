"""Speculation on a GPU, where it runs only on request, through the fixed width of `verify`."""

import pytest

from tests.support.checkpoints import random_ids

pytestmark = pytest.mark.gpu

PROMPT = random_ids(20)
# With three tokens to choose from, a random model often repeats itself, but not always.
OPTIONS = {"max_tokens": 40, "ignore_eos": True, "logit_bias": dict.fromkeys([20, 21, 22], 100)}


@pytest.fixture
def on_gpu(checkpoint, convert, pair):
    return pair(convert(checkpoint), context=128)[1]


@pytest.mark.parametrize(("drafts", "most"), [(2, 2), (9, 4)], ids=["padded", "cut to the width"])
def test_drafts_are_accepted_and_change_no_reply(on_gpu, drafts, most):
    first, second = on_gpu.session(), on_gpu.session()
    for prompt in (PROMPT, [8, 9]):  # the second goes on from a cache in which drafts were rejected
        plain = first.generate(prompt, speculate="off", **OPTIONS)
        reply = second.generate(prompt, speculate="ngram", draft_tokens=drafts, **OPTIONS)
        assert reply.token_ids == plain.token_ids
        assert 10 < reply.stats.accepted_tokens < reply.stats.drafted_tokens
        assert len(reply.stats.accepted_lengths) - 1 == most


def test_a_named_drafter_is_paced_and_auto_drafts_nothing(on_gpu):
    auto, named = (on_gpu.session().generate(PROMPT, speculate=name, **OPTIONS) for name in ("auto", "ngram"))
    assert named.token_ids == auto.token_ids
    assert named.stats.drafted_tokens > auto.stats.drafted_tokens == 0
