"""A step of a decoder that has no KV cache."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edge.executor.decoder import DecoderGraphs
from edge.executor.kv_cache import KVCache
from edge.executor.masks import Mask
from edge.executor.step import Step, TokenInputs
from edge.executor.tokens import Token
from edge.executor.tree import Tree
from edge.executor.uncached_map import UncachedMap


class UncachedStep(Step):
    """Its `cache` holds the ids or the embeddings of the sequence, and a `call` only appends to those.

    The graph runs when logits are read, so a prefill costs nothing. Whatever follows the last token is padding, which a
    causal model does not see.
    """

    def __init__(self, decoder: DecoderGraphs, cache: KVCache) -> None:
        tensors = decoder.tensors
        assert isinstance(tensors, UncachedMap)
        self._decoder = decoder
        self._tensors = tensors
        self._cache = cache
        self._fed = range(0)  # the positions of the last call's tokens
        self._appended: dict[str, NDArray[np.generic]] = {}

        length = cache.length
        signature = decoder.graph.signatures[tensors.decode_name]
        self._declared = {name: signature.inputs[name] for name in cache.kinds}
        positions = np.arange(length, dtype=np.int32)
        masks = {}
        for role, name in tensors.masks.items():
            mask = Mask(decoder.mask_rules[role], length, length, signature.inputs[name].dtype)
            mask.fill([0] * length, 0, positions)
            masks[name] = mask.array
        input_shapes = {name: (*info.shape[:-1], length) for name, info in signature.inputs.items()}
        output_shapes = {}
        for name, info in signature.outputs.items():
            token_axes = signature.dynamic_axes(name, "Outputs")
            output_shapes[name] = [length if axis in token_axes else size for axis, size in enumerate(info.shape)]
        super().__init__(decoder.graph, tensors.decode_name, cache, masks, input_shapes, output_shapes)
        if tensors.positions in self.inputs:
            self.inputs[tensors.positions][...] = positions
        if tensors.padding_mask:
            self.inputs[tensors.padding_mask][...] = 1

    def prepare(self, tokens: Sequence[Token], position: int, tree: Tree | None = None) -> None:
        inputs = TokenInputs(self._decoder.embedders, self._declared, len(tokens))
        inputs.fill(tokens)
        self._appended = inputs.arrays
        self._fed = range(position, position + len(tokens))

    def call(self) -> None:
        self._cache.restore(self._appended, self._fed.start)

    def logits(self) -> NDArray[np.float32]:
        super().call()
        rows = self.output(self._tensors.logits_name)[0]
        if not self._tensors.gives_last_logits_only:
            rows = rows[self._fed.start : self._fed.stop]
        return np.asarray(rows, np.float32)
