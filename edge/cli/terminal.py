"""Prints replies as they come, and runs the interactive chat of `edge run`."""

import contextlib
import re
import shlex
import signal
from pathlib import Path

from edge.chat.conversation import Conversation
from edge.cli.autosave import Autosave
from edge.cli.common import size_text
from edge.cli.output import note, print_error, print_result
from edge.decoding.results import Reply, Stats
from edge.decoding.stream import Stream
from edge.errors import ContextError, EdgeError
from edge.media.inputs import Audio, Image
from edge.session import Session

Attachments = list[Image | Audio]

_HELP = """\
Ctrl-C stops a reply. End a line with \\ to go on to the next.
/image FILE  attach a picture to the next message
/audio FILE  attach a clip
/save FILE   write the chat, for --restore
/reset       forget the chat
/stats       speed and memory of the last reply
/exit        leave (or Ctrl-D)"""


def format_stats(stats: Stats) -> str:
    memory = f", peak memory {size_text(stats.peak_memory_bytes)}" if stats.peak_memory_bytes else ""
    encoders = f", {stats.encoder_s:.2f} s of it in encoders" if stats.encoder_s else ""
    held = f" ({stats.constraint_s * 1e3:.1f} ms of it for the constraint)" if stats.constraint_s else ""
    drafts = f" ({stats.accepted_tokens} of {stats.drafted_tokens} drafts accepted)" if stats.drafted_tokens else ""
    traffic = ""
    if stats.decode_bytes_from_gpu:
        sent = stats.decode_bytes_to_gpu // stats.decode_tokens
        received = stats.decode_bytes_from_gpu // stats.decode_tokens
        traffic = f" For each token, {sent:,} bytes went to the GPU and {received:,} came back."
    return (
        f"Loaded in {stats.load_s:.2f} s. First token in {stats.first_token_s:.2f} s{encoders}. "
        f"Prefill {stats.prefill_tokens} tokens at {stats.prefill_tok_s:.0f}/s ({stats.cached_tokens} cached), "
        f"decode {stats.decode_tokens} at {stats.decode_tok_s:.1f}/s{drafts}, "
        f"sampling {stats.sampling_s * 1e3:.0f} ms{held}{memory}.{traffic}"
    )


def show(stream: Stream, *, quiet: bool = False) -> Reply:
    """Print the reply as it comes, until it ends or Ctrl-C cancels it."""
    previous = signal.signal(signal.SIGINT, lambda *_: stream.cancel())
    try:
        if not quiet:
            _print(stream)
        return stream.reply
    finally:
        signal.signal(signal.SIGINT, previous)


def _print(stream: Stream) -> None:
    in_thought = False
    for piece in stream:
        if piece.reasoning:
            note(piece.reasoning, newline=False)
            in_thought = True
        if piece.text:
            if in_thought:
                note("\n")
                in_thought = False
            print_result(piece.text)
    if in_thought:
        note()
    print_result("\n")


def chat(
    session: Conversation | Session,
    title: str,
    context: int,
    attached: Attachments,
    image_tokens: int | None,
    autosave: Autosave | None,
) -> None:
    """Read messages and slash commands until the user leaves.

    `attached` goes with the first message. `image_tokens` is the token budget of pictures that are attached later.
    """
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives input() editing and history)
    note(f"{title}, {context:,} tokens of context. /help lists the commands.")
    reply = None
    while (line := _read_message()) is not None:
        word = line.strip()
        if word in ("/exit", "/quit"):
            break
        if word == "/help":
            note(_HELP)
        elif word == "/reset":
            _reset(session, autosave)
            attached = []
        elif word == "/stats":
            note(format_stats(reply.stats) if reply else "There is no reply yet.")
        elif match := re.fullmatch(r"/(image|audio)(?:\s+(.+))?", word):
            attached = [*attached, *_load_attachment(match[1], match[2] or "", image_tokens)]
        elif (match := re.fullmatch(r"/save(?:\s+(.+))?", word)) and isinstance(session, Conversation):
            _save(session, match[1] or "")
        elif re.fullmatch(r"/[a-z]+", word):
            note(f"{word} is not a command.\n{_HELP}")
        elif word:
            reply = _answer(session, [*attached, line], context, autosave) or reply
            attached = []


def _reset(session: Conversation | Session, autosave: Autosave | None) -> None:
    try:
        kept = autosave.set_aside() if autosave else None
    except EdgeError as error:
        print_error(f"{error}. The chat was not reset, as its turns would be lost.")
        return
    session.reset()
    note("The chat is empty again." + (f" Its earlier turns are in {kept}." if kept else ""))


def _load_attachment(kind: str, typed: str, image_tokens: int | None) -> Attachments:
    """Load the file of an /image or /audio command. If that fails, print why and return an empty list."""
    path = typed
    with contextlib.suppress(ValueError, OSError):  # a terminal quotes the name of a file that is dropped on it
        if not Path(typed).exists():
            (path,) = shlex.split(typed)
    try:
        medium = Image(path, token_budget=image_tokens) if kind == "image" else Audio(path)
    except EdgeError as error:
        print_error(str(error))
        return []
    note(f"{medium.name} goes with your next message.")
    return [medium]


def _save(conversation: Conversation, path: str) -> None:
    try:
        conversation.save(path)
    except EdgeError as error:
        print_error(str(error))
    else:
        note(f"Wrote {path}.")


def _answer(
    session: Conversation | Session, message: list[str | Image | Audio], context: int, autosave: Autosave | None
) -> Reply | None:
    """Print the reply to a message, and save the turn. Returns None if there was an error and no reply."""
    try:
        reply = show(session.stream(message))
    except EdgeError as error:
        advice = ". /reset clears the chat." if isinstance(error, ContextError) else ""
        print_error(f"{error}{advice}")
        reply = None
    if autosave:
        try:
            autosave.save_messages()
        except EdgeError as error:
            print_error(f"{error}. This turn is not saved: /save FILE writes the chat elsewhere.")
    if reply is None:
        return None
    endings = {
        "cancelled": "stopped, ",
        "length": "token limit reached, ",
        "context": "context full (/reset clears it), ",
    }
    ending = endings.get(reply.finish_reason, "")
    note(f"[{ending}{reply.stats.decode_tok_s:.0f} tokens/s, {session.position:,} of {context:,} tokens used]\n")
    return reply


def _read_message() -> str | None:
    """Read a message, which may span lines. Returns None at the end of input. Ctrl-C drops what was typed."""
    try:
        lines = [input("> ")]
        while lines[-1].endswith("\\"):
            lines[-1] = lines[-1][:-1]
            lines.append(input(". "))
    except KeyboardInterrupt:
        note("\nCtrl-D or /exit leaves.")
        return ""
    except EOFError:
        note()
        return None
    return "\n".join(lines)
