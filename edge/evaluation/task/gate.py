"""The limits that a model must keep to be released."""

from dataclasses import dataclass

from edge.arguments import real
from edge.errors import UsageError
from edge.evaluation.task.report import EvalResult, mean_loss

_SHARES = {"exact_match": "exact match", "valid_json": "valid JSON", "tool_calls": "right tool calls"}
_ROUNDING = 1e-9  # in floating point, 0.8 - 0.7 is more than 0.1
_check_share = real("from 0 to 1, as in 0.05 for 5%", lambda value: 0 <= value <= 1)
_check_loss = real("0 or more", lambda value: value >= 0)


@dataclass(frozen=True)
class Gate:
    """The arguments of `evaluate` that can fail a model. With a baseline, no share may drop unless `max_drop` says."""

    has_baseline: bool
    min_exact_match: float | None
    max_drop: float | None
    max_loss_rise: float | None

    def __post_init__(self) -> None:
        checks = {"min_exact_match": _check_share, "max_drop": _check_share, "max_loss_rise": _check_loss}
        for name, check in checks.items():
            if getattr(self, name) is None:
                continue
            check(name, getattr(self, name))
            if name != "min_exact_match" and not self.has_baseline:
                raise UsageError(f"{name} needs a model to compare with: give the previous bundle as the baseline")

    def failures(self, results: list[EvalResult]) -> list[str]:
        """A sentence for each limit that is broken. A baseline is the first of the results, and has no limits."""
        found = []
        for result in results[1:] if self.has_baseline else results:
            problems = self._below_minimum(result)
            if self.has_baseline:
                problems += self._drops(result, results[0])
                problems += self._loss_rise(result, results[0])
            found += [f"{result.model} has {problem}" for problem in problems]
        return found

    def _below_minimum(self, result: EvalResult) -> list[str]:
        if self.min_exact_match is None or result.exact_match >= self.min_exact_match - _ROUNDING:
            return []
        return [f"{result.exact_match:.1%} exact match, below the minimum of {self.min_exact_match:.1%}"]

    def _drops(self, result: EvalResult, baseline: EvalResult) -> list[str]:
        problems = []
        for name, label in _SHARES.items():
            share = getattr(result, name)
            before = getattr(baseline, name)
            if share is not None and before is not None and before - share > (self.max_drop or 0) + _ROUNDING:
                problems.append(f"{share:.1%} {label}, where the baseline has {before:.1%}")
        return problems

    def _loss_rise(self, result: EvalResult, baseline: EvalResult) -> list[str]:
        """Only the examples that the baseline could score are compared, and the model must score them all."""
        if self.max_loss_rise is None:
            return []
        pairs = zip(result.outcomes, baseline.outcomes, strict=True)
        compared = [outcome for outcome, earlier in pairs if earlier.loss is not None]
        loss = mean_loss(compared)
        if loss is None or baseline.loss is None or any(outcome.loss is None for outcome in compared):
            return ["no loss that can be compared with the baseline's"]
        if loss - baseline.loss > self.max_loss_rise + _ROUNDING:
            return [f"a loss of {loss:.4f}, where the baseline has {baseline.loss:.4f}"]
        return []
