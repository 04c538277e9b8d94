"""llguidance's limits on the work for one token do not end a reply, nor spoil a grammar for the next one."""

import itertools
import json

import llguidance
import numpy as np
import pytest

from edge.constraints import matcher as matching
from edge.constraints.matcher import CompiledGrammar, Matcher, TokenIndex
from tests.support.grammars import tokenizer_of

WORDS = [bytes(letters) for length in range(1, 11) for letters in itertools.product(b"ab", repeat=length)]
TOKENS = [*WORDS, b"!", b"c", b"\xff<end>"]
LARK = "start: /[ab]*a[ab]{12}!/"  # the lexer has a state for each way in which the last 13 letters can go


def follow(grammar, text):
    """Write the text as a model would that wants each of its letters. Returns how many tokens each step allowed."""
    matcher = Matcher(grammar)
    counts = []
    for letter in text:
        token = TOKENS.index(letter.encode())
        allowed = np.unpackbits(matcher.allowed(np.zeros(len(TOKENS), np.float32)), bitorder="little")
        assert allowed[token]
        assert not allowed[TOKENS.index(b"c")]
        assert matcher.consume([token])
        counts.append(allowed.sum())
    assert matcher.is_accepting()
    return counts


@pytest.mark.parametrize(("limit", "tries_all"), [({"max_lexer_states": 3000}, True), ({"step_lexer_fuel": 99}, False)])
def test_a_text_goes_on_past_a_limit(monkeypatch, limit, tries_all):
    for name in ("LIMITS", "CATCH_UP_LIMITS"):
        monkeypatch.setattr(matching, name, llguidance.LLParserLimits(**limit))
    grammar = CompiledGrammar(LARK, tokenizer_of(TOKENS), TokenIndex(TOKENS))
    for _ in range(2):
        counts = follow(grammar, "abbabaaabbbaabab" + "a" + "b" * 12 + "!")
        assert (min(counts) >= len(WORDS)) == tries_all


def test_an_object_may_have_500_optional_properties(engine, script):
    schema = {"type": "object", "properties": {f"field_{index}": {"type": "integer"} for index in range(500)}}
    value = {"field_499": 1, "other": "a", "field_7": 2}
    script(engine.tokenize(json.dumps(value)))
    assert json.loads(engine.session().generate("Who?", json_schema=schema, max_tokens=99).text) == value
