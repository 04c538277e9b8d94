"""One call of a graph that works on a KV cache, and the arrays that it reads and writes.

Binding arrays to a graph takes time, so a step is made once for each signature and width, and then run many times.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from edge.backends import Arrays, DeviceTensor, Graph, allocate, on_host
from edge.backends.gpu import GpuTensors
from edge.bundle import names
from edge.bundle.signatures import TensorInfo
from edge.executor.decoder import DecoderGraphs
from edge.executor.device_sampler import DeviceLogits, DeviceToken
from edge.executor.embedder import Embedder
from edge.executor.kv_cache import KVCache
from edge.executor.masks import Mask
from edge.executor.tokens import Slot, Token, runs
from edge.executor.tree import Tree, TreeInputs


class Step:
    """A signature that is bound to a cache at its current length. Write to `inputs`, `call` it, and read an `output`.

    `given` are inputs that the caller has made. Any other is allocated here and starts as zeros, which is how
    LiteRT-LM leaves those that it does not know. The two mappings have the shapes that are resized.
    """

    def __init__(
        self,
        graph: Graph,
        name: str,
        cache: KVCache,
        given: GpuTensors,
        input_shapes: Mapping[str, Sequence[int]],
        output_shapes: Mapping[str, Sequence[int]],
    ) -> None:
        signature = graph.signatures[name]
        self.inputs = {
            key: allocate(input_shapes.get(key, shape), dtype)
            for key, (shape, dtype) in signature.inputs.items()
            if key not in given and key not in cache.kinds
        }
        self._outputs = {
            key: cache.new_output(output_shapes.get(key, shape), dtype)
            for key, (shape, dtype) in signature.outputs.items()
            if key not in cache.kinds
        }
        self._call = cache.bind(graph, name, {**given, **self.inputs}, self._outputs)

    def call(self) -> None:
        self._call()

    def output(self, name: str) -> NDArray[Any]:
        """On the host, and valid until the next call."""
        return on_host(self._outputs[name])

    def logits(self) -> NDArray[np.float32]:
        """[tokens, vocabulary], valid until the next call."""
        return np.asarray(self.output(names.LOGITS)[0], np.float32)

    def activations(self) -> NDArray[Any] | None:
        """[tokens, hidden size], if the signature gives them."""
        return self.output(names.ACTIVATIONS)[0] if names.ACTIVATIONS in self._outputs else None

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
        self._ids_name = names.find_tensor(names.TOKENS, declared) or next(iter(declared))
        self.arrays = {}
        for key in embedders or [self._ids_name]:
            shape, dtype = declared[key]
            self.arrays[key] = allocate((shape[0], width, *shape[2:]), dtype)

    def fill(self, tokens: Sequence[Token], sequence: int = 0) -> None:
        """Only a graph with a fixed batch has more than one `sequence`."""
        if not self._embedders:
            self.arrays[self._ids_name][sequence, : len(tokens)] = tokens
            return
        ids = [token.span.per_layer_token if isinstance(token, Slot) else token for token in tokens]
        for name, embedder in self._embedders.items():
            embedder.fill(self.arrays[name][sequence], ids)
        for start, end, slot in runs(tokens):  # the assignment also converts between float16 and float32
            self.arrays[names.EMBEDDINGS][sequence, start:end] = slot.span.rows()[slot.row : slot.row + end - start]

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
        given: dict[str, NDArray[Any] | DeviceTensor] = {**self._tokens.arrays, **constants}
        given |= self._tree.arrays if self._tree else {}
        given |= {key: mask.array for key, mask in self._masks.items()}
        samples_on_device = decoder.samples_on_device and name.removeprefix(names.ADAPTED) == names.DECODE
        drawn = DeviceToken() if samples_on_device else None  # making one loads the GPU's library
        # An embedder runs on the CPU, so only a decoder that takes ids can read the drawn token where it lies.
        ids_name = names.find_tensor(names.TOKENS, declared)
        self._device_token = None
        if drawn and ids_name and declared[ids_name] == TensorInfo((1, 1), "int32"):
            self._device_token = drawn
            given[ids_name] = drawn.tensor

        positions = decoder.tensors.positions
        input_shapes = {positions: (*declared[positions].shape[:-1], width)} if decoder.grows else {}
        output_shapes = {}
        for key in signature.outputs.keys() - cache.kinds.keys():
            token_axes = [1] if decoder.resizable else signature.dynamic_axes(key, "Outputs")
            sizes = enumerate(signature.outputs[key].shape)
            output_shapes[key] = [width if axis in token_axes else size for axis, size in sizes]
        super().__init__(decoder.graph, name, cache, given, input_shapes, output_shapes)
        self._positions = self.inputs[positions].reshape(-1, width)  # a row for each sequence, or one for all
        self._slots = np.arange(cache.length, dtype=np.int32)
        logits = self._outputs.get(names.LOGITS)
        self.device_logits = None
        if drawn and isinstance(logits, DeviceTensor):
            self.device_logits = DeviceLogits(logits, drawn)

    def prepare(self, tokens: Sequence[Token], position: int, tree: Tree | None = None) -> None:
        """Fill the inputs of a `call` that writes `tokens` to the cache from `position`.

        Padding lands after them, where later tokens overwrite it. A graph with a ring or a recurrent state leaves the
        padding out, and knows it by its token or its position.
        """
        count = len(tokens)
        if self._device_token:
            assert isinstance(tokens[0], int)
            self._device_token.set(tokens[0])
        else:
            self._tokens.fill(tokens)
        self._positions[:, :count] = self._slots[position : position + count]
        if self._tree and tree:
            self._tree.fill(tree, position)
            self._positions[:] = self._slots[position:][tree.depths]
        if count < self._width:
            self._tokens.pad(count, self._decoder.pad_token)
            self._positions[:, count:] = 0
        for mask in self._masks.values():
            mask.fill(tokens, position, self._positions[0])
        self.set_parameters(position, position + count)

    def run_batch(self, tokens: Sequence[Token], position: int) -> NDArray[np.float32]:
        """Feed a token to each sequence of a fixed batch, and return a row of logits for each."""
        self.prepare(tokens[:1], position)
        for sequence, token in enumerate(tokens[1:], 1):
            self._tokens.fill([token], sequence)
        self.call()
        return np.asarray(self.output(names.LOGITS)[:, 0], np.float32)


def make_masks(
    decoder: DecoderGraphs, roles: Mapping[str, str], declared: Mapping[str, TensorInfo], width: int, cache_length: int
) -> dict[str, Mask]:
    """The masks of a signature with the inputs `declared`, by name. `roles` has the name of each mask that it takes."""
    masks = {}
    for role, name in roles.items():
        rule = decoder.mask_rules[role]
        columns = decoder.mask_columns(declared[name].shape, rule, width, cache_length)
        masks[name] = Mask(rule, width, columns, declared[name].dtype, declared[name].shape[0])
    return masks
