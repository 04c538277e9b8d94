"""A KV cache with the tokens that it holds, and copies of that."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.executor.kv_cache import KVCache
from edge.executor.tokens import Slot, Token


@dataclass(frozen=True)
class Snapshot:
    tokens: Sequence[Token]
    arrays: Mapping[str, NDArray[Any]]  # only the positions that are filled
    long: bool = False
    activations: NDArray[np.float32] | None = None  # of the first tokens, or of all


class SequenceState:
    """One thread advances it. Others may copy it, so whoever changes it holds `lock`."""

    def __init__(
        self, cache: KVCache, adapter: str | None, rewinds: bool, activations: NDArray[np.float32] | None
    ) -> None:
        self.cache = cache
        self.activations = activations  # a row for each position, if the bundle has a drafter that reads them
        self.rewinds = rewinds  # a ring or a recurrent state cannot go back, so it gives all its tokens or none
        self.adapter = adapter  # the key of the one with which the cache is computed
        self.salt: str | None = None  # the prefix cache lends it only to callers with the same one
        self.tokens: list[Token] = []
        self.long = False  # whether it is computed for a sequence past the model's rotary switch
        self.lock = threading.RLock()

    def shared(self, sequence: Sequence[Token]) -> int:
        """How many of the tokens that `sequence` begins with the cache can give."""
        with self.lock:
            pairs = enumerate(zip(self.tokens, sequence, strict=False))
            count = next((index for index, (old, new) in pairs if old != new), min(len(self.tokens), len(sequence)))
            last, held = self.tokens[count - 1] if count else None, len(self.tokens)
        if isinstance(last, Slot) and last.span.bidirectional and last.row + 1 < last.span.count:
            count -= last.row + 1
        return count if self.rewinds or count == held else 0

    def snapshot(self, sequence: Sequence[Token] | None = None) -> Snapshot:
        """A copy of all, or of the part that `sequence` begins with."""
        with self.lock:
            tokens = list(self.tokens if sequence is None else sequence[: self.shared(sequence)])
            activations = None if self.activations is None else self.activations[: len(tokens)].copy()
            return Snapshot(tokens, self.cache.read(len(tokens)) if tokens else {}, self.long, activations)
