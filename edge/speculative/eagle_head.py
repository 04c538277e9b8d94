"""Runs a bundle's EAGLE head. Each of its rows takes a hidden state and the next token, and predicts the one after."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge.bundle import names
from edge.executor import DecoderGraphs, Logits, chunking
from edge.executor.kv_cache import KVCache
from edge.executor.masks import blocked_value
from edge.executor.state_kinds import GrowingCache
from edge.executor.step import Step, StepCache, TokenInputs

HiddenStates = NDArray[np.float32]

_ROOM_FOR_DRAFTS = 512  # rows of the cache, past the context
_WIDEST_KEPT = 16  # wider steps are a prompt's, and seldom come again


class Prediction(NamedTuple):
    """A row for each of the head's outputs. They are valid until the next call."""

    logits: Logits
    hidden: HiddenStates


class EagleHead:
    """The head's signatures in the decoder's graph, which all sessions share."""

    def __init__(self, decoder: DecoderGraphs) -> None:
        self.decoder = decoder
        self._signature = decoder.graph.signatures[names.EAGLE_DRAFT]
        # On a GPU, which cannot resize them, the signatures take that many rows.
        follow = decoder.graph.signatures[names.EAGLE_FOLLOW]
        self.fixed_width = None if decoder.resizable else follow.inputs[names.POSITIONS].shape[0]
        self.state_kinds = {
            name: GrowingCache(*info, axis=2 if name.startswith(names.EAGLE_KEYS) else 3)
            for name, info in self._signature.inputs.items()
            if name.startswith((names.EAGLE_KEYS, names.EAGLE_VALUES))
        }

    def load(self) -> None:
        """Compile them all, with the one that verifies their drafts, since each later addition would compile again."""
        graph = self.decoder.graph
        verifier = names.TREE if self.decoder.resizable else names.VERIFY
        graph.load(graph.signatures.keys() & {names.EAGLE_FOLLOW, names.EAGLE_DRAFT, names.EAGLE_TOKENS, verifier})

    @functools.cached_property
    def token_ids(self) -> NDArray[np.int32]:
        """The token that each of its logits stands for, as a head may have a smaller vocabulary than the model."""
        graph = self.decoder.graph
        indices = np.arange(self._signature.outputs[names.LOGITS].shape[-1], dtype=np.int32)
        if names.EAGLE_TOKENS not in graph.signatures:
            return indices
        outputs = graph.run(names.EAGLE_TOKENS, {names.POSITIONS: indices[None]}, len(indices))
        return np.asarray(outputs[names.TOKENS][0], np.int32)


class EagleCache:
    """The head's KV cache for one session. The rows of the context come first, and the latest drafts after them."""

    def __init__(self, head: EagleHead) -> None:
        self._decoder = head.decoder
        self._fixed_width = head.fixed_width
        self._capacity = head.decoder.capacity + (0 if head.fixed_width else _ROOM_FOR_DRAFTS)
        self._cache = head.decoder.new_cache_of(head.state_kinds, self._capacity)
        self._blocked = blocked_value(half=head.decoder.on_gpu)
        self._steps = StepCache[EagleStep](2 * _WIDEST_KEPT)  # every narrow width of both signatures
        self.context_rows = 0  # which `follow` can go on from
        self._filled = 0  # those and the drafts

    @property
    def room(self) -> int:
        """How many more drafts fit."""
        return self._capacity - self._filled

    def can_follow(self, rows: int) -> bool:
        """Whether a context of that many rows fits, with the padding of its last call."""
        return rows + (self._fixed_width or 1) - 1 <= self._capacity

    def follow(self, start: int, hidden: HiddenStates, tokens: Sequence[int]) -> Prediction:
        """Replace the rows from `start` on with the model's own hidden states, and predict from the last of them."""
        self.context_rows = self._filled = start
        for count, width in self._chunks(start, len(tokens)):
            step = self._step(names.EAGLE_FOLLOW, width)
            step.positions[:] = np.arange(self._filled, self._filled + width)
            np.multiply(np.arange(self._cache.length) > step.positions[:, None], self._blocked, out=step.mask)
            chunk = slice(self._filled - start, self._filled - start + count)
            prediction = step.run(hidden[chunk], tokens[chunk], self._filled)
            self._filled += count
            self.context_rows = self._filled
        return prediction

    def draft(self, hidden: HiddenStates, tokens: Sequence[int], ancestors: Sequence[Sequence[int]]) -> Prediction:
        """Add rows of one depth. Drafts are numbered as they are added, and each sees the context and its ancestors."""
        step = self._step(names.EAGLE_DRAFT, len(tokens))
        slot = self._filled
        step.positions[:] = self.context_rows + len(ancestors[0])
        step.mask[:, : self.context_rows] = 0
        step.mask[:, self.context_rows :] = self._blocked
        for index, (row, numbers) in enumerate(zip(step.mask, ancestors, strict=True)):
            row[[slot + index, *(self.context_rows + number for number in numbers)]] = 0
        self._filled += len(tokens)
        return step.run(hidden, tokens, slot)

    def _chunks(self, start: int, count: int) -> list[chunking.Chunk]:
        width = self._fixed_width
        if width is None:
            return self._decoder.chunks(start, count, (), logits=False)
        return [chunking.Chunk(min(width, left), width) for left in range(count, 0, -width)]

    def _step(self, name: str, width: int) -> "EagleStep":
        length = self._capacity if self._fixed_width else chunking.cache_length(self._filled + width, self._capacity)
        self._cache.fit(length, length + _ROOM_FOR_DRAFTS, self._filled, self._moving)
        make = functools.partial(EagleStep, self._decoder, name, width, self._cache)
        return (
            make() if width > (self._fixed_width or _WIDEST_KEPT) else self._steps.get(self._cache, (name, width), make)
        )

    @contextlib.contextmanager
    def _moving(self) -> Iterator[None]:
        """A move that is interrupted leaves no usable rows."""
        rows = self.context_rows
        self.context_rows = 0
        yield
        self.context_rows = rows


class EagleStep(Step):
    """Feeds up to `width` rows to the head. The caller fills `positions` and `mask`."""

    def __init__(self, decoder: DecoderGraphs, name: str, width: int, cache: KVCache) -> None:
        signature = decoder.graph.signatures[name]
        embedders = {key: embedder for key, embedder in decoder.embedders.items() if key in signature.inputs}
        self._tokens = TokenInputs(embedders, signature.inputs, width)
        input_shapes = {
            names.ACTIVATIONS: (1, width, signature.inputs[names.ACTIVATIONS].shape[-1]),
            names.POSITIONS: (width,),
            names.MASK: (1, 1, width, cache.length),
            names.EAGLE_LAST: (1, 1, 1, width),
        }
        follows = name == names.EAGLE_FOLLOW
        rows = 1 if follows else width
        output_shapes = {key: (1, rows, signature.outputs[key].shape[-1]) for key in (names.LOGITS, names.ACTIVATIONS)}
        super().__init__(decoder.graph, name, cache, self._tokens.arrays, input_shapes, output_shapes)
        self.positions = self.inputs[names.POSITIONS]
        self.mask = self.inputs[names.MASK][0, 0]

    def run(self, hidden: HiddenStates, tokens: Sequence[int], slot: int) -> Prediction:
        self._tokens.fill(tokens)
        self.inputs[names.ACTIVATIONS][0, : len(tokens)] = hidden
        if (last := self.inputs.get(names.EAGLE_LAST)) is not None:  # this input selects the row to predict from
            last[...] = np.arange(last.size) == len(tokens) - 1
        self.inputs[names.SLOT][0] = slot
        self.call()
        return Prediction(self.logits(), self.output(names.ACTIVATIONS)[0])
