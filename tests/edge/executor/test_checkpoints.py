import numpy as np

from edge.executor.checkpoints import Checkpoints


def state(nbytes=4):
    return {"state": np.broadcast_to(np.uint8(0), nbytes)}


def test_going_back_costs_in_proportion_to_the_distance():
    checkpoints = Checkpoints()
    for position in range(100, 10_001, 100):
        checkpoints.add(position, state())
    assert len(checkpoints.saved) == 16
    for distance in (0, 100, 300, 1000, 3000):
        position = 10_000 - distance
        assert position - checkpoints.latest(position) <= distance


def test_of_a_large_state_three_are_kept():
    checkpoints = Checkpoints()
    for position in range(1, 10):
        checkpoints.add(position, state(100 << 20))
    assert checkpoints.nbytes == 300 << 20
    assert checkpoints.latest(9) == 9


def test_those_before_drafts_crowd_no_other_out():
    checkpoints = Checkpoints()
    for position in range(1, 30):
        checkpoints.add(position, state(100 << 20), is_passing=position > 3)
    assert sorted(checkpoints.saved) == [1, 2, 3, 29]
