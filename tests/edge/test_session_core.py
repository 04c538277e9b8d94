"""Rewinding, forking, scoring, the prefix cache, a full context, and threads."""

import concurrent.futures
import random
import weakref

import numpy as np
import pytest

import edge
from edge.backends import allocate
from tests.support.checkpoints import assert_close, random_ids, reference_logits, reference_prompt
from tests.support.families import SWITCH, save_published
from tests.support.multimodal import OMNI, all_logprobs, ask, picture
from tests.support.paths import FIXTURES
from tests.support.state import SYSTEM, assert_as_fresh

QUESTIONS = ["Who is there?", "Is it raining?", "One, two, three.", "Alice!"]


@pytest.fixture
def caching(bundle):
    with edge.Engine(bundle) as engine:
        yield engine


@pytest.mark.parametrize("position", [0, 1, 63, 64, 65, 150, -1, -150])
def test_a_session_goes_on_from_any_earlier_token(engine, checkpoint, calls, position):
    session, ids, more = engine.session(), random_ids(150), random_ids(5, seed=1)
    session.prefill(ids)
    session.rewind(position)
    calls.clear()
    assert_close(session.logits(more), reference_logits(checkpoint, ids[:position] + more)[-5:])
    assert (session.token_ids, calls) == (ids[:position] + more, [5])


@pytest.mark.parametrize("position", [4, -4, 1.5, None])
def test_a_position_that_the_session_lacks_is_refused(engine, position):
    session = engine.session()
    session.prefill([7, 8, 9])
    with pytest.raises(edge.UsageError, match="position must be"):
        session.rewind(position)
    assert session.token_ids == [7, 8, 9]


def test_a_session_cannot_be_rewound_into_a_picture(load):
    session = load(OMNI).session()
    session.prefill([picture(), "grass"])
    with pytest.raises(edge.UsageError, match="inside a picture or a clip: rewind to 2 or 65"):
        session.rewind(10)


def test_a_chat_takes_its_last_turns_back(engine, checkpoint):
    chat = engine.conversation(system=SYSTEM)
    first = ask(chat, QUESTIONS[0])
    ask(chat, QUESTIONS[1])
    chat.rewind(-2)
    assert [message["role"] for message in chat.messages] == ["system", "user", "assistant"]
    assert chat.position == len(reference_prompt(checkpoint, chat.messages))
    assert assert_as_fresh(engine, chat, QUESTIONS[2]).stats.cached_tokens >= len(first.prompt_ids)
    with pytest.raises(edge.UsageError, match="at most 5"):
        chat.rewind(6)


def test_forks_that_take_turns_each_equal_the_chat_run_alone(engine):
    chat = engine.conversation(system=SYSTEM)
    first = ask(chat, QUESTIONS[0])
    history, forks = chat.messages, [chat.fork(), chat.fork(), chat]
    options = {"max_tokens": 12, "ignore_eos": True}
    streams = [fork.stream(question, **options) for fork, question in zip(forks, QUESTIONS[1:], strict=True)]
    assert len(list(zip(*streams, strict=False))) >= 12
    for stream, question in zip(streams, QUESTIONS[1:], strict=True):
        assert stream.reply.token_ids == engine.conversation(messages=history).send(question, **options).token_ids
        assert stream.reply.stats.cached_tokens >= len(first.prompt_ids)


def test_a_forked_session_prefills_nothing_again(engine, checkpoint, calls):
    session, ids = engine.session(), random_ids(100)
    session.prefill(ids[:90])
    calls.clear()
    fork = session.fork()
    session.rewind(10)
    session.prefill([9] * 85)
    assert_close(fork.logits(ids[90:]), reference_logits(checkpoint, ids)[90:])
    assert calls == [85, 10]


def test_a_score_is_the_sum_of_the_log_probabilities_and_changes_nothing(engine):
    session = engine.session()
    session.prefill(random_ids(70))
    ids = session.fork().generate(max_tokens=140, ignore_eos=True, temperature=1, seed=1).token_ids
    scores = [session.score(ids) for _ in range(2)]
    assert session.token_ids == random_ids(70)
    reply = session.generate(max_tokens=140, ignore_eos=True, temperature=1, seed=1, logprobs=True)
    for score in scores:
        assert score.token_ids == reply.token_ids
        assert_close([entry.logprob for entry in score.logprobs], [entry.logprob for entry in reply.logprobs])
        assert score.logprob == pytest.approx(sum(entry.logprob for entry in reply.logprobs), abs=1e-3)


def test_a_score_across_the_rotary_switch_is_that_of_decoding(tmp_path, load):
    engine = load(save_published(tmp_path / "source", "Phi-4-mini"))
    (long := engine.session()).prefill(random_ids(SWITCH + 20))
    session, options = engine.session(), {"max_tokens": 12, "ignore_eos": True, "logprobs": True}
    reply = session.generate(long.token_ids[: SWITCH - 5], **options)
    assert reply.stats.cached_tokens == 0
    session.rewind(SWITCH - 5)
    assert session.score(reply.token_ids).logprob == pytest.approx(
        sum(step.logprob for step in reply.logprobs), abs=1e-3
    )


@pytest.mark.parametrize("name", ["gemma3-ring", "lfm2-conv"])
def test_a_cache_that_cannot_go_back_is_not_computed_again_to_score_or_reply(name, calls):
    with edge.Engine(FIXTURES / name / "model.litertlm", prefix_cache_mb=0) as engine:
        (session := engine.session()).prefill(random_ids(60))
        calls.clear()
        assert session.score([5, 6]) == session.score([5, 6])
        assert session.generate(max_tokens=1).stats.cached_tokens == 59
        assert sum(calls) == 5


def test_a_cache_may_have_more_address_space_than_the_machine_has_memory():
    cache = allocate([1 << 40], "uint8", large=True)
    cache[:3] = 7
    assert cache[:4].tolist() == [7, 7, 7, 0]
    with pytest.raises(edge.BackendError, match="smaller context"):
        allocate([1 << 60], "uint8", large=True)


def test_a_chat_scores_a_reply_as_transformers_would(engine, checkpoint):
    chat = engine.conversation(system=SYSTEM)
    score = chat.score("Who is there?", "Alice counts the boats")
    prompt = reference_prompt(checkpoint, [*chat.messages, {"role": "user", "content": "Who is there?"}])
    logits = reference_logits(checkpoint, prompt + score.token_ids)[len(prompt) - 1 : -1]
    logprobs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    assert engine.detokenize(score.token_ids) == "Alice counts the boats"
    assert_close(score.logprob, logprobs[range(len(logits)), score.token_ids].sum())
    assert (len(chat.messages), chat.score("Who is there?", "").logprob) == (1, 0)


def test_what_cannot_be_scored_is_refused(engine):
    session = engine.session()
    with pytest.raises(edge.UsageError, match="no start token"):
        session.score("Alice")
    session.prefill([7])
    with pytest.raises(edge.ContextError):
        session.score([7] * engine.context)


@pytest.mark.parametrize("alive", [True, False])
def test_a_new_chat_begins_from_what_another_has_computed(engine, caching, alive):
    other = caching.conversation(system=SYSTEM)
    ask(other, QUESTIONS[0])
    if not alive:
        del other
    reply = assert_as_fresh(engine, caching.conversation(system=SYSTEM), QUESTIONS[1])
    assert reply.stats.cached_tokens > len(engine.tokenize(SYSTEM))


def test_the_prefix_cache_drops_the_least_recently_used_to_keep_its_budget(bundle):
    each = 2 * 2 * 2 * 16 * 4 * 128  # layers, keys and values, heads, their size, bytes, and the window
    with edge.Engine(bundle, prefix_cache_mb=2.5 * each / 1e6) as engine:

        def cached(seed):
            return engine.session().generate(random_ids(100, seed), max_tokens=1).stats.cached_tokens

        assert [cached(seed) for seed in (0, 1, 0, 2, 0, 1)] == [0, 0, 99, 0, 99, 0]
        engine.session().prefill(random_ids(400, seed=9))  # too large to keep, and so it pushes nothing out
        assert [cached(0), cached(9)] == [99, 0]


def test_the_prefix_cache_goes_by_a_pictures_content_and_does_not_hold_it(load):
    engine, image = load(OMNI), picture()
    first, alive = ask(engine.conversation(), [image, "grass"]), weakref.ref(image)
    del image
    assert alive() is None
    same, other = (ask(engine.conversation(), [picture(seed=seed), "grass"]) for seed in (0, 1))
    assert (same.stats.cached_tokens, other.stats.cached_tokens) == (len(first.prompt_ids) - 1, 0)
    assert_close(all_logprobs(same), all_logprobs(first))


def test_a_full_context_drops_whole_turns_and_keeps_the_system_message(bundle, engine):
    with edge.Engine(bundle, context=128) as small:
        chat, strict = (small.conversation(system="Alice!", drop_oldest=drop) for drop in (True, False))
        for turn in range(12):
            before, question = chat.messages, f"{turn}: Is it raining?"
            reply = chat.send(question, max_tokens=4, ignore_eos=True)
            kept = chat.messages[1:-2]
            assert chat.messages[0] == before[0]
            assert kept == before[len(before) - len(kept) :]
            assert len(kept) % 2 == 0
            assert reply.token_ids == ask(engine.conversation(messages=chat.messages[:-2]), question, 4).token_ids
        assert 0 < len(kept) < 20
        assert len(reply.prompt_ids) > 128 - 4 - 30  # no more is dropped than is needed
        assert chat.send("?", negative_prompt=" ferry" * 50, max_tokens=2, ignore_eos=True).finish_reason == "length"
        before = chat.messages
        with pytest.raises(edge.ContextError):
            chat.send(" ferry" * 130)
        assert chat.messages == before
        with pytest.raises(edge.ContextError):
            [strict.send("Is it raining?", max_tokens=4) for _ in range(12)]


def test_threads_that_share_an_engine_each_get_the_answers_they_would_get_alone(engine, caching):
    def talk(model, seed):
        chat = model.conversation(system=SYSTEM)
        options = {"max_tokens": 20, "ignore_eos": True, "temperature": 1, "seed": seed}
        replies = [chat.send(QUESTIONS[seed % 4], **options), *chat.fork().candidates("Alice!", 2, **options)]
        return [reply.token_ids for reply in [*replies, chat.send(QUESTIONS[0], **options)]]

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        together = list(pool.map(talk, [caching] * 24, range(24)))
    assert together == [talk(engine, seed) for seed in range(24)]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("media", [False, True], ids=["text", "media"])
def test_after_any_mix_of_calls_the_logits_are_those_of_a_fresh_prefill(checkpoint, load, tmp_path, media, seed):
    engine, dice = load(OMNI if media else checkpoint), random.Random(seed)
    chats, files = [engine.conversation(system="the town", drop_oldest=True)], []

    def message():
        pictures = [picture(seed=dice.randrange(2), token_budget=20)] * (media and dice.random() < 0.4)
        return [*pictures, dice.choice(QUESTIONS) * dice.choice([1, 6])]

    def cancel(chat):
        stream = chat.stream(message(), max_tokens=6)
        for _ in range(dice.randrange(3)):
            next(stream, None)
        chat.cancel()

    def save(chat):
        files.append(tmp_path / f"{len(files)}.chat")
        chat.save(files[-1])

    def branch(chat):
        chat.candidates(message(), 3, max_tokens=5, temperature=1, seed=seed)
        chat.choose(dice.randrange(3))

    actions = [
        lambda chat: chat.send(message(), max_tokens=dice.randrange(6), temperature=1, seed=seed),
        lambda chat: chat.send(message(), max_tokens=4, negative_prompt="Alice"),
        lambda chat: chat.rewind(dice.randint(0, len(chat.messages))),
        lambda chat: chat.score(message(), "the boats"),
        lambda chat: chats.append(chat.fork()),
        lambda _: files and chats.append(engine.restore(dice.choice(files), drop_oldest=True)),
        lambda chat: len(chats) > 1 and chats.remove(chat),
        *(cancel, save, branch),
    ]
    with edge.Engine(engine.path, prefix_cache_mb=0) as cold:
        for _ in range(30):
            dice.choice(actions)(dice.choice(chats))
            if dice.random() < 0.4:
                reply = ask(chat := dice.choice(chats), "Alice!", 2)
                fresh = ask(cold.conversation(messages=chat.messages[:-2]), "Alice!", 2)
                assert reply.prompt_ids == fresh.prompt_ids
                assert_close(all_logprobs(reply), all_logprobs(fresh))
