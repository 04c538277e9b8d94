"""Conversations and sessions in the runtime litert-lm behave as they do in edge-lm's own."""

import json
import threading

import PIL.Image
import pytest

import edge
from tests.support.agreement import assert_same_chat
from tests.support.checkpoints import edit_json
from tests.support.command import edge_command, edge_json
from tests.support.dialects import OSLO, save_reciter, weather
from tests.support.litert_lm import in_litert_lm, printable
from tests.support.multimodal import picture, save_gemma3

DIGITS = "[0-9]{8}"


def test_a_stream_folds_into_the_reply(engine, phone):
    stream = phone.conversation().stream("Who?", regex=DIGITS)
    pieces = list(stream)
    reply = stream.reply
    expected = engine.conversation().send("Who?", regex=DIGITS)
    assert [piece.text for piece in pieces] == list(expected.text)
    assert (reply.prompt_ids, reply.token_ids) == (expected.prompt_ids, expected.token_ids)
    assert (reply.stats.prefill_tokens, reply.stats.decode_tokens) == (len(expected.prompt_ids), 8)
    assert min(reply.stats.decode_tok_s, reply.stats.first_token_s, reply.stats.peak_memory_bytes) > 0


def cancel(chat):
    stream = chat.stream("Who?", regex="[0-9]{300}")
    next(stream)
    threading.Thread(target=chat.cancel).start()
    stream.close()
    assert stream.reply.finish_reason == "cancelled"


def abandon(chat):
    next(chat.stream("Who?", regex="[0-9]{300}"))


def cut(chat):
    assert chat.send("Who?", regex=DIGITS, max_tokens=3).finish_reason == "length"


def overfill(chat):
    with pytest.raises(edge.ContextError):
        chat.send("7" * 600)
    assert len(chat.messages) == 2


def rewind(chat):
    chat.send("Why?", regex=DIGITS)
    chat.rewind(-2)


@pytest.mark.parametrize("upset", [cancel, abandon, cut, overfill, rewind])
def test_the_chat_goes_on_from_its_history_after_what_litert_lm_cannot_take_back(engine, phone, upset):
    chat = phone.conversation()
    chat.send("Hello", regex=DIGITS)
    upset(chat)
    reply = chat.send("Is it raining?", regex=DIGITS)
    expected = engine.conversation(messages=chat.messages[:-2]).send("Is it raining?", regex=DIGITS)
    assert (reply.text, chat.position) == (expected.text, len(expected.prompt_ids) + 8)


def test_a_full_context_ends_the_reply(bundle):
    with in_litert_lm(bundle, context=48) as engine:
        chat = engine.conversation()
        assert chat.send("Who?", regex="[0-9]{99}").finish_reason == "context"
        with pytest.raises(edge.ContextError):
            chat.send("Why?")


def test_chats_that_take_turns_do_not_disturb_each_other(checkpoint, load):
    engine = load(checkpoint, separate_embedder=True)

    def replies(each):
        first = each.conversation()
        first.send("Hello", regex=DIGITS)
        chats = [first, first.fork(), each.conversation(system="Be brief.")]
        return [
            chat.send(f"Turn {turn} of {index}", regex=DIGITS).text
            for turn in (1, 2)
            for index, chat in enumerate(chats)
        ]

    with in_litert_lm(engine.path) as phone:
        assert replies(phone) == replies(engine)


def test_a_grammar_holds_for_its_own_reply_only(engine, phone):
    schema = {"enum": [12, 34]}
    ours, theirs = engine.conversation(), phone.conversation()
    assert json.loads(theirs.send("Who?", json_schema=schema).text) in (12, 34)
    ours = engine.conversation(messages=theirs.messages)
    assert printable(theirs.send("Why?", max_tokens=12).text) == printable(ours.send("Why?", max_tokens=12).text)


def test_only_a_seed_repeats_a_draw(phone):
    def draws(**options):
        return {phone.conversation().send("Who?", regex=DIGITS, temperature=3, **options).text for _ in range(3)}

    assert (len(draws()), len(draws(seed=1)), len(draws(seed=1) | draws(seed=2))) == (3, 1, 2)
    assert draws(top_k=1) == {phone.conversation().send("Who?", regex=DIGITS).text}


@pytest.mark.parametrize("options", [{"presence_penalty": 50}, {"frequency_penalty": 50}, {"no_repeat_ngram_size": 1}])
def test_a_penalty_takes_effect(phone, options):
    plain, penalised = (phone.conversation().send("Who?", regex=DIGITS, **each).text for each in ({}, options))
    assert len(set(plain)) < len(set(penalised)) == 8


def test_the_models_own_repetition_penalty_is_passed(editable, load, phone):
    edit_json(editable / "generation_config.json", repetition_penalty=1.9)
    with in_litert_lm(load(editable).path) as penalised:
        found = penalised.conversation().send("Who?", regex=DIGITS).text
    plain, expected = (
        phone.conversation().send("Who?", regex=DIGITS, repetition_penalty=each).text for each in (1, 1.9)
    )
    assert found == expected != plain


def test_a_function_is_run_after_a_thought(tmp_path, load):
    words = ["<think>", " Ask. ", "</think>", "<tool_call>", json.dumps(OSLO), "</tool_call>"]
    engine = load(save_reciter(tmp_path / "source", "qwen3", words))
    with in_litert_lm(engine.path) as phone:
        chats = [each.conversation(tools=[weather], max_tool_rounds=1) for each in (engine, phone)]
        ours, theirs = (chat.send("Rain?", thinking=True, strict_tools=False) for chat in chats)
    assert (theirs.reasoning, theirs.text) == (ours.reasoning, ours.text) == ("Ask.\n\nAsk.", "")
    assert [call.arguments for call in theirs.tool_calls] == [{"city": "Oslo"}]
    assert chats[1].messages[2]["content"] == chats[0].messages[2]["content"]


def test_an_earlier_thought_leaves_the_cache(tmp_path, load):
    engine = load(save_reciter(tmp_path / "source", "qwen3", ["<think>", "Count.", "</think>", "Three."]))
    with in_litert_lm(engine.path) as phone:
        ours, theirs = engine.conversation(), phone.conversation()
        for question in ("How many?", "Sure?", "Really?"):
            assert theirs.send(question, thinking=True).text == ours.send(question, thinking=True).text == "Three."
            assert theirs.position == ours.position


def test_a_picture_arrives_as_a_viewer_shows_it(tmp_path, load):
    pixels = picture(48, 48).pixels.convert("RGBA")
    pixels.putalpha(PIL.Image.linear_gradient("L").resize((48, 48)))
    turned = PIL.Image.Exif()
    turned[0x0112] = 6
    pixels.save(tmp_path / "a.webp", exif=turned)
    assert_same_chat(load(save_gemma3(tmp_path / "source")).path, [[edge.Image(tmp_path / "a.webp"), "Who?"]])


def test_the_commands(bundle, engine):
    runtime = ("--runtime", "litert-lm", "--threads", 1)
    reply = edge_json("run", bundle, *runtime, "--prompt", "Who?", "--regex", DIGITS)
    assert reply["text"] == engine.conversation().send("Who?", regex=DIGITS).text
    output, errors = edge_command("run", bundle, *runtime, "--raw", "--prompt", "Who?", "--max-tokens", 8)
    assert (printable(output), errors) == (printable(engine.session().generate("Who?", max_tokens=8).text), "")
    result = edge_json("bench", bundle, *runtime, "-p", 40, "-d", 6, "--runs", 1)
    assert (result["runtime"], result["prefill_tokens"], result["decode_tokens"]) == ("litert-lm", 40, 6)
    for command in (("bench", "--profile"), ("run", "--prompt", "Hi", "--save", "chat")):
        assert "no counterpart" in edge_command(*command, bundle, *runtime, status=2)[1]
