"""Chats in the browser's storage: reloads, the list of chats, several tabs, and storage that fails."""

import os

import pytest
from playwright.sync_api import expect

from tests.edge.server.page.conftest import (
    DESKTOP,
    answer,
    attach,
    attached,
    box,
    button,
    choose_settings,
    contents,
    error,
    expect_chat,
    say,
    sent_by,
)
from tests.support.dialects import turns
from tests.support.server_requests import CLIP, PICTURE

pytestmark = pytest.mark.page

NO_STORAGE = """for (const name of ["indexedDB", "localStorage", "sessionStorage", "BroadcastChannel"])
    Object.defineProperty(window, name, { get() { throw new DOMException("denied", "SecurityError"); } });"""


def titles(page):
    return page.locator("#chats a")


def stored(page, store):
    """How many entries the database has in a store."""
    return page.evaluate(
        """(store) => new Promise((resolve) => indexedDB.open("edge-lm").onsuccess = ({ target }) =>
            target.result.transaction(store).objectStore(store).count().onsuccess = (e) => resolve(e.target.result))""",
        store,
    )


def delete(page, title):
    button(page, f"Delete {title}").click()
    button(page.get_by_role("dialog"), "Delete").click()


def test_the_chat_the_draft_and_the_settings_outlast_a_reload(visit, serve, omni, script):
    script(turns(omni, "*seen*", "again"))
    page = visit(serve(omni))
    choose_settings(page, {"System message": "Be brief.", "Temperature": "0.25"})
    attach(page, [PICTURE, CLIP])
    expect(attached(page)).to_have_count(2)
    first = sent_by(page, lambda: say(page, "What is this?"))
    assert answer(page) == "seen"
    attach(page, PICTURE)
    expect(attached(page)).to_have_count(1)
    box(page).fill("And thís? 😀")
    page.reload()

    expect_chat(page, "What is this?", "seen")
    expect(box(page)).to_have_value("And thís? 😀")
    assert page.get_by_alt_text("image.png").evaluate("(image) => image.naturalWidth")
    second = sent_by(page, button(page, "Send").click)
    draft = [contents(first)[1][0], {"type": "text", "text": "And thís? 😀"}]
    assert (contents(second), second["temperature"]) == (["Be brief.", contents(first)[1], "*seen*", draft], 0.25)
    assert answer(page, 1) == "again"


def test_a_reload_keeps_what_had_not_reached_the_database(visit, server):
    page = visit(server, DESKTOP)
    box(page).fill("a")
    box(page).evaluate("(box) => { box.value = 'ab'; box.dispatchEvent(new Event('input')); location.reload(); }")
    page.wait_for_function("() => performance.getEntriesByType('navigation')[0].type === 'reload'")
    expect(box(page)).to_have_value("ab")
    expect(titles(page)).to_have_text(["Draft: ab"])


def test_a_reload_in_a_reply_keeps_its_beginning(in_a_reply, server, gate):
    page = in_a_reply(DESKTOP)
    page.reload()
    expect_chat(page, "Hello", "xyz")
    expect(page.locator(".assistant .note")).to_be_visible()
    expect(titles(page)).to_have_text(["Hello"])
    server.wait_for_hang_up()
    gate.open.set()
    server.wait_for(running=0)


def test_earlier_chats_are_opened_with_their_settings_and_deleted_with_their_files(visit, serve, omni, script):
    script(turns(omni, "one", "two", "three"))
    page = visit(serve(omni))
    choose_settings(page, {"System message": "Be brief."})
    attach(page, PICTURE)
    expect(attached(page)).to_have_count(1)
    say(page, "<b>First")
    assert answer(page) == "one"
    button(page, "New chat").click()
    choose_settings(page, {"System message": "Be long."})
    say(page, "Second")
    expect_chat(page, "Second", "two")
    page.go_back()
    expect_chat(page, "<b>First", "one")
    page.go_forward()
    expect_chat(page, "Second", "two")

    button(page, "Chats").click()
    expect(titles(page)).to_have_text(["Second", "<b>First"])
    page.get_by_role("link", name="First").click()
    expect_chat(page, "<b>First", "one")
    assert contents(sent_by(page, lambda: say(page, "More")))[0] == "Be brief."
    assert answer(page, 1) == "three"

    address = page.url
    button(page, "Chats").click()
    button(page, "Delete <b>First").click()
    page.keyboard.press("Enter")  # Keep has the focus
    assert (stored(page, "chats"), stored(page, "files")) == (2, 1)
    delete(page, "<b>First")
    expect(titles(page)).to_have_text(["Second"])
    expect(titles(page)).to_be_focused()
    assert (stored(page, "chats"), stored(page, "files")) == (1, 0)
    page.goto(address)
    expect(error(page)).to_contain_text("may have been deleted")


def test_going_back_opens_the_earlier_chat_though_this_one_changes_in_that_instant(visit, server):
    page = visit(server, DESKTOP)
    box(page).fill("First")
    button(page, "New chat").click()
    box(page).fill("Second")
    # This runs when the address has changed and `hashchange` is yet to come, as the end of a save may.
    box(page).evaluate("(box) => addEventListener('popstate', () => box.dispatchEvent(new Event('input')))")
    page.go_back()
    expect(box(page)).to_have_value("First")
    page.go_forward()
    expect(box(page)).to_have_value("Second")


def test_a_reply_goes_on_while_another_chat_is_shown(in_a_reply, server, gate):
    page = in_a_reply(DESKTOP)
    button(page, "New chat").click()
    box(page).fill("Other")
    gate.open.set()
    server.wait_for(running=0)
    expect(page.locator("article")).to_have_count(0)
    page.get_by_role("link", name="Hello").click()
    expect_chat(page, "Hello", "xyzxyz")
    expect(titles(page)).to_have_text(["Draft: Other", "Hello"])


def test_two_tabs_follow_each_other(visit, server, engine, script):
    script(turns(engine, "one", "two", "three"))
    first = visit(server, DESKTOP)
    say(first, "a")
    assert answer(first) == "one"
    second = visit(server, beside=first)
    expect_chat(second, "a", "one")
    say(second, "b")
    expect_chat(first, "a", "one", "b", "two")
    button(second, "New chat").click()
    say(second, "c")
    expect_chat(second, "c", "three")
    expect(titles(first)).to_have_text(["c", "a"])
    delete(second, "a")
    expect(error(first)).to_have_text("The chat was deleted in another tab.")
    expect(titles(first)).to_have_text(["c"])


def test_two_tabs_that_change_one_chat_at_once_both_keep_their_version(visit, server, engine, script):
    script(turns(engine, "one", "two", "three"))
    first = visit(server, DESKTOP)
    say(first, "a")
    assert answer(first) == "one"
    deaf = visit(server, beside=first, before="BroadcastChannel.prototype.addEventListener = () => {}")
    expect_chat(deaf, "a", "one")
    say(first, "b")
    assert answer(first, 1) == "two"
    box(deaf).fill("c")
    expect(error(deaf)).to_contain_text("Another tab changed this chat")
    button(deaf, "Send").click()
    assert answer(deaf, 1) == "three"
    for page, texts in [(first, ["b", "two"]), (deaf, ["c", "three"])]:
        page.reload()
        expect_chat(page, "a", "one", *texts)
        expect(titles(page)).to_have_count(2)


def test_full_storage_is_told_and_deleting_a_chat_mends_it(visit, serve, omni):
    def noise(name):
        return {"name": name, "mimeType": "image/png", "buffer": os.urandom(600_000)}

    server = serve(omni)
    page = visit(server, DESKTOP)
    tools = page.context.new_cdp_session(page)
    tools.send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 1_300_000})
    attach(page, noise("old.png"))
    expect(attached(page)).to_have_count(1)
    button(page, "New chat").click()
    attach(page, noise("new.png"))
    expect(page.get_by_role("status")).to_contain_text("storage is full")
    expect(attached(page)).to_have_text(["new.png"])
    tools.send("Storage.overrideQuotaForOrigin", {"origin": server.url})  # Chromium frees the space only later
    delete(page, "Draft: old.png")
    expect(titles(page)).to_have_text(["Draft: new.png"])
    expect(page.locator("#storage")).to_be_hidden()
    expect(attached(visit(server, beside=page))).to_have_text(["new.png"])


def test_with_no_storage_the_page_works_and_says_so(visit, server, engine, script):
    script(turns(engine, "one"))
    page = visit(server, DESKTOP, before=NO_STORAGE)
    expect(page.get_by_role("status")).to_contain_text("does not let the page store anything")
    say(page, "a")
    assert answer(page) == "one"
    button(page, "New chat").click()
    page.get_by_role("link", name="a", exact=True).click()
    expect_chat(page, "a", "one")
    with page.expect_event("dialog") as warning:
        page.reload()
    assert warning.value.type == "beforeunload"
