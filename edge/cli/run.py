"""`edge run` answers one prompt, or chats at a terminal."""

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
from edge.runtime import lacking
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
@click.option("--lora", metavar="DIR", help="A PEFT adapter, as a folder or a Hub id, or `edge adapter`'s file.")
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
def command(
    *,
    model: str,
    prompt: str | None,
    raw: bool,
    system: str | None,
    images: tuple[str, ...],
    clips: tuple[str, ...],
    image_tokens: int | None,
    lora: str | None,
    lora_scale: float,
    restore: str | None,
    any_model: bool,
    save: str | None,
    drop_oldest: bool,
    as_json: bool,
    stats: bool,
    engine_args: dict[str, Any],
    **options: Any,
) -> None:
    """Answer a prompt, or chat."""
    media: terminal.Attachments = [Image(path, token_budget=image_tokens) for path in images]
    media += [Audio(path) for path in clips]
    Options().overridden(options)  # a mistake shows before a download begins
    if raw:
        _refuse_chat_flags(options, system=system, restore=restore, save=save, drop_oldest=drop_oldest)
    if restore is not None and system is not None:
        raise UsageError("a saved chat has its own system message, so --system cannot go with --restore")
    if lora is None and lora_scale != 1:
        raise UsageError("--lora-scale needs an adapter: give one with --lora")
    if engine_args["runtime"] != "edge" and (save, restore) != (None, None):
        raise lacking("--save and --restore")
    if save is not None:
        from edge.chat.serialization import CHAT_FILE

        require_writable(user_path("--save", save), CHAT_FILE, {"the model": model})
    if prompt is None and not (sys.stdin and sys.stdin.isatty()):
        prompt = common.piped_text("prompt")
    if prompt is None and as_json:
        raise UsageError("--json prints one reply, so it needs --prompt or piped input")

    adapter: dict[str, Any] = {"lora": lora, "lora_scale": lora_scale}
    with Engine(common.bundle_path(model, lora), **engine_args, **options) as engine:
        _warn_of_unused_flags(options, engine.path, as_json)
        if raw:
            session: Session | Conversation = engine.session(**adapter)
        elif restore is None:
            session = engine.conversation(system=system, drop_oldest=drop_oldest, **adapter)
        else:
            session = engine.restore(restore, any_model=any_model, drop_oldest=drop_oldest, **adapter)
        autosave = None
        if save is not None and isinstance(session, Conversation):
            autosave = Autosave(session, user_path("--save", save), restored=restore is not None)
        with autosave or contextlib.nullcontext():
            if prompt is None:
                context = min(engine.context, options["max_context"] or engine.context)
                terminal.chat(session, model, context, media, image_tokens, autosave)
                return
            stream = session.stream([*media, prompt] if media else prompt)
            reply = _show(stream, as_json, saving=autosave is not None)
            _report(reply, as_json, stats)  # before the save, which may fail
    if reply.finish_reason == "cancelled":
        raise click.Abort


def _refuse_chat_flags(
    options: dict[str, Any], *, system: str | None, restore: str | None, save: str | None, drop_oldest: bool
) -> None:
    """Refuse the flags that cannot go with --raw."""
    chat_flags = {
        "system": system is not None,
        "restore": restore is not None,
        "save": save is not None,
        "drop-oldest": drop_oldest,
    }
    for flag, is_given in chat_flags.items():
        if is_given:
            raise UsageError(f"--{flag} needs the chat template, so it cannot go with --raw")
    if options["thinking"] is not None or options["thinking_budget"] is not None:
        raise UsageError("the thinking flags need the chat template, so they cannot go with --raw")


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
        note(terminal.format_stats(reply.stats))


def _warn_of_unused_flags(options: dict[str, Any], bundle: Path, as_json: bool) -> None:
    def given(*names: str) -> str:
        return ", ".join(f"--{name.replace('_', '-')}" for name in names if options[name] is not None)

    if flags := given("top_k", "top_p", "min_p", "seed"):
        metadata = read_metadata(Bundle(bundle))
        defaults = Options().overridden(metadata.extras.sampling)
        if defaults.overridden(options).temperature == 0:
            _LOG.warning("%s can have no effect at a temperature of 0: give a --temperature above it", flags)
    flags = given("logprobs", "top_logprobs")
    if flags and not as_json:
        _LOG.warning("%s can have no effect without --json", flags)
