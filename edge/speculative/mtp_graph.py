"""A bundle's drafter for multi-token prediction, which reads the decoder's cache and has none of its own."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.backends import allocate
from edge.bundle import names
from edge.bundle.signatures import FLOATS
from edge.executor.decoder import DecoderGraphs
from edge.executor.kv_cache import KVCache
from edge.executor.masks import Mask


class MtpGraph:
    """The graph, which all sessions share. Raises an EdgeError unless it fits the decoder and has run once."""

    def __init__(self, decoder: DecoderGraphs) -> None:
        self.decoder, self.graph = decoder, decoder.open(names.MTP_DRAFTER)
        self.name, self.signature = self.graph.first_signature()
        self.positions = names.spelled(names.POSITIONS, self.signature.inputs) or names.POSITIONS
        self.masks = {name: role for role in decoder.rules if (name := names.spelled(role, self.signature.inputs))}
        self._check_decoder()
        self._check_tensors()
        cache = decoder.new_cache()
        cache.resize(decoder.window(1, long=False), keep=0)
        step = MtpStep(self, cache)
        step.aim(0)
        step.run(0, np.zeros(decoder.embedders[names.EMBEDDINGS].rows.shape[-1], np.float32))

    def _check_decoder(self) -> None:
        decoder, refusal = self.decoder, self.graph.refusal
        if decoder.graph.backend.kind == "gpu":
            raise refusal("cannot read a cache that is on the GPU")
        if names.EMBEDDINGS not in decoder.embedders:
            raise refusal("needs embeddings, but the decoder takes token ids")
        for name in (names.DECODE, *decoder.roles.verifiers.values()):
            if names.ACTIVATIONS not in decoder.graph.signatures[name].outputs:
                raise refusal(f"needs {names.ACTIVATIONS}, which {name} does not give")

    def _check_tensors(self) -> None:
        decoder, inputs, outputs = self.decoder, self.signature.inputs, self.signature.outputs
        decode, refusal = decoder.graph.signatures[names.DECODE], self.graph.refusal
        width = decode.outputs[names.ACTIVATIONS].shape[-1]
        for side, name, size, types in (
            (inputs, names.ACTIVATIONS, decode.inputs[names.EMBEDDINGS].shape[-1] + width, FLOATS),
            (inputs, self.positions, 1, ("int32",)),
            (outputs, names.LOGITS, decoder.vocabulary, FLOATS),
            (outputs, names.PROJECTED, width, FLOATS),
        ):
            if name not in side:
                raise refusal(f"lacks the tensor {name}")
            if math.prod(side[name].shape) != size or side[name].dtype not in types:
                raise refusal(f"has {name} as {side[name]}, where the decoder needs {size:,} of {types[-1]}")
        for name in sorted(inputs.keys() - {names.ACTIVATIONS, names.PARAMETERS, self.positions, *self.masks}):
            if name not in decoder.states:
                raise refusal(f"has the unsupported input {name}")
            if inputs[name] != decode.inputs[name]:
                raise refusal(f"takes {name} as {inputs[name]}, not {decode.inputs[name]}")
        for name in self.masks:
            if inputs[name].shape[:-1] != (1, 1, 1) or inputs[name].dtype not in ("bool", *FLOATS):
                raise refusal(f"takes {name} as {inputs[name]}")


class MtpStep:
    """The graph, bound to one cache at its current window."""

    def __init__(self, assistant: MtpGraph, cache: KVCache) -> None:
        decoder, declared = assistant.decoder, assistant.signature.inputs
        self._embedder = decoder.embedders[names.EMBEDDINGS]
        self._states = {name: array for name, array in cache.arrays.items() if name in declared}
        self._masks = {}
        for name, role in assistant.masks.items():
            rule, (shape, dtype) = decoder.rules[role], declared[name]
            self._masks[name] = Mask(rule, 1, decoder.columns(shape, rule, 1, cache.window), dtype)
        inputs = self._states | {name: mask.array for name, mask in self._masks.items()}
        inputs |= {name: allocate(*declared[name]) for name in declared.keys() - inputs.keys()}
        outputs = {name: allocate(*info) for name, info in assistant.signature.outputs.items()}
        self._call = assistant.graph.bind(assistant.name, inputs, outputs)
        self._position, self._given = inputs[assistant.positions].reshape(1), inputs[names.ACTIVATIONS].reshape(1, -1)
        self._parameters = inputs[names.PARAMETERS].reshape(-1) if names.PARAMETERS in inputs else None
        self._logits, self._projected = outputs[names.LOGITS].reshape(-1), outputs[names.PROJECTED].reshape(-1)

    def reads(self, cache: KVCache) -> bool:
        return all(cache.arrays[name] is array for name, array in self._states.items())

    def aim(self, last: int) -> None:
        """Every draft that follows sees the cache up to that position, and no other draft."""
        self._position[0] = last
        for mask in self._masks.values():
            mask.fill([0], last, self._position)
        if self._parameters is not None:
            self._parameters[:3] = last, last + 1, last + 1

    def run(self, token: int, hidden: NDArray[Any]) -> tuple[NDArray[np.float32], NDArray[Any]]:
        """From a token and the hidden state that led to it: the next logits and hidden state, until the next run."""
        self._embedder.fill(self._given[:, : -len(hidden)], [token])
        self._given[0, -len(hidden) :] = hidden
        self._call()
        return np.asarray(self._logits, np.float32), self._projected
