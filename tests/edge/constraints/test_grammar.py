"""Answers held to a JSON schema, a regular expression or a Lark grammar, as judged by other libraries."""

import io
import json
import re
import subprocess
import sys

import jsonschema
import lark
import numpy as np
import pytest
import sentencepiece

import converters
import edge
from edge.constraints.grammar import GrammarConstraint, GrammarPlan
from edge.constraints.vocabulary import Vocabulary
from edge.grammars.lark import lark_of
from edge.text.spm import SentencePieceTokenizer
from tests.support.checkpoints import END, EOS, PROSE, SPECIAL, byte_fallback_tokenizer, save_llama
from tests.support.command import edge_command, edge_json
from tests.support.dialects import WEATHER, turns
from tests.support.grammars import LARK, SCHEMA

REGEX = r" ?(the|née|<eos>) [a-z/]{2,5}\d{1,3}[^a]\n?"
JUDGES = {
    "json_schema": (SCHEMA, lambda text: jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))),
    "regex": (REGEX, re.compile(REGEX).fullmatch),
    "grammar": (LARK, lark.Lark(LARK).parse),
}
RANDOM = {"temperature": 1.5, "max_tokens": 200}


@pytest.fixture(scope="module")
def spacing(tmp_path_factory):
    """Its tokenizer falls back on bytes, and puts a space before a text."""
    source = save_llama(tmp_path_factory.mktemp("spacing"), text={"tokenizer": byte_fallback_tokenizer()})
    with edge.Engine(converters.convert(source, source / "float.litertlm", quantize="none"), threads=1) as engine:
        yield engine


@pytest.mark.parametrize("model", ["engine", "spacing"])
@pytest.mark.parametrize("option", JUDGES)
def test_every_draw_fits(request, model, option):
    engine, (value, fits), texts = request.getfixturevalue(model), JUDGES[option], set()
    for seed in range(20):
        speak = engine.conversation().send if seed % 2 else engine.session().generate
        reply = speak("Who?", seed=seed, **{option: value}, **RANDOM)
        assert (reply.finish_reason, bool(fits(reply.text))) == ("stop", True), reply.text
        assert all(token >= len(SPECIAL) and engine.detokenize([token] * 2) for token in reply.token_ids)
        texts.add(reply.text)
    assert len(texts) > 10


@pytest.mark.parametrize(
    "options",
    [{"negative_prompt": "No."}, {"repetition_penalty": 3, "presence_penalty": 2}, {"top_k": 5, "top_p": 0.5}],
    ids=str,
)
def test_other_options_keep_to_the_grammar(engine, options):
    for seed in range(5):
        reply = engine.conversation().send("Who?", json_schema=SCHEMA, seed=seed, **RANDOM, **options)
        jsonschema.validate(json.loads(reply.text), SCHEMA)


def test_each_candidate_has_its_own_state(engine):
    for speaker in (engine.conversation(), engine.session()):
        texts = {reply.text for reply in speaker.candidates("Who?", 4, regex=REGEX, seed=0, **RANDOM)}
        assert [bool(re.fullmatch(REGEX, text)) for text in texts] == [True] * 4


def test_d3_one_schema_on_two_turns_with_the_end_token_on_top(engine):
    chat = engine.conversation()
    for question in ("Who?", "And?"):
        reply = chat.send(question, json_schema=json.dumps(SCHEMA), logit_bias={END: 100})
        jsonschema.validate(json.loads(reply.text), SCHEMA)


def test_an_end_token_is_taken_only_where_the_text_is_complete(engine):
    def text(**options):
        reply = engine.session().generate("Who?", regex="a(xq){2,6}", **options)
        assert reply.finish_reason == "stop"
        return reply.text

    assert text(logit_bias={END: 100}) == text(logit_bias={EOS: 100}, stop_token_ids=[EOS]) == "axqxq"
    assert text(logit_bias={END: 100}, ignore_eos=True) == "a" + "xq" * 6
    assert text(stop="qx") == "ax"


def test_json_does_not_run_away_in_white_space(engine):
    bias = dict.fromkeys([token for space in " \n\t\r" for token in engine.tokenize(space)], 100)
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    reply = engine.session().generate("Who?", json_schema=schema, logit_bias=bias, max_tokens=200)
    jsonschema.validate(json.loads(reply.text), schema)


@pytest.mark.parametrize("anything", [{}, True, "{}"])
def test_an_empty_schema_is_any_json(engine, anything):
    bias = {engine.tokenize('"')[0]: 100}
    assert engine.session().generate("Who?", json_schema=anything, logit_bias=bias).text == '""'


def test_a_grammar_of_the_empty_text_ends_at_once(engine):
    reply = engine.session().generate("Who?", regex="", ignore_eos=True)
    assert (reply.token_ids, reply.finish_reason) == ([], "stop")


def test_a_calls_grammar_replaces_the_engines(bundle):
    with edge.Engine(bundle, threads=1, json_schema={"const": True}) as engine:
        chat = engine.conversation()
        texts = [chat.send("a").text, chat.send("b", regex="^no$").text, chat.send("c").text]
        assert texts == ["true", "no", "true"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": "{"}, "not JSON"),
        ({"json_schema": [1]}, "must be a JSON object"),
        ({"json_schema": {"type": "text"}}, "text"),
        ({"json_schema": {"type": "array", "contains": {}, "x-guidance": {"lenient": True}}}, "contains"),
        ({"json_schema": {"type": "string", "pattern": "(?<=a)b"}}, "look-behind"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "no value fits"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": "\ud800"}, "Unicode"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "start: start"}, "correct"),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "Use anyOf"),
        ({"grammar": ""}, "grammar cannot"),
        ({"grammar": "start: <|unheard|>"}, "unheard"),
        ({"regex": "a", "json_schema": {}}, "cannot go together"),
        ({"tool_choice": "required"}, "no tools"),
    ],
)
def test_a_mistake_is_one_line_and_changes_nothing(engine, options, message):
    chat, session = engine.conversation(), engine.session()
    for speak in (chat.stream, session.stream):
        with pytest.raises(edge.UsageError, match=message) as caught:
            speak("Who?", **options)
        assert "\n" not in str(caught.value)
    assert (chat.messages, session.position) == ([], 0)


@pytest.mark.parametrize(
    ("name", "thought"),
    [
        ("qwen3", "<think>\nHm.\n</think>\n\n"),
        ("deepseek", "Hm.</think>\n"),
        ("gemma4", "<|channel>thought\nHm.<channel|>"),
        ("granite3.2", "Here is my thought process: Hm. Here is my response: "),
    ],
)
def test_the_grammar_holds_the_answer_and_not_the_thought(dialects, script, name, thought):
    _, engine = dialects(name)
    script(engine.tokenize(thought) + [END] * 30)
    reply = engine.conversation().send("Who?", thinking=True, regex="<think>!\n")
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm.", "<think>!\n", "stop")


def test_a_budget_closes_the_thought_and_the_answer_fits(dialects):
    _, engine = dialects("deepseek")
    for seed in range(10):
        options = {"thinking_budget": 6, "logit_bias": {END: 100}, "seed": seed, **RANDOM}
        reply = engine.conversation().send("Who?", regex=REGEX, **options)
        assert reply.reasoning
        assert re.fullmatch(REGEX, reply.text)


def test_markers_within_an_answer_stay_text(dialects, script):
    _, engine = dialects("qwen3")
    script(turns(engine, answer := '"<tool_call>{}</tool_call></think>"'))
    reply = engine.conversation(tools=[WEATHER]).send("Who?", json_schema={"type": "string"})
    assert (reply.text, reply.tool_calls) == (answer, [])


def test_a_sentencepiece_model_is_held_too():
    model, settings = io.BytesIO(), {"vocab_size": 300, "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()), model_writer=model, hard_vocab_limit=False, **settings
    )
    tokenizer = SentencePieceTokenizer(model.getvalue())
    plan, end = GrammarPlan(Vocabulary(tokenizer, 320), lark_of("regex", REGEX)), tokenizer.id_of("</s>")
    for random in map(np.random.default_rng, range(20)):
        rules, ids = GrammarConstraint(None, plan, [end]), tokenizer.encode("a")
        while ids[-1] != end:
            rules.restrict(scores := random.standard_normal(320, np.float32))
            ids.append(int(scores.argmax()))
            rules.accept(ids[-1])
        assert re.fullmatch(REGEX, tokenizer.decode(ids)[1:])


def test_a_reply_with_no_grammar_does_not_load_llguidance(bundle):
    code = "import sys, edge; edge.Engine(sys.argv[1]).conversation().send('a', max_tokens=2); print(*sys.modules)"
    assert "llguidance" not in subprocess.check_output([sys.executable, "-c", code, bundle], text=True)


@pytest.mark.parametrize(("option", "encoding"), [("json_schema", "utf-16"), ("grammar", "utf-8-sig")])
def test_the_command_reads_files_as_editors_save_them(bundle, tmp_path, option, encoding):
    value, fits = JUDGES[option]
    text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
    (path := tmp_path / "rules").write_text(text, encoding=encoding, newline="\r\n")
    reply = edge_json("run", bundle, "--prompt", "Who?", f"--{option.replace('_', '-')}", path)
    assert fits(reply["text"])
    assert 0 < reply["stats"]["constraint_s"] < reply["stats"]["sampling_s"]


def test_the_command_shows_the_cost_and_names_a_missing_file(bundle, tmp_path):
    output, errors = edge_command("run", bundle, "--prompt", "Who?", "--regex", "yes|no", "--stats")
    assert output in ("yes\n", "no\n")
    assert "for the constraint" in errors
    _, errors = edge_command("run", bundle, "--prompt", "Who?", "--json-schema", tmp_path / "absent", status=2)
    assert (errors.count("\n"), "absent" in errors) == (1, True)
