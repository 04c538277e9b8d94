"""Puts the cases to one model, and sums up what it did."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from edge.chat.call_stream import CallStream
from edge.decoding.options import Options
from edge.decoding.results import Reply, Stats, ToolCall, sum_stats
from edge.engine import Engine
from edge.errors import BackendError, ContextError
from edge.evaluation.task import loss
from edge.evaluation.task.answers import Answer
from edge.evaluation.task.cases import Case
from edge.evaluation.task.report import EvalResult, Outcome, mean_loss
from edge.litert_lm.scoring import Unscorable
from edge.text.reply_parser import ReplyParser
from edge.tools.toolbox import Toolbox

# These take the place of the bundle's own options. The penalty and the ban would change even a greedy reply.
_GREEDY: dict[str, Any] = {"temperature": 0, "repetition_penalty": 1, "no_repeat_ngram_size": 0}
_SPARE_TOKENS = 32
_THINKING_TOKENS = 1024
_MOST_LINES = 10  # that a note names


@dataclass(frozen=True)
class Setup:
    """How a model is run. `name` is as the user gave it, and `longest_answer` sets the default limit of a reply."""

    name: str
    bundle: Path
    engine_args: dict[str, Any]
    options: dict[str, Any]
    raw: bool
    longest_answer: str
    lora: str | None = None


class Trial:
    """Call `answer` for each case, then `score` for each, and then `result`.

    Scoring holds the logits of many tokens, as no app does. So it comes last, and the peak memory is read before it.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._engine = Engine(setup.bundle, prefix_cache_mb=0, **setup.engine_args, **_GREEDY | setup.options)
        self._model = self._engine._loaded()
        self._outcomes: list[Outcome] = []
        self._stats: list[Stats] = []
        self._lines_by_note: defaultdict[str, list[int]] = defaultdict(list)
        self._engine.warm_up()
        if setup.lora:
            self._engine.session(lora=setup.lora)  # so that a bad adapter is not blamed on an example

    def answer(self, case: Case) -> Outcome:
        expected = self._expected(case)
        outcome = Outcome(case.line, case.question, expected, reply=None, correct=False)
        try:
            reply = self._reply(case)
        except ContextError as error:
            outcome = replace(outcome, error=str(error))
            self._note(case, f"counted as wrong, as the prompt does not fit the context of {error.limit:,} tokens")
        except BackendError as error:
            if self._engine.runtime == "edge":
                raise
            outcome = replace(outcome, error=str(error))  # it fails on a call that it cannot read, as in an app
            self._note(case, "counted as wrong, as LiteRT-LM failed")
        else:
            given = Answer(reply.text, _names_and_arguments(reply.tool_calls))
            outcome = replace(outcome, reply=given, correct=given.matches(expected), finish_reason=reply.finish_reason)
            self._stats.append(reply.stats)
            if reply.finish_reason == "length":
                self._note(case, "the reply was cut off by max_tokens")
            if reply.finish_reason == "context":
                self._note(case, f"the reply was cut off by the context of {self._engine.context:,} tokens")
        self._outcomes.append(outcome)
        return outcome

    def score(self, index: int, case: Case) -> None:
        """Add the loss to the outcome at that index."""
        logprobs_of = loss.raw_logprobs if self._setup.raw else loss.chat_logprobs
        try:
            logprobs = logprobs_of(self._model, case, Options().overridden(self._options(case)), self._setup.lora)
        except ContextError as error:
            self._note(case, f"no loss, as the example does not fit the context of {error.limit:,} tokens")
        except (Unscorable, BackendError) as error:
            self._note(case, f"no loss, as {error}")
        else:
            mean = -statistics.fmean(logprobs)
            if math.isfinite(mean):
                self._outcomes[index] = replace(self._outcomes[index], loss=mean, answer_tokens=len(logprobs))
            else:
                self._note(case, "no loss, as the runtime gave a score that is not finite")

    def result(self) -> EvalResult:
        outcomes = self._outcomes
        are_json = [bool(each.reply and each.reply.is_json) for each in outcomes if each.expected.is_json]
        are_right_calls = [each.correct for each in outcomes if each.expected.calls]
        total = sum_stats(self._stats) if self._stats else None
        peaks = [stats.peak_memory_bytes for stats in self._stats if stats.peak_memory_bytes]
        return EvalResult(
            model=self._setup.name,
            quantization=self._model.metadata.extras.quantization,
            examples=len(outcomes),
            exact_match=statistics.fmean(each.correct for each in outcomes),
            loss=mean_loss(outcomes),
            loss_examples=sum(each.loss is not None for each in outcomes),
            valid_json=statistics.fmean(are_json) if are_json else None,
            json_examples=len(are_json),
            tool_calls=statistics.fmean(are_right_calls) if are_right_calls else None,
            tool_call_examples=len(are_right_calls),
            size_bytes=self._engine.path.stat().st_size,
            prefill_tok_s=total.prefill_tok_s if total and total.prefill_tokens else None,
            decode_tok_s=total.decode_tok_s if total and total.decode_tokens else None,
            first_token_s=statistics.median(stats.first_token_s for stats in self._stats) if total else None,
            peak_memory_bytes=max(peaks, default=None),
            notes=[f"{_name_lines(lines)}: {note}" for note, lines in self._lines_by_note.items()],
            outcomes=outcomes,
        )

    def close(self) -> None:
        self._engine.close()

    def _reply(self, case: Case) -> Reply:
        options = self._options(case)
        if "max_tokens" not in options:
            options["max_tokens"] = self._default_max_tokens(Options().overridden(options))
        lora = self._setup.lora
        if self._setup.raw:
            return self._engine.session(lora=lora).generate(case.question, **options)
        chat = self._engine.conversation(
            messages=case.prompt[:-1], tools=case.tools, automatic_tool_calling=False, lora=lora
        )
        return chat.send(case.prompt[-1:], **options)

    def _options(self, case: Case) -> dict[str, Any]:
        """The caller's options, over the row's own variables for the template."""
        options = dict(self._setup.options)
        if case.variables:
            row = Options().overridden({"chat_template_kwargs": case.variables})
            chosen = row.overridden(options)
            options["chat_template_kwargs"] = json.dumps(row.template_variables | chosen.template_variables)
            options["thinking"] = chosen.thinking
        return options

    def _default_max_tokens(self, options: Options) -> int:
        """Room for any right answer. Without a limit, a model that has lost its way would fill the context."""
        limit = 2 * len(self._model.text.tokenizer.encode(self._setup.longest_answer)) + _SPARE_TOKENS
        if self._setup.raw or not self._model.text.markup.thinks or options.thinking_switch is False:
            return limit
        return limit + max(_THINKING_TOKENS, options.thinking_budget or 0)

    def _expected(self, case: Case) -> Answer:
        """Examples often spell out a thought or a call in the answer's text, so that is read as a reply is."""
        text = case.answer["content"]
        if self._setup.raw:
            return Answer(text, case.calls)
        markup = self._model.text.markup
        form = markup.calls if case.tools else None
        if not (markup.thought or form):
            return Answer(text, case.calls)
        has_thought = markup.thought is not None and markup.thought.end in text  # its opening may be the prompt's
        parser = ReplyParser(markup.thought, form, self._model.text.tokenizer.special_texts, opened=has_thought)
        _, answer = parser.push(text, last=True)
        if any(call.error for call in parser.calls):  # or any reply with a call that cannot be read would match
            return Answer(text, case.calls)
        stream = CallStream(Toolbox(case.tools, rounds=0))
        stream.finish_round(parser.calls)
        return Answer(answer, case.calls + _names_and_arguments(stream.calls))

    def _note(self, case: Case, note: str) -> None:
        self._lines_by_note[note].append(case.line)


def _names_and_arguments(calls: Sequence[ToolCall]) -> list[dict[str, Any]]:
    return [{"name": call.name, "arguments": call.arguments} for call in calls]


def _name_lines(lines: list[int]) -> str:
    distinct = list(dict.fromkeys(lines))
    listed = ", ".join(map(str, distinct[:_MOST_LINES]))
    rest = f" and {len(distinct) - _MOST_LINES:,} more" if len(distinct) > _MOST_LINES else ""
    return f"line {listed}" if len(distinct) == 1 else f"lines {listed}{rest}"
