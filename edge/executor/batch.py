"""Several sequences that advance together, by one token each in every step."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from edge.bundle import names
from edge.executor.executor import Executor, Logits
from edge.executor.kv_cache import KVCache
from edge.executor.masks import BLOCKED
from edge.executor.state import Snapshot
from edge.executor.step import Step, StepCache, TokenInputs
from edge.executor.tokens import Token


class DecodeBatch(Protocol):
    """Each sequence is a row."""

    def decode(self, tokens: Sequence[Token | None]) -> Sequence[Logits]:
        """Append a token to each row. None ends a row, whose logits then mean nothing."""

    def snapshot(self, row: int) -> Snapshot: ...


def make_batch(executors: Sequence[Executor]) -> DecodeBatch:
    """Rows that go on from the executors, which stay as they are. One may be given several times."""
    return _SharedCall(executors) if executors[0].decoder.has_batch else _SeparateCalls(executors)


class _SeparateCalls:
    """For a bundle with no batched signature: each row is a fork, and they take turns."""

    def __init__(self, executors: Sequence[Executor]) -> None:
        self._forks = [executor.fork() for executor in executors]

    def decode(self, tokens: Sequence[Token | None]) -> Sequence[Logits]:
        pairs = zip(self._forks, tokens, strict=True)
        return [np.empty(0, np.float32) if token is None else fork.decode(token) for fork, token in pairs]

    def snapshot(self, row: int) -> Snapshot:
        return self._forks[row].snapshot()


class _SharedCall:
    """One call serves all the rows. They all write to the same slot of the cache, so shorter ones are left-padded."""

    def __init__(self, executors: Sequence[Executor]) -> None:
        self._first = executors[0]
        self._tokens = [list(executor.tokens) for executor in executors]
        self._slot = max(map(len, self._tokens))
        self._starts = np.array([self._slot - len(tokens) for tokens in self._tokens], np.int32)
        self._cache = self._first.decoder.new_cache(len(executors))
        self._steps = StepCache[BatchStep](1)
        self._fit(keep=0)
        snapshots = {executor: executor.snapshot() for executor in set(executors)}
        self._activations = [snapshots[executor].activations for executor in executors]
        for row, executor in enumerate(executors):
            self._cache.restore(snapshots[executor].arrays, int(self._starts[row]), row)

    def decode(self, tokens: Sequence[Token | None]) -> Sequence[Logits]:
        self._fit(keep=self._slot)
        rows = len(tokens)
        step = self._steps.get(self._cache, rows, lambda: BatchStep(self._first, self._cache, rows))
        logits = step.run([token or 0 for token in tokens], self._starts, self._slot)
        self._slot += 1
        for row, token in zip(self._tokens, tokens, strict=True):
            if token is not None:
                row.append(token)
        return list(logits)

    def snapshot(self, row: int) -> Snapshot:
        tokens = self._tokens[row]
        arrays = self._cache.checkpoint(len(tokens), int(self._starts[row]), row)
        return Snapshot(list(tokens), arrays, activations=self._activations[row])

    def _fit(self, keep: int) -> None:
        length = self._first.decoder.cache_length(self._slot + 1, long_rope=False)
        self._cache.fit(length, length, keep)


class BatchStep(Step):
    """Feeds one token of each of `rows` sequences to the decoder, with the adapter of `executor`."""

    def __init__(self, executor: Executor, cache: KVCache, rows: int) -> None:
        decoder = executor.decoder
        name = executor.signature(names.BATCH)
        self._tokens = TokenInputs(decoder.embedders, decoder.graph.signatures[name].inputs, rows)
        given = {**self._tokens.arrays, **executor.constants}
        input_shapes = {names.POSITIONS: (rows,), names.MASK: (rows, 1, 1, cache.length)}
        output_shapes = {names.LOGITS: (1, rows, decoder.vocabulary_size)}
        super().__init__(decoder.graph, name, cache, given, input_shapes, output_shapes)
        self._slots = np.arange(cache.length)

    def run(self, tokens: Sequence[Token], starts: NDArray[np.int32], slot: int) -> Logits:
        """Each row's sequence lies in the cache from its entry of `starts` up to `slot`."""
        self._tokens.fill(tokens)
        self.inputs[names.POSITIONS][:] = slot - starts
        self.inputs[names.SLOT][0] = slot
        hidden = (self._slots < starts[:, None]) | (self._slots > slot)
        np.multiply(hidden, BLOCKED, out=self.inputs[names.MASK][:, 0, 0])
        self.call()
        return self.logits()
