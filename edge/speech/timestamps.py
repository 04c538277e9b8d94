"""Whisper's timestamp grammar: a window's tokens are phrases, each between the timestamps of its start and its end.

A vocabulary holds text, the end token, control tokens and timestamps, in that order. Times here are in ticks, the step
from one timestamp to the next.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edge.bundle.media import Transcription
from edge.executor import Logits


class Phrase(NamedTuple):
    start: int
    end: int | None  # None if the model did not close it
    tokens: list[int]


class TimestampRules:
    """Holds one window's tokens to the grammar. It also records each one's log-probability among the allowed tokens."""

    def __init__(self, config: Transcription) -> None:
        self.logprobs: list[float] = []
        self._config = config
        self._first_timestamp = config.no_timestamps + 1
        self._suppressed = np.array([*config.suppressed, config.no_timestamps], np.intp)
        self._latest: int | None = None  # the tick of the last timestamp
        self._opened = False  # whether the last token was a timestamp that opened a phrase
        self._closed = False  # whether it was one that closed a phrase
        self._scores: Logits = np.empty(0, np.float32)

    def restrict(self, scores: Logits) -> None:
        config = self._config
        words = scores[: self._first_timestamp]
        times = scores[self._first_timestamp :]
        scores[self._suppressed] = -np.inf
        if self._latest is None:
            scores[list(config.suppressed_first)] = -np.inf
            words[:] = -np.inf
            times[config.latest_first_timestamp + 1 :] = -np.inf
        elif self._opened:
            times[:] = -np.inf
        elif self._closed:  # the next phrase may start at once
            words[: config.end] = -np.inf
            times[: self._latest] = -np.inf
        else:
            times[: self._latest + 1] = -np.inf
        # The chance of a pause is spread over many timestamps, so they compete with the best word as one.
        if log_sum_exp(times) > words.max():
            words[:] = -np.inf
        self._scores = scores

    def accept(self, token: int) -> None:
        self.logprobs.append(float(self._scores[token]) - log_sum_exp(self._scores))
        timestamp = token >= self._first_timestamp
        self._opened = timestamp and (self._latest is None or self._closed)
        self._closed = timestamp and not self._opened
        if timestamp:
            self._latest = token - self._first_timestamp


def parse_phrases(config: Transcription, tokens: Sequence[int]) -> list[Phrase]:
    """Split a window's tokens into phrases. If they end just after a start time, the last phrase is open and empty."""
    phrases: list[Phrase] = []
    for token in tokens:
        tick = token - config.no_timestamps - 1
        is_timestamp = tick >= 0
        in_phrase = bool(phrases) and phrases[-1].end is None
        if in_phrase and is_timestamp:
            phrases[-1] = phrases[-1]._replace(end=tick)
        elif in_phrase:
            phrases[-1].tokens.append(token)
        elif is_timestamp:
            phrases.append(Phrase(tick, None, []))
        else:  # text without a start time begins where the last phrase ended
            previous_end = phrases[-1].end if phrases else None
            phrases.append(Phrase(previous_end or 0, None, [token]))
    return phrases


def log_sum_exp(scores: Logits) -> float:
    best = float(scores.max(initial=-np.inf))
    return best + math.log(np.exp(scores - best).sum()) if math.isfinite(best) else best
