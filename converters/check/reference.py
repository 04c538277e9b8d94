"""What a bundle is compared with, and the reference that needs no torch."""

import tempfile
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import edge
from converters.check.passages import Logits, Medium, Passage, engine_logits
from converters.check.source import SourceCheckpoint
from converters.options import CONTEXTS
from converters.pipeline import convert
from edge.disk_cache import cache_in
from edge.templates.chat_template import Message, with_default_system


class Reference(Protocol):
    """What a bundle is compared with. It keeps a model in memory only while `logits` runs."""

    @property
    def name(self) -> str: ...

    def encode(self, text: str) -> list[int]: ...

    def render(self, messages: Sequence[Message]) -> str | None:
        """The prompt for a reply, or None without a template. Raises TemplateError if the template refuses."""

    def media_prompt(self, kind: str, medium: Medium) -> list[int] | None:
        """The ids of a chat that asks about the medium, or None if the reference cannot build them itself."""

    def logits(self, passages: Sequence[Passage], context: int, threads: int) -> Generator[Logits, None, None]:
        """Yield the logits for each piece of each passage."""


@dataclass(frozen=True)
class FloatGraph:
    """A `Reference` that is the source, converted by edge-lm without quantisation. `options` go to `convert`."""

    source: SourceCheckpoint
    options: dict[str, Any]
    name = "float graph"

    def encode(self, text: str) -> list[int]:
        return self.source.encode(text)

    def render(self, messages: Sequence[Message]) -> str | None:
        whole = with_default_system(messages, self.source.system)
        return self.source.template.render(whole) if self.source.template else None

    def media_prompt(self, kind: str, medium: Medium) -> None:
        return None

    def logits(self, passages: Sequence[Passage], context: int, threads: int) -> Generator[Logits, None, None]:
        # An early end keeps the bundle mapped, and Windows then cannot remove it.
        with tempfile.TemporaryDirectory(prefix="edge-check-", ignore_cleanup_errors=True) as folder:
            path = Path(folder, "reference.litertlm")
            context = max(context, CONTEXTS[0])
            convert(self.source.checkpoint.name, path, quantize="none", context=context, edge_only=True, **self.options)
            with cache_in(folder):
                engine = edge.Engine(path, threads=threads)
            with engine:
                pieces = engine_logits(engine, passages)
                while True:
                    with cache_in(folder):  # an encoder's weights are packed on its first use
                        piece = next(pieces, None)
                    if piece is None:
                        return
                    yield piece
