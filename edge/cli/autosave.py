"""Keeps the file of `edge run --save` up to date."""

import itertools
import os
from pathlib import Path

from edge.chat.conversation import Conversation


class Autosave:
    """A context manager, which saves the chat however its block ends.

    The KV cache can take hundreds of megabytes, so it is written only once, at a normal end. A file without it restores
    to the same chat, after a prefill.
    """

    def __init__(self, conversation: Conversation, path: Path, *, restored: bool) -> None:
        self._conversation = conversation
        self._path = path
        self._saved_messages = conversation.messages
        holds_a_chat = path.exists() and path.stat().st_size > 0
        self._may_replace = restored or not holds_a_chat  # a new chat with no turn must not replace an old one

    def __enter__(self) -> "Autosave":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:  # it may have come in the middle of a step, so the KV cache is not to be trusted
            self.save_messages()
        elif self._may_replace or self._conversation.messages != self._saved_messages:
            self._conversation.save(self._path)

    def save_messages(self) -> None:
        """Write the chat without its KV cache, if it has changed."""
        self._conversation._core.end_reply()
        messages = self._conversation.messages
        if messages != self._saved_messages:
            self._conversation._save(self._path, with_cache=False)
            self._saved_messages = messages
            self._may_replace = True

    def set_aside(self) -> Path | None:
        """Before a reset, write the chat under a free name beside the file. Returns None if it has no turn to keep."""
        if all(message["role"] == "system" for message in self._conversation.messages):
            return None
        names = (self._path.with_stem(f"{self._path.stem}-{number}") for number in itertools.count(1))
        path = next(name for name in names if not os.path.lexists(name))
        self._conversation._save(path, with_cache=False)
        return path
