"""Settings that change on a live engine, and the limit on the context that one call may set."""

import gc
import threading

import pytest

import edge
from edge.backends.compiled import CompiledModel
from tests.support.checkpoints import random_ids
from tests.support.command import edge_json
from tests.support.state import assert_as_fresh

IDS = random_ids(60)
ENDLESS = {"ignore_eos": True}


@pytest.fixture
def live(bundle):
    with edge.Engine(bundle, threads=1, max_tokens=5, **ENDLESS) as engine:
        yield engine


class TestMaxContext:
    def test_the_reply_ends_when_the_chat_holds_that_many(self, engine):
        chat = engine.conversation()
        reply = chat.send("Où est le café?", max_context=40, **ENDLESS)
        assert (reply.finish_reason, chat.position) == ("context", 40)
        whole = engine.conversation().send("Où est le café?", max_tokens=40, **ENDLESS)
        assert reply.token_ids == whole.token_ids[: 40 - len(reply.prompt_ids)]
        assert chat.send("And then?", max_tokens=3, **ENDLESS).finish_reason == "length"  # it held for one call

    @pytest.mark.parametrize(("most", "count", "reason"), [(4, 4, "length"), (50, 10, "context")])
    def test_the_nearer_limit_wins(self, engine, most, count, reason):
        replies = engine.session().candidates(IDS, 2, max_context=70, max_tokens=most, **ENDLESS)
        assert [(len(reply.token_ids), reply.finish_reason) for reply in replies] == [(count, reason)] * 2

    def test_a_call_overrides_the_engine_but_cannot_pass_its_context(self, bundle):
        with edge.Engine(bundle, context=80, max_context=64, **ENDLESS) as engine:
            lengths = [len(engine.session().generate(IDS, max_context=each).token_ids) for each in (None, 70, 999)]
        assert lengths == [4, 10, 20]

    def test_a_prompt_that_leaves_no_room_is_refused_and_changes_nothing(self, engine):
        session = engine.session()
        with pytest.raises(edge.ContextError, match=r"holds 60: .* raise max_context") as raised:
            session.generate(IDS, max_context=60)
        assert (raised.value.needed, raised.value.limit, session.position) == (61, 60, 0)

    def test_the_oldest_turns_are_dropped_to_fit_it(self, engine):
        chat = engine.conversation(drop_oldest=True)
        for _ in range(5):
            assert chat.send("the town", max_context=64, max_tokens=6, **ENDLESS).finish_reason == "length"
        assert 2 < len(chat.messages) < 10

    def test_the_command_takes_it(self, bundle):
        facts = edge_json("run", bundle, "--prompt", "Who is there?", "--max-context", 30, "--ignore-eos")
        assert (len(facts["prompt_ids"]) + len(facts["token_ids"]), facts["finish_reason"]) == (30, "context")


class TestUpdate:
    def test_options_reach_open_chats_and_their_forks_from_the_next_reply(self, live):
        chat = live.conversation()
        stream = chat.stream("the town")
        next(stream)
        live.update(max_tokens=2)
        assert len(stream.reply.token_ids) == 5
        fork = chat.fork()
        assert [len(chat.send("the", max_tokens=each).token_ids) for each in (None, 3)] == [2, 3]
        live.update(max_tokens=None, max_context=100)
        assert fork.send("the").finish_reason == "context"

    def test_new_threads_take_effect_and_lose_no_cache(self, live, engine, monkeypatch):
        compiled, real = [], CompiledModel.__init__
        monkeypatch.setattr(CompiledModel, "__init__", lambda *given: (compiled.append(given[2]), real(*given))[1])
        chat = live.conversation()
        chat.send("Où est le café?")
        live.update(threads=2)
        assert assert_as_fresh(engine, chat, "And then?").stats.cached_tokens > 15
        assert (live.threads, compiled[0]) == (2, 2)

    def test_a_reply_in_another_thread_is_not_disturbed(self, live):
        expected, found = live.session().generate(IDS, max_tokens=150).token_ids, []
        thread = threading.Thread(target=lambda: found.extend(live.session().generate(IDS, max_tokens=150).token_ids))
        thread.start()
        for number in range(10):
            live.update(threads=1 + number % 2, cache_increment=64 * (1 + number % 3))
        thread.join()
        assert found == expected

    def test_chunks_and_the_caches_step_change_in_an_open_session(self, live, calls):
        session = live.session()
        session.prefill(IDS[:20])
        live.update(prefill_chunk_size=25, cache_increment=100)
        session.prefill(IDS[:50])
        assert (calls, session._core.executor.cache.length) == ([20, 25, 25], 100)

    def test_the_prefix_cache_is_switched_off_and_on(self, live):
        def cached_tokens():
            gc.collect()
            return live.session().generate(IDS).stats.cached_tokens

        found = [cached_tokens(), cached_tokens()]
        live.update(prefix_cache_mb=0)
        found.append(cached_tokens())
        gc.collect()
        live.update(prefix_cache_mb=None)
        assert [*found, cached_tokens(), cached_tokens()] == [0, 59, 0, 0, 59]

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"backend": "gpu"}, "backend is fixed when the engine loads"),
            ({"context": 64}, "set max_context"),
            ({"prefill_chunk_size": 0}, "prefill_chunk_size must be"),
            ({"temprature": 1}, "did you mean temperature"),
        ],
    )
    def test_if_one_change_is_refused_none_is_made(self, live, changes, message):
        with pytest.raises(edge.UsageError, match=message):
            live.update(threads=2, max_tokens=1, **changes)
        assert (live.threads, len(live.session().generate(IDS).token_ids)) == (1, 5)
