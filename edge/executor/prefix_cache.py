"""Lets an engine's sessions begin from what another has computed, even after that one is gone."""

import copy
import threading
import weakref
from collections.abc import Sequence

from edge.executor.state import SequenceState, Snapshot
from edge.executor.tokens import Token, without_media

_LEAST_GAIN = 16  # tokens; fewer are not worth a copy


class _Pool:
    """The states that all views of a prefix cache share, whatever their salt."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.states: weakref.WeakSet[SequenceState] = weakref.WeakSet()
        self.kept: tuple[SequenceState, ...] = ()  # the most recently used first
        self.lock = threading.Lock()

    def keep(self, state: SequenceState) -> None:
        """Keep a state whose owner is gone, and drop the least recently used to stay within the budget.

        The garbage collector may call this at any point, so it takes no lock. A race can only lose an entry.
        """
        if not self.budget or len(state.tokens) < _LEAST_GAIN or state.cache.nbytes > self.budget:
            return
        state.checkpoints.thin(self.budget - state.cache.nbytes)
        try:
            state.trim()
        except MemoryError:
            return
        state.tokens = without_media(state.tokens)
        self.fit([state, *(old for old in self.kept if not _replaces(state, old))])

    def fit(self, kept: list[SequenceState]) -> None:
        """Keep as many of these states as the budget allows, from the first."""
        while sum(entry.nbytes for entry in kept) > self.budget:
            kept.pop()
        self.kept = tuple(kept)


class PrefixCache:
    """Finds the state that has the longest prefix of a sequence.

    States in use are only borrowed from, at no cost in memory. Abandoned ones are kept within `budget` bytes.
    """

    def __init__(self, budget: int) -> None:
        self.salt: str | None = None
        self._pool = _Pool(budget)

    def salted(self, salt: str | None) -> "PrefixCache":
        """A view that shares the budget, but finds only the states that were tracked with the same salt."""
        view = copy.copy(self)
        view.salt = salt
        return view

    def track(self, state: SequenceState, owner: object) -> None:
        """Offer `state` to other sequences, and keep it when `owner` is collected."""
        pool = self._pool
        state.salt = self.salt
        with pool.lock:
            pool.states.add(state)
        weakref.finalize(owner, pool.keep, state).atexit = False

    def longest(self, sequence: Sequence[Token], adapter: str | None, long_rope: bool, beyond: int) -> Snapshot | None:
        """A snapshot of the longest cached prefix of `sequence`, if that is well `beyond` the caller's own tokens."""
        pool = self._pool
        if not pool.budget or len(sequence) < beyond + _LEAST_GAIN:
            return None
        states = self._states(adapter, long_rope)
        best = max(states, key=lambda state: state.reusable_length(sequence), default=None)
        if best is None or best.reusable_length(sequence) < beyond + _LEAST_GAIN:
            return None
        pool.kept = tuple(sorted(pool.kept, key=lambda state: state is not best))
        return best.snapshot(sequence)

    def shared_length(self, sequence: Sequence[Token], adapter: str | None, long_rope: bool) -> int:
        """The length of the longest prefix that another sequence has too, even if it cannot lend that much."""
        states = self._states(adapter, long_rope) if self._pool.budget else []
        return max((state.shared_length(sequence) for state in states), default=0)

    def _states(self, adapter: str | None, long_rope: bool) -> list[SequenceState]:
        wanted = (self.salt, adapter, long_rope)
        with self._pool.lock:
            return [state for state in self._pool.states if (state.salt, state.adapter, state.long_rope) == wanted]

    def resize(self, budget: int) -> None:
        """With a budget of 0, nothing is kept or lent."""
        pool = self._pool
        pool.budget = budget
        pool.fit(list(pool.kept) if budget else [])

    def release(self) -> None:
        """Drop the abandoned states."""
        self._pool.kept = ()

    def close(self) -> None:
        self.resize(0)


def _replaces(new: SequenceState, old: SequenceState) -> bool:
    """Whether `new` has all that `old` has, for the same callers.

    A state never replaces one of another salt, whose callers could learn of `new` from the loss.
    """
    return (new.salt, new.adapter) == (old.salt, old.adapter) and new.tokens[: len(old.tokens)] == old.tokens
