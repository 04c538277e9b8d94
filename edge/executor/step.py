"""One call of a graph that works on a KV cache, and the arrays that it reads and writes.

Binding arrays to a graph takes time, so a step is made once for each signature and width, and then run many times.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from edge.backends import Arrays, Graph, allocate
from edge.bundle import names
from edge.bundle.signatures import TensorInfo
from edge.executor.decoder import DecoderGraphs
from edge.executor.embedder import Embedder
from edge.executor.kv_cache import KVCache
from edge.executor.masks import Mask
from edge.executor.tokens import Slot, Token, runs
from edge.executor.tree import Tree, TreeInputs


class Step:
    """A signature that is bound to a cache at its current length. Write to `inputs`, `call` it, and read `outputs`.

    `given` are inputs that the caller has made. Any other is allocated here and starts as zeros, which is how
    LiteRT-LM leaves those that it does not know. The two mappings have the shapes that are resized.
    """

    def __init__(
        self,
        graph: Graph,
        name: str,
        cache: KVCache,
        given: Arrays,
        input_shapes: Mapping[str, Sequence[int]],
        output_shapes: Mapping[str, Sequence[int]],
    ) -> None:
        signature = graph.signatures[name]
        self.inputs = dict(given)
        for key, (shape, dtype) in signature.inputs.items():
            if key not in given and key not in cache.kinds:
                self.inputs[key] = allocate(input_shapes.get(key, shape), dtype)
        self.outputs = {
            key: allocate(output_shapes.get(key, shape), dtype)
            for key, (shape, dtype) in signature.outputs.items()
            if key not in cache.kinds
        }
        self.call = cache.bind(graph, name, self.inputs, self.outputs)

    def logits(self) -> NDArray[np.float32]:
        """[tokens, vocabulary], valid until the next call."""
        return np.asarray(self.outputs[names.LOGITS][0], np.float32)

    def activations(self) -> NDArray[Any] | None:
        """[tokens, hidden size], if the signature gives them."""
        return self.outputs[names.ACTIVATIONS][0] if names.ACTIVATIONS in self.outputs else None

    def set_parameters(self, start: int, end: int) -> None:
        """Tell an exported graph that has this input which positions the call covers."""
        if names.PARAMETERS in self.inputs:
            self.inputs[names.PARAMETERS].reshape(-1)[:3] = start, end, end


AnyStep = TypeVar("AnyStep", bound=Step)


class StepCache(Generic[AnyStep]):
    """Keeps the `size` steps that were used last, until the tensors of their KV cache move."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._steps: dict[Hashable, AnyStep] = {}  # the last used comes last
        self._placement: object = None

    def get(self, cache: KVCache, key: Hashable, make: Callable[[], AnyStep]) -> AnyStep:
        if self._placement is not cache.placement:
            self._steps.clear()
            self._placement = cache.placement
        step = self._steps.pop(key, None) or make()
        self._steps[key] = step
        if len(self._steps) > self._size:
            del self._steps[next(iter(self._steps))]
        return step


class TokenInputs:
    """The inputs through which a signature takes `width` tokens: their ids, or else their embeddings.

    This is where the rows of pictures and clips are spliced in.
    """

    def __init__(self, embedders: Mapping[str, Embedder], declared: Mapping[str, TensorInfo], width: int) -> None:
        self._embedders = embedders
        self._ids_name = names.find_tensor(names.TOKENS, declared) or names.TOKENS
        self.arrays = {
            key: allocate((1, width, *declared[key].shape[2:]), declared[key].dtype)
            for key in embedders or [self._ids_name]
        }

    def fill(self, tokens: Sequence[Token]) -> None:
        if not self._embedders:
            self.arrays[self._ids_name][0, : len(tokens)] = tokens
            return
        ids = [token.span.per_layer_token if isinstance(token, Slot) else token for token in tokens]
        for name, embedder in self._embedders.items():
            embedder.fill(self.arrays[name][0], ids)
        for start, end, slot in runs(tokens):  # the assignment also converts between float16 and float32
            self.arrays[names.EMBEDDINGS][0, start:end] = slot.span.rows()[slot.row : slot.row + end - start]

    def pad(self, start: int, token: int) -> None:
        """Ids are padded with `token`. As in LiteRT-LM, embeddings are padded with the row of token 0."""
        if not self._embedders:
            self.arrays[self._ids_name][0, start:] = token
        for name, embedder in self._embedders.items():
            padding = self.arrays[name][0, start:]
            embedder.fill(padding, [0])
            padding[1:] = padding[0]


class DecoderStep(Step):
    """Feeds `width` tokens of one sequence to the decoder. `constants` are inputs that never change."""

    def __init__(self, decoder: DecoderGraphs, name: str, width: int, cache: KVCache, constants: Arrays) -> None:
        self._decoder = decoder
        self._width = width
        signature = decoder.graph.signatures[name]
        declared = signature.inputs
        self._tokens = TokenInputs(decoder.embedders, declared, width)
        self._tree = TreeInputs(width, cache.length) if names.TREE_ANCESTORS in declared else None
        self._masks = make_masks(decoder, decoder.tensors.masks, declared, width, cache.length)
        given = {**self._tokens.arrays, **constants, **(self._tree.arrays if self._tree else {})}
        given |= {key: mask.array for key, mask in self._masks.items()}

        positions = decoder.tensors.positions
        input_shapes = {positions: (*declared[positions].shape[:-1], width)}
        output_shapes = {}
        for key in signature.outputs.keys() - cache.kinds.keys():
            token_axes = [1] if decoder.resizable else signature.dynamic_axes(key, "Outputs")
            sizes = enumerate(signature.outputs[key].shape)
            output_shapes[key] = [width if axis in token_axes else size for axis, size in sizes]
        super().__init__(decoder.graph, name, cache, given, input_shapes, output_shapes)
        self._positions = self.inputs[positions].reshape(width)
        self._slots = np.arange(cache.length, dtype=np.int32)

    def run(self, tokens: Sequence[Token], position: int, tree: Tree | None = None) -> None:
        """Write `tokens` to the cache from `position`. Padding lands after them, where later tokens overwrite it.

        A graph with a ring or a recurrent state leaves the padding out, and knows it by its token or its position.
        """
        count = len(tokens)
        self._tokens.fill(tokens)
        self._positions[:count] = self._slots[position : position + count]
        if self._tree and tree:
            self._tree.fill(tree, position)
            self._positions[:] = self._slots[position:][tree.depths]
        if count < self._width:
            self._tokens.pad(count, self._decoder.pad_token)
            self._positions[count:] = 0
        for mask in self._masks.values():
            mask.fill(tokens, position, self._positions)
        self.set_parameters(position, position + count)
        self.call()


def make_masks(
    decoder: DecoderGraphs, roles: Mapping[str, str], declared: Mapping[str, TensorInfo], width: int, cache_length: int
) -> dict[str, Mask]:
    """The masks of a signature with the inputs `declared`, by name. `roles` has the name of each mask that it takes."""
    masks = {}
    for role, name in roles.items():
        rule = decoder.mask_rules[role]
        columns = decoder.mask_columns(declared[name].shape, rule, width, cache_length)
        masks[name] = Mask(rule, width, columns, declared[name].dtype)
    return masks
