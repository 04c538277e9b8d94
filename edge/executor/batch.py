"""Several sequences that advance together, by one token each in every step."""

import itertools
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from edge.bundle import names
from edge.executor.executor import Executor, Logits
from edge.executor.kv_cache import KVCache
from edge.executor.masks import blocked_value
from edge.executor.state import Snapshot
from edge.executor.step import DecoderStep, Step, StepCache, TokenInputs
from edge.executor.tokens import Token

_NO_LOGITS: Logits = np.empty(0, np.float32)


class DecodeBatch(Protocol):
    """Each sequence is a row."""

    def decode(self, tokens: Sequence[Token | None]) -> Sequence[Logits]:
        """Append a token to each row. None ends a row, whose logits then mean nothing."""

    def snapshot(self, row: int) -> Snapshot: ...


def make_batch(executors: Sequence[Executor]) -> DecodeBatch:
    """Rows that go on from the executors, which stay as they are. One may be given several times."""
    return _Groups(executors, _rows_in_a_call(executors))


def _rows_in_a_call(executors: Sequence[Executor]) -> int:
    """Any number for our own `batch` on a CPU, and else the size that a signature stores."""
    decoder = executors[0].decoder
    if decoder.has_batch:
        stored = decoder.graph.signatures[names.BATCH].inputs[names.POSITIONS].shape[0]
        return len(executors) if decoder.resizable else stored
    # Another converter's batch has one position for all its rows, and goes on feeding those that have ended.
    is_level = len({len(executor.tokens) for executor in executors}) == 1
    return decoder.tensors.batch_size if is_level and decoder.can_rewind else 1


class _Groups:
    """Splits the rows into groups of `size`, which take turns."""

    def __init__(self, executors: Sequence[Executor], size: int) -> None:
        self._size = size
        parts = (executors[start : start + size] for start in range(0, len(executors), size))
        has_batch = executors[0].decoder.has_batch
        self._groups = [_SharedCall(part, size) if size > 1 or has_batch else _Fork(part[0]) for part in parts]

    def decode(self, tokens: Sequence[Token | None]) -> Sequence[Logits]:
        logits: list[Logits] = []
        for start, group in zip(itertools.count(0, self._size), self._groups):
            own = tokens[start : start + self._size]
            has_ended = all(token is None for token in own)
            logits += [_NO_LOGITS] * len(own) if has_ended else group.decode(own)
        return logits

    def snapshot(self, row: int) -> Snapshot:
        group, place = divmod(row, self._size)
        return self._groups[group].snapshot(place)


class _Fork:
    """One row, in an executor of its own."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor.fork()

    def decode(self, tokens: Sequence[Token | None]) -> Sequence[Logits]:
        (token,) = tokens
        assert token is not None
        return [self._executor.decode(token)]

    def snapshot(self, row: int) -> Snapshot:
        return self._executor.snapshot()


class _SharedCall:
    """One call of `size` rows serves all the executors, and any further rows are padding.

    They all write to the same slot of the cache, so shorter sequences are left-padded.
    """

    def __init__(self, executors: Sequence[Executor], size: int) -> None:
        self._first = executors[0]
        self._size = size
        self._tokens = [list(executor.tokens) for executor in executors]
        self._slot = max(map(len, self._tokens))
        self._starts = np.zeros(size, np.int32)
        self._starts[: len(executors)] = [self._slot - len(tokens) for tokens in self._tokens]
        decoder = self._first.decoder
        self._cache = decoder.new_cache_of(decoder.tensors.state_kinds, decoder.capacity, size)
        self._steps = StepCache[BatchStep | DecoderStep](1)
        self._fit(keep=0)
        snapshots = {executor: executor.snapshot() for executor in set(executors)}
        self._activations = [snapshots[executor].activations for executor in executors]
        for row, executor in enumerate(executors):
            self._cache.restore(snapshots[executor].arrays, int(self._starts[row]), row)

    def decode(self, tokens: Sequence[Token | None]) -> Sequence[Logits]:
        self._fit(keep=self._slot)
        step = self._steps.get(self._cache, None, self._new_step)
        padded = [token or 0 for token in tokens] + [0] * (self._size - len(tokens))
        if isinstance(step, BatchStep):
            logits = step.run(padded, self._starts, self._slot)
        else:
            logits = step.run_batch(padded, self._slot)
        self._slot += 1
        for row, token in zip(self._tokens, tokens, strict=True):
            if token is not None:
                row.append(token)
        return list(logits[: len(tokens)])

    def snapshot(self, row: int) -> Snapshot:
        tokens = self._tokens[row]
        arrays = self._cache.checkpoint(len(tokens), int(self._starts[row]), row)
        return Snapshot(list(tokens), arrays, activations=self._activations[row])

    def _new_step(self) -> "BatchStep | DecoderStep":
        first = self._first
        if first.decoder.has_batch:
            return BatchStep(first, self._cache, self._size)
        return DecoderStep(first.decoder, names.DECODE, 1, self._cache, first.constants)

    def _fit(self, keep: int) -> None:
        length = self._first.decoder.cache_length(self._slot + 1, long_rope=False)
        self._cache.fit(length, length, keep)


class BatchStep(Step):
    """Feeds one token of each of `rows` sequences to our own `batch`, with the adapter of `executor`."""

    def __init__(self, executor: Executor, cache: KVCache, rows: int) -> None:
        decoder = executor.decoder
        name = executor.signature(names.BATCH)
        self._tokens = TokenInputs(decoder.embedders, decoder.graph.signatures[name].inputs, rows)
        given = {**self._tokens.arrays, **executor.constants}
        input_shapes = {names.POSITIONS: (rows,), names.MASK: (rows, 1, 1, cache.length)}
        output_shapes = {names.LOGITS: (1, rows, decoder.vocabulary_size)}
        super().__init__(decoder.graph, name, cache, given, input_shapes, output_shapes)
        self._slots = np.arange(cache.length)
        self._blocked = blocked_value(half=decoder.on_gpu)

    def run(self, tokens: Sequence[Token], starts: NDArray[np.int32], slot: int) -> Logits:
        """Each row's sequence lies in the cache from its entry of `starts` up to `slot`."""
        self._tokens.fill(tokens)
        self.inputs[names.POSITIONS][:] = slot - starts
        self.inputs[names.SLOT][0] = slot
        hidden = (self._slots < starts[:, None]) | (self._slots > slot)
        np.multiply(hidden, self._blocked, out=self.inputs[names.MASK][:, 0, 0])
        self.call()
        return self.logits()
