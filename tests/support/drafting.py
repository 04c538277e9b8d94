"""Drafters that a test dictates, and the comparison with plain decoding."""

import itertools

import numpy as np

from edge.speculative.drafter import Guess
from edge.speculative.ngram import NgramDrafter

REPEATING = "The ferry leaves the island at seven. " * 3


def dictate(monkeypatch, reply, levels):
    """Replaces the n-gram drafter. `levels` gets the tokens of `reply` that are still to come, and gives paths."""
    whole = reply.prompt_ids + reply.token_ids

    def guesses(self, executor, ids, options):
        assert list(ids) == whole[: len(ids)]
        for paths in levels([*whole[len(ids) :], *[7] * 40]):
            yield [Guess(tuple(path), 0.9) for path in paths]

    monkeypatch.setattr(NgramDrafter, "guesses", guesses)


def right(future):
    return ([future[:depth]] for depth in range(1, len(future)))


def wrong(future):
    return right([token ^ 1 for token in future])


def right_twice(future):
    return right(future[:2] + [token ^ 1 for token in future[2:]])


def right_on_a_side_path(future):
    """Each right token comes after two wrong ones, and the first of those leads the chain that is laid out first."""
    for depth in itertools.count():
        stray = [token ^ 1 for token in future[: depth + 1]]
        yield [stray, [*future[:depth], future[depth] ^ 2], future[: depth + 1]]


def cache_of(speaker):
    return speaker._core.executor.snapshot()


def assert_same(reply, plain, speaker=None, plain_speaker=None):
    """To the bit: the log-probabilities if there are any, and the caches if the speakers are given."""
    for field in ("token_ids", "text", "finish_reason", "logprobs"):
        assert getattr(reply, field) == getattr(plain, field)
    assert plain.stats.drafted_tokens == 0
    if speaker:
        ours, theirs = cache_of(speaker), cache_of(plain_speaker)
        assert ours.tokens == theirs.tokens
        for name, array in theirs.arrays.items():
            np.testing.assert_array_equal(ours.arrays[name], array)
