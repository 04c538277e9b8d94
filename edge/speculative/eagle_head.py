"""Runs a bundle's EAGLE head. Each of its rows takes a hidden state and the next token, and predicts the one after."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge.backends import allocate
from edge.bundle import names
from edge.executor import chunking
from edge.executor.decoder import DecoderGraphs
from edge.executor.embedder import TokenInputs
from edge.executor.kv_cache import CacheLayout, KVCache
from edge.executor.masks import BLOCKED

Floats = NDArray[np.float32]

_ROOM_FOR_DRAFTS = 512  # rows of the cache, past the context
_WIDEST_KEPT = 16  # wider steps are a prompt's, and seldom come again


class Prediction(NamedTuple):
    """Valid until the next call."""

    logits: Floats
    hidden: Floats


class EagleHead:
    """What an engine's sessions share."""

    def __init__(self, decoder: DecoderGraphs) -> None:
        self.decoder = decoder
        self._signature = signature = decoder.graph.signatures[names.EAGLE_DRAFT]
        self.layouts = {
            name: CacheLayout(*info, axis=2 if name.startswith(names.EAGLE_KEYS) else 3)
            for name, info in signature.inputs.items()
            if name.startswith((names.EAGLE_KEYS, names.EAGLE_VALUES))
        }

    def load(self) -> None:
        """With the signature that verifies its trees, since each later addition would compile the graph again."""
        graph = self.decoder.graph
        graph.load(graph.signatures.keys() & {names.EAGLE_FOLLOW, names.EAGLE_DRAFT, names.EAGLE_TOKENS, names.TREE})

    @functools.cached_property
    def token_ids(self) -> NDArray[np.int32]:
        """The token that each of its logits stands for."""
        graph, indices = self.decoder.graph, np.arange(self._signature.outputs[names.LOGITS].shape[-1], dtype=np.int32)
        if names.EAGLE_TOKENS not in graph.signatures:
            return indices
        found = graph.run(names.EAGLE_TOKENS, {names.POSITIONS: indices[None]}, len(indices))
        return np.asarray(found[names.TOKENS][0], np.int32)


class EagleCache:
    """One session's. The rows of the context come first, and those of the latest drafts after them."""

    def __init__(self, head: EagleHead) -> None:
        self._decoder = head.decoder
        self._capacity = head.decoder.context + _ROOM_FOR_DRAFTS
        self._cache = KVCache(head.decoder.graph, head.layouts, self._capacity)
        self._steps: dict[tuple[str, int], _Step] = {}
        self._followed = self._filled = 0

    @property
    def rows(self) -> int:
        """Of the context, which `follow` can go on from."""
        return self._followed

    @property
    def room(self) -> int:
        return self._capacity - self._filled

    def follow(self, start: int, hidden: Floats, tokens: Sequence[int]) -> Prediction:
        """Replace the rows from `start` on, with at least one of the model's own. Only the last is predicted from."""
        done, self._followed, self._filled = 0, start, start
        for count, _ in self._decoder.chunks(start, len(tokens), (), logits=False):
            step, part = self._step(names.EAGLE_FOLLOW, count), slice(done, done + count)
            step.positions[:] = np.arange(self._filled, self._filled + count)
            np.multiply(np.arange(self._cache.window) > step.positions[:, None], BLOCKED, out=step.mask)
            prediction = step.run(hidden[part], tokens[part], self._filled)
            done, self._followed, self._filled = done + count, self._filled + count, self._filled + count
        return prediction

    def draft(self, hidden: Floats, tokens: Sequence[int], ancestors: Sequence[Sequence[int]]) -> Prediction:
        """Add rows of one depth. Drafts are numbered as they are added, and each sees the context and its ancestors."""
        step, slot = self._step(names.EAGLE_DRAFT, len(tokens)), self._filled
        step.positions[:] = self._followed + len(ancestors[0])
        step.mask[:, : self._followed], step.mask[:, self._followed :] = 0, BLOCKED
        for index, (row, numbers) in enumerate(zip(step.mask, ancestors, strict=True)):
            row[[slot + index, *(self._followed + number for number in numbers)]] = 0
        self._filled += len(tokens)
        return step.run(hidden, tokens, slot)

    def _step(self, name: str, width: int) -> "_Step":
        cache, window = self._cache, chunking.window(self._filled + width, self._capacity)
        if not window <= cache.window <= window + _ROOM_FOR_DRAFTS:
            kept, self._followed, self._steps = self._followed, 0, {}  # a move that is cut short leaves nothing usable
            cache.resize(window, keep=self._filled)
            self._followed = kept
        step = self._steps.get((name, width)) or _Step(self._decoder, name, width, cache)
        if width <= _WIDEST_KEPT:
            self._steps[name, width] = step
        return step


class _Step:
    """One signature at one width, bound to the cache at its current window."""

    def __init__(self, decoder: DecoderGraphs, name: str, width: int, cache: KVCache) -> None:
        signature = decoder.graph.signatures[name]
        declared, follows = signature.inputs, name == names.EAGLE_FOLLOW
        embedders = {key: embedder for key, embedder in decoder.embedders.items() if key in declared}
        self._sources = TokenInputs(embedders, declared, width)
        self._inputs = inputs = {
            **self._sources.arrays,
            names.ACTIVATIONS: allocate((1, width, declared[names.ACTIVATIONS].shape[-1]), "float32"),
            names.POSITIONS: allocate((width,), "int32"),
            names.SLOT: allocate((1,), "int32"),
            names.MASK: allocate((1, 1, width, cache.window), "float32"),
        }
        if follows:
            inputs[names.EAGLE_LAST] = allocate((1, 1, 1, width), "float32")
            inputs[names.EAGLE_LAST][..., -1] = 1
        self.positions, self.mask = inputs[names.POSITIONS], inputs[names.MASK][0, 0]
        outputs = {
            key: allocate((1, 1 if follows else width, signature.outputs[key].shape[-1]), "float32")
            for key in (names.LOGITS, names.ACTIVATIONS)
        }
        self._prediction = Prediction(outputs[names.LOGITS][0], outputs[names.ACTIVATIONS][0])
        self._call = cache.bind(name, inputs, outputs)

    def run(self, hidden: Floats, tokens: Sequence[int], slot: int) -> Prediction:
        self._sources.fill(tokens)
        self._inputs[names.ACTIVATIONS][0], self._inputs[names.SLOT][0] = hidden, slot
        self._call()
        return self._prediction
