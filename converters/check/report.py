"""What a check finds. Its fields are the keys of `edge check --json`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WorstPosition:
    """Where the bundle departs most from the reference, and the token that each of the two finds likeliest there."""

    position: int  # among those compared, counted from 0
    after: str  # the last words before it
    expected: str
    found: str


@dataclass(frozen=True)
class Scores:
    """How close the logits are. KL is in nats, from the reference to the bundle. A non-finite figure is None."""

    positions: int
    windows: int
    mean_kl: float | None
    worst_kl: float | None
    top1_agreement: float
    perplexity: float | None
    reference_perplexity: float | None
    quantization: str  # the narrowest type of weight in the graphs that took part
    max_kl: float
    meaning: str  # what the mean KL says about replies
    worst: WorstPosition | None

    @property
    def passed(self) -> bool:
        return self.mean_kl is not None and self.mean_kl <= self.max_kl


@dataclass(frozen=True)
class Agreement:
    """Whether a part of the bundle matches the source.

    `agrees` is None where there was nothing to compare. `difference` describes the first difference found.
    """

    agrees: bool | None
    difference: str | None = None

    @classmethod
    def unless(cls, difference: str | None) -> "Agreement":
        return cls(difference is None, difference)


@dataclass(frozen=True)
class Report:
    """The result of `edge.check`."""

    reference: str
    scores: dict[str, Scores]  # for "text", "image" and "audio"
    tokenizer: Agreement
    template: Agreement
    rotary: Agreement
    litert_lm: Agreement  # with edge-lm's own runtime
    failures: list[str]
    notes: list[str]

    @property
    def passed(self) -> bool:
        return not self.failures
