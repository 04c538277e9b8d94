"""What the page does: turns, Stop, a new chat, and its errors."""

import json
import re

import pytest
import transformers
from playwright.sync_api import expect
from safetensors.numpy import load_file, save_file

import converters
import edge
from tests.support.checkpoints import PROSE, save_llama
from tests.support.dialects import save_reciter
from tests.support.released import SMALL

MARKUP = "<img/src=x/onerror=alert(1)><b>a</b>&amp;" + "x" * 200
QUESTIONS = ["Repeat exactly: Zoé a mangé une crème brûlée.", "What is the capital of France?"]


def convert(source, **options):
    return converters.convert(source, source / "tiny.litertlm", quantize="none", **options)


def save_llama_that_prefers(folder, letters):
    """Whatever came before, these letters are the likeliest tokens."""
    save_llama(folder)
    ids = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(list(letters))
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        weight.fill("norm" in name or "embed" in name)
    weights["lm_head.weight"][ids, 0] = 1
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    """It thinks some markup, and then says other markup."""
    words = ["<think>", "<i>hm</i>", "</think>", MARKUP]
    return convert(save_reciter(tmp_path_factory.mktemp("reciter"), "qwen3", words), context=512)


def test_smollm2_chats_as_in_edge_lm_and_goes_on_after_stop(demo, tmp_path):
    path = converters.convert(SMALL, tmp_path / "smol.litertlm", context=1024)
    demo.open(path)
    with edge.Engine(path, threads=1) as engine:
        chat = engine.conversation()
        for question in QUESTIONS:
            assert demo.ask(question) == chat.send(question).text
            assert demo.used == chat.position + 1  # LiteRT-LM counts the token that ends the reply
    assert "crème brûlée" in demo.turns.nth(1).text_content()

    demo.new_chat()
    assert (demo.turns.count(), demo.used) == (0, 0)
    demo.send("Write a very long story about a lighthouse.")
    expect(demo.reply).to_contain_text(re.compile(r"(\S+\s+){12}"))
    demo.button("Stop").click()
    demo.wait()
    assert "Stopped." in demo.status.text_content()
    before = demo.used
    assert "Paris" in demo.ask("What is the capital of France?")
    assert demo.used > before + 15, "the chat must still hold the stopped turn"


def test_each_chat_samples_anew_with_the_bundles_settings(demo, tmp_path):
    """At this temperature, a top-k of 2 is all that keeps a reply to two tokens of 448."""
    source = save_llama_that_prefers(tmp_path, "ab")
    settings = {"do_sample": True, "temperature": 50.0, "top_k": 2}
    (source / "generation_config.json").write_text(json.dumps(settings))
    demo.open(convert(source, context=64))
    replies = []
    for _ in range(4):
        replies.append(demo.ask("Who is there?"))
        demo.new_chat()
    assert len(set(replies)) > 2
    assert set("".join(replies)) == set("ab")


def test_words_are_never_markup_and_never_widen_the_page(demo, reciter):
    demo.open(reciter)
    assert demo.ask(MARKUP) == demo.page.locator(".user .text").text_content() == MARKUP
    assert demo.page.locator(".assistant .thought").text_content() == "<i>hm</i>"
    assert demo.page.locator("#log p *").count() == 0
    assert demo.page.evaluate("[document.documentElement, log].every((box) => box.scrollWidth <= 320)")
    expect(demo.button("Send")).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize("opening", ["", "Well,"], ids=["thought first", "thought later"])
def test_a_hybrid_drops_its_thoughts_turn_after_turn(demo, tmp_path, opening):
    words = [*opening.split(), "<think>", "Hmm", "</think>", "Yes"]
    settings = {"full_attn_idxs": [1], "tie_word_embeddings": False, "vocab_size": 464}
    path = convert(save_reciter(tmp_path, "lfm2", words, "lfm2", **settings), context=512)
    demo.open(path)
    with edge.Engine(path, threads=1) as engine:
        history = []
        for question in ("Who?", "Why?", "Where?"):
            reply = demo.ask(question)
            chat = engine.conversation(messages=history)
            chat.send(question)
            assert (reply, demo.used) == (f"{opening}Yes", chat.position + 1)
            history += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]


@pytest.mark.parametrize("length", [400, 600], ids=["for what is left", "for any chat"])
def test_a_message_that_is_too_long_comes_back_and_the_chat_goes_on(demo, reciter, length):
    demo.open(reciter)
    demo.ask("7" * 200)
    before = demo.used
    demo.send("7" * length)
    demo.wait()
    assert "does not fit in the context of 512 tokens" in demo.problem.text_content()
    assert (demo.message.input_value(), demo.turns.count()) == ("7" * length, 2)
    assert demo.ask("Hello") == MARKUP
    assert demo.used > before


def test_a_full_context_asks_for_a_new_chat(demo, tmp_path):
    demo.open(convert(save_llama(tmp_path), context=128))
    first = demo.ask(PROSE)
    assert demo.status.text_content() == "128 of 128 tokens used. The context is full: start a new chat."
    assert demo.button("Send").is_disabled()
    demo.new_chat()
    assert demo.ask(PROSE) == first != ""


def test_a_bad_file_is_explained_and_another_can_follow(demo, reciter, tmp_path):
    whole = reciter.read_bytes()
    cases = [
        (b"", "is not a .litertlm bundle"),
        (b"version https://git-lfs", "is not a .litertlm bundle"),
        *((whole[:size], "is cut short") for size in (20, 100, 20_000, len(whole) - 1)),
        (whole[:32] + b"\xff" * 8 + whole[40:], "has a damaged header"),
    ]
    for index, (content, explanation) in enumerate(cases):
        path = tmp_path / f"<b>{index}.litertlm"
        path.write_bytes(content)
        demo.choose(path)
        assert demo.problem.text_content().startswith(f"{path.name} {explanation}")
        assert demo.button("Send").is_disabled()
    demo.open(reciter)
    assert demo.ask("Hello") == MARKUP
