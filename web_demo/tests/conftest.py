"""Serves the folder as plain files, and opens the page in headless Chromium. web_demo/check builds it first."""

import functools
import http.server
import os
import shutil
import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 90_000


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


class Demo:
    """What a person does on the page, and sees there."""

    def __init__(self, page):
        self.page = page
        self.status = page.get_by_role("status")
        self.problem = page.get_by_role("alert")
        self.message = page.get_by_label("Message")
        self.turns = page.locator("article")
        self.reply = page.locator(".assistant .text").last

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def wait(self):
        self.page.wait_for_function("!document.getElementById('file').disabled")

    def choose(self, path):
        self.page.get_by_label("Bundle").set_input_files(path)
        self.wait()

    def open(self, path):
        self.choose(path)
        assert self.problem.text_content() == ""

    def send(self, text):
        self.message.fill(text)
        self.message.press("Enter")

    def ask(self, text):
        self.send(text)
        self.wait()
        assert self.problem.text_content() == ""
        return self.reply.text_content()

    def new_chat(self):
        self.button("New chat").click()
        self.wait()

    @property
    def used(self):
        return int(self.status.text_content().split()[0])


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGE_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def address():
    handler = functools.partial(QuietHandler, directory=Path(__file__).parents[1])
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="session")
def browser():
    path = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def demo(browser, address):
    """The page at a phone's width. It must raise nothing, and load nothing from elsewhere."""
    page = browser.new_page(viewport={"width": 320, "height": 600})
    page.set_default_timeout(PATIENCE_MS)
    problems = []
    own = (address, f"blob:{address}", "data:")
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda sent: sent.url.startswith(own) or problems.append(sent.url))
    page.goto(address)
    yield Demo(page)
    page.close()
    assert not problems
