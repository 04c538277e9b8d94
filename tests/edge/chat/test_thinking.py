"""Reasoning apart from the answer, its switch and its budget."""

import dataclasses
import json

import pytest
from click.testing import CliRunner

import edge
from converters import packing
from edge.cli import run
from edge.executor import Executor
from edge.templates.markup import Thought
from tests.support.checkpoints import END, assert_close, reference_logits
from tests.support.command import edge_command
from tests.support.dialects import prompt_in_transformers, save_reciter, turns

THOUGHT = "<think>\nCount the boats.\n</think>\n\nThree."
REPLIES = {
    "qwen3": THOUGHT,
    "smollm3": THOUGHT,
    "deepseek": "Count the boats.\n</think>\n\nThree.",
    "granite3.2": "Here is my thought process:\nCount the boats.\n\nHere is my response:\nThree.",
    "granite3.3": "<think>Count the boats.</think><response>Three.</response>",
    "mistral": "[THINK]Count the boats.[/THINK]Three.",
    "gemma4": "<|channel>thought\nCount the boats.<channel|>Three.",
}
QUESTION = {"role": "user", "content": "How many?"}


@pytest.mark.parametrize("name", REPLIES)
def test_reasoning_comes_apart_from_the_answer(dialects, script, name):
    _, engine = dialects(name)
    script(turns(engine, REPLIES[name]))
    chat = engine.conversation()
    stream = chat.stream("How many?", thinking=True)
    pieces = list(stream)
    assert "".join(piece.reasoning for piece in pieces) == stream.reply.reasoning == "Count the boats."
    assert "".join(piece.text for piece in pieces) == stream.reply.text == "Three."
    assert sum(bool(piece.reasoning) for piece in pieces) > 3
    assert stream.reply.token_ids == engine.tokenize(REPLIES[name])
    assert chat.messages[-1] == {"role": "assistant", "content": "Three.", "reasoning_content": "Count the boats."}


@pytest.mark.parametrize("thinking", [None, True, False])
@pytest.mark.parametrize(
    ("name", "variable"),
    [
        ("qwen3", "enable_thinking"),
        ("smollm3", "enable_thinking"),
        ("gemma4", "enable_thinking"),
        ("granite3.3", "thinking"),
    ],
)
def test_the_switch_gives_the_prompt_of_transformers(dialects, name, variable, thinking):
    source, engine = dialects(name)
    expected = prompt_in_transformers(source, [QUESTION], **{} if thinking is None else {variable: thinking})
    assert engine.conversation().send("How many?", thinking=thinking, max_tokens=0).prompt_ids == expected


@pytest.mark.parametrize("name", ["qwen3", "deepseek", "mistral"])
def test_a_reply_cut_off_in_its_thought_has_no_answer_and_the_chat_goes_on(dialects, script, name):
    _, engine = dialects(name)
    cut = engine.tokenize(REPLIES[name].partition(" boats")[0])
    script([*cut, *turns(engine, REPLIES[name])])
    chat = engine.conversation()
    reply = chat.send("How many?", max_tokens=len(cut))
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Count the", "", "length")
    assert chat.send("Well?").text == "Three."


@pytest.mark.parametrize("text", ["  Write <think> and </think> so. ", "<thin", "\n"])
def test_an_answer_without_a_thought_is_untouched(dialects, script, text):
    _, engine = dialects("qwen3")
    script(turns(engine, text))
    reply = engine.conversation().send("How?")
    assert (reply.reasoning, reply.text) == ("", text)


def test_a_question_that_ends_in_the_marker_opens_no_thought(dialects, script):
    _, engine = dialects("mistral")
    script(turns(engine, "Three."))
    assert engine.conversation().send("What is [THINK]").text == "Three."


def test_stop_strings_apply_to_the_answer_alone(dialects, script):
    _, engine = dialects("qwen3")
    script(turns(engine, "<think>the boats</think>Three boats, and"))
    reply = engine.conversation().send("How many?", stop=" boats")
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("the boats", "Three", "stop")


def test_a_session_is_not_parsed(dialects, script):
    _, engine = dialects("qwen3")
    script(turns(engine, THOUGHT))
    reply = engine.session().generate("a")
    assert (reply.text, reply.reasoning) == (THOUGHT, "")
    with pytest.raises(edge.UsageError, match="needs the chat template"):
        engine.session().generate("a", thinking=True)


@pytest.mark.parametrize(
    ("name", "opening", "closing"),
    [
        ("qwen3", "<think>", "\n</think>"),
        ("deepseek", "", "\n</think>"),
        ("gemma4", "<|channel>thought", "\n<channel|>"),
        ("granite3.2", "Here is my thought process:", "\nHere is my response:"),
    ],
)
def test_the_budget_closes_the_thought_and_the_answer_goes_on(dialects, script, name, opening, closing):
    _, engine = dialects(name)
    opened, (word,), forced = engine.tokenize(opening), engine.tokenize(" ferry"), engine.tokenize(closing)
    script([*opened, *[word] * (3 + len(forced) + 2), END])
    reply = engine.conversation().send("How many?", thinking_budget=3)
    assert reply.token_ids == [*opened, *[word] * 3, *forced, word, word]
    assert (reply.reasoning, reply.text) == ("ferry ferry ferry", "ferry ferry")


def test_a_marker_that_is_half_written_at_the_budget_is_finished(dialects, script):
    _, engine = dialects("deepseek")
    begun = engine.tokenize("Hm</th")
    script([*begun, *[END] * len(engine.tokenize("ink>")), *turns(engine, "Three.")])
    reply = engine.conversation().send("How many?", thinking_budget=len(begun))
    assert (reply.reasoning, reply.text) == ("Hm", "Three.")


@pytest.mark.parametrize("options", [{"thinking": False}, {"thinking_budget": 0}], ids=str)
def test_a_model_without_a_switch_is_turned_off_by_closing_its_thought(dialects, options):
    _, engine = dialects("deepseek")
    closing = engine.tokenize("\n</think>")
    reply = engine.conversation().send("How many?", max_tokens=len(closing) + 8, ignore_eos=True, **options)
    assert (reply.token_ids[: len(closing)], reply.reasoning) == (closing, "")
    assert reply.text


@pytest.mark.parametrize(
    ("usual", "given", "thinks"),
    [
        ({}, {"thinking_budget": 9}, True),
        ({"thinking": False}, {"thinking_budget": -1}, True),
        ({"thinking_budget": 0}, {"thinking": True}, True),
        ({"thinking": True}, {"thinking_budget": 0}, False),
        ({"thinking_budget": 9}, {"thinking": False}, False),
    ],
    ids=str,
)
def test_a_budget_implies_the_switch_and_a_call_overrides_the_engine(dialects, usual, given, thinks):
    source, shared = dialects("gemma4")
    with edge.Engine(shared.path, threads=1, **usual) as engine:
        prompt = engine.conversation().send("How many?", max_tokens=0, **given).prompt_ids
    assert prompt == prompt_in_transformers(source, [QUESTION], enable_thinking=thinks)


@pytest.mark.parametrize("options", [{"thinking": True}, {"thinking_budget": 5}], ids=str)
def test_a_model_that_cannot_think_says_so(engine, options):
    chat = engine.conversation()
    with pytest.raises(edge.UsageError, match="no thinking mode"):
        chat.send("a", **options)
    assert chat.messages == []
    assert chat.send("a", thinking=False, max_tokens=1).finish_reason == "length"


def test_a_switch_that_the_template_passes_over_is_refused(dialects):
    _, engine = dialects("granite3.3")
    engine.conversation().send("a", thinking=True, max_tokens=0)
    with pytest.raises(edge.TemplateError, match="cannot switch thinking on in this chat"):
        engine.conversation(system="Be brief.").send("a", thinking=True, max_tokens=0)


def test_a_channel_of_another_converter_is_read(checkpoint, load, script, monkeypatch):
    real = packing.metadata_parts

    def with_channel(metadata, tokenizer):
        return real(dataclasses.replace(metadata, thought=Thought("((\n", "))")), tokenizer)

    monkeypatch.setattr(packing, "metadata_parts", with_channel)
    engine = load(checkpoint)
    script(turns(engine, "((Count.))Three."))
    reply = engine.conversation().send("How many?", thinking=True)
    assert (reply.reasoning, reply.text) == ("Count.", "Three.")


def test_t7_a_rewritten_turn_gives_the_logits_of_a_fresh_prefill(dialects, script, monkeypatch):
    source, engine = dialects("qwen3")
    real, seen = Executor.decode, []
    script(turns(engine, THOUGHT))
    chat = engine.conversation()
    first = chat.send("How many?")

    def decode(self, token):
        seen.append(real(self, token).copy())
        return seen[-1]

    monkeypatch.setattr(Executor, "decode", decode)
    second = chat.send("Sure?", max_tokens=1)
    expected = prompt_in_transformers(source, chat.messages[:3])
    assert "Count" not in engine.detokenize(expected)
    assert (second.prompt_ids, second.stats.cached_tokens) == (expected, len(first.prompt_ids))
    assert_close(seen[0], engine.session().logits(expected)[-1])
    assert_close(seen[0], reference_logits(source, expected)[-1])


def test_the_command_keeps_reasoning_off_standard_output(tmp_path, load):
    path = str(load(save_reciter(tmp_path / "source", "qwen3", ["<think>", "Count.", "</think>", "Three."])).path)
    assert edge_command("run", path, "--prompt", "a") == ("Three.\n", "Count.\n\n")

    def reply(*flags):
        return json.loads(CliRunner().invoke(run.command, [path, "--prompt", "a", "--json", *flags]).stdout)

    assert (reply()["reasoning"], reply()["text"], reply()["tool_calls"]) == ("Count.", "Three.", [])
    assert reply("--thinking")["prompt_ids"] == reply()["prompt_ids"] != reply("--no-thinking")["prompt_ids"]
    assert (reply("--thinking-budget", "0")["reasoning"], reply("--no-thinking")["text"]) == ("", "Three.")
    assert "--raw" in edge_command("run", path, "--prompt", "a", "--raw", "--thinking", status=2)[1]
