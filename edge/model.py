"""A loaded bundle: what every session and conversation of one engine shares."""

import copy
import time
from pathlib import Path
from typing import TYPE_CHECKING

from edge.bundle.container import Bundle
from edge.bundle.metadata import read_metadata
from edge.decoding.options import Options
from edge.decoding.scheduler import Scheduler
from edge.executor import DecoderGraphs, EngineConfig, GraphSet, PrefixCache
from edge.executor.encoders import EncoderCache
from edge.lora import AdapterReader, LoraCache
from edge.prompt.builder import PromptBuilder
from edge.prompt.text_processor import TextProcessor
from edge.speculative.registry import DrafterRegistry
from edge.text.loading import load_tokenizer
from edge.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from edge.constraints.vocabulary import Vocabulary


class LoadedModel:
    """Holds the graphs, the tokenizer, and the caches that outlast a session."""

    def __init__(
        self, path: Path, config: EngineConfig, adapter_reader: AdapterReader, draft_model: Path | None = None
    ) -> None:
        started = time.perf_counter()
        self.path = path
        self.bundle = Bundle(path)
        self.metadata = metadata = read_metadata(self.bundle)
        self.tasks = metadata.tasks
        self.transcription = metadata.extras.transcription
        self.synthesis = metadata.extras.synthesis
        self.graphs = GraphSet(self.bundle, config, resizable=metadata.extras.resizable)
        self.decoder = DecoderGraphs(self.graphs, metadata)

        tokenizer = load_tokenizer(self.bundle)
        self.cache_salt: str | None = None
        self.prefix_cache = PrefixCache(config.prefix_cache_bytes)
        self._encoder_cache = EncoderCache()
        self.prompts = self._prompt_builder(tokenizer)
        self.text = TextProcessor(
            path,
            metadata,
            tokenizer,
            context=self.decoder.context,
            vocabulary_size=self.decoder.vocabulary_size,
            media_markers=self.prompts.markers,
            is_lowered=self.decoder.context < (metadata.context or self.decoder.context),
        )
        self.adapters = LoraCache(self.decoder, self.text, adapter_reader)
        self.options = Options().overridden(metadata.extras.sampling)
        if metadata.pad_token is not None:
            self.decoder.pad_token = tokenizer.id_of(metadata.pad_token) or 0

        self.decoder.load()
        self.scheduler = Scheduler(self.decoder)
        self.drafters = DrafterRegistry(self.decoder)
        if draft_model:
            self.drafters.add_model(draft_model, config, tokenizer)
        self.load_s = time.perf_counter() - started

    def view(self, cache_salt: str | None, text: TextProcessor | None = None) -> "LoadedModel":
        """The same graphs as one caller sees them: with that caller's part of each cache, and an adapter's `text`.

        A cache hit shows in a reply's stats and in its timing, so it would confirm a guess at what someone else has
        sent. Only callers with the same salt therefore share entries, though all share the memory budgets.
        """
        if cache_salt is None and text in (None, self.text):
            return self
        view = copy.copy(self)
        view.cache_salt = cache_salt
        view.text = text or self.text
        view.prefix_cache = self.prefix_cache.salted(cache_salt)
        view.prompts = view._prompt_builder(view.tokenizer)
        return view

    @property
    def tokenizer(self) -> Tokenizer:
        return self.text.tokenizer

    @property
    def vocabulary(self) -> "Vocabulary":
        """The tokens as grammars see them."""
        return self.text.vocabulary.salted(self.cache_salt)

    @property
    def context(self) -> int:
        return self.decoder.context

    @property
    def vocabulary_size(self) -> int:
        return self.decoder.vocabulary_size

    def tokenize(self, text: str) -> list[int]:
        return self.tokenizer.encode(text)

    def reconfigure(self, config: EngineConfig) -> None:
        """Take a config with the same backends and context. Every session keeps its cache."""
        self.graphs.reconfigure(config)
        self.prefix_cache.resize(config.prefix_cache_bytes)
        self.drafters.reconfigure(config)

    def release(self) -> None:
        """Free what can be made again."""
        for part in (self.graphs, self.prefix_cache, self.drafters, self.scheduler):
            part.release()

    def close(self) -> None:
        for part in (self.graphs, self.prefix_cache, self.drafters):
            part.close()
        self.scheduler.release()

    def _prompt_builder(self, tokenizer: Tokenizer) -> PromptBuilder:
        return PromptBuilder(self.metadata.extras, self.decoder, tokenizer, self._encoder_cache, self.cache_salt)
