"""What each tensor is for in a decoder that has no KV cache, and reads the whole sequence at each call."""

from collections.abc import Collection, Container

from edge.backends import Graph
from edge.bundle import names
from edge.bundle.metadata import Metadata
from edge.bundle.signatures import FLOATS
from edge.executor.state_kinds import GrowingCache
from edge.executor.tensor_map import TensorMap

_INTEGERS = ("int32", "int64")
_NO_CACHE = "has no KV cache under a name that LiteRT-LM knows"


class UncachedMap(TensorMap):
    """The graph's token inputs take the place of a cache, so they are forked, saved and rewound as one is.

    Such a graph is most often traced straight from transformers, so that library's names count beside LiteRT-LM's.
    """

    has_cache = False

    def __init__(self, graph: Graph, metadata: Metadata) -> None:
        self._graph = graph
        if len(graph.signatures) > 1:  # then one fills a state that no input shows
            raise graph.refusal(_NO_CACHE)
        self.decode_name, signature = graph.first_signature()
        self._inputs = inputs = signature.inputs

        ids = names.find_tensor(names.TOKENS, inputs) or _spelled(inputs, "input_ids") or _only(inputs)
        is_embedded = ids in (None, names.EMBEDDINGS)
        embeddings = [name for name in (names.EMBEDDINGS, names.PER_LAYER_EMBEDDINGS) if name in inputs]
        self.embeddings = embeddings if is_embedded else []
        token_inputs = [ids] if ids and not is_embedded else embeddings
        self.positions = names.find_tensor(names.POSITIONS, inputs) or "position_ids"
        self.padding_mask = _spelled(inputs, "attention_mask")
        spellings = {role: names.find_tensor(role, inputs) for role in (names.MASK, names.LOCAL_MASK)}
        self.masks = {role: name for role, name in spellings.items() if name}
        known = {*token_inputs, self.positions, self.padding_mask, *self.masks.values()}
        if unknown := sorted(inputs.keys() - known):
            raise graph.refusal(f"{_NO_CACHE}, and has the unsupported input {unknown[0]}")
        if not token_inputs:
            raise graph.refusal("takes no tokens")
        if metadata.unmasked or metadata.bidirectional_masks:
            raise graph.refusal(f"{_NO_CACHE}, and without one its masks must be causal")

        first = token_inputs[0]
        self._require(first, rank=3 if is_embedded else 2, types=FLOATS if is_embedded else _INTEGERS)
        self.dynamic = 1 in signature.dynamic_axes(first)
        self.length = inputs[first].shape[1]
        if self.length < 2 and not self.dynamic:
            raise graph.refusal(_NO_CACHE)
        self._check_other_inputs()

        logits_name = _spelled(signature.outputs, names.LOGITS) or _only(signature.outputs)
        if logits_name is None:
            raise graph.refusal(f"has no output called {names.LOGITS}")
        self.logits_name = logits_name
        self.logits = signature.outputs[logits_name]
        self._check_logits(grows=1 in signature.dynamic_axes(logits_name, "Outputs"))

        self.state_kinds = {name: GrowingCache(*inputs[name], axis=1) for name in token_inputs}
        self.batch_size = 1
        self.prefills_one = False
        self.prefill_widths = {}
        self.verifiers = {}
        self.rings = set()

    def _require(self, name: str, rank: int, types: Container[str]) -> None:
        shape, dtype = self._inputs[name]
        if len(shape) != rank or shape[0] != 1 or dtype not in types:
            raise self._graph.refusal(f"takes {name} as {self._inputs[name]}")

    def _check_other_inputs(self) -> None:
        """Each has an entry for every token."""
        length = self.length
        allowed: dict[str | None, list[tuple[int, ...]]]
        allowed = {self.positions: [(length,), (1, length)], self.padding_mask: [(1, length)]}
        allowed |= {name: [(1, 1, length, length)] for name in self.masks.values()}
        for name, info in self._inputs.items():
            if name in allowed and info.shape not in allowed[name]:
                raise self._graph.refusal(f"{_NO_CACHE}, and takes {name} as {info} for {length:,} tokens")
        for name in self.masks.values():
            self._require(name, rank=4, types=("bool", *FLOATS))

    def _check_logits(self, *, grows: bool) -> None:
        """Padding follows the tokens, so a graph of a fixed length must give the logits at every position."""
        shape, dtype = self.logits
        if len(shape) != 3 or shape[0] != 1 or dtype not in FLOATS:
            raise self._graph.refusal(f"gives logits as {self.logits}")
        self.gives_last_logits_only = self.dynamic and not grows and shape[1] == 1
        if not (self.gives_last_logits_only or (grows if self.dynamic else shape[1] == self.length)):
            cure = "export it with logits at every position"
            raise self._graph.refusal(f"gives logits as {self.logits} for {self.length:,} tokens: {cure}")


def _spelled(tensors: Container[str], name: str) -> str | None:
    return name if name in tensors else None


def _only(tensors: Collection[str]) -> str | None:
    """The name of the one tensor, whatever a tracer has called it."""
    return next(iter(tensors)) if len(tensors) == 1 else None
