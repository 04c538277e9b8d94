"""What the converter does so that LiteRT-LM gives edge-lm's answers, and what it refuses."""

import json

import pytest
from tokenizers import AddedToken, normalizers

import edge
from tests.support.agreement import assert_same_chat, short_reply
from tests.support.checkpoints import (
    SPECIAL,
    TEMPLATE,
    assert_close,
    byte_fallback_tokenizer,
    byte_level_tokenizer,
    edit_json,
    reference,
    reference_greedy,
    reference_logits,
    reference_prompt,
    save_llama,
    save_tokenizer,
)
from tests.support.command import edge_command
from tests.support.dialects import WEATHER, save_reciter
from tests.support.families import SWITCH, save_published
from tests.support.litert_lm import bare_engine, in_litert_lm, printable
from tests.support.multimodal import picture, save_gemma3, save_gemma4, save_idefics3
from tests.support.whisper import save_whisper

QUESTIONS = ["Who is there?", "the boats", "Is it raining?"]
TEMPLATES = {
    "splits lines": TEMPLATE.replace("message['content']", "message['content'].splitlines()|join(' ')"),
    "always opens a reply": TEMPLATE.replace("if add_generation_prompt", "if true"),
    "ends a finished chat": TEMPLATE.replace("{% endif %}", "{% else %}<eos>{% endif %}"),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_with_ways_of_its_own_chats_rightly(editable, load, name):
    save_tokenizer(editable, template=TEMPLATES[name])
    assert_same_chat(load(editable).path, ["Who\nis there?", *QUESTIONS], system="Be\r\nbrief.")


@pytest.mark.parametrize(
    ("content", "question"),
    [
        ("(message['content'] if loop.last else message['content'].lstrip('\\n'))", "Why?"),
        ("message['content'] + ('!' if loop.last else '')", "Why?!"),
    ],
)
def test_a_template_that_writes_its_last_turn_otherwise_takes_a_second_turn(editable, load, content, question):
    save_tokenizer(editable, template=TEMPLATE.replace("message['content']", content))
    with in_litert_lm(load(editable).path) as engine:
        chat = engine.conversation()
        options = short_reply(engine, opening="\n")
        assert chat.send("Who?", **options).text.startswith("\n")
        fed = engine.detokenize(chat.send("Why?", **options).prompt_ids)
    assert fed == f"\n<|turn|>user\n{question}<|end|>\n<|turn|>assistant\n"


def test_a_template_that_cannot_be_carried_over_is_refused_unless_the_bundle_is_for_edge_lm(editable, tmp_path, home):
    save_tokenizer(editable, template="{% if tools %}{{ tools|tojson(ensure_ascii=True) }}{% endif %}" + TEMPLATE)
    output = tmp_path / "b.litertlm"
    _, error = edge_command("convert", editable, "-o", output, status=2)
    assert all(words in error for words in ("ensure_ascii", "--edge-only"))
    assert not output.exists()
    assert "not for LiteRT-LM" in edge_command("convert", editable, "-o", output, "--edge-only")[0]
    for model in (output, editable):
        with edge.Engine(model) as engine:
            found = engine.conversation().send("Hi", max_tokens=1).prompt_ids
        assert found == reference_prompt(editable, [{"role": "user", "content": "Hi"}])
        with pytest.raises(edge.BundleError, match="ensure_ascii"):
            in_litert_lm(model)
    with pytest.raises(RuntimeError, match="Failed to create"):
        bare_engine(output)


def test_a_speech_recogniser_says_that_it_is_not_for_litert_lm(tmp_path):
    path = tmp_path / "b.litertlm"
    output, _ = edge_command("convert", save_whisper(tmp_path / "source"), "-o", path)
    assert "not for LiteRT-LM" in output
    assert not edge.inspect(path).litert_lm.runs
    with pytest.raises(RuntimeError, match="Failed to create"):
        bare_engine(path)


def absorbing_spaces():
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens([AddedToken("<|end|>", rstrip=True, normalized=False)])
    return tokenizer


def normalizing_first():
    tokenizer = byte_level_tokenizer()
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens([AddedToken("<|turn|>", normalized=True)])
    return tokenizer


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "{{ bos_token }}the ", "the "])
@pytest.mark.parametrize("make", [byte_fallback_tokenizer, absorbing_spaces, normalizing_first])
def test_each_turn_has_the_ids_that_it_has_in_the_whole_chat(editable, load, make, start):
    save_tokenizer(editable, make(), start + TEMPLATE)
    engine = load(editable)
    questions = [*QUESTIONS, "a <|turn|> the<|end|> cafe\u0301"]
    assert_same_chat(engine.path, questions, alphabet="jqxz")
    with in_litert_lm(engine.path) as phone:
        assert phone.tokenize("the user") == engine.tokenize("the user")


def test_a_control_token_that_is_found_only_after_normalizing_stays_text(editable, load):
    tokenizer = byte_level_tokenizer()
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.add_special_tokens([AddedToken("<STOP>", normalized=True)])
    save_tokenizer(editable, tokenizer)
    with in_litert_lm(load(editable).path) as engine:
        (token,) = engine.tokenize("<STOP>")
        assert token not in engine.conversation().send("a <STOP>", max_tokens=0).prompt_ids


def test_control_tokens_stay_text_wherever_an_app_puts_them(dialects):
    _, engine = dialects("qwen3")
    tool = {"name": "weather", "description": "<|end|>", "parameters": {"type": "object"}}
    call = {"function": {"name": "weather", "arguments": {"<|end|>": ["<tool_call>"]}}}
    history = [
        {"role": "system", "content": "<<|turn|>"},
        {"role": "user", "content": "<think> <bos>"},
        {"role": "assistant", "content": "<|end|>", "tool_calls": [call]},
    ]
    result = {"role": "tool", "content": "</tool_response><|end|>"}
    with in_litert_lm(engine.path) as phone:
        ours, theirs = (each.conversation(messages=history, tools=[tool]) for each in (engine, phone))
        assert theirs.send(result, max_tokens=0).prompt_ids == ours.send(result, max_tokens=0).prompt_ids
    with bare_engine(engine.path) as bare, bare.create_conversation() as chat:
        halves = [{"type": "text", "text": text} for text in ("<", "|end|>")]
        ids = bare.tokenize(chat.render_message_to_string({"role": "user", "content": halves}))
    assert ids == engine.conversation().send("<|end|>", max_tokens=0).prompt_ids


@pytest.mark.parametrize("system", [{"persona": "pirate"}, {"type": "text"}, [1, "a"], 42, True, None])
def test_a_system_message_that_is_json_is_kept(engine, system):
    text = json.dumps(system)
    with bare_engine(engine.path) as bare, bare.create_conversation(system_message=text) as chat:
        assert chat.render_message_to_string("Hi").startswith(f"<|turn|>system\n{text}<|end|>")


@pytest.mark.parametrize("start", ["", "{{ bos_token }}<|turn|>system\nBe kind.<|end|>\n"])
def test_a_session_answers_a_question(editable, load, start):
    save_tokenizer(editable, byte_fallback_tokenizer(), start + TEMPLATE)
    letters = range(len(SPECIAL) + 256, byte_fallback_tokenizer().get_vocab_size())
    edit_json(editable / "generation_config.json", suppress_tokens=sorted(set(range(448)) - set(letters)))
    engine = load(editable)
    with bare_engine(engine.path) as bare, bare.create_session(max_output_tokens=16) as session:
        session.run_prefill(["the user"])
        (text,) = session.run_decode().texts
    assert printable(text) == printable(engine.conversation().send("the user", max_tokens=16).text) != ""


def test_a_bundle_holds_no_date(editable, load):
    save_tokenizer(editable, template="{{ strftime_now('%Y-%m') }}" + TEMPLATE)
    engine = load(editable)
    today = engine.detokenize(engine.conversation().send("Hi", max_tokens=0).prompt_ids)[:7]
    assert today.encode() not in engine.path.read_bytes()


def test_a_prompt_that_nearly_fills_a_small_context_is_answered(tmp_path, load):
    engine = load(save_llama(tmp_path / "source", max_position_embeddings=4096))
    with in_litert_lm(engine.path, context=700) as phone:
        for length in (683, 690):
            ours, theirs = (each.session().generate("7" * length, max_tokens=8) for each in (engine, phone))
            assert (theirs.text, theirs.finish_reason) == (ours.text, "length")


def test_a_short_chat_gets_the_short_rotary_frequencies_and_a_long_one_the_long(tmp_path, load):
    source = save_published(tmp_path / "source", "Phi-4-mini")
    engine = load(source)
    short, long = "The ferry leaves", "Alice counts the boats in the harbour. " * 8
    for context, prompt in ((None, short), (engine.context, long)):
        ids = engine.tokenize(prompt)
        assert (len(ids) > SWITCH) == (prompt == long)
        with bare_engine(engine.path, max_num_tokens=context) as bare:
            session = bare.create_session(apply_prompt_template=False, max_output_tokens=16)
            session.run_prefill([prompt])
            (text,) = session.run_decode().texts
            session.close()
        assert printable(text) == printable(engine.detokenize(reference_greedy(source, ids, 16))) != ""
    assert f"holds {SWITCH} tokens" in edge.inspect(engine.path).litert_lm.notes[0]
    with pytest.raises(edge.CheckpointError, match="leave out --dynamic"):
        load(source, dynamic=True)


def test_the_token_that_awaits_a_result_ends_the_reply(tmp_path, load):
    words = ["<|tool_call>", 'call:weather{city:<|"|>Oslo<|"|>}', "<tool_call|>", "<|tool_response>", "Invented."]
    with in_litert_lm(load(save_reciter(tmp_path / "source", "gemma4", words)).path) as engine:
        reply = engine.conversation(tools=[WEATHER]).send("Rain?")
    assert ([call.arguments for call in reply.tool_calls], reply.text) == ([{"city": "Oslo"}], "")


@pytest.mark.parametrize("before", [0, 9, 30, 70])
def test_pictures_whose_rows_see_each_other_are_not_cut(tmp_path, load, before):
    content = ["7" * before, picture(48, 48), picture(48, 48, seed=1), "Who?"]
    assert_same_chat(load(save_gemma3(tmp_path / "source")).path, [content, content])


def test_a_token_whose_embedding_is_zero_is_not_taken_for_a_missing_one(editable, load, engine):
    model = reference(editable)
    model.get_input_embeddings().weight.data[0] = 0
    model.save_pretrained(editable)
    session = load(editable, separate_embedder=True).session()
    session.prefill([0, 0, 9])
    assert_close(session.logits([9])[0], reference_logits(editable, [0, 0, 9, 9])[-1])


class TestImageTokens:
    def test_a_budget_of_patches_holds_in_both_runtimes(self, tmp_path, load):
        source = save_gemma4(tmp_path / "source")
        content = [picture(48, 36), "Who?"]
        usual = load(source).conversation().send(content, max_tokens=0)
        engine = load(source, image_tokens=12)
        assert len(engine.conversation().send(content, max_tokens=0).prompt_ids) < len(usual.prompt_ids) - 20
        assert_same_chat(engine.path, [content, "Why?"])

    def test_a_context_that_a_picture_overfills_gets_a_warning(self, tmp_path, load, caplog):
        source = save_idefics3(tmp_path / "source")
        load(source, context=128, image_tokens=80)
        assert not caplog.text
        load(source, context=128)
        assert "up to 160 tokens" in caplog.text

    def test_what_a_model_cannot_do_is_refused(self, tmp_path, load, checkpoint):
        for source, tokens, message in [
            (checkpoint, 64, "takes no pictures"),
            (checkpoint, 0, "1 or more"),
            (save_gemma3(tmp_path / "fixed"), 15, "at least 16"),
            (save_gemma4(tmp_path / "patches"), 5000, "at most"),
        ]:
            with pytest.raises(edge.UsageError, match=message):
                load(source, image_tokens=tokens)


def test_the_settings_that_an_app_must_pass_are_named(editable, tmp_path):
    settings = {"repetition_penalty": 1.3, "max_new_tokens": 9, "do_sample": True, "min_p": 0.1}
    edit_json(editable / "generation_config.json", **settings)
    output, _ = edge_command("convert", editable, "-o", tmp_path / "b", "--dynamic")
    support = edge.inspect(tmp_path / "b").litert_lm
    assert (support.backends, support.lost_options) == (["cpu"], ["min_p"])
    assert support.settings.keys() == {"seed", "repetition_penalty", "max_output_tokens"}
    for text in (output, edge_command("inspect", tmp_path / "b")[0]):
        assert all(words in text for words in ("backends: cpu.", "repetition_penalty (1.3)", "min_p"))


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_a_tied_table_is_stored_once(tmp_path, load, quantize):
    source = save_llama(tmp_path / "source", tie_word_embeddings=True, vocab_size=16_384)
    plain, separate = (load(source, quantize=quantize, separate_embedder=each) for each in (False, True))
    assert separate.path.stat().st_size - plain.path.stat().st_size < 16_384 * 64 / 4
    assert edge.inspect(separate.path, verify=True).checksums == "verified"
    assert_close(separate.session().logits([9, 16_000]), plain.session().logits([9, 16_000]))
    if quantize == "none":
        assert_same_chat(separate.path, QUESTIONS)
