"""The decoder's inputs for a run of tokens: looked up in graphs of their own, with encoders' rows spliced in."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from edge.backends import BoundCall, Graph, allocate
from edge.bundle import names
from edge.bundle.signatures import TensorInfo
from edge.executor.tokens import Slot, Token, runs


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
        if self._bound is None or self._bound[0].size != count:
            tokens = allocate((1, count), "int32")
            rows = allocate((1, count, *self.rows.shape[2:]), self.rows.dtype)
            self._bound = tokens, rows, self._graph.bind(self._name, {self._input: tokens}, {self._output: rows})
        return self._bound


class TokenInputs:
    """The inputs through which one signature takes `width` tokens."""

    def __init__(self, embedders: Mapping[str, Embedder], declared: Mapping[str, TensorInfo], width: int) -> None:
        self._embedders = embedders
        self._tokens = names.spelled(names.TOKENS, declared) or names.TOKENS
        self.arrays = {
            key: allocate((1, width, *declared[key].shape[2:]), declared[key].dtype)
            for key in embedders or [self._tokens]
        }

    def fill(self, tokens: Sequence[Token]) -> None:
        """Assignment converts between float16 and float32."""
        if not self._embedders:
            self.arrays[self._tokens][0, : len(tokens)] = tokens
            return
        ids = [token.span.per_layer_token if isinstance(token, Slot) else token for token in tokens]
        for name, embedder in self._embedders.items():
            embedder.fill(self.arrays[name][0], ids)
        for start, end, slot in runs(tokens):
            self.arrays[names.EMBEDDINGS][0, start:end] = slot.span.rows()[slot.row : slot.row + end - start]

    def pad(self, start: int, token: int) -> None:
        """As in LiteRT-LM, embeddings are padded with the row of token 0."""
        if not self._embedders:
            self.arrays[self._tokens][0, start:] = token
        for name, embedder in self._embedders.items():
            rest = self.arrays[name][0, start:]
            embedder.fill(rest, [0])
            rest[1:] = rest[0]
