"""What both models are given to read: windows of a text, and a reply about a picture or a clip."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources

import numpy as np
from numpy.typing import NDArray

import edge
from converters.check.source import SourceCheckpoint
from converters.sources.prose import read_prose
from edge.errors import UsageError

Logits = NDArray[np.float32]
Medium = edge.Image | edge.Audio

QUESTIONS = {"image": "Describe this picture in detail.", "audio": "Write down what is said, and describe the sound."}
_PIECE = 64  # positions whose logits are in memory at once
_REPLY_TOKENS = 48
_PLACE = "\ue000"


@dataclass(frozen=True)
class Passage:
    """Logits are compared from position `first` on. The ids before it are those of `opening`."""

    kind: str  # "text", "image" or "audio"
    ids: list[int]
    first: int = 0
    opening: Sequence[int | Medium] = ()
    medium: Medium | None = None

    def pieces(self) -> list[slice]:
        return [slice(start, min(start + _PIECE, len(self.ids))) for start in range(self.first, len(self.ids), _PIECE)]


def read_text(file: str | None) -> str:
    if file is None:
        return resources.files(__package__).joinpath("prose.txt").read_text(encoding="utf-8")
    return read_prose("text", file)


def windows(source: SourceCheckpoint, text: str, context: int) -> list[Passage]:
    """All of the text in the source's ids, so that a wrong tokenizer does not pass for wrong weights."""
    ids, step = source.encode(text), context - len(source.start)
    if len(source.start) + len(ids) < 2:
        raise UsageError("the text is a single token, which leaves nothing to predict: give a longer one")
    return [Passage("text", source.start + ids[start : start + step]) for start in range(0, len(ids), step)]


def reply_about(engine: edge.Engine, source: SourceCheckpoint, kind: str, medium: Medium) -> Passage:
    """The bundle's own greedy reply, since a fixed text would hardly depend on the medium."""
    asked = _PLACE + QUESTIONS[kind]
    if source.template:
        asked = source.template.render([{"role": "user", "content": asked}])
    before, _, after = asked.partition(_PLACE)
    head, tail, session = source.encode(before) or source.start, source.encode(after), engine.session()
    reply = session.generate([*head, medium, *tail], max_tokens=_REPLY_TOKENS, temperature=0, ignore_eos=True)
    ids = reply.prompt_ids + reply.token_ids
    return Passage(kind, ids, len(reply.prompt_ids) - 1, [*head, medium, *tail[:-1]], medium)


def engine_logits(engine: edge.Engine, passages: Sequence[Passage]) -> Iterator[Logits]:
    """An array for each piece of each passage."""
    for passage in passages:
        session = engine.session()
        if passage.opening:
            session.prefill(passage.opening)
        for piece in passage.pieces():
            yield session.logits(passage.ids[piece])
