"""Sending a message, and all that can go wrong with it."""

import re
import threading

import pytest
from playwright.sync_api import expect

from tests.edge.server.conftest import Running, until
from tests.edge.server.page.conftest import (
    DESKTOP,
    PHONE,
    answer,
    box,
    button,
    choose_settings,
    contents,
    error,
    expect_chat,
    pasted,
    reply,
    say,
    sent_by,
)
from tests.support.dialects import turns

pytestmark = pytest.mark.page


def copied(page, index):
    copy = button(reply(page, index), "Copy")
    copy.click()
    expect(copy.locator(".tick")).to_be_visible()  # until then, the clipboard has what it had
    return pasted(page)


def test_each_browser_has_a_cache_salt_of_its_own(visit, server, engine, script):
    script(turns(engine, *["Alice"] * 4))
    salts = []
    for page in (visit(server), visit(server)):
        for index in range(2):
            salts.append(sent_by(page, lambda page=page: say(page, "Who is there?"))["cache_salt"])
            assert answer(page, index) == "Alice"
            page.reload()
    assert salts[0] == salts[1] != salts[2] == salts[3]


def test_a_chat_with_its_settings_speed_and_context(visit, server, engine):
    page, chat = visit(server), engine.conversation(system="Be brief.")
    expect(page.get_by_role("heading", level=1)).to_have_text("org/tiny")
    expect(button(page, "Attach a file")).to_be_hidden()
    expect(page.get_by_label("Model")).to_be_hidden()
    choose_settings(page, {"System message": "Be brief.", "Most tokens": "8"})
    say(page, "Who is there?")
    assert copied(page, 0) == (first := chat.send("Who is there?", max_tokens=8).text.strip(" \n"))
    box(page).fill("")
    for key in ("a", "Shift+Enter", "b", "Enter"):
        page.keyboard.press(key)
    assert copied(page, 1) == chat.send("a\nb", max_tokens=8).text.strip(" \n")
    expect(page.locator("#used")).to_have_text(f"{chat.position} / 512 tokens")
    expect(page.locator("#speed")).to_have_text(re.compile(r"\d+\.\d tokens/s"))
    expect(page.get_by_text("Reached the token limit.")).to_have_count(2)
    expect(button(page, "Read aloud")).to_have_count(0)

    button(page, "New chat").click()
    say(page, "Who is there?")
    assert (copied(page, 0), page.locator("article").count()) == (first, 2)


def test_the_page_fits_a_window_that_is_narrowed(visit, server):
    page = visit(server, DESKTOP)
    box(page).fill("word " * 9)
    expect(page.get_by_role("navigation")).to_be_visible()
    page.set_viewport_size(PHONE)
    expect(page.get_by_role("navigation")).to_be_hidden()
    lines = "(box) => Math.round(box.clientHeight / 25) - 1"
    until(lambda: box(page).evaluate(lines) in (2, 3))


def test_on_a_touch_screen_enter_begins_a_line_and_a_double_tap_sends_once(visit, server, engine, script, gate):
    script(turns(engine, "Alice"))
    page = visit(server, has_touch=True, is_mobile=True)
    box(page).fill("a")
    page.keyboard.press("Enter")
    page.keyboard.press("b")
    button(page, "Send").dblclick()
    gate.open.set()
    expect_chat(page, "a\nb", "Alice")


@pytest.mark.parametrize("size", [PHONE, DESKTOP], ids=["phone", "desktop"])
def test_a_reply_streams_and_stop_ends_its_generation(in_a_reply, server, engine, script, gate, calls, size):
    page = in_a_reply(size)
    button(page, "Stop").click() if size == PHONE else page.keyboard.press("Escape")
    assert answer(page) == "xyz"
    expect(page.get_by_text("Stopped.")).to_be_visible()
    expect(box(page)).to_be_focused()
    server.wait_for_hang_up()
    gate.open.set()
    server.wait_for(running=0)
    assert len(calls) == 5

    script(turns(engine, "more"))
    say(page, "Go on")
    assert answer(page, 1) == "more"
    assert [message["content"] for message in server.served.latest.messages] == ["Hello", "xyz", "Go on", "more"]


def test_a_message_that_is_too_long_comes_back_with_the_cause(visit, serve, engine):
    page = visit(serve(engine, max_bytes=20_000))
    for length, cause in [(600, "does not fit in the context of 512 tokens"), (30_000, "request is over 0.02 MB")]:
        say(page, "x" * length)
        expect(error(page)).to_contain_text(cause)
        assert box(page).input_value() == "x" * length
        expect(page.locator("article")).to_have_count(0)
        expect(button(page, "Send")).to_be_in_viewport(ratio=1)


def test_a_paste_of_megabytes_is_refused_whole(visit, server):
    page = visit(server, permissions=["clipboard-write"])
    box(page).fill("a")
    page.evaluate("navigator.clipboard.writeText('word '.repeat(400_000))")
    box(page).press("ControlOrMeta+v")
    expect(error(page)).to_contain_text("up to 100,000 characters")
    expect(box(page)).to_have_value("a")


def test_a_text_that_was_cut_inside_an_emoji_is_sent(visit, server, engine, script):
    script(turns(engine, "Alice"))
    page = visit(server)
    box(page).fill("Zürich")
    box(page).evaluate("(box) => { box.value += '😀'[0]; box.dispatchEvent(new Event('input')) }")
    assert contents(sent_by(page, button(page, "Send").click)) == ["Zürich\ufffd"]
    assert answer(page) == "Alice"


def test_a_server_that_is_restarted_in_a_reply(visit, engine, script, gate):
    script(turns(engine, "*x*yzxyz"))
    first, gate.free = Running(engine), 4
    page = visit(first)
    say(page, "Hello")
    expect(page.locator(".assistant em")).to_have_text("x")
    (stopping := threading.Thread(target=first.close)).start()
    first.wait_for_hang_up()
    gate.open.set()
    stopping.join()
    expect(error(page)).to_contain_text("The server is stopping")
    expect(reply(page).locator(".note")).to_have_text("Cut short.")
    assert answer(page) == "*x*y"  # nothing is left to parse its last token

    say(page, "Are you there?")
    expect(error(page)).to_contain_text("cannot be reached")
    expect(box(page)).to_have_value("Are you there?")

    second = Running(engine, port=first.port)
    until(lambda: second.server.started)
    button(page, "Reconnect").click()
    expect_chat(page, "Hello", "xy")
    script(turns(engine, "Alice"))
    button(page, "Ask again").click()
    expect_chat(page, "Hello", "Alice")
    expect(error(page)).to_be_hidden()
    second.close()


def test_a_stream_that_just_ends_is_not_taken_for_a_whole_reply(visit, server, engine, script):
    def cut_as_a_proxy_would(route):
        response = route.fetch()
        route.fulfill(response=response, body="\n\n".join(response.text().split("\n\n")[:3]) + "\n\n")

    script(turns(engine, "xyzxyz"))
    page = visit(server)
    page.route("**/chat/completions", cut_as_a_proxy_would)
    say(page, "Hello")
    expect_chat(page, "Hello", "xy")
    expect(page.get_by_text("Cut short.")).to_be_visible()
    expect(error(page)).to_have_text("The connection to the server was lost.")


def test_impossible_settings_are_refused_and_never_sent(visit, server, engine, script):
    script(turns(engine, "Alice"))
    page = visit(server)
    choose_settings(page, {"Temperature": "0.5", "Most tokens": "20"})
    impossible = {"Temperature": ["-1", "1e", "1e999"], "Most tokens in a reply": ["0", "1.5", "1e30"]}
    for label, texts in impossible.items():
        button(page, "Settings").click()
        for text in texts:
            page.get_by_label(label).select_text()
            page.keyboard.type(text)
            button(page, "Done").click()
            expect(page.get_by_label(label)).to_be_focused()
            expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text(f"{label} must be a")
        page.keyboard.press("Escape")
        expect(error(page)).to_contain_text(f"{label} was not changed: it must be a")
    request = sent_by(page, lambda: say(page, "Hello"))
    assert (request["temperature"], request["max_tokens"], answer(page)) == (0.5, 20, "Alice")


def test_the_page_asks_for_the_key(visit, serve, engine, script):
    script(turns(engine, "*open*"))
    page = visit(serve(engine, api_key="sesame"))
    page.get_by_label("API key").fill("wrong")
    button(page, "Connect").click()
    expect(page.get_by_role("alert")).to_have_text("That is not the key.")
    page.keyboard.press("Escape")
    button(page, "Give the key").click()
    page.get_by_label("API key").fill("sesame ")
    button(page, "Connect").click()
    say(page, "Hello")
    assert answer(page) == "open"

    other = visit(serve(engine, api_key="sesame"), beside=page)
    other.get_by_label("API key").fill("sesame")
    button(other, "Connect").click()
    expect(other.locator(".assistant em")).to_have_text("open")
