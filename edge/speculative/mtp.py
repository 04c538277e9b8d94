"""Drafts by multi-token prediction, with a graph in the bundle such as a Gemma 4 assistant.

That graph has no KV cache of its own. It reads the decoder's, and goes on from the hidden state of its last token.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.bundle import names
from edge.bundle.signatures import FLOATS
from edge.decoding.options import Options
from edge.executor import DecoderGraphs, Executor, Logits
from edge.executor.kv_cache import KVCache
from edge.executor.step import Step, StepCache, make_masks
from edge.speculative.drafter import DraftPath, Guess, Ids, likeliest


class MtpDrafter:
    def __init__(self, graph: "MtpGraph") -> None:
        self._graph = graph
        self._steps = StepCache[MtpStep](1)

    def guesses(self, executor: Executor, ids: Ids, options: Options) -> Iterator[Sequence[Guess]]:
        step = self._steps.get(executor.cache, None, lambda: MtpStep(self._graph, executor.cache))
        step.set_position(len(executor.tokens) - 1)
        token = ids[-1]
        hidden = executor.activations[-1]
        path: DraftPath = ()
        while True:
            logits, hidden = step.run(token, hidden)
            token, confidence = likeliest(logits)
            path = (*path, token)
            yield [Guess(path, confidence)]


class MtpGraph:
    """The graph, which all sessions share. Raises an EdgeError unless it fits the decoder and has run once."""

    def __init__(self, decoder: DecoderGraphs) -> None:
        self.decoder = decoder
        self.graph = decoder.graphs.open(names.MTP_DRAFTER)
        self.name, self.signature = self.graph.first_signature()
        self.positions = names.find_tensor(names.POSITIONS, self.signature.inputs) or names.POSITIONS
        self.masks = {
            role: name for role in decoder.mask_rules if (name := names.find_tensor(role, self.signature.inputs))
        }
        self._check_decoder()
        self._check_tensors()
        self._run_once()

    def _check_decoder(self) -> None:
        decoder = self.decoder
        refusal = self.graph.refusal
        if names.EMBEDDINGS not in decoder.embedders:
            raise refusal("needs embeddings, but the decoder takes token ids")
        for name in (names.DECODE, *decoder.tensors.verifiers.values()):
            if names.ACTIVATIONS not in decoder.graph.signatures[name].outputs:
                raise refusal(f"needs {names.ACTIVATIONS}, which {name} does not give")

    def _check_tensors(self) -> None:
        inputs = self.signature.inputs
        outputs = self.signature.outputs
        decode = self.decoder.graph.signatures[names.DECODE]
        refusal = self.graph.refusal
        width = decode.outputs[names.ACTIVATIONS].shape[-1]
        for side, name, size, types in (
            (inputs, names.ACTIVATIONS, decode.inputs[names.EMBEDDINGS].shape[-1] + width, FLOATS),
            (inputs, self.positions, 1, ("int32",)),
            (outputs, names.LOGITS, self.decoder.vocabulary_size, FLOATS),
            (outputs, names.PROJECTED, width, FLOATS),
        ):
            if name not in side:
                raise refusal(f"lacks the tensor {name}")
            if math.prod(side[name].shape) != size or side[name].dtype not in types:
                raise refusal(f"has {name} as {side[name]}, where the decoder needs {size:,} of {types[-1]}")
        for name in sorted(inputs.keys() - {names.ACTIVATIONS, names.PARAMETERS, self.positions, *self.masks.values()}):
            if name not in self.decoder.tensors.state_kinds:
                raise refusal(f"has the unsupported input {name}")
            if inputs[name] != decode.inputs[name]:
                raise refusal(f"takes {name} as {inputs[name]}, not {decode.inputs[name]}")
        for name in self.masks.values():
            if inputs[name].shape[:-1] != (1, 1, 1) or inputs[name].dtype not in ("bool", *FLOATS):
                raise refusal(f"takes {name} as {inputs[name]}")

    def _run_once(self) -> None:
        """Some faults show only when LiteRT prepares the ops, which must not be in the middle of a reply."""
        cache = self.decoder.new_cache()
        cache.resize(self.decoder.cache_length(1, long_rope=False), keep=0)
        step = MtpStep(self, cache)
        step.set_position(0)
        step.run(0, np.zeros(self.decoder.embedders[names.EMBEDDINGS].rows.shape[-1], np.float32))


class MtpStep(Step):
    """The graph, bound to the decoder's cache."""

    def __init__(self, mtp: MtpGraph, cache: KVCache) -> None:
        self._embedder = mtp.decoder.embedders[names.EMBEDDINGS]
        self._masks = make_masks(mtp.decoder, mtp.masks, mtp.signature.inputs, 1, cache.length)
        given = {name: mask.array for name, mask in self._masks.items()}
        super().__init__(mtp.graph, mtp.name, cache, given, {}, {})
        self._position = self.inputs[mtp.positions].reshape(1)
        self._embedding_and_hidden = self.inputs[names.ACTIVATIONS].reshape(1, -1)

    def set_position(self, last: int) -> None:
        """Every draft that follows sees the cache up to that position, and no other draft."""
        self._position[0] = last
        for mask in self._masks.values():
            mask.fill([0], last, self._position)
        self.set_parameters(last, last + 1)

    def run(self, token: int, hidden: NDArray[Any]) -> tuple[Logits, NDArray[Any]]:
        """From a token and the hidden state that led to it: the next logits and hidden state, until the next run."""
        self._embedder.fill(self._embedding_and_hidden[:, : -len(hidden)], [token])
        self._embedding_and_hidden[0, -len(hidden) :] = hidden
        self.call()
        logits = np.asarray(self.output(names.LOGITS).reshape(-1), np.float32)
        return logits, self.output(names.PROJECTED).reshape(-1)
