"""edge transcribe"""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable
from typing import Any

import click

from edge.bundle.files import replacing, user_path
from edge.cli import common
from edge.engine import Engine
from edge.errors import UsageError
from edge.media.inputs import Audio
from edge.speech.transcript import Transcript

_FORMATS: dict[str, Callable[[Transcript], str]] = {
    "text": lambda transcript: transcript.text + "\n",
    "json": lambda transcript: json.dumps(dataclasses.asdict(transcript)) + "\n",
    "srt": Transcript.srt,
}


@click.command("transcribe")
@common.model_argument
@click.argument("file")
@click.option("--language", metavar="CODE", help="The spoken language, such as de. By default it is detected.")
@click.option("--translate", is_flag=True, help="Write English, whatever is spoken.")
@click.option("--format", "form", type=click.Choice(list(_FORMATS)), help="By default, as OUT's suffix says, or text.")
@common.json_flag
@click.option("-o", "--output", metavar="OUT", help="Write to this file instead of standard output.")
@common.engine_options(without=("vision_backend", "draft_model"))
@common.verbose_flag
def command(model: str, file: str, form: str | None, as_json: bool, output: str | None, **settings: Any) -> None:
    """Write down the words of a clip. A FILE of - is standard input."""
    if as_json and form not in (None, "json"):
        raise UsageError(f"--json cannot go with --format {form}: give one of them")
    path = None if output in (None, "-") else user_path("output", output or "")
    suffix = path.suffix.lower().removeprefix(".") if path else ""
    render = _FORMATS.get("json" if as_json else form or suffix, _FORMATS["text"])
    audio = _clip(file)
    if path and file != "-" and path.is_file() and path.samefile(user_path("FILE", file)):
        raise UsageError(f"{path} is the clip itself: give the transcript another name")

    with replacing(path) if path else contextlib.nullcontext() as draft:  # a bad path shows before the work begins
        with Engine(common.bundle_path(model), **settings.pop("setup")) as engine:
            result = render(engine.transcribe(audio, **settings))
        if draft:
            draft.write_text(result, encoding="utf-8")
        else:
            click.echo(result, nl=False)


def _clip(file: str) -> Audio:
    if file != "-":
        return Audio(file)
    if sys.stdin is None or sys.stdin.isatty():
        state = "a terminal" if sys.stdin else "closed"
        raise UsageError(f"standard input is {state}: pipe a clip into it, or give the clip's path")
    return Audio(sys.stdin.buffer.read())
