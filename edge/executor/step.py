"""One call of the decoder."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.backends import Arrays, allocate
from edge.bundle import names
from edge.executor.decoder import DecoderGraphs
from edge.executor.embedder import TokenInputs
from edge.executor.kv_cache import KVCache
from edge.executor.masks import Mask
from edge.executor.tokens import Token
from edge.executor.tree import Tree, TreeInputs


class Step:
    """One signature at one width, bound to a cache at its current window and to the inputs that never change."""

    def __init__(self, decoder: DecoderGraphs, name: str, width: int, cache: KVCache, constants: Arrays) -> None:
        self._decoder, self._width = decoder, width
        signature, roles = decoder.graph.signatures[name], decoder.roles
        declared = signature.inputs
        self._sources = TokenInputs(decoder.embedders, declared, width)
        shape, dtype = declared[roles.positions]
        inputs = {**self._sources.arrays, **constants, roles.positions: allocate((*shape[:-1], width), dtype)}
        self._positions = inputs[roles.positions].reshape(width)
        self._slots = np.arange(cache.window, dtype=np.int32)
        self._masks = []
        for key, rule in decoder.masks.items():
            columns = decoder.columns(declared[key].shape, rule, width, cache.window)
            self._masks.append(Mask(rule, width, columns, declared[key].dtype))
            inputs[key] = self._masks[-1].array
        self._tree = TreeInputs(width, cache.window) if names.TREE_ANCESTORS in declared else None
        inputs |= self._tree.arrays if self._tree else {}
        # LiteRT-LM leaves any other input at zero, and reads no other output.
        inputs |= {key: allocate(*declared[key]) for key in declared.keys() - inputs.keys() - decoder.states}
        self._parameters = inputs[names.PARAMETERS].reshape(-1) if names.PARAMETERS in inputs else None
        self._outputs: dict[str, NDArray[Any]] = {}
        for key in signature.outputs.keys() - decoder.states:
            shape, dtype = signature.outputs[key]
            axes = [1] if decoder.resizable else signature.dynamic_axes(key, "Outputs")
            self._outputs[key] = allocate([width if axis in axes else size for axis, size in enumerate(shape)], dtype)
        self._call = cache.bind(name, inputs, self._outputs)

    def logits(self) -> NDArray[np.float32]:
        """[width, vocabulary], until the next run."""
        return np.asarray(self._outputs[names.LOGITS][0], np.float32)

    def activations(self) -> NDArray[Any] | None:
        """[width, size], if the signature gives them."""
        return self._outputs[names.ACTIVATIONS][0] if names.ACTIVATIONS in self._outputs else None

    def run(self, tokens: Sequence[Token], position: int, tree: Tree | None = None) -> None:
        """Write `tokens` to the cache from `position`. Padding lands after them, where later tokens overwrite it.

        A graph with a ring or a recurrent state leaves the padding out, and knows it by its token or its position.
        """
        count = len(tokens)
        self._sources.fill(tokens)
        self._positions[:count] = self._slots[position : position + count]
        if self._tree and tree:
            self._tree.fill(tree, position)
            self._positions[:] = self._slots[position:][tree.depths]
        if count < self._width:
            self._sources.pad(count, self._decoder.pad_token)
            self._positions[count:] = 0
        for mask in self._masks:
            mask.fill(tokens, position, self._positions)
        if self._parameters is not None:
            self._parameters[:3] = position, position + count, position + count
        self._call()
