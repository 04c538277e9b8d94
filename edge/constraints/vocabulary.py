"""A model's tokens as llguidance sees them, and the masks that it gives over them."""

import copy
import json
import re
import threading
from collections.abc import Sequence
from functools import cached_property

import llguidance
import numpy as np

from edge.bundle.tokenizing import unmarked
from edge.constraints.distinct import DistinctMatcher, compile_for_bytes
from edge.constraints.matcher import CompiledGrammar, Matcher, TokenIndex
from edge.executor import Logits
from edge.grammars.sets import GrammarWithSets
from edge.text.tokenizer import Tokenizer

_NOT_TEXT = b"\xff"  # llguidance gives a token that begins so only to a rule that names it
_KEPT_GRAMMARS = 16
_SHORT_TOKEN_BYTES = 4  # enough for any one character
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
# For each byte of a mask, the most that its eight tokens may score. A look-up has no branches to mispredict.
_CEILINGS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, np.inf, -np.inf).astype(np.float32)


def _byte_level_table() -> dict[int, int]:
    """The byte for each character from U+0100 on, with which byte-level vocabularies spell bytes that do not print."""
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    return {256 + index: byte for index, byte in enumerate(hidden)}


def _token_bytes(tokenizer: Tokenizer, size: int) -> list[bytes]:
    """The bytes that each of `size` tokens adds to a text. Special and unknown tokens are marked as not text."""
    table = _byte_level_table()

    def bytes_of(token: int) -> bytes:
        text = tokenizer.spelling(token)
        if not text or token in tokenizer.special_ids:
            return _NOT_TEXT + (text or f"<[{token}]>").encode()
        if not tokenizer.byte_level:
            byte = _BYTE.fullmatch(text)
            return bytes.fromhex(byte[1]) if byte else unmarked(text).encode()
        if token in tokenizer.verbatim_ids:
            return text.encode()
        try:
            return text.translate(table).encode("latin-1")
        except UnicodeEncodeError:
            return text.encode()

    return [bytes_of(token) for token in range(size)]


class _TokenizerAdapter:
    """A tokenizer with the interface that llguidance asks for.

    Its end token is one past the model's tokens, so that any of those can stand for it.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        self.tokens = [*_token_bytes(tokenizer, size), _NOT_TEXT + b"<[end]>"]
        self.eos_token_id = size

    def __call__(self, text: bytes) -> list[int]:
        """The tokenizer's own ids, unless it would change the text or find a control token in it."""
        ids = self._tokenizer.encode_after(-1, text.decode())
        if all(token < self.eos_token_id for token in ids) and b"".join(self.tokens[token] for token in ids) == text:
            return ids
        return self._encode_greedily(text)

    def _encode_greedily(self, text: bytes) -> list[int]:
        """Take the longest short token each time, until none fits."""
        ids: list[int] = []
        start = 0
        while True:
            for end in range(start + _SHORT_TOKEN_BYTES, start, -1):
                if text[start:end] in self._short_tokens:
                    break
            else:
                return ids
            ids.append(self._short_tokens[text[start:end]])
            start = end

    @cached_property
    def _short_tokens(self) -> dict[bytes, int]:
        return {text: token for token, text in enumerate(self.tokens) if len(text) <= _SHORT_TOKEN_BYTES}


class Vocabulary:
    """Compiles grammars for a model's tokens, and keeps the most recently used.

    `size` is the width of the logits, which may be more than the tokenizer has tokens.
    """

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        self._adapter = _TokenizerAdapter(tokenizer, size)
        self._native = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self._adapter))
        self._index = TokenIndex(self._adapter.tokens)
        self._salt: str | None = None
        self._compiled: dict[tuple[str | None, str], CompiledGrammar] = {}
        self._by_prefix: dict[str, dict[int, bytes]] = {}
        self._lock = threading.Lock()

    def salted(self, salt: str | None) -> "Vocabulary":
        """A view that reuses only the grammars that were compiled with the same salt."""
        view = copy.copy(self)
        view._salt = salt
        return view

    def matcher(self, lark: str) -> Matcher:
        """A new matcher, at the start of the grammar."""
        if isinstance(lark, GrammarWithSets):
            return DistinctMatcher(self.compiled(lark), compile_for_bytes(lark), lark.outside)
        return Matcher(self.compiled(lark))

    def compiled(self, lark: str) -> CompiledGrammar:
        """The grammar for these tokens. Raises UsageError if llguidance refuses it."""
        key = (self._salt, lark)
        with self._lock:
            compiled = self._compiled.pop(key, None) or CompiledGrammar(lark, self._native, self._index)
            self._compiled[key] = compiled
            if len(self._compiled) > _KEPT_GRAMMARS:
                del self._compiled[next(iter(self._compiled))]
            return compiled

    def term(self, marker: str) -> str:
        """A marker in Lark's notation, whether it is made of special tokens, text or both."""
        special = sorted((text for text in self._tokenizer.special_texts if text in marker), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, special))})", marker) if special else [marker]
        terms = []
        for index, part in enumerate(parts):
            if not part:
                continue
            is_special = index % 2
            terms.append(f"<[{self._tokenizer.id_of(part)}]>" if is_special else json.dumps(part, ensure_ascii=False))
        return " ".join(terms)

    def bytes_of(self, token: int) -> bytes:
        """What the token adds to a text, or the spelling of a special one."""
        spelled = self._adapter.tokens[token]
        return spelled.removeprefix(_NOT_TEXT) or spelled

    def ids(self, text: bytes) -> list[int]:
        """Some tokens that spell `text`."""
        return self._native.greedy_tokenize(text.decode(errors="replace"))

    def tokens_starting_with(self, text: str) -> dict[int, bytes]:
        """The tokens that begin with `text`, each with what it has beyond that."""
        if text not in self._by_prefix:
            head = text.encode()
            tokens = enumerate(self._adapter.tokens)
            found = {token: spelled[len(head) :] for token, spelled in tokens if spelled.startswith(head)}
            if text in self._tokenizer.special_texts and (special := self._tokenizer.id_of(text)) is not None:
                found[special] = b""
            self._by_prefix[text] = found
        return self._by_prefix[text]


def keep_allowed(scores: Logits, matchers: Sequence[Matcher]) -> None:
    """Set the scores of the tokens that none of the matchers can take to -inf."""
    mask = np.zeros(-(-len(scores) // 8), np.uint8)
    for matcher in matchers:
        mask |= matcher.allowed(scores)[: len(mask)]
    np.minimum(scores, _CEILINGS.take(mask, axis=0).reshape(-1)[: len(scores)], out=scores)
