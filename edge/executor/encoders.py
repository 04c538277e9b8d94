"""Runs a picture or a clip through its encoder and adapter, and remembers the rows by their content."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from numpy.typing import NDArray

from edge.bundle import names
from edge.bundle.signatures import TensorInfo
from edge.executor.decoder import DecoderGraphs

Embeddings = NDArray[Any]
T = TypeVar("T")

_CACHE_BYTES = 64 << 20  # about 30 tiled pictures for a small model, or 35 for Gemma 4 E2B


class EncoderCache:
    """Drops the least recently used, but always keeps the newest."""

    def __init__(self) -> None:
        self._rows: OrderedDict[tuple[str | None, bytes], Embeddings] = OrderedDict()
        self._bytes = 0
        self._lock = threading.RLock()

    def get(self, salt: str | None, digest: bytes, compute: Callable[[], Embeddings]) -> Embeddings:
        """Rows that were computed under another salt are computed again."""
        key = (salt, digest)
        with self._lock:
            if key not in self._rows:
                self._rows[key] = compute()
                self._bytes += self._rows[key].nbytes
            self._rows.move_to_end(key)
            while self._bytes > _CACHE_BYTES and len(self._rows) > 1:
                self._bytes -= self._rows.popitem(last=False)[1].nbytes
            return self._rows[key]


class Tower:
    """An encoder with its adapter and its end-of-media graph, where the bundle has them. All are checked at once."""

    def __init__(self, decoder: DecoderGraphs, encoder: str, adapter: str, end: str) -> None:
        self._encoder = decoder.graphs.open(encoder)
        self._adapter = decoder.graphs.open(adapter) if decoder.graphs.has(adapter) else None
        self._end = decoder.graphs.open(end) if decoder.graphs.has(end) else None
        self.resizable = decoder.graphs.resizes(self._encoder)
        self.has_end, self.has_adapter = self._end is not None, self._adapter is not None
        self.refusal = self._encoder.refusal
        self._encoder.first_signature()
        for name in self._encoder.signatures:
            decoder.check_rows(self._adapter or self._encoder, self._output(name), names.EMBEDDINGS)
        if self._end:
            decoder.check_rows(self._end, _main(self._end.first_signature()[1].outputs), names.EMBEDDINGS)

    def inputs(self, signature: str) -> Mapping[str, TensorInfo]:
        return self._encoder.signatures[signature].inputs

    def outputs(self, signature: str) -> Mapping[str, TensorInfo]:
        return self._encoder.signatures[signature].outputs

    def main_input(self, signature: str) -> TensorInfo:
        return _main(self.inputs(signature))

    def rows(self, signature: str) -> int:
        """How many rows a signature gives at its own size."""
        return self._output(signature).shape[1]

    def signature_for(self, rows: int) -> str:
        """The smallest that gives as many, or else the largest."""
        ranked = sorted(self._encoder.signatures, key=self.rows)
        return next((name for name in ranked if self.rows(name) >= rows), ranked[-1])

    def encode(self, signature: str, inputs: Mapping[str, NDArray[Any]], rows: int | None = None) -> Embeddings:
        """[rows, width]. With `rows`, the graphs are resized to give that many."""
        return self.run(signature, inputs, rows)[0]

    def run(
        self, signature: str, inputs: Mapping[str, Embeddings], rows: int | None
    ) -> tuple[Embeddings, Mapping[str, Embeddings]]:
        """The rows, and all that the encoder itself gave."""
        found = self._encoder.run(signature, inputs, rows)
        features = _main(found)
        if self._adapter:
            name = self._adapter_for(signature)
            wanted = self._adapter.signatures[name].inputs
            mask = names.spelled(names.REAL_ROWS, found)
            given = {key: found[mask] if mask and names.MASK in key else found.get(key, features) for key in wanted}
            features = _main(self._adapter.run(name, given, rows))
        return (features if features.ndim == 2 else features[0]).copy(), found

    def end_rows(self) -> Embeddings:
        assert self._end
        result: Embeddings = _main(self._end.run(self._end.first_signature()[0], {}))[0].copy()
        return result

    def _output(self, signature: str) -> TensorInfo:
        """With a batch axis, even if the graph leaves that out."""
        graph, name = (self._adapter, self._adapter_for(signature)) if self._adapter else (self._encoder, signature)
        rows = _main(graph.signatures[name].outputs)
        return rows._replace(shape=(1, *rows.shape)) if len(rows.shape) == 2 else rows

    def _adapter_for(self, signature: str) -> str:
        assert self._adapter
        outputs = self._encoder.signatures[signature].outputs
        features = _main(outputs)
        for name, info in self._adapter.signatures.items():
            masked = any(names.MASK in key for key in info.inputs)
            if _main(info.inputs).shape == features.shape and (names.spelled(names.REAL_ROWS, outputs) or not masked):
                return name
        raise self._adapter.refusal(f"does not take the encoder's output, of shape {list(features.shape)}")


def _main(tensors: Mapping[str, T]) -> T:
    """Of a signature's tensors, the features, or else one that is not a mask."""
    return tensors[min(tensors, key=lambda name: (name != names.FEATURES, names.MASK in name))]
