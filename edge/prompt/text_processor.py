"""All that a model knows of text: its tokenizer, its chat template, and the tokens that start and end a text."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from edge.bundle.metadata import Metadata
from edge.decoding.request import StopSequence
from edge.errors import ContextError, TemplateError, UsageError
from edge.templates.chat_template import ChatTemplate
from edge.templates.markup import Markup
from edge.text.chat import ChatEncoder
from edge.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from edge.constraints.vocabulary import Vocabulary

_MOST_CHARACTERS = 128  # for each token of the context, which no real text comes near


class TextProcessor:
    """A bundle has one, and so has each LoRA adapter that was saved with a tokenizer or a template of its own.

    `media_markers` are the texts that stand for pictures and clips in a prompt, which a message may not forge.
    `is_lowered` says that the engine has asked for a smaller `context` than the bundle's.
    """

    def __init__(
        self,
        path: Path,
        metadata: Metadata,
        tokenizer: Tokenizer,
        *,
        context: int,
        vocabulary_size: int,
        media_markers: Collection[str],
        is_lowered: bool,
    ) -> None:
        self.metadata = metadata
        self.tokenizer = tokenizer
        self.start_token = _start_token(metadata, tokenizer)
        self.end_tokens, self.stop_sequences = _endings(metadata, tokenizer)
        self._path = path
        self._vocabulary_size = vocabulary_size
        self._media_markers = media_markers
        self._context = context
        self._is_lowered = is_lowered

    def replaced(self, metadata: Metadata, definition: str) -> "TextProcessor":
        """One for the same graphs, with other metadata and with `definition` as its tokenizer.json."""
        same_tokenizer = definition == self.tokenizer.source
        if same_tokenizer and metadata == self.metadata:
            return self
        return TextProcessor(
            self._path,
            metadata,
            self.tokenizer if same_tokenizer else Tokenizer(definition),
            context=self._context,
            vocabulary_size=self._vocabulary_size,
            media_markers=self._media_markers,
            is_lowered=self._is_lowered,
        )

    @cached_property
    def markup(self) -> Markup:
        """The chat template, and how it marks thoughts and tool calls."""
        extras = self.metadata.extras
        source = extras.source_template or self.metadata.template
        if source is None:
            cure = "complete plain text with --raw or Engine.session()"
            raise TemplateError(f"{self._path} has no chat template: {cure}")
        start = None if self.start_token is None else self.tokenizer.spelling(self.start_token)
        tokens = {"bos_token": start or "", **extras.template_tokens}
        if self.end_tokens and not extras.source_template:
            tokens["eos_token"] = self.tokenizer.spelling(min(self.end_tokens)) or ""
        added = {token.content for token in self.tokenizer.added_tokens.values()}
        return Markup(ChatTemplate(source, tokens), added, self.metadata.thought)

    @cached_property
    def chat_encoder(self) -> ChatEncoder:
        # A checkpoint's own template writes the start token itself. One that was made for LiteRT-LM leaves it out.
        start = None if self.metadata.extras.source_template else self.start_token
        check_length = partial(_check_length, self._context)  # a bound method would make a reference cycle
        return ChatEncoder(self.tokenizer, self.markup, self._media_markers, self.end_tokens, start, check_length)

    @cached_property
    def vocabulary(self) -> "Vocabulary":
        """The tokens as grammars see them. Making it takes a pass over them all, so it waits for the first grammar."""
        from edge.constraints.vocabulary import Vocabulary

        return Vocabulary(self.tokenizer, self._vocabulary_size)

    def encode_start(self, text: str) -> list[int]:
        """The ids of a plain text, behind one start token if the tokenizer or the bundle asks for it."""
        self.check_length(len(text))
        ids = self.tokenizer.encode(text)
        start = self.tokenizer.start_ids if self.start_token is None else [self.start_token]
        return ids if ids[: len(start)] == start else start + ids

    def encode_after(self, before: Sequence[int], text: str) -> list[int]:
        """The ids of a text that goes on from the ids `before`."""
        self.check_length(len(text))
        if before == self.encode_start(""):
            return self.tokenizer.encode(text)
        return self.tokenizer.encode_after(before[-1], text)

    def hidden_tokens(self, skip_special_tokens: bool) -> frozenset[int]:
        """The special tokens that have no text in a reply. Those that end one come only with `ignore_eos`."""
        special = self.tokenizer.special_ids
        return special if skip_special_tokens else special & self.end_tokens

    def check_ids(self, ids: Iterable[int], where: str) -> None:
        size = self._vocabulary_size
        for token in ids:
            if not 0 <= token < size:
                raise UsageError(f"{where} has the token id {token}, but the model's ids run from 0 to {size - 1:,}")

    def token_limit(self, max_context: int | None) -> int:
        """The most tokens that a chat may hold under that option, which can only lower the context."""
        return min(self._context, max_context or self._context)

    def check_fits(self, tokens: int, *, replying: bool, max_context: int | None = None) -> None:
        """Raise ContextError unless the context holds `tokens` and, if `replying`, one more."""
        limit = self.token_limit(max_context)
        if tokens + replying > limit:
            cure = "load it with a larger context" if self._is_lowered else "convert with a larger --context"
            if limit < self._context:
                cure = "raise max_context"
            raise ContextError(
                f"the prompt comes to {tokens:,} tokens{' and needs room for a reply' if replying else ''}, but the "
                f"context holds {limit:,}: shorten it, start afresh, or {cure}",
                tokens + replying,
                limit,
            )

    def check_length(self, characters: int, messages: int = 0) -> None:
        """Refuse a prompt that is too large to fit, before it is tokenized."""
        _check_length(self._context, characters, messages)


def _check_length(context: int, characters: int, messages: int = 0) -> None:
    """Counting the tokens of a huge prompt would take minutes and gigabytes, and could not be cancelled."""
    least = max(-(-characters // _MOST_CHARACTERS), messages)
    if least > context:
        size = f"{messages:,} messages" if messages > context else f"{characters:,} characters"
        message = f"the prompt has {size}, but the context holds {context:,} tokens: shorten it"
        raise ContextError(message, least, context)


def _start_token(metadata: Metadata, tokenizer: Tokenizer) -> int | None:
    if metadata.start_token is None:
        return None
    token = tokenizer.id_of(metadata.start_token)
    if token is None:  # it is a text of several tokens, of which LiteRT-LM takes the first
        return next(iter(tokenizer.encode(str(metadata.start_token))), None)
    return token


def _endings(metadata: Metadata, tokenizer: Tokenizer) -> tuple[set[int], set[StopSequence]]:
    """The tokens that end a reply, and the longer sequences that do.

    A sequence that holds another ending is left out: all it could do is take the reply's last mark of punctuation.
    """
    endings = set(map(tuple, metadata.stop_sequences))
    for stop in metadata.stop_tokens:
        token = tokenizer.id_of(stop)
        endings.add(tuple(tokenizer.encode(str(stop))) if token is None else (token,))

    def holds_another(ids: StopSequence) -> bool:
        parts = (ids[start:end] for end in range(len(ids) + 1) for start in range(end))
        return any(part != ids and part in endings for part in parts)

    tokens = {ids[0] for ids in endings if len(ids) == 1}
    sequences = {ids for ids in endings if len(ids) > 1 and not holds_another(ids)}
    return tokens, sequences
