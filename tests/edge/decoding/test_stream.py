"""Streams, callbacks, cancellation and the life of an engine."""

import gc
import itertools
import math
import threading
import weakref
from pathlib import Path

import pytest

import edge
from edge.cpu import has_wide_vectors
from edge.decoding import stream as stream_module
from edge.executor import Executor
from edge.executor.kv_cache import KVCache
from tests.support.checkpoints import assert_close, random_ids, reference_logits

IDS = random_ids(400)
OPTIONS = {"max_tokens": 12, "ignore_eos": True, "temperature": 1, "seed": 4}


def assert_goes_on_like_a_fresh_chat(engine, chat):
    reply = chat.send("Who is there?", **OPTIONS)
    fresh = engine.conversation(messages=chat.messages[:-2]).send("Who is there?", **OPTIONS)
    assert (reply.prompt_ids, reply.token_ids) == (fresh.prompt_ids, fresh.token_ids)


def test_s1_cancel_from_another_thread_during_prefill(engine, calls):
    def cancel_from_another_thread():
        thread = threading.Thread(target=chat.cancel)
        thread.start()
        thread.join()

    chat = engine.conversation()
    calls.after = cancel_from_another_thread
    reply = chat.send(" ferry" * 380)
    assert (reply.finish_reason, reply.token_ids, len(calls)) == ("cancelled", [], 1)
    assert reply.stats.prefill_tokens == calls[0] < 380
    del calls.after
    assert_goes_on_like_a_fresh_chat(engine, chat)


def test_s1_cancel_after_three_tokens(engine, calls):
    chat = engine.conversation()
    stream = chat.stream("Alice?", **OPTIONS)
    for _ in range(3):
        next(stream)
    calls.clear()
    stream.cancel()
    assert (stream.reply.finish_reason, len(stream.reply.token_ids), calls) == ("cancelled", 3, [])
    assert chat.messages[-1] == {"role": "assistant", "content": stream.reply.text}
    assert_goes_on_like_a_fresh_chat(engine, chat)


@pytest.mark.parametrize("taken", [0, 3])
@pytest.mark.parametrize("keep_reference", [False, True])
def test_s1_an_abandoned_stream_stays_in_the_history_as_far_as_it_was_read(engine, taken, keep_reference):
    chat = engine.conversation()
    stream = chat.stream("Alice?", **OPTIONS)
    seen = "".join(piece.text for piece in itertools.islice(stream, taken))
    if not keep_reference:
        del stream
    assert_goes_on_like_a_fresh_chat(engine, chat)
    assert chat.messages[1]["content"] == seen
    if keep_reference:
        assert (list(stream), stream.reply.finish_reason) == ([], "cancelled")


def test_a_cancel_between_replies_does_not_touch_the_next(engine):
    chat = engine.conversation()
    chat.cancel()
    chat.send("a", **OPTIONS)
    chat.cancel()
    assert chat.send("a", **OPTIONS).finish_reason == "length"


def test_cancel_stops_a_prefill_and_the_next_call_does_the_rest(engine, checkpoint, calls):
    session = engine.session()
    calls.after = session.cancel
    session.prefill(IDS[:380])
    assert (len(calls), session.position) == (1, 380)
    del calls.after
    session.prefill([])
    assert sum(calls) == 380
    assert_close(session.logits(IDS[380:]), reference_logits(checkpoint, IDS)[380:])


@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize("fault", ["every token is banned", "the prefill fails"])
def test_a_call_that_fails_before_its_first_token_changes_nothing(engine, monkeypatch, fault, echo):
    def fail(*_):
        raise edge.MediaError("the picture is cut short")

    chat, session = engine.conversation(), engine.session()
    for ask in (chat.send, session.generate):
        ask("Alice?", **OPTIONS)
        before = chat.messages, chat.position, session.token_ids
        with monkeypatch.context() as patch:
            banned = range(engine.vocabulary_size if fault == "every token is banned" else 0)
            if not banned:
                patch.setattr(Executor, "prefill_in_parts", fail)
            with pytest.raises(edge.EdgeError):
                ask("the ferry", echo=echo, logit_bias=dict.fromkeys(banned, -math.inf))
        assert (chat.messages, chat.position, session.token_ids) == before
    assert_goes_on_like_a_fresh_chat(engine, chat)


def test_a_reply_that_fails_part_way_stays_as_far_as_it_was_given(bundle):
    with edge.Engine(bundle) as engine:
        chat = engine.conversation()
        stream = chat.stream("Alice?", **OPTIONS)
        text = next(stream).text
    for use in (lambda: next(stream), lambda: chat.send("Who is there?")):
        with pytest.raises(edge.UsageError, match="closed"):
            use()
        assert [message["content"] for message in chat.messages] == ["Alice?", text]


@pytest.mark.parametrize("taken", [0, 3, 99])
@pytest.mark.parametrize("kind", ["conversation", "session"])
def test_a_cache_is_freed_with_its_owner_and_waits_for_no_collection(engine, kind, taken):
    speaker = getattr(engine, kind)()
    cache = weakref.ref(speaker._core.executor._state.cache)
    gc.disable()
    try:
        list(itertools.islice(speaker.stream("Alice?", **OPTIONS), taken))
        del speaker
        assert cache() is None
    finally:
        gc.enable()


def test_ctrl_c_while_the_cache_moves_loses_nothing(engine, checkpoint, monkeypatch):
    session = engine.session()
    session.prefill(IDS[:60])
    real = KVCache.resize

    def interrupted(self, *arguments, **options):
        real(self, *arguments, **options)
        next(iter(self.arrays.values()))[:] = 9
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(KVCache, "resize", interrupted)
        with pytest.raises(KeyboardInterrupt):
            session.prefill(IDS[60:80])
    assert_close(session.logits(IDS[60:80]), reference_logits(checkpoint, IDS[:80])[60:])


def test_s3_a_greedy_run_leaves_no_trace_in_a_sampled_one(engine, bundle):
    engine.conversation().send("Alice?", max_tokens=12, temperature=0)
    with edge.Engine(bundle) as fresh:
        expected = fresh.conversation().send("Alice?", **OPTIONS).token_ids
    assert engine.conversation().send("Alice?", **OPTIONS).token_ids == expected
    assert engine.conversation().send("Alice?", **OPTIONS | {"temperature": 0}).token_ids != expected


def test_sessions_on_several_threads_each_get_their_own_reply(engine):
    prompts, replies = [IDS[:10], IDS[:100], IDS[:250]], {}

    def work(index):
        replies[index] = engine.session().generate(prompts[index], **OPTIONS).token_ids

    threads = [threading.Thread(target=work, args=[index]) for index in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert replies == {i: engine.session().generate(prompt, **OPTIONS).token_ids for i, prompt in enumerate(prompts)}


def test_a_session_goes_on_where_it_stopped(engine):
    session = engine.session()
    parts = session.generate(IDS[:9], **OPTIONS).token_ids + session.generate(**OPTIONS).token_ids
    assert parts == engine.session().generate(IDS[:9], **OPTIONS | {"max_tokens": 24}).token_ids
    assert (session.token_ids, session.position) == (IDS[:9] + parts, 33)


@pytest.mark.parametrize(
    ("batching", "sizes"),
    [
        ({}, [1] * 7),
        ({"batch_tokens": 3}, [3, 3, 1]),
        ({"batch_seconds": 2}, [2, 2, 2, 1]),
        ({"batch_tokens": 5, "batch_seconds": 99}, [5, 2]),
    ],
)
def test_a_callback_gets_the_reply_in_batches(engine, script, monkeypatch, batching, sizes):
    ticks = itertools.count()
    monkeypatch.setattr(stream_module, "monotonic", lambda: next(ticks))
    script(engine.tokenize(" the") * 7)
    batches = []
    reply = engine.conversation().send("a", max_tokens=7, on_piece=batches.append, **batching)
    assert [len(batch.token_ids) for batch in batches] == sizes
    assert "".join(batch.text for batch in batches) == reply.text == " the" * 7


def test_echo_puts_the_prompt_first_and_keeps_it_out_of_the_history(engine, script):
    script(engine.tokenize(" ferry") * 2)
    assert [piece.text for piece in engine.session().stream("the", max_tokens=1, echo=True)] == ["the", " ferry"]
    chat = engine.conversation()
    assert chat.send("the", max_tokens=1, echo=True).text == "the ferry"
    assert chat.messages[-1]["content"] == " ferry"


def test_reset_and_warm_up_leave_no_trace(engine):
    chat, session = engine.conversation(system="Be brief."), engine.session()
    first = chat.send("Alice?", **OPTIONS), session.generate("the", **OPTIONS)
    chat.reset()
    session.reset()
    engine.warm_up()
    assert (len(chat.messages), chat.position, session.position) == (1, 0, 0)
    again = chat.send("Alice?", **OPTIONS), session.generate("the", **OPTIONS)
    assert [(r.prompt_ids, r.token_ids, r.stats.cached_tokens) for r in again] == [
        (r.prompt_ids, r.token_ids, 0) for r in first
    ]


def test_statistics_add_up(engine):
    stats = engine.session().generate(IDS[:50], **OPTIONS).stats
    assert (stats.cached_tokens, stats.prefill_tokens, stats.decode_tokens) == (0, 50, 11)
    assert 0 < 50 / stats.prefill_tok_s < stats.first_token_s
    assert 0 < stats.sampling_s < stats.first_token_s + 11 / stats.decode_tok_s
    assert stats.load_s > 0
    assert stats.peak_memory_bytes > 10_000_000


def test_a_closed_engine_says_so(bundle):
    with edge.Engine(bundle) as engine:
        stream = engine.session().stream("the", **OPTIONS)
        next(stream)
    engine.close()
    for use in (engine.session, lambda: next(stream)):
        with pytest.raises(edge.UsageError, match="closed"):
            use()


def test_graphs_and_signatures_are_loaded_on_first_use(checkpoint, load):
    engine = load(checkpoint, separate_embedder=True)
    decoder, embedder = engine._model.graphs._graphs.values()
    step = "decode" if has_wide_vectors() else "verify"
    assert (decoder.loaded, embedder.loaded) == ({step, "prefill_128"}, set())
    engine.session().prefill("the")
    assert embedder.loaded == {"embedder"}


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="counts threads through Linux's /proc")
def test_litert_honours_the_thread_count(bundle):
    before = set(Path("/proc/self/task").iterdir())
    with edge.Engine(bundle, threads=3):
        assert len(set(Path("/proc/self/task").iterdir()) - before) == 2
