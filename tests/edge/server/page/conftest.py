"""The chat page, in headless Chromium. CHROMIUM names the browser if it is not on the path."""

import dataclasses
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from edge.server.pool import EnginePool, PooledEngine
from edge.server.served import Offer
from tests.edge.server.conftest import PATIENCE_S, Running
from tests.support.dialects import turns

PHONE = {"width": 320, "height": 600}
DESKTOP = {"width": 1100, "height": 700}
BOARD = "board.test"  # leads to this machine, but the browser treats it as another one: plain HTTP is not trusted


@pytest.fixture(scope="package")
def browser():
    names = [os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"]
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Chromium is not installed")
    expect.set_options(timeout=PATIENCE_S * 500)
    flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server", f"--host-resolver-rules=MAP {BOARD} 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def visit(browser):
    """Opens a server's page, in a browser of its own or in a tab `beside` another. `before` is a script to run first.

    The page must raise nothing, and load nothing from elsewhere.
    """
    contexts, problems = [], []

    def visit(server, size=PHONE, *, beside=None, host="127.0.0.1", before="", **device):
        url = f"http://{host}:{server.port}/"
        if not beside:
            contexts.append(browser.new_context(viewport=size, **device))
        page = (beside.context if beside else contexts[-1]).new_page()
        page.add_init_script(before)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "beforeunload" else problems.append(dialog))
        page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        page.on("request", lambda sent: sent.url.startswith((url, "data:")) or problems.append(sent.url))
        page.goto(beside.url if beside else url)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not problems


@pytest.fixture
def serve_all():
    """Starts a server with these engines by name. `changes` has, by name, what its offer says otherwise."""
    servers = []

    def serve_all(engines, changes=None):
        offers = []
        for name, engine in engines.items():
            pooled = PooledEngine(name, lambda engine=engine: engine, 0)
            pooled.engine = engine
            offer = Offer.of(pooled, engine._open(), engine._defaults.options, {})
            offers.append(dataclasses.replace(offer, **(changes or {}).get(name, {})))
        servers.append(Running((offers, EnginePool([offer.pooled for offer in offers], 0, 0))))
        return servers[-1]

    yield serve_all
    for server in servers:
        server.close()


@pytest.fixture
def in_a_reply(visit, server, engine, script, gate):
    """Opens a page, and holds the model once it has written "xyz" of its reply "xyzxyz"."""

    def in_a_reply(size):
        script(turns(engine, "xyzxyz"))
        page = visit(server, size)
        gate.free = 4
        say(page, "Hello")
        expect(page.locator(".assistant .text")).to_have_text("xyz")
        return page

    return in_a_reply


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def box(page):
    return page.get_by_role("textbox", name="Message", exact=True)


def error(page):
    return page.locator("#error")


def say(page, text):
    box(page).fill(text)
    button(page, "Send").click()


def reply(page, index=0):
    """That reply, once it has ended."""
    turn = page.locator("article.assistant").nth(index)
    expect(turn).to_have_attribute("aria-busy", "false")
    return turn


def answer(page, index=0):
    return reply(page, index).locator(".text").text_content()


def expect_chat(page, *texts):
    expect(page.locator("article .text")).to_have_text(texts)
    expect(page.locator("[aria-busy=true]")).to_have_count(0)


def sent_by(page, action):
    """The body of the chat request that the action causes."""
    with page.expect_request("**/chat/completions") as sent:
        action()
    return sent.value.post_data_json


def contents(request):
    return [message["content"] for message in request["messages"]]


def choose_settings(page, values):
    button(page, "Settings").click()
    for label, value in values.items():
        page.get_by_label(label).fill(value)
    button(page, "Done").click()


def attach(page, files):
    expect(button(page, "Attach a file")).to_be_visible()
    page.set_input_files("#files", files)


def attached(page):
    return page.locator("#attachments span")


def pasted(page):
    """What the clipboard holds, by pasting it into the message box."""
    box(page).fill("")
    box(page).press("ControlOrMeta+v")
    expect(box(page)).not_to_be_empty()
    return box(page).input_value()
