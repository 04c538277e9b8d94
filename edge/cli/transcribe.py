"""`edge transcribe` turns a clip into text."""

import dataclasses
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from edge.cli import common
from edge.cli.output import print_result
from edge.engine import Engine
from edge.errors import UsageError
from edge.media.files import read_pipe
from edge.media.inputs import Audio
from edge.speech.transcript import Transcript
from edge.storage.files import FileKind, replacing, require_writable, user_path

_FORMATS: dict[str, Callable[[Transcript], str]] = {
    "text": lambda transcript: transcript.text + "\n",
    "json": lambda transcript: json.dumps(dataclasses.asdict(transcript)) + "\n",
    "srt": Transcript.srt,
}
_LONGEST_TRANSCRIPT = 64 << 20
_SRT_CUES = re.compile(r"(\d+\n[\d:,]+ --> [\d:,]+\n.*\n\n)+")


def _is_transcript(path: Path) -> bool:
    """Whether a file is a transcript, and so may be replaced.

    Text has no signature, so it must have the very layout of one of `_FORMATS`. Notes and documents do not.
    """
    if path.stat().st_size > _LONGEST_TRANSCRIPT:
        return False
    try:
        text = path.read_text(encoding="utf-8")
        if text.startswith("{"):
            return list(json.loads(text)) == [field.name for field in dataclasses.fields(Transcript)]
    except (ValueError, RecursionError):
        return False
    if path.suffix == ".txt" and not text.endswith("\n"):  # an editor may have dropped the line break
        text += "\n"
    is_one_line = text == " ".join(text.split()) + "\n" and "\0" not in text
    return is_one_line or _SRT_CUES.fullmatch(text) is not None


_TRANSCRIPT_FILE = FileKind("a transcript as edge-lm writes it", _is_transcript, private=True)


@click.command("transcribe")
@common.model_argument
@click.argument("file")
@click.option("--language", metavar="CODE", help="The spoken language, such as de. By default, saved or detected.")
@click.option("--translate/--no-translate", default=None, help="Write English, whatever is spoken, or do not.")
@click.option(
    "--format", "output_format", type=click.Choice(list(_FORMATS)), help="By default, as OUT's suffix says, or text."
)
@common.json_flag
@click.option("-o", "--output", metavar="OUT", help="Write to this file instead of standard output.")
@common.engine_options(without=("runtime", "vision_backend", "draft_model"))
@common.verbose_flag
def command(
    *,
    model: str,
    file: str,
    output_format: str | None,
    as_json: bool,
    output: str | None,
    engine_args: dict[str, Any],
    **options: Any,
) -> None:
    """Write down the words of a clip. A FILE of - is standard input."""
    if as_json and output_format not in (None, "json"):
        raise UsageError(f"--json cannot go with --format {output_format}: give one of them")
    path = None if output is None or output == "-" else user_path("output", output)
    if as_json:
        output_format = "json"
    elif output_format is None:
        suffix = path.suffix.lower().removeprefix(".") if path else ""
        output_format = suffix if suffix in _FORMATS else "text"
    render = _FORMATS[output_format]
    inputs = {"the model": model, "the clip": None if file == "-" else file}
    if path:
        require_writable(path, _TRANSCRIPT_FILE, inputs)
    audio = _load_clip(file)

    with Engine(common.bundle_path(model), **engine_args) as engine:
        result = render(engine.transcribe(audio, **options))
    if path:
        with replacing(path, _TRANSCRIPT_FILE, inputs) as draft:
            draft.write_text(result, encoding="utf-8")
    else:
        print_result(result)


def _load_clip(file: str) -> Audio:
    if file != "-":
        return Audio(file)
    if sys.stdin is None or sys.stdin.isatty():
        state = "a terminal" if sys.stdin else "closed"
        raise UsageError(f"standard input is {state}: pipe a clip into it, or give the clip's path")
    return Audio(read_pipe(sys.stdin.buffer, "clip"))
