"""Feeds one session's tokens to the decoder, and remembers which of them the cache holds."""

import collections
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from edge.backends import Arrays
from edge.bundle import names
from edge.executor.adapter import LoraAdapter
from edge.executor.decoder import DecoderGraphs
from edge.executor.kv_cache import KVCache
from edge.executor.prefix_cache import PrefixCache
from edge.executor.state import SequenceState, Snapshot
from edge.executor.step import Step
from edge.executor.tokens import Token, runs
from edge.executor.tree import Tree

Logits = NDArray[np.float32]

_KEPT_STEPS = 3  # speculation goes back and forth among a few widths
_WINDOW_SLACK = 32  # tokens; rejected drafts do not shrink the window only to have it grow again


class Executor:
    """`tokens` always describes the cache, also after an exception or Ctrl-C part-way through a call.

    `constants` are further inputs of every call, such as the keys and values of cross-attention.
    """

    def __init__(
        self,
        decoder: DecoderGraphs,
        constants: Arrays | None = None,
        adapter: LoraAdapter | None = None,
        prefixes: PrefixCache | None = None,
    ) -> None:
        self.decoder, self.adapter = decoder, adapter
        self.constants = {**(constants or {}), **(adapter.inputs if adapter else {})}
        self.encoder_s = 0.0  # in all, spent waiting for the rows of pictures and clips
        key = adapter.key if adapter else None
        self._state = SequenceState(decoder.new_cache(), key, decoder.rewinds, decoder.new_activations())
        self._steps: dict[tuple[str, int], Step] = {}  # the last used comes last
        self._verified_at = 0
        self._prefixes = prefixes
        if prefixes:
            prefixes.track(self._state, self)

    @property
    def tokens(self) -> list[Token]:
        return self._state.tokens

    @property
    def cache(self) -> KVCache:
        """For a drafter to read."""
        return self._state.cache

    @property
    def activations(self) -> NDArray[np.float32]:
        """The hidden state of each token, in a bundle with a drafter. Rows that no signature gave are arbitrary."""
        assert self._state.activations is not None
        return self._state.activations[: len(self.tokens)]

    @property
    def verifies(self) -> bool:
        decoder = self.decoder
        return decoder.rewinds and (decoder.resizable or bool(decoder.roles.verifiers and not self.adapter))

    @property
    def verifies_trees(self) -> bool:
        return self.decoder.resizable and self.signature(names.TREE) in self.decoder.graph.signatures

    def signature(self, name: str) -> str:
        return names.ADAPTED + (names.DECODE if name == names.VERIFY else name) if self.adapter else name

    def blank(self) -> "Executor":
        """Another like this, with an empty cache."""
        return Executor(self.decoder, self.constants, self.adapter, self._prefixes)

    def fork(self) -> "Executor":
        fork = self.blank()
        fork.load(self.snapshot())
        return fork

    def snapshot(self) -> Snapshot:
        return self._state.snapshot()

    def load(self, snapshot: Snapshot) -> None:
        """Take the snapshot's contents in place of the cache's."""
        with (state := self._state).lock:
            state.tokens, state.long = [], snapshot.long
            self._fit(max(1, len(snapshot.tokens)))
            state.cache.write(snapshot.arrays)
            if state.activations is not None and snapshot.activations is not None:
                state.activations[: len(snapshot.activations)] = snapshot.activations
            state.tokens = list(snapshot.tokens)

    def reuse(self, sequence: Sequence[Token]) -> int:
        """Keep what `sequence` begins with, from this cache or a longer one, forget the rest, and return how much."""
        state, long = self._state, self.decoder.is_long(len(sequence))
        with state.lock:
            count = state.shared(sequence) if state.long == long else 0
            state.tokens = list(sequence[:count])  # equal, but these slots can compute their rows
        if self._prefixes and (longer := self._prefixes.longest(sequence, state.adapter, long, count)):
            self.load(longer)
        return len(state.tokens)

    def prefill(self, tokens: Sequence[Token], cancelled: Callable[[], bool] = lambda: False) -> None:
        """Append `tokens`, and stop early after the chunk or the encoder's call during which `cancelled` came true."""
        for _ in self._feed([*self._outdated(len(tokens)), *tokens], logits=False):
            if cancelled():
                return

    def decode(self, token: Token) -> Logits:
        """Append one token. The logits that follow it are valid until the next call."""
        self._refresh(1)
        logits: Logits = self._run([token], 1, logits=True).logits()[0]
        return logits

    def logits(self, tokens: Sequence[Token]) -> Iterator[Logits]:
        """Append `tokens`, and yield the logits that follow each, a chunk at a time. Each is valid until the next."""
        self._refresh(len(tokens))
        for step in filter(None, self._feed(tokens, logits=True)):
            yield step.logits()

    def room_for_drafts(self) -> int:
        """How many the next `verify` can take."""
        return self.decoder.widest_verify(len(self.tokens)) - 1

    def verify(self, tree: Tree) -> Logits:
        """Append the tree's root, and compute the logits that follow each node. They are valid until the next run."""
        self._refresh(1)
        name, width = self.decoder.verifier(len(tree.tokens), branches=tree.branches)
        with (state := self._state).lock:
            self._verified_at = len(state.tokens)
            step = self._call(name, width, tree.tokens, tree)
            state.tokens.append(tree.tokens[0])
        return step.logits()

    def keep(self, tree: Tree, node: int) -> None:
        """Append a node of the tree that was just verified. Its parent must be the last token."""
        with (state := self._state).lock:
            slot, position = self._verified_at + node, len(state.tokens)
            assert position == self._verified_at + tree.depths[node]
            if slot != position:  # nodes lie after their ancestors, so this overwrites none that can still be kept
                state.cache.write(state.cache.read(1, slot), position)
                if state.activations is not None:
                    state.activations[position] = state.activations[slot]
            state.tokens.append(tree.tokens[node])

    def _outdated(self, more: int) -> list[Token]:
        """Takes every token out of the cache, if `more` bring it to the other side of the model's rotary switch."""
        state = self._state
        if not more or (long := self.decoder.is_long(len(state.tokens) + more)) == state.long:
            return []
        with state.lock:
            outdated, state.tokens, state.long = state.tokens, [], long
        return outdated

    def _refresh(self, more: int) -> None:
        if outdated := self._outdated(more):
            collections.deque(self._feed(outdated, logits=False), maxlen=0)

    def _feed(self, tokens: Sequence[Token], *, logits: bool) -> Iterator[Step | None]:
        """Yields after each call: of the decoder with its step, and of an encoder with None."""
        whole = [range(start, end) for start, end, slot in runs(tokens) if slot.span.bidirectional]
        whole += self.decoder.loners(tokens)
        start = 0
        for count, width in self.decoder.chunks(len(self.tokens), len(tokens), whole, logits=logits):
            chunk = tokens[start : start + count]
            for _, _, slot in runs(chunk):
                started = time.perf_counter()
                slot.span.rows()
                self.encoder_s += time.perf_counter() - started
                yield None
            yield self._run(chunk, width, logits=logits)
            start += count

    def _run(self, tokens: Sequence[Token], width: int, *, logits: bool) -> Step:
        with (state := self._state).lock:
            step = self._call(self.decoder.signature(width, logits=logits), width, tokens)
            state.tokens.extend(tokens)
            return step

    def _call(self, name: str, width: int, tokens: Sequence[Token], tree: Tree | None = None) -> Step:
        """Write to the cache after the tokens that it holds."""
        state, position = self._state, len(self._state.tokens)
        self._fit(position + width)
        step = self._step(self.signature(name), width)
        if state.rewinds:
            step.run(tokens, position, tree)
        else:
            kept, state.tokens = state.tokens, []  # a call that is cut short leaves nothing usable
            if not position:
                state.cache.clear()
            step.run(tokens, position)
            state.tokens = kept
        if state.activations is not None and (rows := step.activations()) is not None:
            state.activations[position : position + len(tokens)] = rows[: len(tokens)]
        return step

    def _step(self, name: str, width: int) -> Step:
        steps, key = self._steps, (name, width)
        step = steps.pop(key) if key in steps else Step(self.decoder, name, width, self._state.cache, self.constants)
        steps[key] = step
        if len(steps) > _KEPT_STEPS:
            del steps[next(iter(steps))]
        return step

    def _fit(self, length: int) -> None:
        state, decoder = self._state, self.decoder
        window, current = decoder.window(length, long=state.long), state.cache.window
        slack = _WINDOW_SLACK if self._verified_at else 0
        if window != current and not window < current <= decoder.window(length + slack, long=state.long):
            kept, state.tokens, self._steps = state.tokens, [], {}  # a move that is cut short leaves nothing usable
            state.cache.resize(window, keep=len(kept))
            state.tokens = kept
