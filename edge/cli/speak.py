"""`edge speak` turns text into speech."""

import dataclasses
import sys
from collections.abc import Iterable
from typing import Any

import click

from edge.cli import common
from edge.cli.flags import speech_flags
from edge.cli.output import echo
from edge.decoding.options import EXAGGERATION, GUIDANCE_WEIGHT
from edge.engine import Engine
from edge.errors import UsageError
from edge.media import recording
from edge.speech import wording
from edge.speech.spoken import Speech, join_speech, speech_file
from edge.speech.token_to_wave import RATE
from edge.storage.files import require_writable, user_path


@click.command("speak", context_settings={"show_default": True})
@common.model_argument
@click.option("--text", help="What to say. By default it is read from standard input.")
@click.option("-o", "--output", required=True, metavar="OUT.wav", help="Also .flac, .mp3 or .opus. - streams a WAV.")
@click.option("--voice", metavar="FILE", help="A voice that Chatterbox's package saved, in place of the built-in one.")
@click.option("--exaggeration", default=EXAGGERATION, help="How much feeling there is.")
@click.option(
    "--guidance-weight", default=GUIDANCE_WEIGHT, help="How closely the speech keeps to the text. 0 is faster."
)
@speech_flags
@common.json_flag
@common.engine_options(without=("runtime", "vision_backend", "audio_backend", "draft_model"))
@common.verbose_flag
def command(
    model: str, text: str | None, output: str, as_json: bool, engine_args: dict[str, Any], **options: Any
) -> None:
    """Say a text, with a Chatterbox model."""
    if text is None:
        text = common.piped_text("text")
    wording.require_words(text)
    path = None if output == "-" else user_path("output", output)
    if path:  # a bad path shows before the work begins
        recording.format_of(path)
        require_writable(path, speech_file(RATE), {"the model": model, "the voice": options["voice"]})
    elif as_json or sys.stdout.isatty():
        raise UsageError("-o - writes sound to standard output: pipe it into a player without --json, or name a file")

    with Engine(common.bundle_path(model), **engine_args) as engine:
        parts = engine.stream_speech(text, **options)
        if path is None:
            _stream(parts)
            return
        speech = join_speech(list(parts))
    speech.save(path)
    if as_json:
        facts = {name: getattr(speech, name) for name in ("seconds", "token_ids", "finish_reason", "watermarked")}
        common.print_json({"path": str(path), **facts, "stats": dataclasses.asdict(speech.stats)})
    else:
        echo(f"Wrote {path} ({speech.seconds:.1f} s, {'with' if speech.watermarked else 'with no'} watermark)")


def _stream(parts: Iterable[Speech]) -> None:
    """Write a WAV to standard output, each part as soon as it is ready."""
    for index, part in enumerate(parts):
        header = recording.endless_wav_header(part.sample_rate) if index == 0 else b""
        sys.stdout.buffer.write(header + recording.encode_samples(part.samples, part.sample_rate, "pcm"))
        sys.stdout.buffer.flush()
