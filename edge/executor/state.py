"""A KV cache together with the tokens that it holds, and snapshots of that."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.executor.kv_cache import KVCache
from edge.executor.tokens import Slot, Token


@dataclass(frozen=True)
class Snapshot:
    """A copy of a sequence's state, which another executor of the same bundle can load."""

    tokens: Sequence[Token]
    arrays: Mapping[str, NDArray[Any]]  # a checkpoint of each state tensor
    long_rope: bool = False  # see `SequenceState.long_rope`
    activations: NDArray[np.float32] | None = None  # of the first tokens, or of all


class SequenceState:
    """One thread advances it. Others may take a snapshot meanwhile, so whoever changes it holds `lock`."""

    def __init__(
        self, cache: KVCache, adapter: str | None, can_rewind: bool, activations: NDArray[np.float32] | None
    ) -> None:
        self.cache = cache
        self.activations = activations  # a row for each position, if the bundle has a drafter that reads them
        self.can_rewind = can_rewind
        self.adapter = adapter  # the key of the LoRA adapter with which the cache is computed
        self.salt: str | None = None  # the prefix cache lends it only to callers with the same one
        self.tokens: list[Token] = []
        self.long_rope = False  # whether it is computed for a sequence past the model's rotary switch
        self.lock = threading.RLock()

    def reusable_length(self, sequence: Sequence[Token]) -> int:
        """How many of the tokens that `sequence` begins with need not be computed again.

        A state that cannot be rewound gives all its tokens or none.
        """
        with self.lock:
            held = len(self.tokens)
            pairs = enumerate(zip(self.tokens, sequence, strict=False))
            count = next((index for index, (old, new) in pairs if old != new), min(held, len(sequence)))
            last = self.tokens[count - 1] if count else None
        # The rows of a picture that attends both ways depend on each other, so a part of them is of no use.
        if isinstance(last, Slot) and last.span.bidirectional and last.row + 1 < last.span.count:
            count -= last.row + 1
        return count if self.can_rewind or count == held else 0

    def snapshot(self, sequence: Sequence[Token] | None = None) -> Snapshot:
        """A copy of all, or of the part that `sequence` can reuse."""
        with self.lock:
            tokens = list(self.tokens if sequence is None else sequence[: self.reusable_length(sequence)])
            arrays = self.cache.checkpoint(len(tokens)) if tokens else {}
            activations = None if self.activations is None else self.activations[: len(tokens)].copy()
            return Snapshot(tokens, arrays, self.long_rope, activations)

    def trim(self) -> None:
        """Give up the room to grow, which is reserved for a whole context. Only snapshots can be taken afterwards."""
        self.cache.trim()
        if self.activations is not None:
            self.activations = self.activations[: len(self.tokens)].copy()

    @contextlib.contextmanager
    def rewriting(self) -> Iterator[None]:
        """For work that changes the cache in place. If it is interrupted, the state is left with no tokens."""
        tokens = self.tokens
        self.tokens = []
        yield
        self.tokens = tokens
