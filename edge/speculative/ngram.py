"""Drafts what came next when the context last ended in the same tokens."""

import itertools
from collections.abc import Iterator, Sequence

from edge.decoding.options import Options
from edge.executor import Executor
from edge.speculative.drafter import Guess, Ids

_LONGEST_MATCH = 40
_EVEN_ODDS = 3  # the length of a match that is taken to go on as often as not


class NgramDrafter:
    def guesses(self, executor: Executor, ids: Ids, options: Options) -> Iterator[Sequence[Guess]]:
        data = ids.tobytes()
        size = ids.itemsize
        length, end = _longest_match(data, size)
        if not length:
            return
        # Of all the earlier places that match as far, the share that go on as this one does.
        ending = data[-length * size :]
        onward = data[(end - length) * size : (end + 1) * size]
        agreement = min(1.0, data.count(onward) / max(1, data.count(ending) - 1))
        path: tuple[int, ...] = ()
        for matched, token in enumerate(itertools.cycle(ids[end:]), length):  # past the end, a copy copies itself
            path = (*path, token)
            yield [Guess(path, matched / (matched + _EVEN_ODDS) * (1 if path[1:] else agreement))]


def _longest_match(data: bytes, size: int) -> tuple[int, int]:
    """The length and the end of the longest earlier run that equals the context's ending; of equals, the latest.

    A search of the raw bytes takes microseconds, which is less than it would take to keep an index.
    """
    length = 0
    end = 0
    limit = len(data) - size
    while length < _LONGEST_MATCH and (start := data.rfind(data[-(length + 1) * size :], 0, limit)) >= 0:
        limit = start + (length + 1) * size
        if start % size:  # the bytes match across the edges of ids
            limit -= 1
        else:
            length += 1
            end = limit // size
    return length, end
