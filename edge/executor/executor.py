"""Feeds one sequence's tokens to the decoder, and remembers which of them the cache holds."""

import contextlib
import time
from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from edge.backends import Arrays
from edge.bundle import names
from edge.errors import BackendError
from edge.executor.adapter import LoraAdapter
from edge.executor.call_queue import CallQueue
from edge.executor.decoder import DecoderGraphs
from edge.executor.device_sampler import DeviceLogits
from edge.executor.kv_cache import KVCache
from edge.executor.prefix_cache import PrefixCache
from edge.executor.state import SequenceState, Snapshot
from edge.executor.step import DecoderStep, StepCache
from edge.executor.tokens import Span, Token, runs
from edge.executor.tree import Tree
from edge.executor.uncached_step import UncachedStep

Logits = NDArray[np.float32]
_AnyStep = DecoderStep | UncachedStep

_KEPT_STEPS = 3  # speculation goes back and forth among a few widths
_LEAST_CUT = 16  # tokens; a checkpoint that saves fewer is not worth a call of its own
# Tokens of room that a cache may have to spare. So rejected drafts do not shrink it only to have it grow again.
CACHE_SLACK = 32


class Executor:
    """Runs the model on one sequence. It computes logits, and never chooses a token.

    `tokens` always describes the cache, also after an exception or Ctrl-C part-way through a call. `constants` are
    further inputs of every call, such as the keys and values of cross-attention.
    """

    def __init__(
        self,
        decoder: DecoderGraphs,
        constants: Arrays | None = None,
        adapter: LoraAdapter | None = None,
        prefix_cache: PrefixCache | None = None,
    ) -> None:
        self.decoder = decoder
        self.adapter = adapter
        self.constants = {**(constants or {}), **(adapter.inputs if adapter else {})}
        self.encoder_s = 0.0  # in all, spent waiting for the rows of pictures and clips
        adapter_key = adapter.key if adapter else None
        self._state = SequenceState(decoder.new_cache(), adapter_key, decoder.can_rewind, decoder.new_activations())
        self._steps = StepCache[_AnyStep](_KEPT_STEPS)
        self._queue = CallQueue()
        self._lengths_that_fit = range(0)  # sequence lengths that need no resize, so that most tokens skip `_fit`
        self._verified_at = 0  # the position of the last tree's root
        self._branch_point = 0  # where the sequence that was last reused parts from those before it
        self._prefix_cache = prefix_cache
        if prefix_cache:
            prefix_cache.track(self._state, self)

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
    def can_rewind(self) -> bool:
        """Whether tokens can be taken back. If not, going back means computing them again from a checkpoint."""
        return self._state.can_rewind

    @property
    def can_verify(self) -> bool:
        """Whether it can compute several drafts in one call, and take back the wrong ones."""
        has_signature = self.decoder.resizable or (bool(self.decoder.tensors.verifiers) and not self.adapter)
        return self.decoder.takes_back_drafts and has_signature

    @property
    def can_verify_trees(self) -> bool:
        return self.decoder.resizable and self.signature(names.TREE) in self.decoder.graph.signatures

    def signature(self, name: str) -> str:
        """With an adapter, the form of that signature which takes its weights."""
        if not self.adapter:
            return name
        return names.ADAPTED + (names.DECODE if name == names.VERIFY else name)

    def blank(self) -> "Executor":
        """Another like this, with an empty cache."""
        return Executor(self.decoder, self.constants, self.adapter, self._prefix_cache)

    def fork(self) -> "Executor":
        fork = self.blank()
        fork.load(self.snapshot())
        return fork

    def snapshot(self) -> Snapshot:
        return self._state.snapshot()

    def load(self, snapshot: Snapshot) -> None:
        """Take the snapshot's contents in place of the cache's."""
        state = self._state
        with state.lock:
            self._start_again(long_rope=snapshot.long_rope)
            self._fit(max(1, len(snapshot.tokens)))
            state.cache.restore(snapshot.arrays)
            for checkpoint in snapshot.checkpoints.values():
                state.cache.require_unrewindable(checkpoint)
            if state.activations is not None and snapshot.activations is not None:
                state.activations[: len(snapshot.activations)] = snapshot.activations
            state.checkpoints.saved = dict(snapshot.checkpoints)
            state.tokens = list(snapshot.tokens)

    def reuse(self, sequence: Sequence[Token]) -> int:
        """Keep what `sequence` begins with, forget the rest, and return how many tokens that leaves.

        If the prefix cache has more of the sequence, that is loaded instead.
        """
        state = self._state
        long_rope = self.decoder.uses_long_rope(len(sequence))
        if self.decoder.keeps_checkpoints:
            self._branch_point = self._longest_shared(sequence, long_rope)
        with state.lock:
            count = state.reusable_length(sequence) if state.long_rope == long_rope else 0
            # These equal the old tokens, but only the new prompt's slots can still run their encoder.
            state.rewind(sequence[:count])
        if self._prefix_cache and (longer := self._prefix_cache.longest(sequence, state.adapter, long_rope, count)):
            self.load(longer)
        return len(state.tokens)

    def cached_length(self, sequence: Sequence[Token]) -> int:
        """About what `reuse` would return. Nothing changes."""
        return self._longest_shared(sequence, self.decoder.uses_long_rope(len(sequence)))

    def _longest_shared(self, sequence: Sequence[Token], long_rope: bool) -> int:
        state = self._state
        others = self._prefix_cache.shared_length(sequence, state.adapter, long_rope) if self._prefix_cache else 0
        return max(others, state.shared_length(sequence))

    def prefill(self, tokens: Sequence[Token], cancelled: Callable[[], bool] = lambda: False) -> None:
        """Append `tokens`, and stop early after the chunk or the encoder's call during which `cancelled` came true."""
        for _ in self.prefill_in_parts(tokens, cancelled):
            pass

    def prefill_in_parts(self, tokens: Sequence[Token], cancelled: Callable[[], bool]) -> Iterator[Span | None]:
        """`prefill`, with pauses for other work: None between two chunks, and each span before its encoder runs.

        What cannot be rewound gets a checkpoint after each chunk. One chunk ends where the sequence parts from an
        earlier one, since the next is likely to part there too.
        """
        self._take_back_drafts()
        tokens = [*self._clear_at_rotary_switch(len(tokens)), *tokens]
        cut = self._branch_point - len(self.tokens)
        self._branch_point = 0
        for part in (tokens[:cut], tokens[cut:]) if _LEAST_CUT <= cut < len(tokens) else (tokens,):
            is_whole = yield from self._prefill_part(part, cancelled)
            if not is_whole:
                break

    def _prefill_part(
        self, tokens: Sequence[Token], cancelled: Callable[[], bool]
    ) -> Generator[Span | None, None, bool]:
        """Return whether it ran to the end."""
        is_whole = True
        end = len(self.tokens) + len(tokens)
        for event in self._feed(tokens, logits=False):
            if isinstance(event, Span):
                yield event
            elif event:
                if not self.decoder.on_gpu:  # there, each copy would wait for the queue
                    self._save_checkpoint()
                if len(self.tokens) < end:
                    yield None
            if cancelled():
                is_whole = False
                break
        self._wait()
        self._save_checkpoint()
        return is_whole

    def encode(self, span: Span) -> None:
        """Run a span's encoder, unless its result is cached. It needs neither the decoder nor the KV cache."""
        started = time.perf_counter()
        span.rows()
        self.encoder_s += time.perf_counter() - started

    def _save_checkpoint(self, *, is_passing: bool = False) -> None:
        if self.decoder.keeps_checkpoints:
            self._state.save_checkpoint(is_passing=is_passing)

    def advance_to(self, sequence: Sequence[Token], cancelled: Callable[[], bool] = lambda: False) -> None:
        """Make the cache hold `sequence`, computing only what cannot be reused."""
        reused = self.reuse(sequence)
        self.prefill(sequence[reused:], cancelled)

    def decode(self, token: Token) -> Logits:
        """Append one token, and return the logits that follow it. They are valid until the next call."""
        logits: Logits = self._decode(token).logits()[0]
        return logits

    def decode_on_device(self, token: Token) -> DeviceLogits:
        """As `decode`, but the logits stay on the GPU. It is for a decoder that `samples_on_device`."""
        step = self._decode(token)
        assert isinstance(step, DecoderStep)
        assert step.device_logits
        return step.device_logits

    def _decode(self, token: Token) -> _AnyStep:
        self._catch_up(1)
        step = self._prepare(self.decoder.step_signature, 1, [token])
        self._run([token], step)
        return step

    def logits(self, tokens: Sequence[Token]) -> Iterator[Logits]:
        """Append `tokens`, and yield the logits that follow each, a chunk at a time. Each is valid until the next."""
        self._catch_up(len(tokens))
        for event in self._feed(tokens, logits=True):
            if isinstance(event, _AnyStep):
                yield event.logits()

    def room_for_drafts(self) -> int:
        """How many the next `verify` can take."""
        return self.decoder.widest_verify(len(self.tokens)) - 1

    def verify(self, tree: Tree) -> Logits:
        """Append the tree's root, and compute the logits that follow each node. They are valid until the next call."""
        self._catch_up(1)
        self._save_checkpoint(is_passing=True)
        name, width = self.decoder.verifier(len(tree.tokens), branches=tree.branches)
        self._verified_at = len(self.tokens)
        step = self._prepare(name, width, tree.tokens, tree)
        self._run(tree.tokens[:1], step, rows=len(tree.tokens))
        return step.logits()

    @contextlib.contextmanager
    def lend_cache(self, tokens: Sequence[Token]) -> Iterator[None]:
        """For a call that several sequences share, which writes a token and its drafts after what the cache holds.

        Afterwards the token is appended, and the drafts are as `verify` leaves them. The cache must be rewindable.
        """
        state = self._state
        with state.lock:
            position = len(state.tokens)
            if len(tokens) > 1:
                self._verified_at = position
            self._make_room(position + len(tokens))
            yield
            state.tokens.append(tokens[0])

    def grow_ahead(self, count: int) -> None:
        """Make room for `count` tokens now, and for some more, so that the cache does not move again soon."""
        with self._state.lock:
            self._fit(len(self.tokens) + count, spare=CACHE_SLACK)

    def store_activations(self, hidden: NDArray[np.float32]) -> None:
        """Keep the hidden states of the tokens that a call has just written, if a drafter reads them."""
        state = self._state
        if state.activations is not None:
            position = len(state.tokens)
            state.activations[position : position + len(hidden)] = hidden

    def keep(self, tree: Tree, node: int) -> None:
        """Append a node of the tree that was just verified. Its parent must be the last token."""
        state = self._state
        with state.lock:
            cache_index = self._verified_at + node
            position = len(state.tokens)
            assert position == self._verified_at + tree.depths[node]
            if cache_index != position:
                # Nodes lie after their ancestors, so this overwrites none that can still be kept.
                state.cache.restore(state.cache.checkpoint(1, cache_index), position)
                if state.activations is not None:
                    state.activations[position] = state.activations[cache_index]
            state.tokens.append(tree.tokens[node])
            state.surplus = max(0, state.surplus - 1)

    def _start_again(self, *, long_rope: bool) -> None:
        self._state.rewind([])
        self._state.long_rope = long_rope
        self._lengths_that_fit = range(0)

    def _clear_at_rotary_switch(self, more: int) -> list[Token]:
        """If `more` tokens bring the sequence across the model's rotary switch, empty the cache and return its tokens.

        Keys keep the frequencies that they were written with, so all must be computed again.
        """
        if not more or self.decoder.rotary_switch is None:
            return []
        state = self._state
        outdated = state.tokens
        long_rope = self.decoder.uses_long_rope(len(outdated) + more)
        if long_rope == state.long_rope:
            return []
        with state.lock:
            self._start_again(long_rope=long_rope)
        return outdated

    def _catch_up(self, more: int) -> None:
        """Compute again whatever must be, before `more` tokens can follow."""
        self._take_back_drafts()
        if outdated := self._clear_at_rotary_switch(more):
            self._recompute(outdated)

    def _take_back_drafts(self) -> None:
        """Take rejected drafts out of what cannot be rewound: go back to before them, and feed the accepted ones."""
        state = self._state
        if state.surplus:
            tokens = state.tokens
            count = state.reusable_length(tokens)
            state.rewind(tokens[:count])
            self._recompute(tokens[count:])

    def _recompute(self, tokens: Sequence[Token]) -> None:
        for _ in self._feed(tokens, logits=False):
            pass

    def _feed(self, tokens: Sequence[Token], *, logits: bool) -> Iterator[_AnyStep | Span | None]:
        """Run the tokens in chunks. Yields the step after each call, a span before its encoder, and None after a wait.

        A GPU's calls are only queued, so each chunk's inputs are prepared while earlier chunks run.
        """
        decoder = self.decoder
        whole = [range(start, end) for start, end, slot in runs(tokens) if slot.span.bidirectional]
        whole += decoder.mistaken_for_padding(tokens)
        start = 0
        for count, width in decoder.chunks(len(self.tokens), len(tokens), whole, logits=logits):
            chunk = tokens[start : start + count]
            for _, _, slot in runs(chunk):
                yield slot.span
                self.encode(slot.span)
                yield None
            name = decoder.logits_signature(width) if logits else decoder.prefill_signature(width)
            step = self._prepare(name, width, chunk)
            if self._queue.is_full:
                self._wait()
                yield None
            if decoder.on_gpu and not logits:
                self._queue.add()
            self._run(chunk, step)
            yield step
            start += count

    def _prepare(self, name: str, width: int, tokens: Sequence[Token], tree: Tree | None = None) -> _AnyStep:
        """A step whose call will write `tokens` to the cache, after those that it holds."""
        state = self._state
        with state.lock:
            position = len(state.tokens)
            self._make_room(position + width)
            step = self._step(self.signature(name), width)
            step.prepare(tokens, position, tree)
            return step

    def _run(self, tokens: Sequence[Token], step: _AnyStep, rows: int | None = None) -> None:
        """Make a prepared call, and append `tokens`. With drafts after them, it computes that many `rows`."""
        state = self._state
        rows = rows or len(tokens)
        with state.lock:
            position = len(state.tokens)
            if state.can_rewind:
                step.call()
            else:
                state.checkpoints.drop_after(position)
                with state.rewriting():
                    if not position:
                        state.cache.clear()
                    step.call()
                    state.surplus = rows
            # Reading them makes a GPU finish the call, so that is done only if they are kept.
            if state.activations is not None and (hidden := step.activations()) is not None:
                self.store_activations(hidden[:rows])
            state.tokens.extend(tokens)
            state.surplus = max(0, state.surplus - len(tokens))

    def _wait(self) -> None:
        """Wait for the queued calls. If the GPU has failed, nothing says in which, so none of the cache is kept."""
        try:
            self._queue.wait()
        except BackendError:
            with self._state.lock:
                self._state.tokens = []
            raise

    def _step(self, name: str, width: int) -> _AnyStep:
        decoder = self.decoder
        cache = self._state.cache
        if not decoder.tensors.has_cache:
            return self._steps.get(cache, name, lambda: UncachedStep(decoder, cache))
        return self._steps.get(cache, (name, width), lambda: DecoderStep(decoder, name, width, cache, self.constants))

    def _make_room(self, length: int) -> None:
        if length not in self._lengths_that_fit:
            self._fit(length)

    def _fit(self, length: int, spare: int = 0) -> None:
        """Give the cache the length that suits a sequence of that many tokens."""
        state = self._state
        slack = CACHE_SLACK if self._verified_at else spare
        least = self.decoder.cache_length(length + spare, long_rope=state.long_rope)
        most = self.decoder.cache_length(length + slack, long_rope=state.long_rope)
        self._lengths_that_fit = range(0)  # in case the move is interrupted
        state.cache.fit(least, most, len(state.tokens), state.rewriting)
        self._lengths_that_fit = range(length, state.cache.length + 1)
