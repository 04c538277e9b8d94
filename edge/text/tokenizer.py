"""A tokenizer.json, behind one interface for tokenizers 0.x and 1.x."""

import itertools
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from edge.bundle.tokenizing import native_tokenizer, tokenizer_faults
from edge.errors import BundleError, UsageError

_UNMERGED = "\U000f0000"  # a private-use character, which no vocabulary merges with what follows it


class Tokenizer:
    """Encodes and decodes text. `source` is the definition that it was made from.

    It never changes, so threads may share it.
    """

    def __init__(self, source: str) -> None:
        self.source: str | bytes = source
        native = native_tokenizer(source)
        self._native = native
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
        """The added tokens that must bypass the decoder, such as "née".

        tokenizers 0.x would take their letters for the spellings of bytes.
        """
        if not self.byte_level:
            return frozenset()
        size = self._native.get_vocab_size(with_added_tokens=False)
        return frozenset(key for key, token in self.added_tokens.items() if key >= size and not token.content.isascii())

    @cached_property
    def start_ids(self) -> list[int]:
        """The ids that the tokenizer's post-processor puts before a text."""
        plain = self.encode("a")
        with tokenizer_faults(_failure):
            wrapped = list(self._native.encode("a", add_special_tokens=True).ids)
        return wrapped[: wrapped.index(plain[0])] if plain else []

    def encode(self, text: str) -> list[int]:
        """The ids of `text`. Control tokens that are spelled out in it become their ids, and none is added."""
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
            before = self.added_tokens[previous].content if previous in self.added_tokens else _UNMERGED
            head = self.encode(before)
            ids = self.encode(before + text)
            if ids[: len(head)] == head:
                return ids[len(head) :]
        return self.encode(text)

    @cached_property
    def _adds_space(self) -> bool:
        return [self.spelling(token) for token in self.encode("a")] != ["a"]

    def decode(self, ids: Sequence[int], *, keep_special: bool = False) -> str:
        """The text of `ids`. Ids that the tokenizer lacks have no text."""
        # The library's own skipping misses a special token that the normalizer changes.
        shown = [token for token in ids if keep_special or token not in self.special_ids]
        texts = []
        for is_verbatim, run in itertools.groupby(shown, self.verbatim_ids.__contains__):
            if is_verbatim:
                texts += [self.added_tokens[token].content for token in run]
            else:
                texts.append(self._decode(list(run)))
        return "".join(texts)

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
        """The token's entry in the vocabulary.

        A special token is spelled as a template writes it, though the library would give it normalized.
        """
        special = token_id in self.special_ids
        token: str | None = self.added_tokens[token_id].content if special else self._native.id_to_token(token_id)
        return token

    def with_aliases(self, aliases: Mapping[str, str], extra: str) -> "Tokenizer":
        """A copy that knows some added tokens only by their aliases, and has an `extra` one. Their ids may move."""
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
