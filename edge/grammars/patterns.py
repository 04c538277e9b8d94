"""Splits and compiles the regular expressions in JSON schemas, and has those that stand for formats."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import regex

ANY_CHARACTER = "(?s:.)"

_MOST_STEPS = 100_000  # in a pattern whose counted repeats are written out, as `regex` writes them
_ASCII_CLASSES = {
    r"\d": "0-9",
    r"\D": r"\x00-\x2f\x3a-\U0010ffff",
    r"\w": "_0-9A-Za-z",
    r"\W": r"\x60\x00-\x2f\x3a-\x40\x5b-\x5e\x7b-\U0010ffff",
}
_PART = re.compile(
    r"""
      (?P<start>   \^ | \\A )
    | (?P<end>     \$ | \\[zZ] )
    | (?P<flags>   \(\? [is]+ \) )
    | (?P<open>    \( (?: \? [is]* : | \? P? < \w+ > | (?!\?) ) )
    | (?P<ahead>   \(\?= )
    | (?P<not_ahead> \(\?! )
    | (?P<special> \( | \\[bBk1-9] )
    | (?P<close>   \) )
    | (?P<bar>     \| )
    | (?P<repeat>  [*+?] | \{ \d+ (?: , \d* )? \} )
    | (?P<set>     \[ \^? (?: \[:\w+:\] | \\. | (?!\[:\w+:\]) [^\]\\] )+ \]
                 | \\[pPxu] \{ [^{}]* \} | \\[pP] \w | \\x \w{2} | \\u \w{4} | \\U \w{8} | \\. | . )
    """,
    re.VERBOSE | re.DOTALL,
)

_DATE = (
    r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29"
)
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:([0-5]\d|60)(\.\d+)?([zZ]|[+-]{_CLOCK})"
_SECONDS = r"\d+(\.\d+)?S"
_HOURS = rf"T(\d+H(\d+M)?({_SECONDS})?|\d+M({_SECONDS})?|{_SECONDS})"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9A-Fa-f]"
_URI_CHARACTER = rf"([\w.~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})"


def _ipv6() -> str:
    """Eight groups, of which `::` stands for one or more, and an IPv4 address for the last two."""
    group = f"{_HEX}{{1,4}}"
    forms = [f"({group}:){{7}}{group}", f"({group}:){{6}}{_IPV4}"]
    for before in range(8):
        head = f"({group}:){{{before}}}:" if before else "::"
        forms.append(head)
        if before <= 6:
            forms.append(f"{head}({group}:){{0,{6 - before}}}{group}")
        if before <= 5:
            forms.append(f"{head}({group}:){{0,{5 - before}}}{_IPV4}")
    return "|".join(forms)


_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})[tT]{_TIME}",
    "duration": rf"P((\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"{_WORD}(\.{_WORD})*@({_HOST}|\[{_IPV4}\])",
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:(//\[[0-9A-Fa-f:.]+\])?{_URI_CHARACTER}*(#{_URI_CHARACTER}*)?",
    # The rest are not in the standard. pydantic writes them, with no pattern beside them.
    **{f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}" for n in range(1, 9)},
    "ipvanyaddress": f"{_IPV4}|{_ipv6()}",
    "base64": "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
}
FORMATS = {name: f"^({pattern})$" for name, pattern in _FORMATS.items()}


class RegexPart(NamedTuple):
    kind: str  # the name of a group in `_PART`. A "set" matches one character; no grammar can hold a "special".
    text: str


def split_pattern(pattern: str) -> Iterator[RegexPart]:
    r"""The pattern's parts, as the `regex` package spells them. `\d` and `\w` are ASCII, as JSON Schema has it."""
    for match in _PART.finditer(pattern):
        kind = str(match.lastgroup)
        text = match[0]
        if kind == "end":
            text = r"\Z"  # `$` would also match before a last line break
        elif text in (r"[^\s\S]", r"[^\S\s]"):
            text = r"[^\x00-\U0010ffff]"  # `regex` 2025.8 to 2026.9 matches every character with the usual spelling
        elif text in _ASCII_CLASSES:
            text = f"[{_ASCII_CLASSES[text]}]"
        elif kind == "set":
            text = re.sub(r"\\[xu]\{([0-9A-Fa-f]+)\}|\\.", _respell_escape, text)
        yield RegexPart(kind, text)


def _respell_escape(escape: re.Match[str]) -> str:
    return rf"\U{escape[1]:0>8}" if escape[1] else _ASCII_CLASSES.get(escape[0], escape[0])


def compile_pattern(pattern: str) -> "regex.Pattern[str]":
    """Compile a pattern for searches with a time limit. Raises ValueError if it is wrong or too large.

    The process keeps no copy: the time that one saves would tell a server's caller that another has sent the pattern.
    """
    parts = list(split_pattern(pattern))
    if _count_steps(parts) > _MOST_STEPS:
        raise ValueError(f"the pattern {pattern!r} repeats too much")
    try:
        return regex.compile("".join(part.text for part in parts), cache_pattern=False)
    except (regex.error, OverflowError) as error:
        raise ValueError(f"the pattern {pattern!r} is wrong: {error}") from error


def _count_steps(parts: list[RegexPart]) -> int:
    """The size of a pattern once its counted repeats are written out."""
    groups = [0]  # the steps so far in each group that is open
    last = 0  # the steps of what a repeat would apply to
    for kind, text in parts:
        if text.startswith("(") and kind != "flags":
            groups.append(0)
        elif kind == "repeat":
            least = int(text[1:-1].partition(",")[0]) if text.startswith("{") else 1
            groups[-1] += last * least
            last += last * least
        else:
            last = groups.pop() if kind == "close" and len(groups) > 1 else 1
            groups[-1] += last
    return sum(groups)
