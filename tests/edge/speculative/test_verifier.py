"""Whatever is drafted, the reply and the cache are those of plain decoding."""

import collections
import dataclasses
import json
import random
from array import array

import jsonschema
import numpy as np
import pytest
import torch

import edge
from converters.networks.decoder import DecoderGraph
from edge.executor import Executor, Tree
from edge.speculative.drafter import Guess
from edge.speculative.ngram import NgramDrafter
from tests.support.checkpoints import (
    END,
    assert_close,
    byte_fallback_tokenizer,
    random_ids,
    reference_greedy,
    reference_logits,
    save_llama,
)
from tests.support.command import edge_json
from tests.support.drafting import REPEATING, assert_same, dictate, right, right_on_a_side_path, right_twice, wrong
from tests.support.families import SWITCH, save_published
from tests.support.grammars import SCHEMA
from tests.support.multimodal import OMNI, picture

PROMPT = random_ids(20)
DRAFTS = {"speculate": "ngram", "draft_tokens": 6}


@pytest.fixture
def compare(monkeypatch):
    """Generates plainly, then with the dictated drafts. Returns the second's statistics."""

    def compare(engine, levels, prompt=PROMPT, drafts=DRAFTS, **options):
        options = {"ignore_eos": True, "logprobs": True} | options
        first, second = engine.session(), engine.session()
        plain = first.generate(prompt, speculate="off", **options)
        dictate(monkeypatch, plain, levels)
        reply = second.generate(prompt, **drafts, **options)
        assert_same(reply, plain, second, first)
        return reply.stats

    return compare


@pytest.fixture
def with_trees(monkeypatch):
    """Any model gets the signature that otherwise comes with an EAGLE head."""
    model = DecoderGraph.model
    monkeypatch.setattr(DecoderGraph, "model", lambda self: model(dataclasses.replace(self, has_eagle_head=True)))


@pytest.mark.parametrize("limit", [1, 5, 128])
@pytest.mark.parametrize("levels", [right, wrong, right_twice])
def test_the_limit_is_met_exactly(engine, compare, levels, limit):
    stats = compare(engine, levels, max_tokens=limit)
    assert stats.decode_tokens == limit - 1
    assert (stats.drafted_tokens > 0) == (limit > 1)
    if levels is not right_twice:
        assert stats.accepted_tokens == (stats.drafted_tokens if levels is right else 0)


def test_the_statistics_count_each_call(engine, compare):
    stats = compare(engine, right_twice, max_tokens=33)
    # After the first token, ten calls give three each. The last has one draft, as the limit leaves room for no more.
    assert (stats.accepted_lengths, stats.accepted_tokens) == ([0, 1, 10], 21)
    assert stats.drafted_tokens == 9 * 6 + 4 + 1


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.4},
        {"presence_penalty": 1, "frequency_penalty": 0.5, "logit_bias": {9: 3}},
        {"temperature": 1.2, "top_p": 0.9, "seed": 3, "top_logprobs": 3},
        {"regex": "[a-z ]{60}"},
        {"stop": "e"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_act_as_in_plain_decoding(engine, compare, options):
    assert compare(engine, right_twice, max_tokens=40, **options).accepted_tokens > 0


@pytest.mark.parametrize("quantize", ["int8", "int4", "int4-fast"])
def test_rounded_activations_round_alike(load, checkpoint, compare, quantize):
    engine = load(checkpoint, quantize=quantize, calibration=quantize == "int4-fast")
    assert compare(engine, right_twice, max_tokens=150).accepted_tokens > 90


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_the_signatures_for_wide_and_narrow_vectors_give_the_same_bits(load, checkpoint, monkeypatch, quantize):
    logits = {}
    for wide in (False, True):
        monkeypatch.setattr("edge.cpu.has_wide_vectors", lambda wide=wide: wide)
        engine = load(checkpoint, quantize=quantize)
        rows = [(session := engine.session()).logits(random_ids(100)), session.logits([9]), session.logits([9, 8, 7])]
        logits[engine._model.decoder.graph.loaded - {"prefill_128"}] = np.concatenate(rows)
    np.testing.assert_array_equal(logits[frozenset({"decode"})], logits[frozenset({"verify"})])


def test_the_reply_runs_to_the_end_of_the_context(load, checkpoint, compare):
    assert compare(load(checkpoint, context=45), right).decode_tokens == 45 - len(PROMPT) - 1


def test_drafts_stop_at_the_rotary_switch(tmp_path, load, compare):
    assert compare(load(save_published(tmp_path / "source", "Phi-3")), right, max_tokens=SWITCH).accepted_tokens > 25


def test_a_picture_may_precede_the_drafts(load, compare):
    assert compare(load(OMNI), right_twice, [picture(), "Who?"], max_tokens=20).accepted_tokens > 10


def test_a_turn_may_end_in_the_middle_of_a_right_draft(engine, monkeypatch):
    first, second, scout = (engine.conversation() for _ in range(3))
    for question in ("Who is there?", "Is it raining?", "Alice!"):
        whole = scout.fork().send(question, max_tokens=20, ignore_eos=True, speculate="off")
        end = next(
            token for index, token in enumerate(whole.token_ids) if index > 2 and token not in whole.token_ids[:index]
        )
        options = {"stop_token_ids": [end], "ignore_eos": True, "logprobs": True}
        plain = first.send(question, speculate="off", **options)
        dictate(monkeypatch, whole, right)
        reply = second.send(question, speculate="ngram", draft_tokens=15, **options)
        assert_same(reply, plain, second, first)
        assert (reply.finish_reason, reply.stats.drafted_tokens) == ("stop", 15)
        assert second.messages == first.messages
        scout = first


@pytest.mark.parametrize("levels", [right, wrong, lambda _: right([END] * 9)], ids=["right", "illegal", "ending"])
def test_a_schema_holds_on_two_turns(engine, monkeypatch, levels):
    first, second = engine.conversation(), engine.conversation()
    options = {"json_schema": SCHEMA, "logit_bias": {END: 100}, "temperature": 1, "seed": 1}
    for question in ("Who is there?", "And now?"):
        plain = first.send(question, speculate="off", **options)
        dictate(monkeypatch, plain, levels)
        reply = second.send(question, **DRAFTS, **options)
        assert_same(reply, plain, second, first)
        jsonschema.validate(json.loads(reply.text), SCHEMA)
        assert reply.stats.drafted_tokens > 0


def test_a_stream_that_is_dropped_leaves_no_draft_behind(engine, monkeypatch):
    plain = engine.session().generate(PROMPT, max_tokens=12, ignore_eos=True, speculate="off")
    dictate(monkeypatch, plain, right)
    session = engine.session()
    stream = session.stream(PROMPT, ignore_eos=True, **DRAFTS)
    shown = [next(stream).token_ids[0] for _ in range(4)]
    assert_close(session.logits([9, 10]), engine.session().logits([*PROMPT, *shown, 9, 10])[-2:])


def test_a_tree_is_packed_with_shared_beginnings():
    tree = Tree(9, [[1, 2], [3], [1, 4, 5]])
    assert (tree.tokens, tree.depths) == ([9, 1, 2, 3, 4, 5], [0, 1, 2, 1, 2, 3])
    assert [np.flatnonzero(row).tolist() for row in tree.ancestors()[2:]] == [
        [0, 1, 2],
        [0, 3],
        [0, 1, 4],
        [0, 1, 4, 5],
    ]


@pytest.mark.parametrize("family", ["Qwen3", "SmolLM3, sliding"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_each_node_has_the_logits_of_its_own_path(tmp_path, load, with_trees, family, precision):
    source = save_published(tmp_path / "source", family)
    executor = Executor(load(source, activation_data_type=precision)._model.decoder)
    paths = [[11, 12, 13], [14], [11, 15, *random_ids(12)], [14, 12]]
    tree = Tree(10, paths)
    executor.prefill(PROMPT)
    logits = executor.verify(tree)
    for node, row in enumerate(tree.ancestors()):
        assert_close(logits[node], reference_logits(source, [*PROMPT, *np.array(tree.tokens)[row]])[-1])


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_a_side_path_is_kept_to_the_bit(load, checkpoint, with_trees, compare, quantize):
    drafts = DRAFTS | {"draft_tokens": 12}
    stats = compare(load(checkpoint, quantize=quantize), right_on_a_side_path, drafts=drafts, max_tokens=150)
    assert stats.accepted_lengths[4] > 25


def test_a_bundle_with_no_tree_signature_verifies_the_likeliest_path(engine, compare):
    stats = compare(engine, right_on_a_side_path, max_tokens=10)
    assert stats.drafted_tokens > stats.accepted_tokens == 0


def chi_square_p(counts, chances):
    expected = torch.tensor(chances) * sum(counts)
    statistic = ((torch.tensor(counts) - expected) ** 2 / expected).sum()
    return float(torch.special.gammaincc(torch.tensor((len(counts) - 1) / 2), statistic / 2))


def test_sampled_tokens_keep_the_distribution_of_transformers_and_typical_ones_do_not(engine, checkpoint, monkeypatch):
    allowed, start = [20, 21, 22], 30
    monkeypatch.setattr(NgramDrafter, "guesses", lambda *_: iter([[Guess((20,), 0.9)], [Guess((20, 21), 0.9)]]))

    def chances(ids):
        return torch.softmax(torch.tensor(reference_logits(checkpoint, ids)[-1, allowed]).double() / 2, 0).tolist()

    first = chances([start])
    wanted = {
        (a, b, c): first[i] * second * third
        for i, a in enumerate(allowed)
        for b, second in zip(allowed, chances([start, a]), strict=True)
        for c, third in zip(allowed, chances([start, a, b]), strict=True)
    }
    options = {"temperature": 2, "max_tokens": 4, "logit_bias": dict.fromkeys(allowed, 100), **DRAFTS}

    def p_value(draws, **more):
        session, seen, accepted = engine.session(), collections.Counter(), 0
        for seed in range(draws):
            session.rewind(0)
            reply = session.generate([start], seed=seed, **options, **more)
            seen[tuple(reply.token_ids[:3])] += 1
            accepted += reply.stats.accepted_tokens
        assert accepted > draws / 4
        return chi_square_p([seen[key] for key in wanted], list(wanted.values()))

    assert p_value(1200) > 0.01
    assert p_value(300, posterior_threshold=0.09) < 1e-6


@pytest.mark.parametrize("threshold", [0.001, 0.09, 0.9])
def test_a_draft_is_typical_above_the_threshold_or_alpha_over_the_perplexity(
    engine, checkpoint, monkeypatch, threshold
):
    options = {"temperature": 0.7, "seed": 0, "max_tokens": 4, "ignore_eos": True}
    plain = engine.session().generate(PROMPT, speculate="off", **options).token_ids
    logits = torch.tensor(reference_logits(checkpoint, PROMPT + plain[:2])[-1]) / 0.7
    distribution = torch.distributions.Categorical(logits=logits)
    bar = min(threshold, threshold**0.5 * float(torch.exp(-distribution.entropy())))
    probs = distribution.probs
    least, most = int(torch.where(probs > bar * 1.01, probs, 2).argmin()), int((probs * (probs < bar * 0.99)).argmax())
    for draft, taken in ((least, least), (most, plain[2])):
        monkeypatch.setattr(
            NgramDrafter,
            "guesses",
            lambda *_, draft=draft: iter([[Guess((plain[1],), 1)], [Guess((plain[1], draft), 1)]]),
        )
        reply = engine.session().generate(PROMPT, posterior_threshold=threshold, **options)
        assert reply.token_ids[:3] == [*plain[:2], taken]


def test_lookup_continues_the_latest_of_the_longest_matches():
    def slowly(ids):
        for length in range(min(40, len(ids) - 1), 0, -1):
            for end in range(len(ids) - 1, length - 1, -1):
                if ids[end - length : end] == ids[-length:]:
                    return tuple((ids[end:] * 5)[:5])
        return None

    generator = random.Random(0)
    for _ in range(2000):  # the bytes of these ids also match one another out of step
        ids = generator.choices([0, 1, 256, 257, 65_536], k=generator.randint(1, 30))
        levels = zip(range(5), NgramDrafter().guesses(None, array("i", ids), None), strict=False)
        assert [None, *(level[0].path for _, level in levels)][-1] == slowly(ids)


def test_a_model_that_drafts_for_itself_is_always_right(bundle, checkpoint):
    with edge.Engine(bundle, draft_model=bundle, threads=1) as engine:
        session, ids = engine.session(), []
        for more in (PROMPT, [8, 9]):
            reply = session.generate(more, max_tokens=30, ignore_eos=True, speculate="draft", draft_tokens=3)
            assert reply.token_ids == reference_greedy(checkpoint, ids + more, 30)
            assert reply.stats.accepted_tokens == reply.stats.drafted_tokens > 20
            ids += more + reply.token_ids


def test_a_draft_model_may_be_wrong_and_have_another_size(bundle, tmp_path):
    source = save_llama(tmp_path / "small", seed=1, num_hidden_layers=1, vocab_size=500, max_position_embeddings=40)
    with edge.Engine(bundle, draft_model=source, threads=1) as engine:
        options = {"max_tokens": 50, "ignore_eos": True, "logprobs": True}
        plain = engine.session().generate(PROMPT, speculate="off", **options)
        for more in ({"speculate": "draft", "draft_tokens": 4}, {"speculate": "draft"}, {}):
            assert_same(engine.session().generate(PROMPT, **more, **options), plain)


def test_a_draft_model_with_another_tokenizer_is_refused(bundle, tmp_path):
    source = save_llama(tmp_path / "other", text={"tokenizer": byte_fallback_tokenizer()})
    with pytest.raises(edge.UsageError, match="another tokenizer"):
        edge.Engine(bundle, draft_model=source)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculate": "mtp"}, "no mtp drafter"),
        ({"speculate": "eagle"}, "no eagle drafter"),
        ({"speculate": "draft"}, "--draft-model"),
        ({"speculate": "yes"}, "one of off, auto"),
        ({"speculate": "ngram", "negative_prompt": "No."}, "guided"),
        ({"speculate": "ngram", "draft_tree": [[0]]}, "only eagle"),
        ({"draft_tree": [0, 1]}, "list of paths"),
        ({"draft_tree": []}, "from 1 to 127"),
        ({"draft_tokens": 0}, "1 or more"),
    ],
    ids=str,
)
def test_a_drafter_that_cannot_serve_is_refused(engine, options, message):
    chat = engine.conversation()
    with pytest.raises(edge.UsageError, match=message):
        chat.send("Hello.", **options)
    assert chat.messages == []


def test_the_command_reports_its_drafts(bundle):
    flags = ["run", bundle, "--prompt", REPEATING, "--max-tokens", "30", "--json"]
    plain, reply = (
        edge_json(*flags, "--speculate", "off"),
        edge_json(*flags, "--draft-model", bundle, "--draft-tokens", "4"),
    )
    assert reply["token_ids"] == plain["token_ids"]
    assert reply["stats"]["accepted_tokens"] > plain["stats"]["drafted_tokens"] == 0
