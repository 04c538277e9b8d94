"""JSON schemas, regular expressions and Lark grammars, as the grammars that llguidance reads."""

import json
import re
from collections.abc import Mapping
from typing import Any

import llguidance

from edge.errors import UsageError

# Where any key of an object may come next, the parser has items for each, which is too many for its own limits.
LIMITS = llguidance.LLParserLimits(max_items_in_row=20_000, step_max_items=500_000, verbose_errors=False)


def json_rule(schema: Mapping[str, Any]) -> str:
    """The body of llguidance's own Lark rule for a schema, with no white space."""
    return f"%json {json.dumps({**schema, 'x-guidance': {'whitespace_flexible': False}})}"


def regex_term(pattern: str) -> str:
    return f"/{llguidance.regex_to_lark(pattern, 'd')}/" if pattern else '""'


def packed(lark: str) -> str:
    """Without `no_forcing`, text that the grammar fixes could be written only in the tokenizer's own tokens."""
    return json.dumps({"grammars": [{"lark_grammar": lark + '\n%llguidance {"no_forcing": true}'}]})


def problem(lark: str) -> str | None:
    """Why llguidance cannot enforce the grammar, if it cannot."""
    failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(packed(lark), limits=LIMITS)
    return one_line(messages[0]) if failed else None


def one_line(message: str) -> str:
    """Without the excerpts that llguidance quotes and underlines."""
    lines = [line.strip() for line in message.splitlines() if not re.match(r"\s*(\d*\s*\||\^+\s*$)| {4}", line)]
    text = re.sub(
        r"^at \d+\(\d+\): (failed to compile JSON schema: |(?=invalid regex))", "", " ".join(filter(None, lines))
    )
    return re.sub(r"Enable 'coerce_one_of'.*", "Use anyOf, or options that cannot overlap", text)[:300]


def lark_of(option: str, value: str) -> str:
    """The Lark grammar for a value of the option json_schema, regex or grammar."""
    try:
        if option == "json_schema":
            return _checked(_schema_grammar(json.loads(value)))
        return _checked(f"start: {regex_term(value)}" if option == "regex" else value)
    except ValueError as error:
        raise UsageError(f"{option} cannot be enforced, so correct or simplify it: {error}") from error


def _schema_grammar(schema: dict[str, Any]) -> str:
    from edge.grammars.schemas import SchemaRules

    _checked(f"start: {json_rule(schema)}")  # llguidance names the mistakes, and the keywords that no grammar holds
    rules = SchemaRules(schema, "json")
    return "\n".join([f"start: {rules.rule()}", *rules.lines])


def _checked(lark: str) -> str:
    if reason := problem(lark):
        raise ValueError(reason)
    return lark
