"""A loaded bundle: what every session and conversation of one engine shares."""

import copy
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from edge.bundle.container import Bundle
from edge.bundle.metadata import read_metadata
from edge.decoding.options import Options
from edge.decoding.scheduler import Request
from edge.decoding.stops import read_endings
from edge.errors import ContextError, TemplateError, UsageError
from edge.executor import DecoderGraphs, EngineConfig, PrefixCache, Token, ids_of
from edge.lora import LoadedAdapter, LoraCache
from edge.prompt.builder import PromptBuilder
from edge.speculative.registry import DrafterRegistry
from edge.templates.chat_template import ChatTemplate
from edge.templates.markup import Markup
from edge.text.chat import ChatEncoder
from edge.text.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from edge.constraints.vocabulary import Vocabulary

_MOST_CHARACTERS = 128  # for each token of the context, which no real text comes near


class LoadedModel:
    def __init__(self, path: Path, setup: EngineConfig, prefix_bytes: int, draft_model: Path | None = None) -> None:
        started = time.perf_counter()
        self.path = path
        self.bundle = bundle = Bundle(path)
        self._metadata = metadata = read_metadata(bundle)
        self.decoder = DecoderGraphs(bundle, metadata, setup)
        self.check_length = partial(_check_length, self.decoder.context)
        self._context_lowered = setup.context not in (None, metadata.context)
        self.tokenizer = load_tokenizer(bundle)
        self.layout = PromptBuilder(metadata.extras, self.decoder, self.tokenizer)
        self.prefixes = PrefixCache(prefix_bytes)
        self.adapters = LoraCache(self.decoder, metadata, self.tokenizer)
        self.transcription, self.synthesis = metadata.extras.transcription, metadata.extras.synthesis
        self.only_task = metadata.extras.only_task
        self.options = Options().overridden(metadata.extras.sampling)
        self.start_token = None if metadata.start_token is None else self.tokenizer.id_of(metadata.start_token)
        if self.start_token is None and isinstance(metadata.start_token, str):  # LiteRT-LM takes the text's first token
            self.start_token = next(iter(self.tokenizer.encode(metadata.start_token)), None)
        self.end_tokens, self._end_sequences = read_endings(metadata, self.tokenizer)
        if metadata.pad_token is not None:
            self.decoder.pad_token = self.tokenizer.id_of(metadata.pad_token) or 0
        self.decoder.load()
        self.drafting = DrafterRegistry(self.decoder)
        if draft_model:
            self.drafting.add_model(draft_model, setup, self.tokenizer, prefix_bytes // 4)
        self.load_s = time.perf_counter() - started

    def adapted(self, adapter: LoadedAdapter) -> "LoadedModel":
        """The same graphs and caches, with the tokenizer and the chat template that the adapter was trained with."""
        if adapter.metadata == self._metadata and adapter.tokenizer is self.tokenizer:
            return self
        model = copy.copy(self)
        model._metadata = adapter.metadata
        model.tokenizer = adapter.tokenizer
        model.layout = PromptBuilder(adapter.metadata.extras, self.decoder, adapter.tokenizer)
        model.end_tokens, model._end_sequences = read_endings(adapter.metadata, adapter.tokenizer)
        for name in ("markup", "chat_encoder", "vocabulary"):
            vars(model).pop(name, None)  # each is made again at its first use
        return model

    def release(self) -> None:
        for part in (self.decoder, self.prefixes, self.drafting):
            part.release()

    def close(self) -> None:
        for part in (self.decoder, self.prefixes, self.drafting):
            part.close()

    @cached_property
    def markup(self) -> Markup:
        extras = self._metadata.extras
        source = extras.source_template or self._metadata.template
        if source is None:
            raise TemplateError(f"{self.path} has no chat template: complete plain text with --raw or Engine.session()")
        start = None if self.start_token is None else self.tokenizer.spelling(self.start_token)
        tokens = {"bos_token": start or "", **extras.template_tokens}
        if self.end_tokens and not extras.source_template:
            tokens["eos_token"] = self.tokenizer.spelling(min(self.end_tokens)) or ""
        template = ChatTemplate(source, tokens)
        added = {token.content for token in self.tokenizer.added_tokens.values()}
        return Markup(template, added, self._metadata.thought)

    @cached_property
    def chat_encoder(self) -> ChatEncoder:
        reserved = [text for markers in self.layout.markers for text in (markers.placeholder, markers.token)]
        start = None if self._metadata.extras.source_template else self.start_token
        return ChatEncoder(self.tokenizer, self.markup, reserved, self.end_tokens, start, self.check_length)

    @cached_property
    def vocabulary(self) -> "Vocabulary":
        from edge.constraints.vocabulary import Vocabulary

        return Vocabulary(self.tokenizer, self.decoder.vocabulary)

    def opening(self, text: str) -> list[int]:
        """The ids of a plain text, behind one start token if the tokenizer or the bundle asks for it."""
        self.check_length(len(text))
        ids = self.tokenizer.encode(text)
        start = self.tokenizer.start_ids if self.start_token is None else [self.start_token]
        return ids if ids[: len(start)] == start else start + ids

    def continuing(self, before: Sequence[int], text: str) -> list[int]:
        """The ids of a text that goes on from some tokens."""
        self.check_length(len(text))
        if before == self.opening(""):
            return self.tokenizer.encode(text)
        return self.tokenizer.encode_after(before[-1], text)

    def request(self, prompt: Sequence[Token], options: Options, echo: str, negative: Sequence[Token] = ()) -> Request:
        """Raises unless the model can take the prompt and the options."""
        self.check_ids(ids_of([*prompt, *negative]), "the prompt")
        self.check_ids(options.logit_bias, "logit_bias")
        self.check_ids(options.stop_token_ids, "stop_token_ids")
        self.check_fits(length := max(len(prompt), len(negative)), replying=True)
        # The checkpoint's own bans and biases hold beside the caller's.
        suppressed = (*self.options.suppress_tokens, *options.suppress_tokens)
        biases = {**self.options.logit_bias, **options.logit_bias}
        options = replace(options, suppress_tokens=suppressed, logit_bias=biases)
        if options.max_tokens is None and options.max_length is not None:
            options = replace(options, max_tokens=_tokens_left(len(prompt), options.max_length))
        end_tokens = {*options.stop_token_ids, *(() if options.ignore_eos else self.end_tokens)}
        room = self.decoder.context - length
        echo, sequences = echo if options.echo else "", () if options.ignore_eos else self._end_sequences
        hidden = self.hidden_tokens(options.skip_special_tokens)
        return Request(
            prompt, options, end_tokens, room, echo, negative=negative, end_sequences=sequences, hidden_tokens=hidden
        )

    def hidden_tokens(self, skip_special_tokens: bool) -> frozenset[int]:
        """The special tokens that have no text in a reply. Those that end one come only with `ignore_eos`."""
        special = self.tokenizer.special_ids
        return special if skip_special_tokens else special & self.end_tokens

    def check_ids(self, ids: Iterable[int], where: str) -> None:
        size = self.decoder.vocabulary
        for token in ids:
            if not 0 <= token < size:
                raise UsageError(f"{where} has the token id {token}, but the model's ids run from 0 to {size - 1:,}")

    def check_fits(self, tokens: int, *, replying: bool) -> None:
        """Raise ContextError unless the context holds `tokens` and, if `replying`, one more."""
        limit = self.decoder.context
        if tokens + replying > limit:
            cure = "load it with a larger context" if self._context_lowered else "convert with a larger --context"
            raise ContextError(
                f"the prompt comes to {tokens:,} tokens{' and needs room for a reply' if replying else ''}, but the "
                f"context holds {limit:,}: shorten it, start afresh, or {cure}",
                tokens + replying,
                limit,
            )


def _tokens_left(prompt_length: int, max_length: int) -> int:
    if prompt_length >= max_length:
        message = f"the prompt comes to {prompt_length:,} tokens, but max_length is {max_length:,}"
        raise ContextError(f"{message}: shorten it, or give max_tokens", prompt_length + 1, max_length)
    return max_length - prompt_length


def _check_length(context: int, characters: int, messages: int = 0) -> None:
    """Counting the tokens of a huge prompt would take minutes and gigabytes, and could not be cancelled."""
    if (least := max(-(-characters // _MOST_CHARACTERS), messages)) > context:
        size = f"{messages:,} messages" if messages > context else f"{characters:,} characters"
        raise ContextError(
            f"the prompt has {size}, but the context holds {context:,} tokens: shorten it", least, context
        )
