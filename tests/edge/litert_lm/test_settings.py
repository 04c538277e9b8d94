"""What LiteRT-LM lacks is refused, and never ignored."""

import dataclasses

import pytest

import edge
from edge.decoding.options import Options
from tests.support.checkpoints import END, edit_json
from tests.support.dialects import weather
from tests.support.litert_lm import in_litert_lm
from tests.support.multimodal import clip, picture

TAKEN = {
    "max_context",
    *("max_tokens", "temperature", "top_k", "top_p", "seed", "echo", "suppress_tokens", "no_repeat_ngram_size"),
    *("presence_penalty", "frequency_penalty", "json_schema", "regex", "thinking", "thinking_budget"),
    "chat_template_kwargs",
}
REFUSED = {
    "max_length": 9,
    "min_tokens": 1,
    "min_p": 0.1,
    "repetition_penalty": 0.5,
    "logit_bias": {9: 1.0},
    "begin_suppress_tokens": [9],
    "logprobs": True,
    "top_logprobs": 1,
    "stop": "a",
    "stop_token_ids": [9],
    "ignore_eos": True,
    "skip_special_tokens": True,
    "parse_special_tokens": True,
    "negative_prompt": "a",
    "guidance_scale": 2,
    "grammar": 'start: "a"',
    "tool_choice": "none",
    "strict_tools": True,
    "speculate": "ngram",
    "draft_tokens": 2,
    "draft_tree": [[0]],
    "posterior_threshold": 0.5,
}


def test_every_option_is_either_taken_or_refused(phone):
    assert TAKEN | REFUSED.keys() == {field.name for field in dataclasses.fields(Options)}
    chat = phone.conversation()
    for name, value in REFUSED.items():
        with pytest.raises(edge.UsageError, match=f"no counterpart of .*{name}"):
            chat.send("Hi", **{name: value})
    assert chat.messages == []
    with pytest.raises(edge.UsageError, match="regex outside a chat"):
        phone.session().generate("Hi", regex="a")


@pytest.mark.parametrize(
    "setting",
    [{"backend": "tflite"}, {"prefill_chunk_size": 8}, {"cache_increment": 8}, {"prefix_cache_mb": 9}, {"min_p": 0.1}],
    ids=str,
)
def test_a_setting_of_the_engine(bundle, setting):
    with pytest.raises(edge.UsageError, match="no counterpart"):
        in_litert_lm(bundle, **setting)


def test_the_decoder_is_kept_off_the_gpu_where_its_replies_would_be_wrong(bundle):
    with pytest.raises(edge.UsageError, match=r"data race.*runtime edge"):
        in_litert_lm(bundle, backend="gpu")


def test_what_only_edge_lms_runtime_does(phone, tmp_path):
    for attempt in [
        lambda: phone.conversation(drop_oldest=True),
        lambda: phone.conversation(cache_salt="a"),
        lambda: phone.conversation().candidates("Hi", 2),
        lambda: phone.conversation().score("Hi", "Ho"),
        lambda: phone.conversation().save(tmp_path / "chat"),
        lambda: phone.conversation().send([9, "Hi"]),
        lambda: phone.session().logits("Hi"),
        lambda: phone.session().generate([9]),
        lambda: phone.transcribe(clip()),
    ]:
        with pytest.raises(edge.UsageError, match="no counterpart"):
            attempt()


def test_what_the_model_cannot_take(phone, dialects):
    with pytest.raises(edge.UsageError, match="takes no pictures"):
        phone.conversation().send([picture(), "Hi"])
    with pytest.raises(edge.UsageError, match="not valid Unicode"):
        phone.conversation().send("\ud800")
    with in_litert_lm(dialects("llama3")[1].path) as engine, pytest.raises(edge.UsageError, match="cannot read"):
        engine.conversation(tools=[weather]).send("Rain?")


def test_an_option_of_the_models_own_that_no_app_can_apply_is_named(editable, load, caplog):
    edit_json(editable / "generation_config.json", min_new_tokens=3)
    with in_litert_lm(load(editable).path) as engine:
        assert engine.conversation().send("Hi", max_tokens=1).finish_reason == "length"
    assert "min_tokens has no counterpart" in caplog.text


def test_a_session_refuses_the_penalty_that_only_a_chat_can_pass(editable, load):
    edit_json(editable / "generation_config.json", repetition_penalty=1.8)
    with in_litert_lm(load(editable).path) as engine:
        engine.warm_up()
        with pytest.raises(edge.UsageError, match="repetition_penalty outside a chat"):
            engine.session().generate("Hi")
        assert engine.session().generate("Hi", repetition_penalty=1, max_tokens=1).finish_reason == "length"


@pytest.mark.parametrize("options", [{"max_tokens": 2**31}, {"max_tokens": 2**32 + 2}, {"suppress_tokens": [448]}])
def test_a_number_past_litert_lms_range_changes_nothing(phone, options):
    plain, found = (phone.conversation().send("Hi", regex="[0-9]{8}", **each).text for each in ({}, options))
    assert found == plain


def test_a_nul_is_refused(phone):
    for attempt in (phone.tokenize, phone.conversation().send, phone.session().generate):
        with pytest.raises(edge.UsageError, match="NUL"):
            attempt("a\0b")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "format": "file-path"}, "file-path"),
        ({"properties": {f"key{index}": {} for index in range(500)}}, "more than 480 optional properties"),
    ],
    ids=["keyword", "format", "size"],
)
def test_a_schema_that_only_edge_lms_runtime_enforces_is_refused_before_the_reply(phone, schema, cause):
    chat = phone.conversation()
    with pytest.raises(edge.UsageError, match=f"no counterpart of .*{cause}"):
        chat.stream("Hi", json_schema=schema)
    assert chat.messages == []


@pytest.mark.parametrize(
    ("grammar", "characters"),
    [
        ({"regex": r"\S"}, "\n"),
        ({"json_schema": {"type": "string", "minLength": 1, "maxLength": 1}}, '"\n'),
        ({"regex": "7 7"}, "7 "),
    ],
    ids=["line break", "line break in JSON", "space"],
)
def test_a_reply_that_breaks_its_grammar_is_an_error(phone, grammar, characters):
    allowed = {END, *(phone.tokenize(character)[0] for character in characters)}
    chat = phone.conversation()
    with pytest.raises(edge.BackendError, match="could not keep to the"):
        chat.send("Hi", suppress_tokens=set(range(phone.vocabulary_size)) - allowed, **grammar)
    assert chat.send("Hi", regex="[0-9]{3}").text.isdigit()


@pytest.mark.parametrize("grammar", [{"regex": "caf[éè]"}, {"json_schema": {"enum": ["はい", "いいえ"]}}])
def test_a_crash_within_a_letter_names_its_cause_and_the_chat_goes_on(phone, grammar):
    chat = phone.conversation()
    with pytest.raises(edge.BackendError, match="letters which begin with one byte"):
        chat.send("Hi", **grammar)
    assert chat.send("Hi", regex="[0-9]{3}").text.isdigit()


def test_max_context_ends_each_turn_where_it_does_in_edge_lm(phone, engine):
    theirs, ours = phone.conversation(), engine.conversation()
    for chat in (theirs, ours):
        reply = chat.send("Où est le café?", max_context=40)
        assert (reply.finish_reason, chat.position) == ("context", 40)
        with pytest.raises(edge.ContextError, match="raise max_context"):
            chat.send("And then?", max_context=40)
    assert phone.session().generate("the town", max_context=9, max_tokens=50).finish_reason == "context"


def test_only_options_change_on_a_live_engine(bundle):
    with in_litert_lm(bundle) as live:
        chat = live.conversation()
        live.update(max_tokens=2)
        for refused in ({"threads": 2}, {"min_p": 0.5}):
            with pytest.raises(edge.UsageError, match="no counterpart"):
                live.update(max_tokens=9, **refused)
        assert chat.send("Who is there?").stats.decode_tokens == 1
