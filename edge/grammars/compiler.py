"""Hands Lark grammars to llguidance, writes the parts that are in its own notation, and tidies its errors."""

import json
import re
from collections.abc import Mapping
from typing import Any

import llguidance

# Where any key of an object may come next, the parser has items for each, which is too many for its own limits.
LIMITS = llguidance.LLParserLimits(max_items_in_row=20_000, step_max_items=500_000, verbose_errors=False)


def json_rule(schema: Mapping[str, Any]) -> str:
    """The body of llguidance's own Lark rule for a schema, with no white space."""
    return f"%json {json.dumps({**schema, 'x-guidance': {'whitespace_flexible': False}})}"


def regex_term(pattern: str) -> str:
    """A regular expression as a term in Lark."""
    return f"/{llguidance.regex_to_lark(pattern, 'd')}/" if pattern else '""'


def pack_grammar(lark: str) -> str:
    """The grammar as llguidance takes it.

    Without `no_forcing`, text that the grammar fixes could be written only in the tokenizer's own tokens.
    """
    return json.dumps({"grammars": [{"lark_grammar": lark + '\n%llguidance {"no_forcing": true}'}]})


def grammar_error(lark: str) -> str | None:
    """Why llguidance cannot enforce the grammar, if it cannot."""
    failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(pack_grammar(lark), limits=LIMITS)
    return shorten_error(messages[0]) if failed else None


def check_grammar(lark: str) -> None:
    """Raise ValueError if llguidance cannot enforce the grammar."""
    if reason := grammar_error(lark):
        raise ValueError(reason)


def shorten_error(message: str) -> str:
    """An error of llguidance's on one line, without the excerpts that it quotes and underlines."""
    lines = [line.strip() for line in message.splitlines() if not re.match(r"\s*(\d*\s*\||\^+\s*$)| {4}", line)]
    text = " ".join(filter(None, lines))
    text = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: |(?=invalid regex))", "", text)
    text = re.sub(r"Enable 'coerce_one_of'.*", "Use anyOf, or options that cannot overlap", text)
    return text[:300]
