"""The Markdown pages point only at things that exist: other pages, their headings, source files, flags and extras."""

import importlib
import importlib.metadata
import re
import shlex

import pytest

from tests.support.paths import ROOT

PAGES = sorted(
    [
        *ROOT.glob("*.md"),
        *ROOT.glob("*_demo/*.md"),
        *(page for folder in ("assets", "docs", "tests") for page in (ROOT / folder).rglob("*.md")),
    ]
)
CODE_BLOCK = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
RELATIVE_LINK = re.compile(r"\]\((?!\w+:)([^)\s]+)\)")
SOURCE_PATH = re.compile(r"(?<![\w./-])(?:\w+_demo|assets|benchmarks|converters|docs|edge|tests|\.ci)/[\w./-]*")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def prose(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not target.exists():
        return False
    return not anchor or anchor in anchors(target)


@each_page
def test_links_and_anchors_resolve(page):
    assert [link for link in RELATIVE_LINK.findall(prose(page)) if not resolves(page, link)] == []


@each_page
def test_cited_source_paths_exist(page):
    """A module may be cited without its `.py`."""
    text = RELATIVE_LINK.sub("]", page.read_text(encoding="utf-8"))
    cited = {path.rstrip(".") for path in SOURCE_PATH.findall(text)}
    assert {path for path in cited if not (ROOT / path).exists() and not (ROOT / f"{path}.py").exists()} == set()


@each_page
def test_commands_have_only_flags_that_exist(page):
    script = "\n".join(CODE_BLOCK.findall(page.read_text(encoding="utf-8"))).replace("\\\n", " ")
    for line in re.findall(r"^edge (.*?)(?: [<|] .*)?$", script, re.MULTILINE):
        name, *arguments = shlex.split(line, comments=True)
        command = importlib.import_module(f"edge.cli.{name}").command
        command.make_context(name, arguments)  # parses the arguments, and runs nothing


def test_the_index_lists_every_extra():
    extras = set(importlib.metadata.metadata("edge-lm").get_all("Provides-Extra")) - {"dev"}
    rows = re.findall(r"^\| (`.*?`) \|", prose(ROOT / "docs" / "README.md"), re.MULTILINE)
    assert set(re.findall(r"`(.*?)`", "".join(rows))) == extras


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    listed = {index.parent / link for link in RELATIVE_LINK.findall(prose(index))}
    assert set(index.parent.glob("*/*.md")) - listed == set()
