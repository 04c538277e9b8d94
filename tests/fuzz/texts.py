"""The small parsers of text: Markdown, sizes and the names of GGUF files."""

from decimal import Decimal

import msgspec

from edge.server import markdown
from edge.storage import gguf_names
from edge.storage.sizes import parse_size
from tests.fuzz.damage import VALUES, edited

_DOCUMENT = """# A *b* **c** ~~d~~
1. one `two`
   ```py
code
   ```
> - [link](https://example.org "t") ![a](https://example.org/a.png) <mailto:a@example.org>

| a | b |
|:--|--:|
| &amp; | \\* <b>c</b>  \nd |
"""
_MARKS = [
    *"*_`~[]()<>!#|-+\\&\n\t\r\0 é",
    "```",
    "    ",
    "1. ",
    "> ",
    "](javascript:a)",
    "&#xD800;",
    "&#0;",
    "https://[",
]
_MARKS += ["[" * 200, "> " * 60, "*a " * 200, "9" * 20 + ". ", "https://xn--", "%zz", "\u2028", "\x1c", "²."]
_TAGS = {"a", "blockquote", "br", "code", "em", "hr", "li", "ol", "p", "pre", "s", "span", "strong", "ul"}
_TAGS |= {"table", "tbody", "td", "th", "thead", "tr", *(f"h{level}" for level in range(1, 7))}
_NAME_SCRAPS = [*"-._/:é\0\n ", "00000", "-of-", ".gguf", "Q4_K_M", "..", "a" * 5000, "٣", "\ud800"]


def _check_elements(children):
    for element in children:
        if not isinstance(element, str):
            assert element.tag in _TAGS
            assert element.href is None or element.href.lower().startswith(("http://", "https://", "mailto:"))
            _check_elements(element.children)


def _check_markdown(random):
    soup = "".join(random.choices(_MARKS, k=random.randint(1, 20)))
    blocks = markdown.parse(random.choice([soup, edited(_DOCUMENT, random, _MARKS)]))
    msgspec.json.encode(blocks)
    _check_elements(blocks)


def _check_size(random):
    number = Decimal(random.randrange(1, 10**5)) / 100
    unit, count = random.choice([("kB", 10**3), (" MB", 10**6), ("g", 10**9), ("GiB", 2**30)])
    assert parse_size(f"{number}{unit}") == round(number * count)
    scraps = [*"0.-e, ٣ıİKkib", "9" * 400]
    assert parse_size(random.choice([random.choice(VALUES), edited(f"{number}{unit}", random, scraps)])) > 0


def _check_name(random):
    name = edited(random.choice(["a/b:Q4_K_M", "q/m-UD-IQ2_XS-00002-of-00003.gguf"]), random, _NAME_SCRAPS)
    gguf_names.on_hub(name)
    gguf_names.tag_of(name)
    assert set(gguf_names.models_among([name])) <= set(gguf_names.parts_of(name))


def prepare(_):
    return lambda random: random.choice([_check_markdown, _check_markdown, _check_size, _check_name])(random)
