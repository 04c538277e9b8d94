"""Where the scheduler's logits come from: one sequence, a batch of candidates, or a guided pair of sequences.

`edge.speculative` adds one more source, which computes the logits of several drafted tokens at once.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from edge.decoding.request import Request
from edge.decoding.sampler import log_softmax
from edge.executor import DeviceLogits, Executor, Logits, Token
from edge.executor.batch import DecodeBatch, make_batch

_GUIDANCE_SCALE = 1.5


@dataclass(frozen=True)
class PrefillStats:
    cached_tokens: int = 0
    tokens: int = 0  # that were computed
    seconds: float = 0.0
    encoder_s: float = 0.0  # the part of `seconds` that went to pictures and clips


@dataclass
class DraftStats:
    drafted: int = 0
    accepted_lengths: list[int] = field(default_factory=list)  # at index n, how many calls had n drafts accepted


class LogitsSource:
    """The plain source, which runs one sequence on an executor. The others extend it.

    For each batch, the scheduler calls `prefill` once, `decode` at every step, and then `finish`.
    """

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.draft_stats = DraftStats()

    def prefill(self, request: Request, cancelled: Callable[[], bool]) -> PrefillStats:
        """Compute all but the prompt's last token, which goes through the first `decode` to give the first logits."""
        executor = self.executor
        started = time.perf_counter()
        encoder_s = executor.encoder_s
        head = request.prompt[:-1]
        cached = executor.reuse(head)
        if not cancelled():
            executor.prefill(head[cached:], cancelled)
        computed = len(executor.tokens) - cached
        return PrefillStats(cached, computed, time.perf_counter() - started, executor.encoder_s - encoder_s)

    def decode(self, tokens: Sequence[Token | None]) -> Sequence[Logits | DeviceLogits]:
        """Append a token to each row, and return the logits that follow it. A row that has stopped gets None."""
        (token,) = tokens
        assert token is not None
        if self.executor.decoder.samples_on_device:
            return [self.executor.decode_on_device(token)]
        return [self.executor.decode(token)]

    def offered_drafts(self) -> Sequence[int]:
        """Guesses at the next token, which typical acceptance may take in place of a draw."""
        return ()

    def finish(self) -> None:
        """The batch has ended."""


class CandidateSource(LogitsSource):
    """Several replies to one prompt. The first step is the same for all, and then each gets a row of a batch."""

    def __init__(self, executor: Executor) -> None:
        super().__init__(executor)
        self._is_first_step = True
        self._batch: DecodeBatch | None = None

    def decode(self, tokens: Sequence[Token | None]) -> Sequence[Logits]:
        if self._is_first_step:
            self._is_first_step = False
            last_of_prompt = next(token for token in tokens if token is not None)
            return [self.executor.decode(last_of_prompt)] * len(tokens)
        if self._batch is None:
            self._batch = make_batch([self.executor] * len(tokens))
        return self._batch.decode(tokens)

    def keep(self, row: int) -> None:
        """Give the executor that row's reply, so that the next turn need not prefill it."""
        if self._batch:
            self.executor.load(self._batch.snapshot(row))


class GuidedSource(LogitsSource):
    """Classifier-free guidance: the scores move away from those that the reply has after the negative prompt.

    `new_negative` gives the executor for that second sequence, and `scores` turns logits into what is mixed.
    """

    def __init__(
        self,
        executor: Executor,
        new_negative: Callable[[], Executor],
        scale: float | None,
        scores: Callable[[Logits], Logits] = log_softmax,
    ) -> None:
        super().__init__(executor)
        self._new_negative = new_negative
        self._scale = _GUIDANCE_SCALE if scale is None else scale
        self._scores = scores
        self._negative: Executor | None = None
        self._last_of_negative: Token | None = None  # until the first step has fed it
        self._batch: DecodeBatch | None = None

    def prefill(self, request: Request, cancelled: Callable[[], bool]) -> PrefillStats:
        self._negative = self._new_negative()
        self._last_of_negative = request.negative[-1]
        stats = super().prefill(request, cancelled)
        if not cancelled():
            self._negative.advance_to(request.negative[:-1], cancelled)
        return stats

    def decode(self, tokens: Sequence[Token | None]) -> Sequence[Logits]:
        (token,) = tokens
        assert token is not None
        assert self._negative is not None
        if self._last_of_negative is not None:
            wanted = self._scores(self.executor.decode(token))
            unwanted = self._scores(self._negative.decode(self._last_of_negative))
            self._last_of_negative = None
        else:
            if self._batch is None:
                self._batch = make_batch([self.executor, self._negative])
            wanted, unwanted = map(self._scores, self._batch.decode([token, token]))
        return [unwanted + self._scale * (wanted - unwanted)]

    def finish(self) -> None:
        """Give the executor the reply, so that the next turn need not prefill it, and free the second sequence."""
        batch = self._batch
        self._batch = None
        self._negative = None
        if batch:
            self.executor.load(batch.snapshot(0))
