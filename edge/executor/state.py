"""A KV cache together with the tokens that it holds, and snapshots of that."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.backends import Arrays
from edge.executor.checkpoints import Checkpoints
from edge.executor.kv_cache import KVCache
from edge.executor.tokens import Slot, Token, common_prefix_length


@dataclass(frozen=True)
class Snapshot:
    """A copy of a sequence's state, which another executor of the same bundle can load."""

    tokens: Sequence[Token]
    arrays: Mapping[str, NDArray[Any]]  # a checkpoint of each state tensor
    long_rope: bool = False  # see `SequenceState.long_rope`
    activations: NDArray[np.float32] | None = None  # of the first tokens, or of all
    checkpoints: Mapping[int, Arrays] = field(default_factory=dict)  # see `Checkpoints`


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
        self.checkpoints = Checkpoints()  # only if it cannot be rewound
        self.surplus = 0  # how many tokens past `tokens` the tensors that cannot be rewound have seen: drafts
        self.lock = threading.RLock()

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes + self.checkpoints.nbytes

    def shared_length(self, sequence: Sequence[Token]) -> int:
        """How many of the tokens that `sequence` begins with are also this state's first."""
        with self.lock:
            count = common_prefix_length(self.tokens, sequence)
            last = self.tokens[count - 1] if count else None
        # The rows of a picture that attends both ways depend on each other, so a part of them is of no use.
        if isinstance(last, Slot) and last.span.bidirectional and last.row + 1 < last.span.count:
            count -= last.row + 1
        return count

    def reusable_length(self, sequence: Sequence[Token]) -> int:
        """How many of those need not be computed again. What cannot be rewound goes back to a checkpoint."""
        with self.lock:
            count = self.shared_length(sequence)
            return count if self._is_ready_at(count) else self.checkpoints.latest(count)

    def rewind(self, tokens: Sequence[Token]) -> None:
        """Keep only `tokens`, which are of a reusable length."""
        with self.lock:
            if tokens and not self._is_ready_at(len(tokens)):
                self.tokens = []  # in case the copy is interrupted
                self.cache.restore(self.checkpoints.saved[len(tokens)])
            self.tokens = list(tokens)
            self.surplus = 0

    def save_checkpoint(self, *, is_passing: bool) -> None:
        """Make it possible to come back to the sequence's present end."""
        with self.lock:
            position = len(self.tokens)
            self.checkpoints.drop_after(position)
            if position and not self.surplus and position not in self.checkpoints.saved:
                self.checkpoints.add(position, self.cache.copy_unrewindable(), is_passing=is_passing)

    def snapshot(self, sequence: Sequence[Token] | None = None) -> Snapshot:
        """A copy of all, or of the part that `sequence` can reuse."""
        with self.lock:
            count = len(self.tokens) if sequence is None else self.shared_length(sequence)
            checkpoints = self.checkpoints.up_to(count)
            if not self._is_ready_at(count):
                count = max(checkpoints, default=0)
            tokens = list((self.tokens if sequence is None else sequence)[:count])
            arrays = self.cache.checkpoint(count) if count else {}
            arrays |= checkpoints.get(count, {})
            activations = None if self.activations is None else self.activations[:count].copy()
            return Snapshot(tokens, arrays, self.long_rope, activations, checkpoints)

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

    def _is_ready_at(self, count: int) -> bool:
        """Whether the tensors, as they are, can go on after that many of the tokens."""
        return self.can_rewind or (count == len(self.tokens) and not self.surplus)
