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
_PLACE = "\ue000"  # a private-use character, which marks the medium's place in a rendered prompt


@dataclass(frozen=True)
class Passage:
    """Token ids that both models read. Their logits are compared from position `first` on.

    `opening` is what the bundle is given for the ids before `first`, with the picture or the clip in its place.
    """

    kind: str  # "text", "image" or "audio"
    ids: list[int]
    first: int = 0
    opening: Sequence[int | Medium] = ()
    medium: Medium | None = None

    def pieces(self) -> list[slice]:
        """The compared positions, in runs that are short enough for their logits to fit in memory."""
        return [slice(start, min(start + _PIECE, len(self.ids))) for start in range(self.first, len(self.ids), _PIECE)]


def read_text(file: str | None) -> str:
    """The text of a file, or the built-in text."""
    if file is None:
        return resources.files(__package__).joinpath("prose.txt").read_text(encoding="utf-8")
    return read_prose("text", file)


def windows(source: SourceCheckpoint, text: str, context: int) -> list[Passage]:
    """Cut the text into passages that fit the context.

    The source's tokenizer encodes it, so that a wrong tokenizer is not mistaken for wrong weights.
    """
    ids = source.encode(text)
    step = context - len(source.start)
    if len(source.start) + len(ids) < 2:
        raise UsageError("the text is a single token, which leaves nothing to predict: give a longer one")
    return [Passage("text", source.start + ids[start : start + step]) for start in range(0, len(ids), step)]


def reply_about(engine: edge.Engine, source: SourceCheckpoint, kind: str, medium: Medium) -> Passage:
    """The bundle's own greedy reply about a picture or a clip, since a fixed text would hardly depend on it."""
    asked = _PLACE + QUESTIONS[kind]
    if source.template:
        asked = source.template.render([{"role": "user", "content": asked}])
    before, _, after = asked.partition(_PLACE)
    head = source.encode(before) or source.start
    tail = source.encode(after)
    session = engine.session()
    reply = session.generate([*head, medium, *tail], max_tokens=_REPLY_TOKENS, temperature=0, ignore_eos=True)
    ids = reply.prompt_ids + reply.token_ids
    return Passage(kind, ids, len(reply.prompt_ids) - 1, [*head, medium, *tail[:-1]], medium)


def engine_logits(engine: edge.Engine, passages: Sequence[Passage]) -> Iterator[Logits]:
    """Yield the engine's logits for each piece of each passage."""
    for passage in passages:
        session = engine.session()
        if passage.opening:
            session.prefill(passage.opening)
        for piece in passage.pieces():
            yield session.logits(passage.ids[piece])
