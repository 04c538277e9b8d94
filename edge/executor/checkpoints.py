"""Earlier values of the state tensors that cannot be rewound, from which a sequence can be taken up again."""

from edge.backends import Arrays
from edge.bundle.states import most_checkpoints


class Checkpoints:
    """Copies of those tensors, by how many tokens they had seen. A copy never changes, so sequences may share it."""

    def __init__(self) -> None:
        self.saved: dict[int, Arrays] = {}  # never changed in place, since `thin` may run at any time
        self._passing: Arrays | None = None

    @property
    def nbytes(self) -> int:
        return sum(map(_nbytes, self.saved.values()))

    def latest(self, limit: int) -> int:
        """The last position up to `limit` that has a checkpoint, or 0."""
        return max((position for position in self.saved if position <= limit), default=0)

    def add(self, position: int, arrays: Arrays, *, is_passing: bool = False) -> None:
        """Keep a checkpoint for the sequence's end. If that makes too many, another goes.

        One that `is_passing`, as before drafts, lasts only until the next is added, and crowds no other out.
        """
        lasting = {each: old for each, old in self.saved.items() if old is not self._passing}
        self.saved = lasting | {position: arrays}
        self._passing = arrays if is_passing else None
        if not is_passing:
            size = _nbytes(arrays)
            self.thin(size * most_checkpoints(size))

    def thin(self, budget: int) -> None:
        """Drop the least useful until the rest take no more than `budget` bytes."""
        while self.saved and self.nbytes > budget:
            dropped = self._least_useful()
            self.saved = {each: arrays for each, arrays in self.saved.items() if each != dropped}

    def drop_after(self, position: int) -> None:
        self.saved = self.up_to(position)

    def up_to(self, position: int) -> dict[int, Arrays]:
        return {each: arrays for each, arrays in self.saved.items() if each <= position}

    def _least_useful(self) -> int:
        """The one that leaves the smallest gap for its distance from the end, so they thin out towards the start."""
        positions = [0, *sorted(self.saved)]
        end = positions[-1]
        neighbours = zip(positions, positions[1:], positions[2:], strict=False)
        gaps = {position: (after - before) / (end - before) for before, position, after in neighbours}
        return min(gaps, key=gaps.__getitem__, default=end)


def _nbytes(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values())
