"""Prints what `edge eval` found: the table of scores, and the examples that are worth a look."""

import json
import os
from collections.abc import Callable
from typing import Any

from edge.cli import common
from edge.cli.output import echo
from edge.evaluation.task.answers import Answer
from edge.evaluation.task.report import EvalReport, Outcome

_LONGEST_TEXT = 160  # characters
_LEAD = 40  # characters that are shown before the place where long answers part
# For each row of the table, the field of `EvalResult` that it shows and how a cell is written.
_ROWS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "Quantization": ("quantization", str),
    "Examples": ("examples", "{:,}".format),
    "Exact match": ("exact_match", "{:.1%}".format),
    "Valid JSON": ("valid_json", "{:.1%}".format),
    "Right tool calls": ("tool_calls", "{:.1%}".format),
    "Loss": ("loss", "{:.4f}".format),
    "Size": ("size_bytes", common.size_text),
    "Prefill": ("prefill_tok_s", "{:,.1f} tokens/s".format),
    "Decode": ("decode_tok_s", "{:,.1f} tokens/s".format),
    "First token": ("first_token_s", "{:.3f} s".format),
    "Peak memory": ("peak_memory_bytes", common.size_text),
}


def show_report(report: EvalReport, most_examples: int, *, is_gated: bool) -> None:
    _show_scores(report)
    _show_examples(report, most_examples)
    notes = [f"Note: {result.model}, {note}." for result in report.results for note in result.notes]
    verdicts = [f"Failed: {failure}." for failure in report.failures] or ["Passed."]
    for paragraph in filter(None, [notes, verdicts if is_gated else []]):
        echo()
        for line in paragraph:
            echo(line)


def _show_scores(report: EvalReport) -> None:
    rows = [["", *(result.model for result in report.results)]]
    for label, (field, write) in _ROWS.items():
        values = [getattr(result, field) for result in report.results]
        if field == "loss" or any(value is not None for value in values):
            rows.append([label, *("-" if value is None else write(value) for value in values)])
    common.print_table(rows)


def _show_examples(report: EvalReport, most: int) -> None:
    """Those on which the models differ, and first where one is right. If there are none, those that are wrong."""
    by_example = list(zip(*(result.outcomes for result in report.results), strict=True))
    chosen = [by_example[index] for index in report.differences]
    chosen.sort(key=lambda outcomes: not any(outcome.correct for outcome in outcomes))
    heading = "The models differ on"
    if not chosen:
        chosen = [outcomes for outcomes in by_example if not outcomes[0].correct]
        heading = "The model is wrong on" if len(report.results) == 1 else "The models agree, and are wrong on"
    if not chosen:
        return
    rest = f" Here are {most:,}: --show gives more." if 0 < most < len(chosen) else ""
    echo()
    echo(f"{heading} {len(chosen):,} of {len(by_example):,} examples.{rest}")
    for outcomes in chosen[:most]:
        echo()
        _show_example([result.model for result in report.results], outcomes)


def _show_example(models: list[str], outcomes: tuple[Outcome, ...]) -> None:
    first = outcomes[0]
    expected = _text_of(first.expected)
    wrong = [_text_of(outcome.reply) for outcome in outcomes if outcome.reply and not outcome.correct]
    shared = len(os.path.commonprefix([expected, *wrong])) if wrong else 0  # noqa: RUF071  (these are no paths)
    start = shared - _LEAD if shared > _LONGEST_TEXT - _LEAD else 0
    rows = [[f"Line {first.line}", "", _excerpt(first.question)], ["  expected", "", _excerpt(expected, start)]]
    for model, outcome in zip(models, outcomes, strict=True):
        text = _excerpt(_text_of(outcome.reply), start) if outcome.reply else f"(no reply: {outcome.error})"
        rows.append([f"  {model}", "right" if outcome.correct else "wrong", text])
    common.print_table(rows)


def _text_of(answer: Answer) -> str:
    calls = [
        f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})" if call["name"] else "(unreadable call)"
        for call in answer.calls
    ]
    return " ".join(calls) or answer.text.strip()


def _excerpt(text: str, start: int = 0) -> str:
    """One line of the text. Its line breaks are spelled out, since they may be all that makes a reply wrong."""
    end = start + _LONGEST_TEXT
    opening = "..." if start else ""
    closing = "..." if len(text) > end else ""
    return opening + text[start:end].replace("\n", "\\n") + closing
