"""Lets an engine's sessions begin from what another has computed, even after that one is gone."""

import threading
import weakref
from collections.abc import Sequence

from edge.executor.state import Snapshot, State
from edge.executor.tokens import Token, without_media

_LEAST_GAIN = 16  # tokens; fewer are not worth a copy


class PrefixCache:
    """States in use are only borrowed from, at no cost in memory. Abandoned ones are kept within `budget` bytes."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._states: weakref.WeakSet[State] = weakref.WeakSet()
        self._kept: tuple[State, ...] = ()  # the most recently used first
        self._lock = threading.Lock()

    def track(self, state: State, owner: object) -> None:
        if self._budget:
            with self._lock:
                self._states.add(state)
            weakref.finalize(owner, self._keep, state).atexit = False

    def longest(self, sequence: Sequence[Token], adapter: str | None, long: bool, beyond: int) -> Snapshot | None:
        """The most that any state has of `sequence`, if that is well `beyond` the caller's own."""
        if len(sequence) < beyond + _LEAST_GAIN:
            return None
        with self._lock:
            states = [state for state in self._states if (state.adapter, state.long) == (adapter, long)]
        best = max(states, key=lambda state: state.shared(sequence), default=None)
        if best is None or best.shared(sequence) < beyond + _LEAST_GAIN:
            return None
        self._kept = tuple(sorted(self._kept, key=lambda state: state is not best))
        return best.snapshot(sequence)

    def release(self) -> None:
        self._kept = ()

    def close(self) -> None:
        self._budget, self._kept = 0, ()

    def _keep(self, state: State) -> None:
        """The garbage collector may call this at any point, so it takes no lock. A race can only lose an entry."""
        if len(state.tokens) < _LEAST_GAIN or state.cache.nbytes > self._budget:
            return
        state.tokens = tokens = without_media(state.tokens)
        others = (old for old in self._kept if (old.adapter, old.tokens) != (state.adapter, tokens[: len(old.tokens)]))
        kept = [state, *others]
        while sum(entry.cache.nbytes for entry in kept) > self._budget:
            kept.pop()
        self._kept = tuple(kept)
