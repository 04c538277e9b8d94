"""Attention masks, in each type and layout that a decoder may take."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edge.backends import allocate
from edge.executor.tokens import Token, runs

BLOCKED = np.float32(-0.7) * np.finfo(np.float32).max  # as in LiteRT-LM: adding a score cannot overflow
_BLOCKED_IN_HALF = np.float16(-45824)
_EMPTY = np.iinfo(np.int32).max  # the position of a slot that holds nothing, which no row reaches


@dataclass(frozen=True)
class MaskRule:
    """How a mask differs from the causal one, in which a row sees the tokens up to its own."""

    window: int | None = None  # counts the row's own token
    pictures: bool = False  # a picture's rows see each other
    everything: bool = False  # each row sees the whole chunk, or as far ahead as its window reaches back
    rings: Collection[int] = ()  # the lengths of the ring buffers that it may cover
    half: bool = False  # the graph may compute in float16, whatever the mask's type


class Mask:
    """An attention mask that is refilled for each call.

    It has a column for each slot of the cache. Over a ring, the chunk's own tokens may follow in columns of their own.
    The `sequences` of a fixed batch all get the same mask.
    """

    def __init__(self, rule: MaskRule, width: int, columns: int, dtype: str, sequences: int = 1) -> None:
        self.array = allocate((sequences, 1, width, columns), dtype)
        self._rule = rule
        self._rows = self.array[:, 0]
        self._slots = np.arange(columns, dtype=np.int32)
        self._blocked = None if dtype == "bool" else blocked_value(half=rule.half or dtype == "float16")
        # A causal mask for one token differs from the last step's in one column only.
        self._incremental = width == 1 and not (rule.window or rule.rings or rule.pictures or rule.everything)
        self._next: int | None = None  # the position for which opening one more column is enough

    def fill(self, tokens: Sequence[Token], position: int, positions: NDArray[np.int32]) -> None:
        """Fill the mask for `tokens`, which begin at `position`. `positions` has one for each row, padding too."""
        follows = position == self._next
        self._next = None  # in case filling is interrupted
        if follows:
            self._rows[:, 0, position] = self._blocked is None  # a visible column is True, or else 0.0
        else:
            self._fill_all(tokens, position, positions)
        if self._incremental:
            self._next = position + 1

    def _fill_all(self, tokens: Sequence[Token], position: int, positions: NDArray[np.int32]) -> None:
        rule = self._rule
        end = position + len(tokens)
        keys = self._column_positions(position, end) if rule.rings else self._slots
        reach = self._last_visible(tokens, position, positions) if rule.pictures or rule.everything else positions
        hidden = keys > reach[:, None]
        if rule.window:
            hidden |= keys <= positions[:, None] - rule.window
        if rule.window and rule.everything:
            hidden |= keys >= positions[:, None] + rule.window
        if rule.rings:  # a row that saw nothing could put NaN in the cache
            hidden[len(tokens) :] = hidden[0]
        if self._blocked is None:
            np.logical_not(hidden, out=self._rows)
        else:
            np.multiply(hidden, self._blocked, out=self._rows)

    def _column_positions(self, position: int, end: int) -> NDArray[np.int32]:
        """The position that each column stands for, while the tokens from `position` to `end` are fed."""
        _, width, columns = self._rows.shape
        ring = columns - width
        if ring not in self._rule.rings:
            return _ring_positions(self._slots, end)
        fed = position + self._slots[:width]
        return np.concatenate([_ring_positions(self._slots[:ring], position), np.where(fed < end, fed, _EMPTY)])

    def _last_visible(self, tokens: Sequence[Token], position: int, positions: NDArray[np.int32]) -> NDArray[np.int32]:
        """The last position that each row sees."""
        reach = positions.copy()
        if self._rule.everything:
            reach[: len(tokens)] = position + len(tokens) - 1
            return reach
        for start, end, slot in runs(tokens):
            if slot.span.bidirectional:
                reach[start:end] = position + end - 1
        return reach


def blocked_value(*, half: bool) -> np.float16 | np.float32:
    """What a mask adds to the score of a hidden column. With `half`, the sum may be taken in float16."""
    return _BLOCKED_IN_HALF if half else BLOCKED


def _ring_positions(slots: NDArray[np.int32], written: int) -> NDArray[np.int32]:
    """The position that each slot of a ring holds, after `written` tokens."""
    held = written - 1 - (written - 1 - slots) % len(slots)
    return np.where(held < 0, _EMPTY, held)
