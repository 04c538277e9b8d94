"""What one model scores, for replies that are scripted or known."""

import json

import pytest

import converters
from tests.support.checkpoints import PROSE, edit_json
from tests.support.dialects import DIALECTS, OSLO, ROME, WEATHER, hermes, turns
from tests.support.examples import assistant, run_trial, user, write_rows


def test_each_share_is_of_the_examples_that_it_concerns(dialects, script, tmp_path):
    _, engine = dialects("qwen3")
    calling = {"messages": [user("Weather?"), assistant(None, tool_calls=[OSLO])], "tools": [WEATHER]}
    result_of_call = {"role": "tool", "content": "rain"}
    rows_and_replies = [
        ([user("?"), assistant("<think>Hm.</think>\n\nZoë")], "<think>So.</think>Zoë\n"),
        ([user("?"), assistant('{"a": 1, "b": 2}')], '{"b":2,"a":1}'),
        ([user("?"), assistant('{"a": 1}')], '{"a": 2}'),
        ([user("?"), assistant('{"a": 1}')], '{"a": 1'),
        (calling, hermes(OSLO)),
        (calling, hermes(ROME)),
        (calling, json.dumps(OSLO)),
        (calling, "<tool_call>{</tool_call>"),
        (calling | {"messages": [*calling["messages"], result_of_call, assistant("Rain.")]}, "Rain."),
    ]
    rows, replies = zip(*rows_and_replies, strict=True)
    script(turns(engine, *replies))
    result = run_trial(engine.path, write_rows(tmp_path / "a.jsonl", *rows), strict_tools=False)
    assert [outcome.line for outcome in result.outcomes if outcome.correct] == [1, 2, 5, 9]
    assert (result.examples, result.exact_match) == (9, 4 / 9)
    assert (result.json_examples, result.valid_json) == (3, 2 / 3)
    assert (result.tool_call_examples, result.tool_calls) == (4, 1 / 4)


def test_replies_are_greedy_whatever_the_bundle_says(editable, engine, tmp_path):
    sampling = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 9.0, "no_repeat_ngram_size": 1}
    edit_json(editable / "generation_config.json", **sampling)
    bundle = converters.convert(editable, tmp_path / "b.litertlm", quantize="none")
    file = write_rows(tmp_path / "a.jsonl", [user(PROSE), assistant("a")])
    greedy = engine.conversation().send(PROSE, max_tokens=20).text
    assert run_trial(bundle, file, max_tokens=20).outcomes[0].reply.text == greedy
    assert run_trial(bundle, file, max_tokens=20, temperature=5.0, seed=0).outcomes[0].reply.text != greedy


def test_a_reply_that_runs_on_is_cut_off_with_a_note(bundle, engine, script, tmp_path):
    script(engine.tokenize("7") * 500)
    result = run_trial(bundle, write_rows(tmp_path / "a.jsonl", [user("?"), assistant("7")]))
    assert result.outcomes[0].reply.text == "7" * (2 * 50 + 32)
    assert result.notes == ["line 1: the reply was cut off by max_tokens"]


@pytest.mark.parametrize("runtime", ["edge", "litert-lm"])
def test_an_example_that_does_not_fit_is_named_and_counts_as_wrong(bundle, tmp_path, runtime):
    rows = [[user("7" * 300), assistant("a")], [user("?"), assistant("7" * 300)], [user("?"), assistant("a")]]
    result = run_trial(bundle, write_rows(tmp_path / "a.jsonl", *rows), runtime=runtime, context=256, max_tokens=1)
    assert (result.examples, result.loss_examples) == (3, 1)
    assert [outcome.reply is None for outcome in result.outcomes] == [True, False, False]
    assert "line 1: counted as wrong, as the prompt does not fit the context of 256 tokens" in result.notes
    assert "lines 1, 2: no loss, as the example does not fit the context of 256 tokens" in result.notes


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "granite3.3"])
def test_an_answer_that_spells_out_its_calls_or_its_markers_is_read_as_a_reply(dialects, script, tmp_path, name):
    _, engine = dialects(name)
    thoughtful = "<think>Hm.</think><response>Zoë</response>" if name == "granite3.3" else "<think>Hm.</think>Zoë"
    calls = "<think>So.</think>" + DIALECTS[name].calls
    calling = {"messages": [user("Weather?"), assistant(calls)], "tools": [WEATHER]}
    data = write_rows(tmp_path / "a.jsonl", [user("?"), assistant(thoughtful)], calling, calling)
    script(turns(engine, thoughtful, calls, calls.replace("Rome", "Bern")))
    result = run_trial(engine.path, data, strict_tools=False)
    assert [outcome.correct for outcome in result.outcomes] == [True, True, False], result.outcomes
    assert (result.outcomes[0].expected.text, result.outcomes[1].expected.calls) == ("Zoë", [OSLO, ROME])
