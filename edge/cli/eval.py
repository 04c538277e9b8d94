"""`edge eval` scores models on the user's own examples."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any

import click

from edge.cli import common
from edge.cli.eval_report import show_report
from edge.cli.flags import generation_flags
from edge.printable import printable_line

_FAILED = 1
_GENERATION_OPTIONS = (
    *("max_tokens", "stop", "temperature", "top_k", "top_p", "seed", "repetition_penalty", "no_repeat_ngram_size"),
    *("thinking", "thinking_budget", "chat_template_kwargs", "json_schema", "regex", "grammar", "speculate"),
)


def _generation_flags(command: common.Command) -> common.Command:
    return generation_flags(command, _GENERATION_OPTIONS)


@click.command("eval")
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@click.option(
    "--data", required=True, metavar="FILE", help="Examples in JSONL or CSV: messages, or prompt and completion."
)
@click.option("--lora", metavar="DIR", help="An adapter for each MODEL that was converted with --lora-rank.")
@click.option("--limit", type=int, help="Score only the first so many examples.")
@click.option("--all-turns", is_flag=True, help="Score each of the assistant's messages, and not only the last.")
@click.option("--raw", is_flag=True, help="Continue each prompt as plain text, with no chat template.")
@click.option("--show", type=click.IntRange(0), default=5, show_default=True, help="Most examples to print.")
@click.option("--baseline", metavar="MODEL", help="Fail if a MODEL does worse than this one, such as the last release.")
@click.option("--max-drop", type=float, help="How far a share may fall below the baseline's: 0.02 is two points.")
@click.option("--max-loss-rise", type=float, help="Fail if the loss is more than this above the baseline's.")
@click.option("--min-exact-match", type=float, help="Fail if the exact match is below this, from 0 to 1.")
@common.engine_options(without=("draft_model",))
@_generation_flags
@common.json_flag
@common.verbose_flag
def command(
    models: tuple[str, ...], data: str, show: int, as_json: bool, engine_args: dict[str, Any], **options: Any
) -> None:
    """Score models on your own examples, side by side.

    A checkpoint or a PEFT adapter's folder runs in float32, as the reference. Replies are greedy unless a flag says
    otherwise. The exit status is 1 if a model fails --baseline or --min-exact-match.
    """
    from edge.evaluation.task.procedure import evaluate

    with _progress_bars() as progress:
        report = evaluate(models, data, progress=progress, **engine_args, **options)
    if as_json:
        common.print_json({"passed": report.passed, "differences": report.differences, **dataclasses.asdict(report)})
    else:
        is_gated = options["baseline"] is not None or options["min_exact_match"] is not None
        show_report(report, show, is_gated=is_gated)
    if not report.passed:
        click.get_current_context().exit(_FAILED)


@contextlib.contextmanager
def _progress_bars() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a callback that shows each step on standard error: a bar at a terminal, and a line elsewhere."""
    with contextlib.ExitStack() as stack:
        bars: dict[str, Any] = {}

        def report(step: str, done: int, total: int) -> None:
            if step not in bars or done < bars[step].pos:
                stack.close()
                bar = click.progressbar(length=total, label=printable_line(step), file=sys.stderr)
                bars[step] = stack.enter_context(bar)
            bars[step].update(done - bars[step].pos)

        yield report
