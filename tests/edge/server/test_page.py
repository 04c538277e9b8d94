"""The chat page, in headless Chromium. CHROMIUM names the browser if it is not on the path."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import edge
from tests.edge.server.conftest import PATIENCE_S, Running
from tests.support.dialects import turns
from tests.support.server_requests import CLIP, PICTURE, wav
from tests.support.whisper import EN, END, says

pytestmark = pytest.mark.page

MARKUP = "<img src=x onerror=alert(1)><b>a</b> &amp; **b**"


@pytest.fixture(scope="module")
def browser():
    names = [os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"]
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Chromium is not installed")
    expect.set_options(timeout=PATIENCE_S * 500)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser):
    """Opens a server's page at a phone's width. It must raise nothing, and load nothing from elsewhere."""
    page, problems = browser.new_page(viewport={"width": 320, "height": 600}), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: problems.append(dialog))
    page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))

    def visit(server):
        page.on("request", lambda sent: sent.url.startswith((server.url, "data:")) or problems.append(sent.url))
        page.goto(server.url)
        return page

    yield visit
    page.close()
    assert not problems


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def say(page, text):
    page.get_by_role("textbox", name="Message", exact=True).fill(text)
    button(page, "Send").click()


def answer(page, index=0):
    """That reply's text, once it has ended."""
    turn = page.locator("article.assistant").nth(index)
    expect(turn).to_have_attribute("aria-busy", "false")
    return turn.locator(".text").text_content()


def test_each_visit_has_a_cache_salt_of_its_own(visit, server, engine, script):
    script(turns(engine, *["Alice"] * 4))
    salts = []
    for _ in range(2):
        page = visit(server)
        for index in range(2):
            with page.expect_request("**/chat/completions") as sent:
                say(page, "Who is there?")
            salts.append(sent.value.post_data_json["cache_salt"])
            assert answer(page, index) == "Alice"
    assert salts[0] == salts[1] != salts[2] == salts[3]


def test_a_chat_with_its_settings_speed_and_context(visit, server, engine):
    page, chat = visit(server), engine.conversation(system="Be brief.")
    expect(page.get_by_role("heading", level=1)).to_have_text("org/tiny")
    expect(button(page, "Attach a file")).to_be_hidden()
    button(page, "Settings").click()
    page.get_by_label("System message").fill("Be brief.")
    page.get_by_label("Most tokens").fill("8")
    button(page, "Done").click()
    say(page, "Who is there?")
    assert answer(page) == (first := chat.send("Who is there?", max_tokens=8).text.lstrip(" \n"))
    for key in ("a", "Shift+Enter", "b", "Enter"):
        page.keyboard.press(key)
    assert answer(page, 1) == chat.send("a\nb", max_tokens=8).text.lstrip(" \n")
    expect(page.locator("#used")).to_have_text(f"{chat.position} / 512 tokens")
    expect(page.locator("#speed")).to_have_text(re.compile(r"\d+\.\d tokens/s"))
    expect(page.get_by_text("Reached the token limit.")).to_have_count(2)

    button(page, "New chat").click()
    say(page, "Who is there?")
    assert (answer(page), page.locator("article").count()) == (first, 2)


def test_words_are_never_markup_and_never_widen_the_page(visit, serve, dialects, script):
    engine, text = dialects("qwen3")[1], MARKUP + "x" * 200
    script(turns(engine, f"<think>\n{MARKUP}\n</think>\n\n{text}"))
    page = visit(serve(engine))
    say(page, text)
    assert answer(page) == page.locator(".user .text").text_content() == text
    assert page.locator(".assistant .reasoning").text_content() == MARKUP
    assert page.locator("#log p *").count() == 0
    assert page.evaluate("[document.documentElement, scroller].every((box) => box.scrollWidth <= 320)")
    expect(button(page, "Send")).to_be_in_viewport(ratio=1)


def test_a_reply_streams_and_stop_ends_its_generation(visit, server, engine, script, gate, calls):
    script(turns(engine, "xyzxyzxyz"))
    page, gate.free = visit(server), 4
    say(page, "Hello")
    expect(page.locator(".assistant .text")).to_have_text("xyz")
    button(page, "Stop").click()
    assert answer(page) == "xyz"
    expect(page.get_by_text("Stopped.")).to_be_visible()
    server.wait_for_hang_up()
    gate.open.set()
    server.wait_for(running=0)
    assert len(calls) == 5

    script(turns(engine, "more"))
    say(page, "Go on")
    assert answer(page, 1) == "more"
    assert [message["content"] for message in server.served.latest.messages] == ["Hello", "xyz", "Go on", "more"]


def test_a_picture_and_a_clip_reach_the_model(visit, serve, omni, script):
    script(turns(omni, "seen"))
    page = visit(serve(omni))
    with page.expect_file_chooser() as chooser:
        button(page, "Attach a file").click()
    chooser.value.set_files([PICTURE, CLIP])
    expect(page.get_by_role("listitem")).to_have_count(2)
    page.set_input_files("#files", {"name": "<b>.png", "mimeType": "image/png", "buffer": b"a"})
    button(page, "Remove <b>.png").click()
    page.set_input_files("#files", {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"a"})
    expect(page.get_by_role("alert")).to_contain_text("notes.txt cannot be attached")
    say(page, "What is this?")
    assert answer(page) == "seen"
    parts = [part[part["type"]] for part in serve(omni).served.latest.messages[0]["content"]]
    assert parts == [edge.Image(PICTURE), edge.Audio(CLIP), "What is this?"]
    assert page.get_by_alt_text("image.png").evaluate("(image) => image.naturalWidth") == parts[0].size[0]


def test_a_speech_recogniser_writes_a_clip_down(visit, serve, whisper, script):
    script(says(EN, 0.0, " one two", 1.0, END))
    page = visit(serve(whisper))
    expect(button(page, "Attach a file")).to_be_visible()
    page.set_input_files("#files", {"name": "clip.wav", "mimeType": "audio/wav", "buffer": wav(1)[1]})
    button(page, "Send").click()
    assert answer(page) == "one two"


def test_a_message_that_fails_comes_back_with_the_cause(visit, engine):
    page = visit(server := Running(engine))
    say(page, "x" * 600)
    expect(page.get_by_role("alert")).to_contain_text("does not fit in the context")
    expect(page.locator("#text")).to_have_value("x" * 600)
    expect(page.locator("article")).to_have_count(0)
    server.close()
    say(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")


def test_the_page_asks_for_the_key(visit, serve, engine, script):
    script(turns(engine, "open"))
    page = visit(serve(engine, api_key="sesame"))
    page.get_by_label("API key").fill("wrong")
    button(page, "Connect").click()
    expect(page.get_by_role("alert")).to_have_text("That is not the key.")
    page.get_by_label("API key").fill("sesame")
    button(page, "Connect").click()
    say(page, "Hello")
    assert answer(page) == "open"
