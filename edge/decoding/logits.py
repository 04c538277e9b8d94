"""Where the decode loop's logits come from: an executor, a guided pair of sequences, or one row of a batch."""

from collections.abc import Callable, Sequence
from typing import Protocol

from edge.decoding.sampler import log_softmax
from edge.executor import Executor, Logits, Token
from edge.executor.batch import DecodeBatch, together


class LogitsSource(Protocol):
    """The loop calls `reuse` and `prefill` with all but the prompt's last token, and then `decode` for each step."""

    @property
    def tokens(self) -> Sequence[Token]: ...

    @property
    def encoder_s(self) -> float: ...

    def reuse(self, sequence: Sequence[Token]) -> int: ...

    def prefill(self, tokens: Sequence[Token], cancelled: Callable[[], bool]) -> None: ...

    def decode(self, token: Token) -> Logits: ...


class Around:
    """Leaves the prompt to an executor."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    @property
    def tokens(self) -> Sequence[Token]:
        return self._executor.tokens

    @property
    def encoder_s(self) -> float:
        return self._executor.encoder_s

    def reuse(self, sequence: Sequence[Token]) -> int:
        return self._executor.reuse(sequence)

    def prefill(self, tokens: Sequence[Token], cancelled: Callable[[], bool]) -> None:
        self._executor.prefill(tokens, cancelled)


class Guided(Around):
    """Classifier-free guidance: the `scores` of the logits move away from those that `other` gives after `negative`."""

    def __init__(
        self,
        executor: Executor,
        other: Executor,
        negative: Sequence[Token],
        scale: float,
        scores: Callable[[Logits], Logits] = log_softmax,
    ) -> None:
        super().__init__(executor)
        self._other, self._negative, self._scale, self._scores = other, negative, scale, scores
        self._begun = False
        self._rows: DecodeBatch | None = None

    def prefill(self, tokens: Sequence[Token], cancelled: Callable[[], bool]) -> None:
        super().prefill(tokens, cancelled)
        if not cancelled():
            head = self._negative[:-1]
            self._other.prefill(head[self._other.reuse(head) :], cancelled)

    def decode(self, token: Token) -> Logits:
        if self._begun:
            self._rows = self._rows or together([self._executor, self._other])
            wanted, unwanted = map(self._scores, self._rows.decode([token, token]))
        else:
            wanted = self._scores(self._executor.decode(token))
            unwanted, self._begun = self._scores(self._other.decode(self._negative[-1])), True
        guided: Logits = unwanted + self._scale * (wanted - unwanted)
        return guided

    def close(self) -> None:
        """The executor gets the reply, so that the next turn need not prefill it."""
        if self._rows:
            self._executor.load(self._rows.snapshot(0))


class Branches:
    """Several replies to one prompt, which is prefilled once. Each must take one step before any takes the next."""

    def __init__(self, executor: Executor, count: int) -> None:
        self.executor = executor
        self.steps = 0
        self.next_tokens: list[int | None] = [None] * count  # None for a reply that has ended
        self._logits: Sequence[Logits] = ()
        self._rows: DecodeBatch | None = None

    def logits(self, row: int, step: int, token: Token) -> Logits:
        """The first row to ask for a step makes it for all."""
        if step == self.steps:
            if step:
                self._rows = self._rows or together([self.executor] * len(self.next_tokens))
                self._logits = self._rows.decode(self.next_tokens)
            else:
                self._logits = [self.executor.decode(token)] * len(self.next_tokens)
            self.steps += 1
        return self._logits[row]

    def keep(self, row: int) -> None:
        if self._rows:
            self.executor.load(self._rows.snapshot(row))


class Branch(Around):
    def __init__(self, branches: Branches, row: int) -> None:
        super().__init__(branches.executor)
        self._branches, self._row, self._step = branches, row, 0

    def reuse(self, sequence: Sequence[Token]) -> int:
        return len(sequence) if self._branches.steps else super().reuse(sequence)

    def decode(self, token: Token) -> Logits:
        self._step += 1
        return self._branches.logits(self._row, self._step - 1, token)
