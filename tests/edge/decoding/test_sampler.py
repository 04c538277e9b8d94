"""The options of the decode loop, against transformers where it has them."""

from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import edge
from edge.decoding.options import Options
from edge.decoding.sampler import Sampler
from tests.support.checkpoints import assert_close, edit_json, random_ids, reference_greedy, reference_logits

IDS = random_ids(12)


def transformers_probabilities(logits, options):
    steps = [transformers.TemperatureLogitsWarper(options.temperature)]
    steps += [transformers.TopKLogitsWarper(options.top_k)] if options.top_k else []
    steps += [transformers.TopPLogitsWarper(options.top_p), transformers.MinPLogitsWarper(options.min_p)]
    scores = transformers.LogitsProcessorList(steps)(None, torch.tensor(logits, dtype=torch.float64)[None])
    return scores.softmax(-1)[0].numpy()


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 99),
    temperature=st.sampled_from([0.2, 1.0, 3.0]),
    top_k=st.sampled_from([0, 1, 3, 40, 9999]),
    top_p=st.sampled_from([0.0, 0.3, 0.9, 0.999, 1.0]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
)
def test_filters_leave_the_distribution_that_transformers_does(seed, **values):
    logits = np.random.default_rng(seed).standard_normal(2000, np.float32) * 3
    options = Options().overridden(values | {"seed": seed})
    expected, sampler, counts = transformers_probabilities(logits, options), Sampler(options, []), np.zeros(2000)
    for _ in range(600):
        sampler.accept(token := sampler.sample(logits))
        counts[token] += 1
    assert not counts[expected == 0].any()
    order = np.argsort(-logits)
    assert np.abs(np.cumsum((counts / 600 - expected)[order])).max() < 2.2 / 600**0.5  # Kolmogorov, p = 0.0001


@pytest.mark.parametrize(
    "options", [{"top_p": 0.62}, {"top_p": 0.9, "top_k": 12}, {"top_k": 3}, {"min_p": 0.5}], ids=str
)
def test_exactly_the_tokens_that_transformers_keeps_are_drawn(options):
    logits = np.full(9000, -30, np.float32)
    logits[np.random.default_rng(0).choice(9000, 20, replace=False)] = np.linspace(0, 1.3, 20)
    options = Options().overridden(options | {"temperature": 0.9, "seed": 0})
    sampler, drawn = Sampler(options, []), set()
    for _ in range(500):
        sampler.accept(token := sampler.sample(logits))
        drawn.add(token)
    assert drawn == set(np.flatnonzero(transformers_probabilities(logits, options)))


@pytest.mark.parametrize("top_k", [0, 4])
def test_draws_follow_the_distribution(top_k):
    logits = np.full(1500, -np.inf, np.float32)
    logits[[0, 511, 512, 700, 1023, 1499]] = [1, 0, 2, -1, 0.5, 1.5]
    options = Options().overridden({"temperature": 1.3, "top_k": top_k, "seed": 5})
    sampler, counts = Sampler(options, []), np.zeros(1500)
    for _ in range(4000):
        sampler.accept(token := sampler.sample(logits))
        counts[token] += 1
    expected = 4000 * transformers_probabilities(logits, options)
    possible = expected > 0
    assert not counts[~possible].any()
    assert ((counts - expected)[possible] ** 2 / expected[possible]).sum() < 20.5  # chi-squared, 5 degrees, p = 0.001


def test_the_repetition_penalty_is_that_of_transformers(engine, checkpoint):
    reply = engine.session().generate(IDS, max_tokens=40, repetition_penalty=1.6, ignore_eos=True)
    assert reply.token_ids == reference_greedy(checkpoint, IDS, 40, repetition_penalty=1.6)
    assert reply.token_ids != reference_greedy(checkpoint, IDS, 40)


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 0.7), (-1.0, 0.4)])
def test_presence_and_frequency_count_the_reply_only(engine, checkpoint, presence, frequency):
    options = {"max_tokens": 60, "ignore_eos": True}
    said = engine.session().generate(IDS, presence_penalty=presence, frequency_penalty=frequency, **options).token_ids
    for step, logits in enumerate(reference_logits(checkpoint, IDS + said)[len(IDS) - 1 : -1]):
        for token, count in Counter(said[:step]).items():
            logits[token] -= presence + frequency * count
        assert said[step] == logits.argmax()
    assert said != engine.session().generate(IDS, **options).token_ids


def test_logit_bias_forces_and_bans(engine, checkpoint):
    best, second = np.argsort(-reference_logits(checkpoint, IDS)[-1])[:2].tolist()
    assert engine.session().generate(IDS, max_tokens=1, logit_bias={best: -np.inf}).token_ids == [second]
    assert engine.session().generate(IDS, max_tokens=3, temperature=1, logit_bias={77: 100}).token_ids == [77] * 3
    with pytest.raises(edge.UsageError, match="no token to choose"):
        engine.session().generate(IDS, logit_bias=dict.fromkeys(range(engine.vocabulary_size), -np.inf))


def test_log_probabilities_are_the_models_own(engine, checkpoint):
    options = {"max_tokens": 6, "temperature": 2, "seed": 1, "presence_penalty": 1, "ignore_eos": True}
    reply = engine.session().generate(IDS, top_logprobs=3, **options)
    rows = torch.tensor(reference_logits(checkpoint, IDS + reply.token_ids)).log_softmax(-1)[len(IDS) - 1 : -1]
    for entry, token, row in zip(reply.logprobs, reply.token_ids, rows, strict=True):
        assert (entry.token_id, list(entry.top)) == (token, row.topk(3).indices.tolist())
        assert_close([entry.logprob, *entry.top.values()], [row[token], *row.topk(3).values])
    assert engine.session().generate(IDS, **options).logprobs == []


def test_a_seed_repeats_a_reply_and_no_seed_does_not(engine):
    def reply(seed):
        return engine.session().generate(IDS, max_tokens=20, temperature=1, seed=seed, ignore_eos=True).token_ids

    assert reply(0) == reply(0) != reply(1)
    assert reply(None) != reply(None)


def test_a_call_overrides_the_engine_which_overrides_the_bundle(editable, load, engine):
    edit_json(editable / "generation_config.json", do_sample=True, temperature=1.5, top_k=7, top_p=0.8)
    path, common = load(editable).path, {"seed": 3, "max_tokens": 20, "ignore_eos": True}

    def check(engine_options, call_options, **expected):
        with edge.Engine(path, **common, **engine_options) as other:
            reply = other.session().generate(IDS, **call_options)
        assert reply.token_ids == engine.session().generate(IDS, **common, **expected).token_ids
        return tuple(reply.token_ids)

    replies = {
        check({}, {}, temperature=1.5, top_k=7, top_p=0.8),
        check({"top_k": 0}, {"top_k": None}, temperature=1.5, top_p=0.8),
        check({"top_k": 0}, {"top_k": 2, "top_p": 1}, temperature=1.5, top_k=2),
        check({"temperature": 2}, {"temperature": 0}),
    }
    assert len(replies) == 4


@pytest.mark.parametrize("temperature", [1e-300, 1e-9, 1e300])
@pytest.mark.filterwarnings("error")
def test_extreme_temperatures_still_give_tokens(engine, temperature):
    reply = engine.session().generate(IDS, max_tokens=4, temperature=temperature, logit_bias={9: -np.inf}, seed=0)
    assert len(reply.token_ids) == 4


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"top_k": 1.5},
        {"max_tokens": -1},
        {"max_tokens": True},
        {"seed": "x"},
        {"repetition_penalty": 0},
        {"stop": [""]},
        {"stop": 5},
        {"stop_token_ids": [9999]},
        {"logit_bias": {9999: 1}},
        {"logit_bias": [1]},
        {"echo": "yes"},
        {"temprature": 1},
        {"temperature": 10**400},
    ],
    ids=lambda option: str(option)[:40],
)
def test_a_bad_option_is_named_and_changes_nothing(engine, option):
    chat = engine.conversation()
    with pytest.raises(edge.UsageError, match=next(iter(option))):
        chat.stream("a", **option)
    assert chat.messages == []


def test_a_suppressed_id_that_the_model_lacks_has_no_effect(engine):
    reply = engine.session().generate(IDS, max_tokens=3, suppress_tokens=[10**6, 1 << 70])
    assert reply.token_ids == engine.session().generate(IDS, max_tokens=3).token_ids
