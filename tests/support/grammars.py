"""Sample schemas and grammars, and ways to follow a grammar byte by byte, with no model."""

import json

import llguidance
import numpy as np

from edge.constraints.distinct import DistinctMatcher, compile_for_bytes
from edge.constraints.matcher import Matcher
from edge.grammars.compiler import bytes_in
from edge.grammars.lark import lark_of
from edge.grammars.sets import GrammarWithSets

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["grå", "<|end|>", None]}, "maxItems": 3},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
LARK = 'start: item ("+" item)~0..2\nitem: NUMBER | "(" NUMBER "*" NUMBER ")"\nNUMBER: /[1-9][0-9]?/\n'

_EVEN_SCORES = np.zeros(256, np.float32)
_FAVOURITES = dict.fromkeys(b'"]}', 300) | dict.fromkeys(b"ab01,@.", 100)


class Follower:
    """Follows the grammar of a schema."""

    def __init__(self, schema):
        self._lark = lark_of("json_schema", json.dumps(schema))
        self._compiled = compile_for_bytes(self._lark)

    def matcher(self):
        if isinstance(self._lark, GrammarWithSets):
            return DistinctMatcher(self._compiled, self._compiled, self._lark.outside)
        return Matcher(self._compiled)

    def admits(self, text):
        """Whether each byte is allowed in its turn, and the text is then complete."""
        matcher = self.matcher()
        for byte in text.encode():
            if byte not in bytes_in(matcher.allowed(_EVEN_SCORES).tobytes()):
                return False
            assert matcher.consume([byte])
        return matcher.is_accepting()

    def walk(self, rng, longest=600):
        """A random answer, or None if it grows too long. It fails where the answer can neither go on nor end."""
        matcher = self.matcher()
        text = bytearray()
        while len(text) < longest:
            allowed = bytes_in(matcher.allowed(_EVEN_SCORES).tobytes())
            if matcher.is_accepting() and (not allowed or rng.random() < 0.3):
                return text.decode()
            assert allowed, text
            text += bytes(rng.choices(allowed, [_FAVOURITES.get(byte, 1) for byte in allowed]))
            assert matcher.consume(text[-1:])
        return None


def tokenizer_of(tokens):
    """llguidance's tokenizer for a list of bytes, of which the last is the end."""

    class Spelled:
        bos_token_id = None
        eos_token_id = len(tokens) - 1

        def __call__(self, text):
            return [tokens.index(bytes([byte])) for byte in text if bytes([byte]) in tokens]

    spelled = Spelled()
    spelled.tokens = tokens
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(spelled))
