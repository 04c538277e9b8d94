"""Shorthands for the runtime litert-lm."""

import ctypes
import itertools
from pathlib import Path
from unittest import mock

import litert_lm

import edge
from edge.litert_lm import model


def in_litert_lm(bundle, **settings):
    return edge.Engine(bundle, runtime="litert-lm", threads=1, **settings)


def on_litert_lms_gpu(bundle, **settings):
    """With the decoder on the GPU, which the runtime refuses for its race.

    On one core, that takes three calls of a signature in a row: keep to short prompts and a reply's first two tokens.
    """
    on_cpu = model.engine_settings
    with mock.patch.object(model, "engine_settings", lambda config: on_cpu(config) | {"backend": "gpu"}):
        engine = in_litert_lm(bundle, **settings)
    assert engine._model._settings["backend"] == "gpu"
    return engine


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


def reply_after_rewinding(engine, *, kept, dropped, on_gpu=False):
    """Read two runs of digits in a `bare_engine`, take the second back, and go on. Only the C API can rewind.

    A GPU races when it runs one signature three times in a row. So there long and short prefills take turns, and the
    reply is one token.
    """

    def read(digits):
        lengths = itertools.cycle([100, 20] if on_gpu else [len(digits)])
        while digits:
            length = next(lengths)
            session.run_prefill([digits[:length]])
            digits = digits[length:]

    library = engine._lib
    library.litert_lm_session_rewind_to_step.argtypes = [ctypes.c_void_p, ctypes.c_int]
    with engine.create_session(apply_prompt_template=False, max_output_tokens=1 if on_gpu else 8) as session:
        read(("31415926" * kept)[:kept])
        if dropped:
            read("7" * dropped)
            assert library.litert_lm_session_rewind_to_step(session._ptr, kept) == 0
        read("2718" * 25)
        return session.run_decode().texts[0]
