"""`convert(system=...)`: a system message that holds in both runtimes unless a chat has its own."""

import pytest

import converters
import edge
from tests.support.agreement import assert_same_chat
from tests.support.checkpoints import reference_prompt, save_tokenizer
from tests.support.dialects import DIALECTS, WEATHER, dialect_tokenizer
from tests.support.litert_lm import bare_engine, in_litert_lm
from tests.support.multimodal import picture, save_smolvlm

SYSTEM = "Réponds 'bref'.\n{{ 1 + 1 }} {% raw %} x.strip() \\ 🙂"
QUESTION = {"role": "user", "content": "Où?"}


def convert(source, folder, system=SYSTEM, **options):
    return converters.convert(source, folder / "system.litertlm", quantize="none", system=system, **options)


def test_a_chat_gets_it_unless_it_has_its_own(checkpoint, tmp_path):
    path = convert(checkpoint, tmp_path)
    assert edge.inspect(path).system == SYSTEM
    for engine in (edge.Engine(path), in_litert_lm(path)):
        with engine:
            for own in (None, "Be long."):
                chat = engine.conversation(system=own)
                expected = reference_prompt(checkpoint, [{"role": "system", "content": own or SYSTEM}, QUESTION])
                assert chat.send("Où?", max_tokens=1).prompt_ids == expected
                assert len(chat.messages) == (3 if own else 2)
    assert edge.check(path, checkpoint).failures == []


@pytest.mark.parametrize("name", ["qwen3", "smollm3", "llama3", "granite3.3", "mistral"])
def test_both_runtimes_agree_over_several_turns_and_its_control_tokens_stay_text(editable, tmp_path, name):
    save_tokenizer(editable, dialect_tokenizer(name), DIALECTS[name].template)
    system = "Say <|end|> née."
    path = convert(editable, tmp_path, system, context=512)
    with edge.Engine(path) as desktop, in_litert_lm(path) as phone:
        for tools in (None, [WEATHER]) if name == "qwen3" else (None,):
            expected = desktop.conversation(system=system, tools=tools).send("Où?", max_tokens=1).prompt_ids
            for engine in (desktop, phone):
                assert engine.conversation(tools=tools).send("Où?", max_tokens=1).prompt_ids == expected
    if name in ("llama3", "granite3.3"):  # the others move or rewrite earlier turns, which LiteRT-LM cannot follow
        assert_same_chat(path, ["Où?", "And then?", "Why?"])


def test_it_stands_before_a_picture(tmp_path):
    path = convert(save_smolvlm(tmp_path / "source"), tmp_path, "Be brief.")
    assert_same_chat(path, [[picture(), "What is it?"], "And then?"], opening=" ")


def test_a_session_of_litert_lm_gets_it_too(checkpoint, tmp_path):
    system = "Say <|end|> née."
    path = convert(checkpoint, tmp_path, system)
    with bare_engine(path) as phone:
        with phone.create_conversation(max_output_tokens=6) as chat:
            expected = chat.send_message("the town")["content"][0]["text"]
        with phone.create_session(max_output_tokens=6) as session:
            session.run_prefill(["the town"])
            assert session.run_decode().texts[0] == expected


@pytest.mark.parametrize(
    ("template", "system", "message"),
    [
        (None, "Be brief.", "does not chat"),
        (
            "{% for m in messages if m.role != 'system' %}{{ m.content }}<|end|>{% endfor %}",
            "Be brief.",
            "no place for",
        ),
        (..., " ", "not empty"),
        (..., "caf\udce9", "not valid Unicode"),
        (..., "qz " * 400, "shorten it"),
    ],
)
def test_one_that_could_not_hold_is_refused(editable, tmp_path, template, system, message):
    if template is not ...:
        (editable / "chat_template.jinja").unlink()
        save_tokenizer(editable, template=template)
    with pytest.raises(edge.UsageError, match=message):
        convert(editable, tmp_path, system)
    assert not (tmp_path / "system.litertlm").exists()
