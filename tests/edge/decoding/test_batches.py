"""Several candidates from one prefill, and classifier-free guidance."""

import pytest
import torch

import edge
from edge.executor import batch
from tests.support.checkpoints import assert_close, random_ids, reference, reference_prompt
from tests.support.command import edge_json
from tests.support.families import save_published
from tests.support.multimodal import OMNI, all_logprobs, picture
from tests.support.paths import FIXTURES
from tests.support.state import SYSTEM, assert_as_fresh

DRAWN = {"temperature": 1, "top_logprobs": 1 << 20, "ignore_eos": True}


@pytest.fixture
def steps(monkeypatch):
    """The number of rows in each call of the batched signature."""
    real, seen = batch.BatchStep.run, []
    monkeypatch.setattr(batch.BatchStep, "run", lambda *arguments: seen.append(len(arguments[1])) or real(*arguments))
    return seen


def assert_each_as_alone(engine, prompt, n, **options):
    replies = engine.session().candidates(prompt, n, seed=5, **options)
    for index, reply in enumerate(replies):
        alone = engine.session().generate(prompt, seed=5 + index, **options)
        assert (reply.token_ids, reply.text, reply.finish_reason) == (alone.token_ids, alone.text, alone.finish_reason)
        assert_close(all_logprobs(reply), all_logprobs(alone))
    return replies


@pytest.mark.parametrize("family", ["Llama 3.2", "Qwen3", "Gemma 3", "Ministral", "SmolLM3", "Phi-4-mini"])
def test_each_candidate_is_the_reply_of_its_seed(tmp_path, load, family, steps):
    replies = assert_each_as_alone(
        load(save_published(tmp_path / "a", family)), random_ids(30), 3, max_tokens=50, **DRAWN
    )
    assert len({tuple(reply.token_ids) for reply in replies}) == 3
    assert steps == ([] if family == "Phi-4-mini" else [3] * 49)  # its rotary switch rules a batch out


def test_candidates_share_a_picture(load, steps):
    assert_each_as_alone(load(OMNI), [picture(), "grass"], 4, max_tokens=20, **DRAWN)
    assert steps == [4] * 19


def test_a_bundle_with_no_batched_signature_takes_them_in_turn():
    with edge.Engine(FIXTURES / "llama-static/model.litertlm") as engine:
        assert_each_as_alone(engine, random_ids(20), 3, max_tokens=10, **DRAWN)


def test_candidates_end_on_their_own(engine):
    replies = assert_each_as_alone(engine, random_ids(10), 6, stop_token_ids=range(0, 448, 9), echo=True, **DRAWN)
    assert len({len(reply.token_ids) for reply in replies}) > 2


def test_candidates_run_to_the_end_of_the_context(engine):
    replies = assert_each_as_alone(engine, random_ids(engine.context - 4), 2, **DRAWN)
    assert [reply.finish_reason for reply in replies] == ["context"] * 2


def test_the_prompt_is_prefilled_once_and_the_chosen_reply_never(engine, calls):
    session = engine.session()
    replies = session.candidates(random_ids(40), 4, max_tokens=9, seed=0, **DRAWN)
    assert session.token_ids == random_ids(40) + replies[0].token_ids
    session.choose(2)
    following = session.generate(max_tokens=1, **DRAWN)
    assert calls == [39, 1, 1]
    assert_close(
        all_logprobs(following), all_logprobs(engine.session().generate(following.prompt_ids, max_tokens=1, **DRAWN))
    )
    assert following.prompt_ids == random_ids(40) + replies[2].token_ids
    assert all(reply.stats.prefill_tokens == 40 and reply.stats.decode_tok_s > 0 for reply in replies)


def test_a_chat_goes_on_from_the_chosen_candidate(engine):
    chat = engine.conversation(system=SYSTEM)
    replies = chat.candidates("Who is there?", 3, max_tokens=6, temperature=1, seed=0)
    assert chat.messages[-1]["content"] == replies[0].text
    for index in (2, 1):
        chat.choose(index)
        assert chat.messages[-1]["content"] == replies[index].text
        assert_as_fresh(engine, chat.fork())
    with pytest.raises(edge.UsageError, match="below 3"):
        chat.choose(3)
    assert_as_fresh(engine, chat)
    with pytest.raises(edge.UsageError, match="nothing to choose from"):
        chat.choose(0)


def test_cancel_ends_every_candidate(engine, monkeypatch, steps):
    chat, real = engine.conversation(), batch.BatchStep.run
    monkeypatch.setattr(
        batch.BatchStep, "run", lambda *arguments: (len(steps) == 2 and chat.cancel()) or real(*arguments)
    )
    replies = chat.candidates("Who is there?", 3, **DRAWN)
    assert ([reply.finish_reason for reply in replies], len(steps)) == (["cancelled"] * 3, 3)
    assert_as_fresh(engine, chat)


@pytest.mark.parametrize(
    "options", [{"n": 0}, {"n": 65}, {"n": 2, "negative_prompt": "a"}, {"n": 2, "top_p": 3}], ids=str
)
def test_candidates_that_cannot_be_had_change_nothing(engine, options):
    chat = engine.conversation()
    with pytest.raises(edge.UsageError):
        chat.candidates("Who is there?", **options)
    assert chat.messages == []


def guided_by_transformers(source, prompt, negative, scale, count):
    negative = {"negative_prompt_ids": torch.tensor([negative])} if negative else {}
    options = {"do_sample": False, "eos_token_id": [], "pad_token_id": 0, "max_new_tokens": count}
    found = reference(source).generate(
        torch.tensor([prompt]),
        guidance_scale=scale,
        output_scores=True,
        return_dict_in_generate=True,
        **negative,
        **options,
    )
    return found.sequences[0, len(prompt) :].tolist(), torch.cat(found.scores).log_softmax(-1).numpy()


@pytest.mark.parametrize("negative", ["", "Alice", SYSTEM], ids=["none", "shorter", "longer"])
@pytest.mark.parametrize("family", ["Llama 3.2", "Gemma 3"])
def test_guidance_is_that_of_transformers_in_a_batch_of_two(tmp_path, load, steps, family, negative):
    source, prompt = save_published(tmp_path / "source", family), random_ids(30)
    engine = load(source)
    options = {"negative_prompt": negative, "guidance_scale": 2, "max_tokens": 45}
    reply = engine.session().generate(prompt, **DRAWN | options | {"temperature": 0})
    ids, logprobs = guided_by_transformers(source, prompt, engine.tokenize(negative), 2.0, 45)
    assert (reply.token_ids, steps) == (ids, [2] * 44)
    assert_close(all_logprobs(reply), logprobs)


def test_a_chats_negative_prompt_stands_in_for_its_last_message(engine, checkpoint, calls):
    chat = engine.conversation(system=SYSTEM)
    reply = chat.send("Who is there?", negative_prompt="Is it raining?", max_tokens=10, ignore_eos=True)
    negative = reference_prompt(checkpoint, [chat.messages[0], {"role": "user", "content": "Is it raining?"}])
    assert reply.token_ids == guided_by_transformers(checkpoint, reply.prompt_ids, negative, 1.5, 10)[0]
    assert chat._core.executor.tokens == reply.prompt_ids + reply.token_ids[:-1]
    flags = ["--system", SYSTEM, "--negative-prompt", "Is it raining?", "--max-tokens", 10, "--ignore-eos"]
    assert edge_json("run", engine.path, "--prompt", "Who is there?", *flags)["token_ids"] == reply.token_ids


def test_a_scale_of_1_costs_nothing(engine, steps):
    plain, guided = (
        engine.session().generate("Alice", max_tokens=5, **options).token_ids
        for options in ({}, {"negative_prompt": "boats", "guidance_scale": 1})
    )
    assert (guided, steps) == (plain, [])


def test_a_negative_prompt_must_fit_too(engine):
    with pytest.raises(edge.ContextError):
        engine.session().generate("Alice", negative_prompt=" ferry" * engine.context)
    reply = engine.session().generate("Alice", negative_prompt=" ferry" * (engine.context - 3), ignore_eos=True)
    assert (len(reply.token_ids), reply.finish_reason) == (3, "context")
