"""A cache that mixes every kind of state, in a batch of two sequences."""

from unittest.mock import Mock

import numpy as np
import pytest

from edge.executor.kv_cache import KVCache
from edge.executor.state_kinds import FixedCache, GrowingCache, RecurrentState, RingBuffer

KINDS = {
    "keys": GrowingCache((1, 2, 64, 3), "float32", axis=2),
    "recurrent": RecurrentState((1, 2, 3, 3), "float32"),
    "values": GrowingCache((1, 2, 3, 64), "float32", axis=3),
    "ring": RingBuffer((2, 4, 3), "float32"),
    "fixed": FixedCache((2, 64, 3), "float32"),
}


@pytest.fixture
def cache():
    cache = KVCache(Mock(), KINDS, capacity=64, rows=2)
    cache.resize(8, keep=0)
    random = np.random.default_rng(0)
    for array in cache.arrays.values():
        array[...] = random.uniform(1, 2, array.shape)
    return cache


def copies(cache):
    return {name: array.copy() for name, array in cache.arrays.items()}


@pytest.mark.parametrize("length", [6, 64])
def test_resizing_keeps_the_first_tokens_and_all_of_a_state_that_does_not_grow(cache, length):
    before = copies(cache)
    cache.resize(length, keep=5)
    assert cache.arrays["keys"].shape == (2, 2, length, 3)
    np.testing.assert_array_equal(cache.arrays["keys"][:, :, :5], before["keys"][:, :, :5])
    np.testing.assert_array_equal(cache.arrays["values"][..., :5], before["values"][..., :5])
    for name in ("recurrent", "ring", "fixed"):
        np.testing.assert_array_equal(cache.arrays[name], before[name])


def test_a_checkpoint_of_one_sequence_restores_into_another_and_touches_nothing_else(cache):
    expected = copies(cache)
    expected["keys"][0, :, 2:5] = expected["keys"][1, :, 2:5]
    expected["values"][0, ..., 2:5] = expected["values"][1, ..., 2:5]
    expected["recurrent"][0] = expected["recurrent"][1]
    expected["ring"][:2] = expected["ring"][2:]
    expected["fixed"][:2] = expected["fixed"][2:]
    cache.restore(cache.checkpoint(3, start=2, row=1), start=2, row=0)
    np.testing.assert_equal(cache.arrays, expected)


def test_clearing_zeroes_only_what_a_mask_cannot_hide(cache):
    cache.clear()
    assert {name for name, array in cache.arrays.items() if not array.any()} == {"recurrent", "ring"}
