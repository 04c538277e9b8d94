"""What `edge.evaluate` returns."""

from dataclasses import dataclass

from edge.evaluation.task.answers import Answer


@dataclass(frozen=True)
class Outcome:
    """What one model made of one example.

    If it could not reply, `reply` is None, `error` says why, and the example counts as wrong. `loss` is the mean over
    the `answer_tokens` of the right answer.
    """

    line: int
    question: str
    expected: Answer
    reply: Answer | None
    correct: bool
    finish_reason: str | None = None
    error: str | None = None
    loss: float | None = None
    answer_tokens: int = 0


@dataclass(frozen=True)
class EvalResult:
    """One model's scores. Shares run from 0 to 1, and a figure is None where there was nothing to measure."""

    model: str
    quantization: str | None
    examples: int
    exact_match: float
    loss: float | None
    loss_examples: int
    valid_json: float | None
    json_examples: int
    tool_calls: float | None
    tool_call_examples: int
    size_bytes: int
    prefill_tok_s: float | None
    decode_tok_s: float | None
    first_token_s: float | None
    peak_memory_bytes: int | None
    notes: list[str]
    outcomes: list[Outcome]


@dataclass(frozen=True)
class EvalReport:
    """A result for each model, the baseline's first. `failures` has a sentence for each limit that a model broke."""

    runtime: str
    results: list[EvalResult]
    failures: list[str]

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def differences(self) -> list[int]:
        """The indices of the `outcomes` in which the models' replies are not all the same answer."""
        by_example = zip(*(result.outcomes for result in self.results), strict=True)
        return [index for index, outcomes in enumerate(by_example) if not _agree(outcomes)]


def mean_loss(outcomes: list[Outcome]) -> float | None:
    """The mean over all their answers' tokens, so a long answer weighs more, as it does in training."""
    total = sum(outcome.loss * outcome.answer_tokens for outcome in outcomes if outcome.loss is not None)
    tokens = sum(outcome.answer_tokens for outcome in outcomes)
    return total / tokens if tokens else None


def _agree(outcomes: tuple[Outcome, ...]) -> bool:
    replies = [outcome.reply for outcome in outcomes if outcome.reply is not None]
    if len(replies) < len(outcomes):
        return not replies
    return all(reply.matches(replies[0]) for reply in replies)
