"""The LoRA adapters that an engine has loaded."""

import os
import threading
from collections import OrderedDict
from dataclasses import dataclass, replace

from edge import resolve
from edge.bundle.metadata import Metadata
from edge.decoding.options import STRENGTH
from edge.executor import DecoderGraphs, LoraAdapter
from edge.storage.files import user_path
from edge.text.tokenizer import Tokenizer

AdapterSource = str | os.PathLike[str]

_KEPT = 4  # beyond those that are in use


@dataclass(frozen=True)
class LoadedAdapter:
    """The metadata and the tokenizer are the bundle's, but for what was saved with the adapter."""

    weights: LoraAdapter
    metadata: Metadata
    tokenizer: Tokenizer


class LoraCache:
    def __init__(self, decoder: DecoderGraphs, metadata: Metadata, tokenizer: Tokenizer) -> None:
        self._decoder = decoder
        self._metadata = metadata
        self._tokenizer = tokenizer
        self._loaded: OrderedDict[str, LoadedAdapter] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, source: AdapterSource | None, scale: float) -> LoadedAdapter | None:
        """A folder is read again if its files have changed."""
        scale = STRENGTH("lora_scale", scale)
        if source is None:
            return None
        path = user_path("lora", source)
        key = repr((path.resolve(), resolve.checkpoint_files(path)) if path.is_dir() else source)
        with self._lock:
            if key not in self._loaded:
                self._loaded[key] = self._load(source)
            self._loaded.move_to_end(key)
            if len(self._loaded) > _KEPT:
                self._loaded.popitem(last=False)
            loaded = self._loaded[key]
        return replace(loaded, weights=loaded.weights.scaled(scale)) if scale else None

    def _load(self, source: AdapterSource) -> LoadedAdapter:
        lora = resolve.open_adapter(source)
        weights = LoraAdapter.load(self._decoder, os.fspath(source), lora.factors)
        tokenizer = self._tokenizer
        assert isinstance(tokenizer.source, str)  # only edge-lm's own bundles take adapters
        metadata, definition = resolve.adapt_chat(lora, self._metadata, tokenizer.source)
        if definition != tokenizer.source:
            tokenizer = Tokenizer(definition)
        return LoadedAdapter(weights, metadata, tokenizer)
