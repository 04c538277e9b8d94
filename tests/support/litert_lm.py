"""LiteRT-LM, as an app would call it."""

from pathlib import Path

import litert_lm


def official_engine(bundle, **options):
    litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
    return litert_lm.Engine(str(bundle), cache_dir=":nocache", **{"backend": _cpu()} | options)


def _cpu():
    return litert_lm.Backend.CPU(thread_count=1)


def chat_in_litert_lm(bundle, messages, *, max_output_tokens=None, **options):
    """The reply to each message of one conversation. A message is text, or a list of texts and files' paths."""
    files = [part for message in messages for part in message if isinstance(part, Path)]
    backends = {"audio_backend" if _is_clip(file) else "vision_backend": _cpu() for file in files}
    with (
        official_engine(bundle, **backends, **options) as engine,
        engine.create_conversation(max_output_tokens=max_output_tokens) as chat,
    ):
        replies = [chat.send_message(_message(message)) for message in messages]
        return ["".join(part["text"] for part in reply["content"]) for reply in replies]


def _is_clip(path):
    return path.suffix in (".wav", ".flac")


def _message(message):
    if isinstance(message, str):
        return message
    parts = [
        {"type": "audio" if _is_clip(part) else "image", "path": str(part)}
        if isinstance(part, Path)
        else {"type": "text", "text": part}
        for part in message
    ]
    return {"role": "user", "content": parts}


def printable(text):
    """A random model says stray bytes, which each runtime shows in its own way."""
    return "".join(character for character in text if character.isascii() and character.isalnum())
