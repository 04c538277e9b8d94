"""The fields of other servers have their effect here, or are refused."""

import openai
import pytest

from tests.edge.server.conftest import user
from tests.support.checkpoints import END, save_llama
from tests.support.dialects import turns
from tests.support.server_requests import ASK, DRAWN, wav
from tests.support.whisper import DE, says
from tests.support.whisper import END as CLIP_END

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client calls completions so

SCHEMA = {"enum": ["north", "south"]}


@pytest.fixture
def qwen(serve, dialects):
    return serve(dialects("qwen3")[1])


def switches(on):
    return [
        {"chat_template_kwargs": {"enable_thinking": on}},
        {"chat_template_kwargs": {"thinking": on}},
        {"enable_thinking": on},
        {"enable_thinking": on, "thinking_budget": 4096},
        {"enable_thinking": on, "reasoning_effort": "medium"},
        {"think": on},
        {"think": "low" if on else "none"},
        {"thinking": on},
        {"thinking": {"type": "enabled" if on else "disabled"}},
        {"reasoning": {"enabled": on}},
        {"reasoning": {"effort": "high" if on else "none", "summary": "auto"}},
        {"reasoning_budget": 50 if on else 0},
        {"think": on, "enable_thinking": on, "chat_template_kwargs": {"enable_thinking": on}},
    ]


@pytest.mark.parametrize("on", [False, True])
def test_each_spelling_of_the_switch_overrides_the_servers_default(qwen, monkeypatch, on):
    monkeypatch.setattr(
        qwen.engine._defaults, "options", qwen.engine._defaults.options.overridden({"thinking": not on})
    )
    wanted = qwen.engine.conversation().send(ASK, thinking=on, max_tokens=1).prompt_ids
    assert qwen.chat(max_tokens=1).usage.prompt_tokens != len(wanted)
    for fields in switches(on):
        assert qwen.chat(max_tokens=1, extra_body=fields).usage.prompt_tokens == len(wanted), fields


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking": {"type": "enabled", "budget_tokens": 5}},
        {"reasoning": {"max_tokens": 5}},
        {"thinking_token_budget": 5},
        {"thinking_budget_tokens": 5},
        {"reasoning_budget": 5, "reasoning_effort": "high"},
    ],
    ids=str,
)
def test_each_spelling_of_a_budget_cuts_the_thought(qwen, script, fields):
    script(turns(qwen.engine, "<think>" + "x" * 30))
    assert qwen.chat(extra_body=fields).choices[0].message.reasoning_content == "x" * 5


@pytest.mark.parametrize("fields", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}], ids=str)
def test_a_thought_can_be_left_out_of_the_answer(qwen, script, way, fields):
    script(turns(qwen.engine, "<think>\nthe ferry\n</think>\n\nAlice"))
    message = way(qwen, extra_body=fields).choices[0].message
    assert (message.content, getattr(message, "reasoning_content", None)) == ("Alice", None)


@pytest.mark.parametrize(
    ("fields", "option"),
    [
        ({"repeat_penalty": 5}, {"repetition_penalty": 5}),
        ({"options": {"repeat_penalty": 5, "num_ctx": 2048}}, {"repetition_penalty": 5}),
        ({"options": {"top_k": 2}}, {"top_k": 2}),
        ({"format": "json"}, {"json_schema": {"type": "object"}}),
        ({"format": SCHEMA}, {"json_schema": SCHEMA}),
        ({"guided_json": SCHEMA}, {"json_schema": SCHEMA}),
        ({"structured_outputs": {"json": SCHEMA, "regex": None}}, {"json_schema": SCHEMA}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, {"json_schema": SCHEMA}),
        ({"guided_regex": "[ab]{3}"}, {"regex": "[ab]{3}"}),
        ({"guided_choice": ['a."b"', "Zürich (ZH)"]}, {"regex": r'a\."b"|Zürich \(ZH\)'}),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, {"regex": "yes|no"}),
    ],
    ids=str,
)
def test_a_respelled_field_has_the_effect_of_our_option(server, engine, fields, option):
    expected = engine.conversation().send(ASK, **DRAWN | option).text
    assert expected != engine.conversation().send(ASK, **DRAWN).text
    assert server.chat(extra_body=DRAWN | fields).choices[0].message.content == expected
    continued = engine.session().generate(ASK, **DRAWN | option).text
    assert server.complete(ASK, extra_body=DRAWN | fields).choices[0].text == continued


def test_the_token_limits_of_other_servers(server, engine):
    def usage(prompt, **fields):
        return server.complete(prompt, logit_bias={END: -100}, extra_body=fields).usage

    assert usage(ASK, n_predict=3).completion_tokens == usage(ASK, options={"num_predict": 3}).completion_tokens == 3
    assert usage([7] * (engine.context - 30), n_predict=-1).completion_tokens == 30


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_a_limit_of_minus_one_is_none(server, engine, name):
    assert server.chat("x" * 480, logit_bias={END: -100}, **{name: -1}).usage.total_tokens == engine.context


def test_other_spellings_of_stops_and_biases(server, engine, script):
    script(turns(engine, "Alice is far"))
    assert server.chat(extra_body={"stop_sequences": ["", " is"]}).choices[0].message.content == "Alice"
    script([70, 70])
    assert server.chat(max_tokens=1, extra_body={"logit_bias": [[70, False], [71, 9]]}).choices[0].message.content == (
        engine.detokenize([71])
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_format": "auto"},
        {"repetition_penalty_range": 1024, "stream_reasoning": True, "presence_penalty_range": 0},
        {"top_k": -1, "stop": "", "grammar": "", "response_format": {}, "function_call": "none"},
        {"reasoning_effort": "high"},
        {"reasoning_effort": "default"},
        {"chat_template_kwargs": {"enable_thinking": True}},
        {"thinking": {"type": "enabled", "budget_tokens": 1024}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_apps_send_to_any_model_is_answered_by_one_that_does_not_think(server, fields):
    assert server.chat(extra_body=DRAWN | fields).choices == server.chat(**DRAWN).choices


@pytest.mark.parametrize("name", ["max_token", "temperatrue", "repetition_penality", "frequence_penalty"])
def test_a_slip_of_the_fingers_is_still_refused(server, name):
    with pytest.raises(openai.BadRequestError, match="did you mean"):
        server.chat(extra_body={name: 1})


def test_a_seed_of_minus_one_is_a_random_one(server):
    assert len({server.chat(**DRAWN | {"seed": -1}).choices[0].message.content for _ in range(4)}) > 1


def test_neutral_values_and_fields_that_only_tune_a_sampler_that_is_off_change_nothing(server):
    neutral = {
        "mirostat": 0,
        "mirostat_tau": 5.0,
        "mirostat_eta": 0.1,
        "dry_multiplier": 0.0,
        "dry_base": 1.75,
        "xtc_probability": 0,
        "xtc_threshold": 0.1,
        "top_n_sigma": -1,
        "repeat_penalty": 1.0,
        "n_probs": 0,
        "bad_words": [],
        "use_beam_search": False,
        "add_generation_prompt": True,
        "continue_final_message": False,
        "options": {"num_ctx": 4096, "mirostat": 0},
        "keep_alive": "5m",
        "format": "",
        "reasoning_budget": -1,
        "chat_template_kwargs": {"enable_thinking": False},
        "structured_outputs": {},
    }
    assert server.chat(extra_body=DRAWN | neutral).choices == server.chat(**DRAWN).choices


@pytest.mark.parametrize(
    ("fields", "cause", "param"),
    [
        ({"think": True, "enable_thinking": False}, "think and enable_thinking contradict", "enable_thinking"),
        ({"max_tokens": 5, "n_predict": 6}, "contradict", "n_predict"),
        ({"top_k": 5, "options": {"top_k": 6}}, "contradict", "options.top_k"),
        ({"chat_template_kwargs": {"enable_thinking": "no"}}, "true or false", "chat_template_kwargs.enable_thinking"),
        ({"thinking": {"type": ["off"]}}, "one of enabled", "thinking.type"),
        ({"options": 3}, "an object", "options"),
        ({"format": "xml"}, "json or a schema", "format"),
        ({"guided_choice": []}, "list of strings", "guided_choice"),
        ({"mirostat": 2}, "not supported", "mirostat"),
        ({"typical_p": 0.9}, "not supported", "typical_p"),
        ({"options": {"mirostat": 1}}, "not supported", "options.mirostat"),
        ({"bad_words": ["ferry"]}, "logit_bias", "bad_words"),
        ({"include_stop_str_in_output": True}, "not supported", "include_stop_str_in_output"),
        ({"add_generation_prompt": False}, "can be continued", "add_generation_prompt"),
        ({"continue_final_message": True}, "can be continued", "continue_final_message"),
        ({"messages": [user(ASK) | {"images": ["AAAA"]}]}, "image_url", "messages[0].images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_done_or_contradicts_itself_is_refused(server, fields, cause, param):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        server.chat(extra_body=fields)
    assert refusal.value.param == param


@pytest.mark.parametrize("route", ["transcriptions", "translations"])
def test_an_audio_route_refuses_a_hint_or_a_temperature_unless_it_is_neutral(serve, whisper, script, route):
    create = getattr(serve(whisper).client.audio, route).create
    for name, value in {"repetition_penalty": 1.3, "beam_size": 5, "use_beam_search": True}.items():
        with pytest.raises(openai.BadRequestError, match=f"{name} is not supported"):
            create(model="any", file=wav(1), extra_body={name: value})
    script(says(DE, 0.0, " one", 1.0, CLIP_END))
    neutral = {
        "prompt": "Alice",
        "temperature": 0.7,
        "use_beam_search": False,
        "repetition_penalty": 1.0,
        "beam_size": 1,
    }
    assert create(model="any", file=wav(1), extra_body=neutral).text == "one"


def test_further_variables_reach_the_template(serve, load, tmp_path):
    template = "{{ greeting }}{% for message in messages %}{{ message.content }}{% endfor %}"
    server = serve(load(save_llama(tmp_path / "greets", text={"template": template})))
    variables = {"greeting": "Ahoy there! ", "enable_thinking": False}
    answer = server.chat(ASK, max_tokens=1, extra_body={"chat_template_kwargs": variables})
    assert answer.usage.prompt_tokens == len(server.engine.tokenize("Ahoy there! " + ASK))
