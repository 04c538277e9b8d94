"""What a sequence holds: token ids, and slots for the rows that an encoder gives."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from numpy.typing import NDArray


@dataclass(frozen=True)
class Span:
    """The rows of one call of an encoder. Spans of the same content are equal, so a cached prefix can match them."""

    key: bytes
    count: int
    rows: Callable[[], NDArray[Any]] = field(compare=False, repr=False)  # runs the encoder, unless that is cached
    bidirectional: bool = False
    per_layer_token: int = 0


@dataclass(frozen=True, slots=True)
class Slot:
    """A place in a sequence that holds one row of a span, instead of a token's embedding."""

    token: int  # the id that stands for it in results
    span: Span
    row: int


Token = int | Slot


def ids_of(tokens: Iterable[Token]) -> list[int]:
    return [token.token if isinstance(token, Slot) else token for token in tokens]


def common_prefix_length(first: Sequence[Token], second: Sequence[Token]) -> int:
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:  # the usual case, which this finds far sooner
        return shorter
    differences = (index for index in range(shorter) if first[index] != second[index])
    return next(differences, shorter)


def without_media(tokens: Iterable[Token]) -> list[Token]:
    """Equal tokens that no longer keep their pictures and clips in memory, and so cannot give their rows."""
    bare = functools.cache(lambda span: replace(span, rows=no_rows))
    return [replace(token, span=bare(token.span)) if isinstance(token, Slot) else token for token in tokens]


def no_rows() -> NoReturn:
    """Stands in for the `rows` of a span whose picture or clip is gone."""
    raise AssertionError("such a slot only matches a prompt's, which then takes its place")


def runs(tokens: Sequence[Token]) -> Iterator[tuple[int, int, Slot]]:
    """The start, the end and the first slot of each stretch of one span."""
    start = 0
    while start < len(tokens):
        token = tokens[start]
        end = start + 1
        if isinstance(token, Slot):
            end = min(len(tokens), start + token.span.count - token.row)
            yield start, end, token
        start = end
