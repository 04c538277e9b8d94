"""The cache of one sequence, for a graph whose prefill takes one sequence and whose `decode` takes a fixed batch."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from edge.backends import Arrays, BoundCall, DeviceTensor, Graph
from edge.backends.gpu import GpuTensors
from edge.executor.kv_cache import KVCache


class SplitCache(KVCache):
    """Keeps the sequence in `single` or in the first row of `batch`, and moves it when a call needs the other.

    The other rows of the batch are computed too, and never read.
    """

    def __init__(self, graph: Graph, single: KVCache, batch: KVCache) -> None:
        super().__init__(graph, {}, 0)
        self.kinds = single.kinds
        self._single = single
        self._batch = batch
        self._holder = single

    def new_output(self, shape: Sequence[int], dtype: str) -> NDArray[Any] | DeviceTensor:
        return self._single.new_output(shape, dtype)

    def bind(self, graph: Graph, name: str, inputs: GpuTensors, outputs: GpuTensors) -> BoundCall:
        declared = graph.signatures[name].inputs
        takes_one = all(declared[key].shape == kind.shape for key, kind in self.kinds.items() if key in declared)
        cache = self._single if takes_one else self._batch
        call = cache.bind(graph, name, inputs, outputs)
        self.nbytes = self._single.nbytes + self._batch.nbytes

        def move_and_call() -> None:
            if self._holder is not cache:
                cache.restore(self._holder.checkpoint(self.length))
                self._holder = cache
            call()

        return move_and_call

    def resize(self, length: int, keep: int) -> None:
        self._single.resize(length, keep)
        self._batch.resize(length, keep)
        self.length = length
        self.placement = object()
        self.nbytes = self._single.nbytes + self._batch.nbytes

    def trim(self) -> None:
        """Its tensors have a fixed length, so there is no room to give up."""

    def checkpoint(self, count: int, start: int = 0, row: int = 0) -> dict[str, NDArray[Any]]:
        return self._holder.checkpoint(count, start, row)

    def copy_unrewindable(self) -> dict[str, NDArray[Any]]:
        return self._holder.copy_unrewindable()

    def restore(self, saved: Arrays, start: int = 0, row: int = 0) -> None:
        self._holder.restore(saved, start, row)
