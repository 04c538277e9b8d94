"""Drafted continuations of one token, packed for one call of the decoder."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from edge.backends import allocate
from edge.bundle import names


class Tree:
    """A tree of drafted tokens, as lists with an entry for each node.

    Node 0 is `root`. Paths that begin alike share nodes, and the first path's nodes come first.
    """

    def __init__(self, root: int, paths: Iterable[Sequence[int]]) -> None:
        self.tokens = [root]
        self.parents = [0]
        self.depths = [0]
        self.children: list[dict[int, int]] = [{}]  # of each node, by their tokens
        for path in paths:
            node = 0
            for token in path:
                if token not in self.children[node]:
                    self.children[node][token] = len(self.tokens)
                    self.children.append({})
                    self.tokens.append(token)
                    self.parents.append(node)
                    self.depths.append(self.depths[node] + 1)
                node = self.children[node][token]

    @property
    def branches(self) -> bool:
        """Whether the tree is more than one chain of tokens."""
        return self.depths[-1] + 1 < len(self.tokens)

    def ancestors(self) -> NDArray[np.bool_]:
        """[nodes, nodes]: whether the column lies on the way to the row, or is the row."""
        marks = np.eye(len(self.tokens), dtype=bool)
        for node, parent in enumerate(self.parents):
            marks[node] |= marks[parent]
        return marks


class TreeInputs:
    """The inputs that tell the `tree` signature where each node is written, and where it lies in its own path."""

    def __init__(self, width: int, length: int) -> None:
        shapes = {
            names.TREE_ANCESTORS: (width, width),
            names.TREE_SLOTS: (width, length),
            names.TREE_PLACES: (width, length),
            names.TREE_PAST: (1, length),
        }
        self.arrays = {name: allocate((1, 1, *shape), "float32") for name, shape in shapes.items()}
        self._columns = np.arange(length)

    def fill(self, tree: Tree, position: int) -> None:
        offsets = self._columns - position
        self.arrays[names.TREE_ANCESTORS][...] = tree.ancestors()
        self.arrays[names.TREE_SLOTS][...] = offsets == np.arange(len(tree.tokens))[:, None]
        self.arrays[names.TREE_PLACES][...] = offsets == np.array(tree.depths)[:, None]
        self.arrays[names.TREE_PAST][...] = offsets < 0
