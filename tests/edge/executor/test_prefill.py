"""Chunks, windows and the end of the context."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import edge
from edge.executor import chunking
from tests.support.checkpoints import assert_close, random_ids, reference_logits
from tests.support.paths import FIXTURES

IDS = random_ids(512)
# The prefill signatures' widths, the window's step, and the length at which one chunk becomes two.
LENGTHS = sorted(
    {n for c in (8, 32, 64, 128, 192, 288) for n in (1, c - 1, c, c + 1, 2 * c, 2 * c + 1) if n < 512} | {511, 512}
)


@pytest.fixture(scope="module")
def expected(checkpoint):
    return reference_logits(checkpoint, IDS)


@pytest.fixture(scope="module")
def fixed():
    """Google's export: it cannot be resized, and has one prefill of 32 tokens and a context of 256."""
    with edge.Engine(FIXTURES / "llama-static" / "model.litertlm") as engine:
        yield engine


@pytest.mark.parametrize("length", LENGTHS)
def test_p1_a_prompt_of_any_length_gives_the_unchunked_logits(engine, expected, length):
    session = engine.session()
    session.prefill(IDS[: length - 1])
    assert_close(session.logits([IDS[length - 1]])[0], expected[length - 1])
    assert session.position == length


@pytest.mark.parametrize("length", [1, 31, 32, 33, 64, 65])
def test_p1_padded_chunks_give_the_logits_of_single_steps(fixed, length):
    session = fixed.session()
    session.prefill(IDS[:length])
    assert_close(session.logits(IDS[length:70]), fixed.session().logits(IDS[:70])[length:])


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 100), st.booleans()), min_size=1, max_size=5))
def test_any_mix_of_prefill_and_logits_equals_one_pass(engine, expected, steps):
    session = engine.session()
    for count, wants_logits in steps:
        part = slice(session.position, session.position + count)
        if wants_logits:
            assert_close(session.logits(IDS[part]), expected[part])
        else:
            session.prefill(IDS[part])
    assert_close(session.logits([IDS[session.position]])[0], expected[session.position - 1])


@pytest.mark.parametrize("kind", ["engine", "fixed"])
def test_p3_a_turn_fits_where_no_prefill_signature_does(kind, request):
    engine = request.getfixturevalue(kind)
    ids = IDS[: engine.context]
    session = engine.session()
    session.prefill(ids[:-6])
    session.prefill(ids[-6:-1])
    assert_close(session.logits(ids[-1:]), engine.session().logits(ids)[-1:])


def test_p4_a_turn_that_does_not_fit_changes_nothing(engine, expected):
    session = engine.session()
    session.prefill(IDS[:500])
    for attempt in (session.prefill, session.logits, session.stream):
        with pytest.raises(edge.ContextError, match=r"520 tokens.*holds 512") as caught:
            attempt(IDS[:20])
        assert (caught.value.needed, caught.value.limit) == (520, 512)
    with pytest.raises(edge.ContextError, match="room for a reply"):
        session.generate(IDS[:12])
    assert session.position == 500
    assert_close(session.logits(IDS[500:]), expected[500:])


def test_p4_a_chat_goes_on_after_a_message_that_does_not_fit(engine):
    chat, control = engine.conversation(), engine.conversation()
    for each in (chat, control):
        each.send("Who is there?", max_tokens=5)
    with pytest.raises(edge.ContextError):
        chat.send("ferry " * 600)
    assert (chat.messages, chat.position) == (control.messages, control.position)
    assert chat.send("Alice?", max_tokens=5).token_ids == control.send("Alice?", max_tokens=5).token_ids


def test_p4_a_limit_above_the_bundles_is_refused_at_load(bundle):
    with pytest.raises(edge.ContextError, match="holds 512 tokens, not 513"):
        edge.Engine(bundle, context=513)


@pytest.mark.parametrize(
    ("asked", "given", "reason"),
    [(0, 0, "length"), (9, 9, "length"), (10, 10, "length"), (11, 10, "context"), (None, 10, "context")],
)
def test_the_token_limit_is_the_least_of_what_was_asked_and_what_is_left(bundle, asked, given, reason):
    with edge.Engine(bundle, context=40) as engine:
        reply = engine.session().generate(IDS[:30], max_tokens=asked, ignore_eos=True)
    assert (len(reply.token_ids), reply.finish_reason) == (given, reason)


def test_attention_follows_the_tokens_in_use(engine):
    session = engine.session()
    session.generate(IDS[:70], max_tokens=2)
    assert {array.shape for array in session._core.executor._state.cache.arrays.values()} == {
        (1, 2, 128, 16),
        (1, 2, 16, 128),
    }


@pytest.mark.parametrize("chunk", [1, 8, 77])
def test_int8_logits_do_not_depend_on_how_the_prompt_is_cut(checkpoint, load, chunk):
    whole = load(checkpoint, quantize="int8")
    with edge.Engine(whole.path, prefill_chunk_size=chunk) as cut:
        np.testing.assert_array_equal(cut.session().logits(IDS[:280]), whole.session().logits(IDS[:280]))


def test_a_later_turn_prefills_only_what_is_new(engine, script, calls):
    script(engine.tokenize(" the harbour") * 9)
    chat = engine.conversation(system="The ferry leaves at seven. " * 4)
    first = chat.send("Who is there?", max_tokens=2)
    calls.clear()
    second = chat.send("Alice?", max_tokens=1)
    known = len(first.prompt_ids) + 1
    assert second.stats.cached_tokens == known
    assert second.stats.prefill_tokens == sum(calls) == len(second.prompt_ids) - known


@pytest.mark.parametrize(
    ("count", "sizes"), [(0, []), (1, [1]), (130, [130]), (255, [255]), (301, [150, 151]), (500, [166, 167, 167])]
)
def test_a_resizable_graph_gets_even_chunks_without_padding(count, sizes):
    assert chunking.even_chunks(count) == [(size, size) for size in sizes]


@pytest.mark.parametrize(
    ("count", "room", "widths"),
    [(1, 999, [1]), (5, 999, [8]), (100, 999, [128]), (40, 999, [32, 8]), (129, 999, [128, 1]), (3, 7, [1, 1, 1])],
)
def test_fixed_widths_are_chosen_by_cost_and_room(count, room, widths):
    assert [chunk.width for chunk in chunking.cheapest_chunks(count, [1, 8, 32, 128], room)] == widths


@settings(max_examples=60, derandomize=True, database=None)
@given(st.integers(0, 400), st.integers(0, 150))
def test_padding_never_passes_the_end_of_the_cache(count, spare):
    chunks = chunking.cheapest_chunks(count, [1, 8, 128], count + spare)
    starts = list(itertools.accumulate((chunk.tokens for chunk in chunks), initial=0))
    assert starts[-1] == count
    assert all(start + chunk.width <= count + spare for start, chunk in zip(starts, chunks, strict=False))


@pytest.mark.parametrize(
    ("span", "room", "chunks"),
    [
        (range(5, 25), 999, [(5, 8), (20, 32), (15, 32)]),
        (range(32), 999, [(32, 32), (8, 8)]),
        (range(34, 40), 42, [(32, 32), (2, 8), (6, 8)]),
    ],
)
def test_a_span_gets_the_narrowest_call_that_holds_it(span, room, chunks):
    assert chunking.aligned_chunks(40, [1, 8, 32], room, [span]) == chunks


def test_unpadded_chunks_can_be_cut_around_a_token():
    assert [chunk.tokens for chunk in chunking.cut_around(20, [range(3, 4)], 8)] == [3, 1, 8, 8]
