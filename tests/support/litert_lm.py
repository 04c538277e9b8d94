"""Shorthands for the runtime litert-lm."""

import ctypes
from pathlib import Path

import litert_lm

import edge


def in_litert_lm(bundle, **settings):
    return edge.Engine(bundle, runtime="litert-lm", threads=1, **settings)


def chat_in_litert_lm(bundle, messages, **settings):
    """The reply to each message of one conversation. A message is text, or a list of texts and files' paths."""
    with in_litert_lm(bundle, **settings) as engine:
        chat = engine.conversation()
        return [chat.send(with_media(message)).text for message in messages]


def with_media(message):
    if isinstance(message, str):
        return message
    media = {".wav": edge.Audio, ".flac": edge.Audio}
    return [media.get(part.suffix, edge.Image)(part) if isinstance(part, Path) else part for part in message]


def bare_engine(bundle, **options):
    """Google's own class, for what an app meets and our runtime does not: its sessions' prompts, or its defaults."""
    litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
    options = {"backend": litert_lm.Backend.CPU(thread_count=1)} | options
    return litert_lm.Engine(str(bundle), cache_dir=":nocache", **options)


def printable(text):
    """A random model says stray bytes, which each runtime shows in its own way."""
    return "".join(character for character in text if character.isascii() and character.isalnum())


def reply_after_rewinding(engine, *, kept, dropped):
    """Read two runs of digits in a `bare_engine`, take the second back, and go on. Only the C API can rewind."""
    library = engine._lib
    library.litert_lm_session_rewind_to_step.argtypes = [ctypes.c_void_p, ctypes.c_int]
    with engine.create_session(apply_prompt_template=False, max_output_tokens=8) as session:
        session.run_prefill([("31415926" * kept)[:kept]])
        if dropped:
            session.run_prefill(["7" * dropped])
            assert library.litert_lm_session_rewind_to_step(session._ptr, kept) == 0
        session.run_prefill(["2718" * 10])
        return session.run_decode().texts[0]
