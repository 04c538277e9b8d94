"""LiteRT-LM goes back to drop a turn's thoughts, by default. A hybrid's bookmark lets it."""

import functools

import litert_lm
import pytest

import converters
import edge
from edge.executor import Executor
from tests.support.agreement import assert_same_chat
from tests.support.checkpoints import PROSE, assert_close, reference_logits, save_tokenizer
from tests.support.dialects import DIALECTS, dialect_tokenizer, save_reciter
from tests.support.families import save_published
from tests.support.foreign import as_litert_lm_sees
from tests.support.litert_lm import bare_engine, in_litert_lm

# With Granite's own multipliers, a random model's reply follows from its last token alone.
CHANGES = {"Granite 4 H": {"embedding_multiplier": 1, "residual_multiplier": 0.9}}


@pytest.fixture(scope="module")
def hybrids(tmp_path_factory):
    @functools.cache
    def hybrid(family, dialect, **options):
        folder = tmp_path_factory.mktemp("hybrid")
        source = save_published(folder / "source", family, vocab_size=464, **CHANGES.get(family, {}))
        save_tokenizer(source, dialect_tokenizer(dialect), DIALECTS[dialect].template)
        return source, converters.convert(source, source.parent / "b.litertlm", quantize="none", **options)

    return hybrid


@pytest.mark.parametrize(
    ("family", "dialect", "options"),
    [
        ("Qwen3.5", "qwen3.5", {}),
        ("Granite 4 H", "qwen3.5", {"separate_embedder": True}),
        ("LFM2.5", "lfm2.5", {}),
    ],
    ids=["gated delta", "Mamba-2, with an embedder", "convolution"],
)
def test_the_chat_goes_on_from_before_a_turns_first_thought(hybrids, tmp_path, family, dialect, options):
    """edge-lm drives LiteRT-LM's signatures, since it gives logits. It goes back as LiteRT-LM does, by a counter."""
    source, path = hybrids(family, dialect, **options)
    with edge.Engine(as_litert_lm_sees(path, tmp_path / "seen.litertlm"), threads=1) as engine:
        executor = Executor(engine._open().decoder)
        thought, call = engine.tokenize("<think>" + DIALECTS[dialect].calls)[:2]

        def reply(prompt, *said):
            """Return the position of the token before its thought."""
            place = len(executor.tokens) + len(prompt) - 1
            *filled, last = [*prompt, *engine.tokenize("<think>\n\n</think>\n\n")] if dialect == "qwen3.5" else prompt
            for start in range(0, len(filled), 128):
                executor.prefill(filled[start : start + 128])
            for token in (last, thought, *said):
                logits = executor.decode(token)
            assert_close(logits, reference_logits(source, executor.tokens)[-1])
            return place

        def go_back(position):
            del executor.tokens[position:]

        ids = engine.tokenize(PROSE * 4)
        for length in (100, 126, 127, 128, 129):  # a chunk ends in the thought, or just before it
            executor.reuse([])
            go_back(reply(ids[:length], 7))
            reply(ids[:9], 7)  # this thought stays, as it does with the filter off
        first = reply(ids[:30], 7, call, 8)
        reply(ids[:20], 9)
        go_back(first)
        reply(ids[:5], 7)
        go_back(first)
        with pytest.raises(edge.BackendError):
            executor.prefill(ids[:5])


@pytest.mark.parametrize(("family", "options"), [("Qwen3.5", {}), ("Granite 4 H", {"separate_embedder": True})])
def test_with_thinking_off_later_turns_are_those_of_edge_lm(hybrids, family, options):
    assert_same_chat(hybrids(family, "qwen3.5", **options)[1], [PROSE * 2, "Why?", "Where?"])


@pytest.mark.parametrize(("dialect", "opening"), [("qwen3.5", []), ("lfm2", ["<think>"])])
def test_a_thinking_hybrid_chats_under_litert_lms_defaults(tmp_path, load, dialect, opening):
    settings = {"full_attn_idxs": [1], "tie_word_embeddings": False, "vocab_size": 464}
    engine = load(save_reciter(tmp_path, dialect, [*opening, "Hmm", "</think>", " \nYes"], "lfm2", **settings))
    assert edge.inspect(engine.path).litert_lm.settings["filter_channel_content_from_kv_cache"] is True
    ours = engine.conversation()
    options = {"thinking_config": litert_lm.ThinkingConfig(True)}
    with bare_engine(engine.path) as official, official.create_conversation(**options) as theirs:
        for question in ("Who?", "Why?", "Where?"):
            assert ours.send(question, thinking=True).text == "Yes"
            reply = theirs.send_message(question)
            assert (reply["channels"], reply["content"][0]["text"]) == ({"thought": "Hmm"}, " \nYes")
            assert theirs.token_count == ours.position + 1


def test_the_runtime_opens_a_new_conversation_after_a_thought_that_did_not_come_first(tmp_path, load):
    settings = {"full_attn_idxs": [1], "tie_word_embeddings": False, "vocab_size": 464}
    engine = load(save_reciter(tmp_path, "lfm2", ["Well,", "<think>", "Hmm", "</think>", "Yes"], "lfm2", **settings))
    with in_litert_lm(engine.path) as phone:
        chat = phone.conversation()
        replies = [chat.send(question) for question in ("Who?", "Why?", "Where?")]
    assert {(reply.text, reply.reasoning, reply.stats.cached_tokens) for reply in replies} == {("Well,Yes", "Hmm", 0)}
