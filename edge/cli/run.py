"""edge run"""

import contextlib
import dataclasses
import logging
import sys
from pathlib import Path
from typing import Any

import click

from edge.bundle.container import Bundle
from edge.bundle.metadata import read_metadata
from edge.chat.conversation import Conversation
from edge.cli import common, terminal
from edge.cli.autosave import Autosave
from edge.cli.flags import generation_flags
from edge.cli.output import note
from edge.decoding.options import Options
from edge.decoding.results import Reply
from edge.decoding.stream import Stream
from edge.engine import Engine
from edge.errors import UsageError
from edge.media.inputs import Audio, Image
from edge.session import Session
from edge.storage.files import require_writable, user_path

_LOG = logging.getLogger("edge")


@click.command("run")
@common.model_argument
@click.option("--prompt", metavar="TEXT", help="Answer this and exit. Without it, read piped input or chat.")
@click.option("--raw", is_flag=True, help="Continue the text as it is, with no chat template.")
@click.option("--system", metavar="TEXT", help="The system message.")
@click.option("--image", "images", multiple=True, metavar="FILE", help="A picture, which comes before the text.")
@click.option("--audio", "clips", multiple=True, metavar="FILE", help="A clip, which comes after the pictures.")
@click.option(
    "--image-tokens",
    "--visual-token-budget",
    type=click.IntRange(1),
    help="Most tokens for a picture. Fewer is faster.",
)
@click.option("--lora", metavar="DIR", help="A PEFT adapter, as a folder or a Hub id.")
@click.option("--lora-scale", type=float, default=1.0, help="The adapter's strength.")
@click.option("--restore", metavar="FILE", help="Go on from a chat that --save or /save wrote.")
@click.option("--any-model", is_flag=True, help="With --restore, take the messages of another model's chat.")
@click.option("--save", metavar="FILE", help="Keep the chat in this file, after each turn.")
@click.option("--drop-oldest", is_flag=True, help="When the context is full, forget the oldest turns.")
@generation_flags
@common.engine_options()
@common.json_flag
@click.option("--stats", is_flag=True, help="Print speed and memory to standard error.")
@common.verbose_flag
def command(model: str, prompt: str | None, raw: bool, system: str | None, **settings: Any) -> None:
    """Answer a prompt, or chat."""
    as_json, stats = settings.pop("as_json"), settings.pop("stats")
    setup, budget = settings.pop("setup"), settings.pop("image_tokens")
    media: list[Image | Audio] = [Image(path, token_budget=budget) for path in settings.pop("images")]
    media += map(Audio, settings.pop("clips"))
    adapter = {name: settings.pop(name) for name in ("lora", "lora_scale")}
    restore, save, drop_oldest, any_model = map(settings.pop, ("restore", "save", "drop_oldest", "any_model"))
    Options().overridden(settings)  # a mistake shows before a download begins
    for flag, value in {"system": system, "restore": restore, "save": save, "drop-oldest": drop_oldest or None}.items():
        if raw and value is not None:
            raise UsageError(f"--{flag} needs the chat template, so it cannot go with --raw")
    if restore is not None and system is not None:
        raise UsageError("a saved chat has its own system message, so --system cannot go with --restore")
    if raw and (settings["thinking"] is not None or settings["thinking_budget"] is not None):
        raise UsageError("the thinking flags need the chat template, so they cannot go with --raw")
    if adapter["lora"] is None and adapter["lora_scale"] != 1:
        raise UsageError("--lora-scale needs an adapter: give one with --lora")
    if save is not None:
        from edge.chat.serialization import CHAT_FILE

        require_writable(user_path("--save", save), CHAT_FILE, {"the model": model})
    if prompt is None and not (sys.stdin and sys.stdin.isatty()):
        prompt = common.piped_text("prompt")
    if prompt is None and as_json:
        raise UsageError("--json prints one reply, so it needs --prompt or piped input")

    with Engine(common.bundle_path(model, adapter["lora"]), **setup, **settings) as engine:
        _warn_of_idle_flags(settings, engine.path, as_json)
        if raw:
            speaker: Session | Conversation = engine.session(**adapter)
        elif restore is None:
            speaker = engine.conversation(system=system, drop_oldest=drop_oldest, **adapter)
        else:
            speaker = engine.restore(restore, any_model=any_model, drop_oldest=drop_oldest, **adapter)
        autosave = None
        if save is not None and isinstance(speaker, Conversation):
            autosave = Autosave(speaker, user_path("--save", save), restored=restore is not None)
        with autosave or contextlib.nullcontext():
            if prompt is None:
                terminal.chat(speaker, model, engine.context, media, budget, autosave)
                return
            stream = speaker.stream([*media, prompt] if media else prompt)
            reply = _show(stream, as_json, saving=autosave is not None)
            _report(reply, as_json, stats)  # before the save, which may fail
    if reply.finish_reason == "cancelled":
        raise click.Abort


def _show(stream: Stream, as_json: bool, *, saving: bool) -> Reply:
    try:
        return terminal.show(stream, quiet=as_json)
    except OSError:
        if saving:  # the pipe is closed, but the saved chat is to have the whole reply
            terminal.show(stream, quiet=True)
        raise


def _report(reply: Reply, as_json: bool, stats: bool) -> None:
    if as_json:
        common.print_json(dataclasses.asdict(reply))
    elif reply.finish_reason == "context":
        note("The reply was cut short because the context is full.")
    elif reply.finish_reason == "length" and reply.reasoning and not reply.text:
        note("The limit came before the answer: raise --max-tokens, or give a lower --thinking-budget.")
    if stats:
        note(terminal.describe(reply.stats))


def _warn_of_idle_flags(settings: dict[str, Any], bundle: Path, as_json: bool) -> None:
    def given(*names: str) -> str:
        return ", ".join(f"--{name.replace('_', '-')}" for name in names if settings[name] is not None)

    if flags := given("top_k", "top_p", "min_p", "seed"):
        defaults = Options().overridden(read_metadata(Bundle(bundle)).extras.sampling)
        if defaults.overridden(settings).temperature == 0:
            _LOG.warning("%s can have no effect at a temperature of 0: give a --temperature above it", flags)
    if not as_json and (flags := given("logprobs", "top_logprobs")):
        _LOG.warning("%s can have no effect without --json", flags)
