"""The state of linear attention, which holds every token at once and so cannot go back."""

import numpy as np
import pytest

import edge
from tests.support.checkpoints import assert_close, random_ids
from tests.support.foreign import words
from tests.support.litert_lm import bare_engine
from tests.support.recurrent import CONTEXT, PAD, reference_logits, save_hybrid

IDS = random_ids(CONTEXT)
EXPECTED = reference_logits(IDS)
QUESTIONS = ["Who is there?", "A small train leaves the station at seven."]
SCORED = {"max_tokens": 6, "ignore_eos": True, "logprobs": True}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return save_hybrid(tmp_path_factory.mktemp("hybrid") / "listed.litertlm")


@pytest.fixture(scope="module")
def hybrid(path):
    with edge.Engine(path, threads=1, prefix_cache_mb=0) as engine:
        yield engine


def assert_follows(reply, before=None):
    """The reply's log-probabilities are those of NumPy."""
    before = reply.prompt_ids if before is None else before
    logits = reference_logits([*before, *reply.token_ids])[len(before) - 1 : -1]
    logprobs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    assert reply.token_ids
    assert_close([step.logprob for step in reply.logprobs], logprobs[range(len(logits)), reply.token_ids])


def assert_goes_on(session, count=3):
    start = session.position
    assert_close(session.logits(IDS[start : start + count]), EXPECTED[start : start + count])


@pytest.mark.parametrize("backend", ["cpu", "tflite"])
@pytest.mark.parametrize("listed", [True, False], ids=["listed", "by name"])
def test_padding_leaves_the_state_alone_wherever_a_prompt_is_cut(tmp_path, listed, backend):
    with edge.Engine(save_hybrid(tmp_path / "b.litertlm", listed=listed), threads=1, backend=backend) as engine:
        session = engine.session()
        for count in (14, 1, 2, 4, 17, 18, 45):
            session.prefill(IDS[session.position : session.position + count])
            assert_goes_on(session)
        session.prefill(IDS[session.position : -2])  # where padding would no longer fit
        assert_goes_on(session, 2)


def test_the_pad_token_counts_where_it_is_part_of_the_prompt(hybrid):
    ids, session = [PAD, *IDS[:9], PAD, PAD, *IDS[:20], PAD, *IDS[:3]], hybrid.session()
    session.prefill(ids[:-2])
    assert_close(session.logits(ids[-2:]), reference_logits(ids)[-2:])


def test_two_turns_give_the_text_of_litert_lm(hybrid, path):
    """It does not close a turn that the limit has cut, so the turns are spelled out here."""
    session, count = hybrid.session(), 7
    turns = (f"<|turn>user\n{question}<turn|>\n<|turn>assistant\n" for question in QUESTIONS)
    texts = [words(session.generate(turn, max_tokens=count).text) for turn in turns]
    assert min(map(len, texts)) > 8
    with bare_engine(path) as bare, bare.create_conversation(max_output_tokens=count) as chat:
        assert texts == [words(str(chat.send_message(question))) for question in QUESTIONS]


def test_a_second_turn_feeds_only_what_is_new(hybrid, calls):
    chat = hybrid.conversation()
    first, second = (chat.send(question, **SCORED) for question in QUESTIONS)
    assert_follows(first)
    assert_follows(second)
    assert sum(calls) == len(second.prompt_ids) + len(second.token_ids) - 1


def test_a_rewind_computes_the_state_again(hybrid):
    session = hybrid.session()
    session.prefill(IDS[:50])
    for position in (49, 48, 20, 1, 0):
        session.rewind(position)
        assert_goes_on(session)


def test_a_fork_copies_the_state_and_then_has_its_own(hybrid, calls):
    session = hybrid.session()
    session.prefill(IDS[:40])
    fork = session.fork()
    session.logits(IDS[100:110])
    calls.clear()
    assert_goes_on(fork)
    assert sum(calls) == 4  # with the last of the prompt, which a prefill holds back


def test_scores_and_candidates_leave_the_state_fit_to_go_on(hybrid):
    session = hybrid.session()
    session.prefill(IDS[:30])
    session.score(IDS[100:105])
    assert_goes_on(session)
    replies = session.candidates(IDS[33:40], 3, temperature=1, seed=0, **SCORED)
    assert len({tuple(reply.token_ids) for reply in replies}) == 3
    for reply in replies:
        assert_follows(reply, IDS[:40])
    session.choose(1)
    assert_follows(session.generate(IDS[:2], **SCORED), [*IDS[:40], *replies[1].token_ids, *IDS[:2]])


def test_a_restored_chat_goes_on_without_a_prefill_of_its_history(hybrid, path, tmp_path, calls):
    chat = hybrid.conversation()
    chat.send(QUESTIONS[0], **SCORED)
    chat.save(tmp_path / "saved.chat")
    with edge.Engine(path, threads=1) as other:
        reply = other.restore(tmp_path / "saved.chat").send(QUESTIONS[1], **SCORED)
    assert_follows(reply)
    assert sum(calls) == len(reply.prompt_ids) + len(reply.token_ids) - 1


@pytest.mark.parametrize(("shared", "reused"), [(60, 40), (40, 40), (39, 0)])
def test_the_prefix_cache_gives_a_whole_state_or_nothing(path, calls, shared, reused):
    with edge.Engine(path, threads=1) as engine:
        engine.session().logits(IDS[:40])
        calls.clear()
        ids = [*IDS[:shared], *IDS[100:105]]
        reply = engine.session().generate(ids, **SCORED)
    assert_follows(reply, ids)
    assert sum(calls) == len(ids) - reused + len(reply.token_ids) - 1
