"""What the image and audio processors share: an encoder, a cache of its rows, and their markers in a prompt."""

import functools
import hashlib
from collections.abc import Callable
from typing import NamedTuple

from edge.bundle.media import Markers
from edge.executor import Slot, Span
from edge.executor.encoders import Embeddings, Tower
from edge.text.chat import HOLE
from edge.text.tokenizer import Tokenizer

# Returns the rows with a digest, and calls the function to compute them only if they are not cached.
CacheLookup = Callable[[bytes, Callable[[], Embeddings]], Embeddings]


class Expansion(NamedTuple):
    """What replaces the template's placeholder for one picture or clip.

    The placeholder becomes `text`. Once that is tokenized, each `token` in it is replaced by the next run of `slots`.
    `spelling` is how `text` writes that token. If the model has no such token, `token` is HOLE.
    """

    placeholder: str
    text: str
    token: int
    slots: list[list[Slot]]
    spelling: str


class MediaProcessor:
    """Makes the slots that an encoder's rows will fill, and puts the model's markers around them."""

    def __init__(
        self, markers: Markers, tower: Tower, lookup: CacheLookup, tokenizer: Tokenizer, vocabulary_size: int
    ) -> None:
        self.markers = markers
        self.tower = tower
        self._lookup = lookup
        ids = {
            token.content: token_id for token_id, token in tokenizer.added_tokens.items() if token_id < vocabulary_size
        }
        self._marker_token = ids.get(markers.token, HOLE)
        self._row_token = ids.get(markers.token, 0)  # as in LiteRT-LM, token 0 stands in for one that the model lacks
        self._last_row_token = ids.get(markers.closing, self._row_token)
        self._end_token = ids.get(markers.end, 0) if markers.end and tower.has_end else None

    def slots(
        self, key: object, count: int, compute: Callable[[], Embeddings], bidirectional: bool = False
    ) -> list[Slot]:
        """Make slots for the rows of `compute`, which runs only when they are needed and not cached under `key`."""
        span = self._span(key, count, compute, bidirectional, per_layer_token=0)
        return [Slot(self._row_token if row + 1 < count else self._last_row_token, span, row) for row in range(count)]

    def measured_slots(self, key: object, compute: Callable[[], Embeddings], bidirectional: bool = False) -> list[Slot]:
        """Make slots for rows whose number only the encoder knows. It runs at once, unless they are cached."""
        rows = self._lookup(_digest(key), compute)
        return self.slots(key, len(rows), compute, bidirectional)

    def expansion(self, slots: list[list[Slot]], before: str = "", runs: int = 1) -> Expansion:
        """Put the markers around the last `runs` of `slots`. The text `before` has a token for each earlier run."""
        markers = self.markers
        if self._end_token is not None:
            # The end marker's embedding comes from a graph, so it is one more run of slots.
            per_layer_token = self._end_token if markers.end_is_token else 0
            key = (markers.token, markers.end)
            span = self._span(key, 1, self.tower.end_rows, bidirectional=False, per_layer_token=per_layer_token)
            slots = [*slots, [Slot(self._end_token, span, 0)]]
            end = markers.token
        elif markers.end_is_token:
            end = markers.end
        else:
            end = ""
        text = before + markers.prefix + markers.token * runs + end + markers.suffix
        return Expansion(markers.placeholder, text, self._marker_token, slots, markers.token)

    def _span(
        self, key: object, count: int, compute: Callable[[], Embeddings], bidirectional: bool, per_layer_token: int
    ) -> Span:
        digest = _digest(key)
        return Span(digest, count, functools.partial(self._lookup, digest, compute), bidirectional, per_layer_token)


def _digest(key: object) -> bytes:
    """Saved chats match their media by this digest, so keys must stay plain tuples with the same `repr`."""
    return hashlib.sha256(repr(key).encode()).digest()
