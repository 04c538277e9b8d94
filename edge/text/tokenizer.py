"""A tokenizer.json, behind one interface for tokenizers 0.x and 1.x."""

import itertools
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from edge.bundle.container import Bundle, Kind
from edge.bundle.metadata import read_tokenizer
from edge.bundle.tokenizing import native_tokenizer, tokenizer_faults
from edge.errors import BundleError, UsageError

_LONER = "\U000f0000"  # a private-use character, which no vocabulary merges with what follows it


class Tokenizer:
    """`source` is what it was made from. It never changes, so threads may share it."""

    def __init__(self, source: str) -> None:
        self.source: str | bytes = source
        self._native = native = native_tokenizer(source)
        added = native.added_tokens if hasattr(native, "added_tokens") else native.get_added_tokens_decoder()
        self.added_tokens: dict[int, Any] = dict(added)

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(token_id for token_id, token in self.added_tokens.items() if token.special)

    @cached_property
    def special_texts(self) -> frozenset[str]:
        return frozenset(token.content for token in self.added_tokens.values() if token.special)

    @cached_property
    def byte_level(self) -> bool:
        """Whether its vocabulary spells each byte with a character."""
        space = self.id_of("\u0120")
        return space is not None and self._decode([space, space]).isspace()

    @cached_property
    def verbatim_ids(self) -> frozenset[int]:
        """Added tokens such as "née", whose letters tokenizers 0.x would take for the spellings of bytes."""
        if not self.byte_level:
            return frozenset()
        size = self._native.get_vocab_size(with_added_tokens=False)
        return frozenset(key for key, token in self.added_tokens.items() if key >= size and not token.content.isascii())

    @cached_property
    def start_ids(self) -> list[int]:
        """What the tokenizer's post-processor puts before a text."""
        plain = self.encode("a")
        with tokenizer_faults(_failure):
            wrapped = list(self._native.encode("a", add_special_tokens=True).ids)
        return wrapped[: wrapped.index(plain[0])] if plain else []

    def encode(self, text: str) -> list[int]:
        """Control tokens that are spelled out in `text` become their ids, and none is added."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UsageError(f"the text is not valid Unicode: it holds {text[error.start]!a}") from error
        return self._encode(text)

    def _encode(self, text: str) -> list[int]:
        with tokenizer_faults(_failure):
            return list(self._native.encode(text, add_special_tokens=False).ids)

    def encode_after(self, previous: int, text: str) -> list[int]:
        """The ids of `text` where it follows the token `previous`, so without the space that may begin a whole text."""
        if self._adds_space:
            before = self.added_tokens[previous].content if previous in self.added_tokens else _LONER
            head, ids = self.encode(before), self.encode(before + text)
            if ids[: len(head)] == head:
                return ids[len(head) :]
        return self.encode(text)

    @cached_property
    def _adds_space(self) -> bool:
        return [self.spelling(token) for token in self.encode("a")] != ["a"]

    def decode(self, ids: Sequence[int], *, keep_special: bool = False) -> str:
        """Ids that the tokenizer lacks have no text."""
        # The library's own skipping misses a special token that the normalizer changes.
        shown = [token for token in ids if keep_special or token not in self.special_ids]
        return "".join(
            "".join(self.added_tokens[token].content for token in run) if verbatim else self._decode(list(run))
            for verbatim, run in itertools.groupby(shown, self.verbatim_ids.__contains__)
        )

    def _decode(self, ids: list[int]) -> str:
        try:
            return str(self._native.decode(ids, skip_special_tokens=False))
        except BaseException:  # this runs for every token, so the context manager is entered only on failure
            with tokenizer_faults(_failure):
                raise

    def id_of(self, token: int | str) -> int | None:
        token_id: int | None = self._native.token_to_id(token) if isinstance(token, str) else token
        return token_id

    def spelling(self, token_id: int) -> str | None:
        """A special token's is as a template writes it, though the library gives it normalized."""
        special = token_id in self.special_ids
        token: str | None = self.added_tokens[token_id].content if special else self._native.id_to_token(token_id)
        return token

    def renamed(self, aliases: Mapping[str, str], extra: str) -> "Tokenizer":
        """One that knows these added tokens only by their aliases, and has an `extra` one. Their ids may move."""
        definition = json.loads(self.source)
        added = definition.setdefault("added_tokens", [])
        for token in added:
            token["content"] = aliases.get(token["content"], token["content"])
        last = max([len(definition["model"]["vocab"]) - 1, *(token["id"] for token in added)])
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
        added.append({"id": last + 1, "content": extra, **flags})
        return Tokenizer(json.dumps(definition | {"post_processor": None}))


def _failure(reason: str) -> BundleError:
    return BundleError(f"the model's tokenizer failed ({reason}): convert the model with a sound tokenizer.json")


def load_tokenizer(bundle: Bundle) -> Tokenizer:
    if section := bundle.find(Kind.SENTENCEPIECE):
        from edge.text.spm import SentencePieceTokenizer

        try:
            return SentencePieceTokenizer(bytes(bundle.view(section)))
        except (RuntimeError, ValueError) as error:
            raise bundle.damaged(f"{section.label} section") from error
    source = read_tokenizer(bundle)
    with tokenizer_faults(lambda reason: bundle.damaged("tokenizer section", reason)):
        return Tokenizer(source)
