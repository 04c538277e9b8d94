"""Several sequences that advance together, a token each in every step."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from edge.backends import allocate
from edge.bundle import names
from edge.executor.embedder import TokenInputs
from edge.executor.executor import Executor, Logits
from edge.executor.kv_cache import KVCache
from edge.executor.masks import BLOCKED
from edge.executor.state import Snapshot
from edge.executor.tokens import Token


class DecodeBatch(Protocol):
    def decode(self, tokens: Sequence[Token | None]) -> Sequence[Logits]:
        """Append a token to each row. None ends a row, whose logits then mean nothing."""

    def snapshot(self, row: int) -> Snapshot: ...


def together(executors: Sequence[Executor]) -> DecodeBatch:
    """Rows that go on from the executors, which stay as they are. One may be given several times."""
    return _Batch(executors) if executors[0].decoder.batches else _Apart(executors)


class _Apart:
    """For a bundle with no batched signature."""

    def __init__(self, executors: Sequence[Executor]) -> None:
        self._forks = [executor.fork() for executor in executors]

    def decode(self, tokens: Sequence[Token | None]) -> Sequence[Logits]:
        pairs = zip(self._forks, tokens, strict=True)
        return [np.empty(0, np.float32) if token is None else fork.decode(token) for fork, token in pairs]

    def snapshot(self, row: int) -> Snapshot:
        return self._forks[row].snapshot()


class _Batch:
    """Every row writes to the same slot of the cache, so a shorter one begins after some that are masked."""

    def __init__(self, executors: Sequence[Executor]) -> None:
        self._first, self._decoder = executors[0], executors[0].decoder
        self._tokens = [list(executor.tokens) for executor in executors]
        self._slot = max(map(len, self._tokens))
        self._starts = np.array([self._slot - len(tokens) for tokens in self._tokens], np.int32)
        self._cache = self._decoder.new_cache(len(executors))
        self._cache.resize(self._decoder.window(self._slot + 1, long=False), keep=0)
        snapshots = {executor: executor.snapshot() for executor in set(executors)}
        self._activations = [snapshots[executor].activations for executor in executors]
        for row, executor in enumerate(executors):
            self._cache.write(snapshots[executor].arrays, int(self._starts[row]), row)
        self._step = _Step(self._first, self._cache, len(executors))

    def decode(self, tokens: Sequence[Token | None]) -> Sequence[Logits]:
        if (window := self._decoder.window(self._slot + 1, long=False)) != self._cache.window:
            self._cache.resize(window, keep=self._slot)
            self._step = _Step(self._first, self._cache, len(tokens))
        logits = self._step.run([token or 0 for token in tokens], self._starts, self._slot)
        self._slot += 1
        for row, token in zip(self._tokens, tokens, strict=True):
            row.extend([] if token is None else [token])
        return list(logits)

    def snapshot(self, row: int) -> Snapshot:
        tokens = self._tokens[row]
        arrays = self._cache.read(len(tokens), int(self._starts[row]), row)
        return Snapshot(list(tokens), arrays, activations=self._activations[row])


class _Step:
    def __init__(self, executor: Executor, cache: KVCache, rows: int) -> None:
        decoder, name = executor.decoder, executor.signature(names.BATCH)
        self._sources = TokenInputs(decoder.embedders, decoder.graph.signatures[name].inputs, rows)
        self._positions, self._slot = allocate((rows,), "int32"), allocate((1,), "int32")
        self._mask = allocate((rows, 1, 1, cache.window), "float32")
        self._logits = allocate((1, rows, decoder.vocabulary), "float32")
        inputs = {names.POSITIONS: self._positions, names.SLOT: self._slot, names.MASK: self._mask}
        inputs |= {**self._sources.arrays, **executor.constants}
        self._call = cache.bind(name, inputs, {names.LOGITS: self._logits})

    def run(self, tokens: Sequence[Token], starts: np.typing.NDArray[np.int32], slot: int) -> Logits:
        self._sources.fill(tokens)
        self._positions[:], self._slot[0] = slot - starts, slot
        slots = np.arange(self._mask.shape[3])
        np.multiply((slots < starts[:, None]) | (slots > slot), BLOCKED, out=self._mask[:, 0, 0])
        self._call()
        logits: Logits = self._logits[0]
        return logits
