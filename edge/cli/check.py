"""`edge check` compares a bundle with the checkpoint that it was converted from."""

import dataclasses
from typing import TYPE_CHECKING, Any

import click

from edge.cli import common
from edge.cli.output import echo

if TYPE_CHECKING:
    from edge.evaluation.checking import Agreement, CheckReport, Scores

_FAILED = 1
# For each row of the table, the field of `Scores` that it shows and the format of its cells.
_ROWS = {
    "Quantization": ("quantization", "s"),
    "Positions": ("positions", ","),
    "Windows": ("windows", ","),
    "Mean KL": ("mean_kl", ".3g"),
    "Limit": ("max_kl", "g"),
    "Worst KL": ("worst_kl", ".3g"),
    "Top-1 agreement": ("top1_agreement", ".1%"),
    "Perplexity": ("perplexity", ",.2f"),
    "Reference perplexity": ("reference_perplexity", ",.2f"),
}


@click.command("check")
@click.argument("bundle")
@click.option("--against", required=True, metavar="SOURCE", help="The checkpoint folder or Hugging Face id.")
@click.option("--text", metavar="FILE", help="The text to compare on. By default, a page of English prose.")
@click.option("--image", metavar="FILE", help="Also compare a reply about this picture.")
@click.option("--audio", metavar="FILE", help="Also compare a reply about this clip.")
@click.option("--lora", metavar="DIR", help="The PEFT adapter that was merged into the bundle.")
@click.option("--max-kl", type=float, help="The most mean KL that passes. By default 0.3, and far less for float.")
@click.option(
    "--reference",
    type=click.Choice(["auto", "transformers", "graph"]),
    default="auto",
    help="By default transformers if it is installed, and otherwise edge-lm's float graph.",
)
@click.option(
    "--ignore-setting", "ignore_settings", multiple=True, metavar="KEY", help="As in convert, for the float graph."
)
@common.threads_option
@common.json_flag
@common.verbose_flag
def command(bundle: str, against: str, as_json: bool, **options: Any) -> None:
    """Compare a bundle with its checkpoint. The exit status is 0 if it passes, and 1 if it fails."""
    from edge.evaluation.checking import check

    report = check(common.bundle_path(bundle), against, **options)
    if as_json:
        common.print_json(_as_json(report))
    else:
        _show(report)
    if report.failures:
        click.get_current_context().exit(_FAILED)


def _as_json(report: "CheckReport") -> dict[str, Any]:
    """The report as one object, with the scores for text at the top level."""
    facts = dataclasses.asdict(report)
    scores = facts.pop("scores")
    no_scores = dict.fromkeys(key for key, _ in _ROWS.values()) | {"meaning": None, "worst": None}
    text = scores.pop("text", no_scores)
    return {"passed": report.passed, **text, "image": None, "audio": None, **scores, **facts}


def _show(report: "CheckReport") -> None:
    agreements = {"Tokenizer": report.tokenizer, "Chat template": report.template, "Rotary table": report.rotary}
    agreements["LiteRT-LM"] = report.litert_lm
    verdicts = [[name, _verdict(agreement)] for name, agreement in agreements.items()]
    common.print_table([["Reference", report.reference], *verdicts])
    if report.scores:
        echo()
        rows = [["", *report.scores]]
        for label, (key, format_spec) in _ROWS.items():
            cells = [_cell(scores, key, format_spec) for scores in report.scores.values()]
            rows.append([label, *cells])
        common.print_table(rows)
    for kind, scores in report.scores.items():
        echo()
        echo(f"For the {kind}, this means: {scores.meaning}.")
        if (worst := scores.worst) and scores.worst_kl:
            choices = f"the reference favours {worst.expected!r}, and the bundle {worst.found!r}"
            if worst.expected == worst.found:
                choices = f"both favour {worst.found!r}"
            echo(f"The worst position is {worst.position:,}, after {worst.after!r}: {choices}.")
    echo()
    for note in report.notes:
        echo(f"Note: {note}")
    echo(f"Failed: {'; '.join(report.failures)}." if report.failures else "Passed.")


def _cell(scores: "Scores", key: str, format_spec: str) -> str:
    value = getattr(scores, key)
    return "not finite" if value is None else format(value, format_spec)


def _verdict(agreement: "Agreement") -> str:
    if agreement.agrees is None:
        return "not compared"
    return "agrees" if agreement.agrees else f"differs: {agreement.difference}"
