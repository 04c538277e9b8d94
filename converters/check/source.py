"""The checkpoint that a bundle is checked against, and what its own files say about text."""

from collections.abc import Sequence
from pathlib import Path

from converters.chat import read_chat
from converters.sources.opening import open_checkpoint
from converters.sources.repository import Repository
from converters.sources.tokenizer import load_tokenizer
from converters.templates import turns
from edge.storage.files import user_path


class SourceCheckpoint:
    """The checkpoint and adapter that a bundle should equal, with their tokenizer and chat template.

    `system` is the bundle's default system message, which a reference must be given to make the same prompts.
    """

    def __init__(self, name: str, lora: str | None, revision: str | None = None, system: str | None = None) -> None:
        user_path("--against", name)
        if lora is not None:
            user_path("--lora", lora)
        self.checkpoint = open_checkpoint(name, lora, revision)
        self.revision = revision
        self.system = system
        self._lora = lora
        self.checkpoint.require_known_format()
        chat = read_chat(self.checkpoint)
        self.template = chat.template
        self.stop_tokens = chat.stop_tokens
        closing = turns.reply_seam(chat.markup, chat.tokenizer).stop if chat.markup else ""
        self.closing_token = chat.tokenizer.added_ids.get(closing)  # the one with which the template ends a reply
        self.start = [] if chat.start_token is None else [chat.start_token]
        self.definition = self.checkpoint.json("tokenizer.json")
        amended = chat.tokenizer.definition
        self.added_tokens = [str(token["content"]) for token in amended.get("added_tokens", ())]
        self._amended = load_tokenizer(amended)
        self._as_written = load_tokenizer(self.definition)

    def fetch_weights(self) -> tuple[Path, Path | None]:
        """The folders of the checkpoint and of the adapter, once both are known to hold whole safetensors files."""
        self.checkpoint.names()
        if self._lora is None:
            return self.checkpoint.folders[0], None
        adapter = Repository(self._lora, ["adapter_config.json"])
        adapter.tensors(["adapter_model.safetensors"], "edge-lm never reads pickles, so save the adapter again")
        return self.checkpoint.folders[0], adapter.folder

    def encode(self, text: str) -> list[int]:
        """Encode by tokenizer.json, with the tokens and settings that tokenizer_config.json adds."""
        return list(self._amended.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._amended.decode(list(ids), skip_special_tokens=False))

    def encode_as_written(self, text: str, *, wrapped: bool = False) -> list[int]:
        """Encode by tokenizer.json alone. `wrapped` adds the tokens that it puts around a text."""
        return list(self._as_written.encode(text, add_special_tokens=wrapped).ids)
