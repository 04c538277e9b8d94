"""How to cut a run of tokens into graph calls, and how much of the cache each call attends to.

Costs are in tokens of arithmetic. A call also reads every weight, whatever its width, which takes about as long as the
arithmetic of 16 tokens.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

_CALL_COST = 16
# A wider chunk saves calls, but computes more of the scores that the causal mask throws away. The two balance here.
_BEST_WIDTH = 192
# With multiples of this, XNNPACK sums a row of scores in one order whatever the cache's length. Otherwise the last bits
# differ, rounded activations magnify that, and a reply would depend on how its prompt was cut or cached.
_LEAST_LENGTH_STEP = 64


class Chunk(NamedTuple):
    tokens: int
    width: int  # the tokens, with their padding


def even_chunks(count: int, widest: int | None = None) -> list[Chunk]:
    """Cut for a graph that takes any width: no padding, and no short tail that would cost a call of its own."""
    calls = -(-count // widest) if widest else min(count, max(1, round(count / _BEST_WIDTH)))
    sizes = [(count + index) // calls for index in range(calls)]
    return [Chunk(size, size) for size in sizes]


def keeping_whole(chunks: Sequence[Chunk], spans: Collection[range]) -> list[Chunk]:
    """Move each edge between unpadded chunks that falls inside a span to that span's end."""
    moved = set()
    for edge in itertools.accumulate(chunk.tokens for chunk in chunks):
        span_ends = (span.stop for span in spans if span.start < edge < span.stop)
        moved.add(next(span_ends, edge))
    return [Chunk(end - start, end - start) for start, end in itertools.pairwise([0, *sorted(moved)])]


def cut_around(count: int, spans: Collection[range], widest: int | None) -> list[Chunk]:
    """Unpadded chunks, none of which crosses the edge of a span."""
    edges = sorted({0, count, *(edge for span in spans for edge in (span.start, span.stop))})
    return [chunk for start, end in itertools.pairwise(edges) for chunk in even_chunks(end - start, widest)]


def cheapest_chunks(count: int, widths: Collection[int], room: int) -> list[Chunk]:
    """Cut at the least cost for graphs of fixed widths, one of which is 1.

    Padding is written to the cache too, so it must fit in `room`.
    """
    # For each number of tokens left: the least cost, and the next call's width, negated so that the widest wins a tie.
    costs = [0] * (count + 1)
    choices = [0] * (count + 1)
    for left in range(1, count + 1):
        free = room - (count - left)
        options = ((_CALL_COST + width + costs[max(0, left - width)], -width) for width in widths if width <= free)
        costs[left], choices[left] = min(options)
    chunks = []
    while count:
        width = -choices[count]
        chunks.append(Chunk(min(count, width), width))
        count -= chunks[-1].tokens
    return chunks


def aligned_chunks(
    count: int, widths: Collection[int], room: int, spans: Collection[range], widest: int | None = None
) -> list[Chunk]:
    """`cheapest_chunks` of up to `widest` tokens, but each span has the narrowest call that holds it."""
    usual = [width for width in widths if width <= (widest or width)]
    chunks = []
    done = 0
    for span in sorted(spans, key=lambda span: span.start):
        chunks += cheapest_chunks(span.start - done, usual, room - done)
        chunks.append(Chunk(len(span), min(width for width in widths if width >= len(span))))
        done = span.stop
    return chunks + cheapest_chunks(count - done, usual, room - done)


def greedy_chunks(count: int, widths: Collection[int], room: int, *, opening: bool) -> list[Chunk]:
    """Cut as LiteRT-LM does on a CPU: the widest graph that the tokens fill, and the narrowest for the rest.

    It holds a token back from each call for the next, so the `opening` call of a sequence has one fewer.
    """
    chunks = []
    held_back = 1 if opening else 0
    while count:
        fitting = [width for width in widths if width <= room] or [1]
        width = max((width for width in fitting if width <= count + held_back), default=min(fitting))
        tokens = min(count, max(1, width - held_back))
        chunks.append(Chunk(tokens, width))
        count -= tokens
        room -= tokens
        held_back = 0
    return chunks


def keeps_sums(step: int | None) -> bool:
    """Whether a cache that grows by `step` gives the same bits at every length. None is the default step."""
    return (step or 0) % _LEAST_LENGTH_STEP == 0


def cache_length(tokens: int, context: int, step: int | None = None) -> int:
    """The cache length to use for `tokens`. It grows in steps, as each change moves the cache and replans a graph."""
    step = step or _LEAST_LENGTH_STEP << max(0, tokens.bit_length() - 11)
    return min(context, -(-tokens // step) * step)
