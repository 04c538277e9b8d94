"""Looks up the embeddings of token ids, for a decoder that does not do so itself."""

import threading
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from edge.backends import BoundCall, Graph, allocate


class Embedder:
    """A graph whose first signature maps token ids to rows. Its tensors' names carry no meaning."""

    def __init__(self, graph: Graph, resizable: bool) -> None:
        self._graph = graph
        self._resizable = resizable
        self._name, signature = graph.first_signature()
        if not signature.inputs:
            raise graph.refusal("takes no token ids")
        self._input = next(iter(signature.inputs))
        self._output, self.rows = next(iter(signature.outputs.items()))
        self._bound: tuple[NDArray[Any], NDArray[Any], BoundCall] | None = None
        self._lock = threading.Lock()

    def fill(self, target: NDArray[Any], ids: Sequence[int]) -> None:
        """Write the row of each id to the front of `target`."""
        step = len(ids) if self._resizable else 1
        with self._lock:
            tokens, rows, call = self._binding(step)
            for start in range(0, len(ids), step):
                tokens[0] = ids[start : start + step]
                call()
                target[start : start + step] = rows[0]

    def _binding(self, count: int) -> tuple[NDArray[Any], NDArray[Any], BoundCall]:
        """The input, the output and the call for `count` ids at a time. The last binding is kept for reuse."""
        if self._bound is None or self._bound[0].size != count:
            tokens = allocate((1, count), "int32")
            rows = allocate((1, count, *self.rows.shape[2:]), self.rows.dtype)
            call = self._graph.bind(self._name, {self._input: tokens}, {self._output: rows})
            self._bound = (tokens, rows, call)
        return self._bound
