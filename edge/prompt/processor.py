"""What seeing and hearing share: a tower, a cache of its rows, and the markers around them in a prompt."""

import functools
import hashlib
from collections.abc import Callable
from typing import NamedTuple

from edge.bundle.media import Markers
from edge.executor import Slot, Span
from edge.executor.encoders import Embeddings, Tower
from edge.text.chat import HOLE
from edge.text.tokenizer import Tokenizer

Cached = Callable[
    [bytes, Callable[[], Embeddings]], Embeddings
]  # gives the rows with a digest, and computes them only if it must


class Expansion(NamedTuple):
    """What stands for a placeholder: `text`, in which each `token` gives way to the next run of `slots`.

    If the model has no such token, that is HOLE, and `text` holds `spelling` in its places.
    """

    placeholder: str
    text: str
    token: int
    slots: list[list[Slot]]
    spelling: str


class MediaProcessor:
    def __init__(self, markers: Markers, tower: Tower, cached: Cached, tokenizer: Tokenizer, vocabulary: int) -> None:
        self.markers, self.tower = markers, tower
        self._cached = cached
        ids = {token.content: token_id for token_id, token in tokenizer.added_tokens.items() if token_id < vocabulary}
        self._place = ids.get(markers.token, HOLE)
        self._token = ids.get(markers.token, 0)  # as in LiteRT-LM, token 0 stands in for one that the model lacks
        self._last = ids.get(markers.closing, self._token)
        self._end = ids.get(markers.end, 0) if markers.end and tower.has_end else None

    def slots(
        self, key: object, count: int, compute: Callable[[], Embeddings], bidirectional: bool = False
    ) -> list[Slot]:
        """Slots for the rows of `compute`, which runs only when they are needed and not cached under `key`."""
        span = self._span(key, count, compute, bidirectional, per_layer_token=0)
        return [Slot(self._token if row + 1 < count else self._last, span, row) for row in range(count)]

    def measured_slots(self, key: object, compute: Callable[[], Embeddings], bidirectional: bool = False) -> list[Slot]:
        """For rows whose number only the encoder knows. It runs at once, unless they are cached."""
        return self.slots(key, len(self._cached(_digest(key), compute)), compute, bidirectional)

    def expansion(self, slots: list[list[Slot]], before: str = "", runs: int = 1) -> Expansion:
        """The markers around the last `runs` of `slots`. The text `before` them has a token for each of the others."""
        markers, end = self.markers, self.markers.end
        if self._end is not None:
            row = self._end if markers.end_is_token else 0
            span = self._span((markers.token, end), 1, self.tower.end_rows, bidirectional=False, per_layer_token=row)
            slots, end = [*slots, [Slot(self._end, span, 0)]], markers.token
        elif not markers.end_is_token:
            end = ""
        text = before + markers.prefix + markers.token * runs + end + markers.suffix
        return Expansion(markers.placeholder, text, self._place, slots, markers.token)

    def _span(
        self, key: object, count: int, compute: Callable[[], Embeddings], bidirectional: bool, per_layer_token: int
    ) -> Span:
        digest = _digest(key)
        return Span(digest, count, functools.partial(self._cached, digest, compute), bidirectional, per_layer_token)


def _digest(key: object) -> bytes:
    return hashlib.sha256(repr(key).encode()).digest()
