"""Hands Lark grammars to llguidance, writes the parts that are in its own notation, and tidies its errors."""

import functools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import llguidance
import numpy as np


def _limits(initial_lexer_fuel: int) -> llguidance.LLParserLimits:
    """Where any key of an object may come next, there is too much to do for llguidance's own limits."""
    return llguidance.LLParserLimits(
        initial_lexer_fuel=initial_lexer_fuel,
        step_lexer_fuel=2_000_000,
        max_items_in_row=100_000,
        step_max_items=500_000,
        verbose_errors=False,
    )


LIMITS = _limits(1_000_000)  # a grammar must compile within these
CATCH_UP_LIMITS = _limits(20_000_000)  # leave enough to follow a long text in one go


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


@functools.cache
def byte_tokenizer() -> llguidance.LLTokenizer:
    """A tokenizer whose tokens are the bytes, so that a grammar can be followed with no model."""
    return llguidance.LLTokenizer("byte")


def bytes_in(mask: bytes) -> list[int]:
    """The bytes that a mask over `byte_tokenizer` allows."""
    bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
    return np.flatnonzero(bits[:0xFF]).tolist()  # 0xFF is in no text, and begins special tokens


def is_over_limit(matcher: llguidance.LLMatcher) -> bool:
    """Whether the matcher has given up because its lexer or its parser had too much to do."""
    return matcher.is_error() and any(words in matcher.get_error() for words in ("lexer error", "Too many items"))


def matches_nothing(lark: str) -> bool:
    """Whether no text can follow a grammar that is one terminal. Raises ValueError if llguidance cannot tell."""
    matcher = llguidance.LLMatcher(byte_tokenizer(), pack_grammar(lark), log_level=0, limits=LIMITS)
    if matcher.is_error():
        raise ValueError(shorten_error(matcher.get_error()))
    if bytes_in(matcher.compute_bitmask()):
        return False
    if is_over_limit(matcher):
        raise ValueError(shorten_error(matcher.get_error()))
    return True


def starts_of(lark: str) -> Iterator[tuple[bytes, bool]]:
    """Each start of a text that follows the grammar, depth first, and whether it is complete."""
    start = llguidance.LLMatcher(byte_tokenizer(), pack_grammar(lark), log_level=0, limits=LIMITS)
    pending = [(start, b"")]  # a text, and the matcher that has all but its last byte
    while pending:
        before, text = pending.pop()
        matcher = before.deep_copy()
        matcher.consume_tokens(list(text[-1:]))
        yield text, matcher.is_accepting()
        following = [] if matcher.is_stopped() else bytes_in(matcher.compute_bitmask())
        if matcher.is_error():
            raise ValueError(shorten_error(matcher.get_error()))
        pending += [(matcher, text + bytes([byte])) for byte in reversed(following)]


def shorten_error(message: str) -> str:
    """An error of llguidance's on one line, without the excerpts that it quotes and underlines."""
    lines = [line.strip() for line in message.splitlines() if not re.match(r"\s*(\d*\s*\||\^+\s*$)| {4}", line)]
    text = " ".join(filter(None, lines))
    text = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: |(?=invalid regex))", "", text)
    text = re.sub(r"Enable 'coerce_one_of'.*", "Use anyOf, or options that cannot overlap", text)
    return text[:300]
