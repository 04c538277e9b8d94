"""What each tensor of a decoder is for, and how long its cache is."""

import math

from edge.backends import Graph
from edge.bundle import names
from edge.bundle.metadata import Metadata
from edge.bundle.signatures import FLOATS, SignatureInfo
from edge.bundle.states import StateSpec
from edge.executor.state_kinds import FixedCache, GrowingCache, RecurrentState, RingBuffer, StateKind

_MASK_TYPES = ("bool", *FLOATS)
_LORA = "_prime_"  # in the name of each of LiteRT-LM's adapter inputs, which do nothing while they are zero


class TensorMap:
    """Finds a decoder's tensors and signatures by their names and shapes, which differ between converters.

    Raises BundleError if the graph does not follow LiteRT-LM's contract.
    """

    has_cache = True
    decode_name = names.DECODE
    gives_last_logits_only = False  # of a call that reads the whole sequence

    def __init__(self, graph: Graph, metadata: Metadata) -> None:
        self._graph = graph
        self._states = metadata.states
        decode = graph.signatures.get(names.DECODE)
        if decode is None or names.LOGITS not in decode.outputs:
            raise graph.refusal("has no decode signature that gives logits")
        self._inputs = inputs = decode.inputs
        self.logits = decode.outputs[names.LOGITS]
        if len(self.logits.shape) != 3 or self.logits.dtype not in FLOATS:
            raise graph.refusal(f"gives logits as {self.logits}")
        self.batch_size = self.logits.shape[0]  # how many sequences `decode` takes

        # A decoder takes either token ids or embeddings.
        tokens = names.find_tensor(names.TOKENS, inputs)
        self.embeddings = [] if tokens else [names.EMBEDDINGS]
        if not tokens and names.PER_LAYER_EMBEDDINGS in inputs:
            self.embeddings.append(names.PER_LAYER_EMBEDDINGS)
        self.positions = names.find_tensor(names.POSITIONS, inputs) or names.POSITIONS
        spellings = {role: names.find_tensor(role, inputs) for role in (names.MASK, names.LOCAL_MASK)}
        self.masks = {role: name for role, name in spellings.items() if name}

        token_inputs = [tokens] if tokens else self.embeddings
        needed = {*token_inputs, self.positions, *self.masks.values(), *(state.name for state in self._states)}
        prefills = {name: info for name, info in graph.signatures.items() if name.startswith(names.PREFILL)}
        self._check(names.DECODE, decode, needed)
        if not metadata.extras.resizable:
            for name, signature in prefills.items():
                self._check_exported_prefill(name, signature, needed)
        self.prefill_widths = {name: self._width(signature) for name, signature in prefills.items()}
        self.verifiers = {
            self._width(signature): name
            for name, signature in graph.signatures.items()
            if name.startswith(names.VERIFY) and names.LOGITS in signature.outputs and needed <= signature.inputs.keys()
        }

        self._check_batch(token_inputs)
        # With a fixed batch, LiteRT-LM's contract is that a prefill takes one sequence.
        single = (each for each in prefills.values() if each.inputs[token_inputs[0]].shape[:1] == (1,))
        self._single_prefill = next(single, None) if self.batch_size > 1 else None
        self.prefills_one = self._single_prefill is not None

        global_caches = [state for state in self._states if state.reach == "global"]
        self.dynamic = any(state.axis in decode.dynamic_axes(state.name) for state in global_caches[:1])
        self.length = self._stored_length(global_caches)
        self.rings = {size for state in self._states if state.reach == "local" for size in self._ring_sizes(state)}
        self.state_kinds = {state.name: self._kind(state) for state in self._states}

    @property
    def can_rewind(self) -> bool:
        return all(kind.can_rewind for kind in self.state_kinds.values())

    def _width(self, signature: SignatureInfo) -> int:
        """How many tokens it takes."""
        return signature.inputs[self.positions].shape[-1]

    def _stored_length(self, global_caches: list[StateSpec]) -> int:
        """How many tokens the graph has room for."""
        lengths = [self._inputs[state.name].shape[state.axis] for state in global_caches if state.axis is not None]
        if not lengths and names.MASK in self.masks:
            lengths = [self._inputs[self.masks[names.MASK]].shape[-1]]
        return min(lengths, default=0) or max(max(self._inputs[state.name].shape) for state in self._states)

    def _kind(self, state: StateSpec) -> StateKind:
        declared, dtype = self._inputs[state.name]
        batch_shape = declared if self.batch_size > 1 else None
        shape = self._shape_for_one(state.name) if batch_shape else declared
        spans_context = state.axis is not None and shape[state.axis] == self.length
        if state.axis and spans_context and shape[0] == 1:
            return GrowingCache(shape, dtype, state.axis, batch_shape=batch_shape)
        if spans_context or state.reach == "global":
            return FixedCache(shape, dtype, batch_shape=batch_shape)
        kind = RingBuffer if state.reach == "local" else RecurrentState
        return kind(shape, dtype, batch_shape=batch_shape)

    def _shape_for_one(self, name: str) -> tuple[int, ...]:
        """The shape of one sequence's part of a batch's state. The sequences must lie one after another in memory."""
        declared = self._inputs[name].shape
        leading = next((axis for axis, size in enumerate(declared) if size > 1), 0)
        shape = (*declared[:leading], declared[leading] // self.batch_size, *declared[leading + 1 :])
        prefill_shape = self._single_prefill.inputs[name].shape if self._single_prefill else shape
        if shape != prefill_shape or self.batch_size * math.prod(shape) != math.prod(declared):
            raise self._graph.refusal(f"takes {name} as {self._inputs[name]}, which is no batch of {self.batch_size}")
        return shape

    def _check_batch(self, token_inputs: list[str]) -> None:
        """Each sequence has its own token. They may share a position and a mask."""
        for name in (*token_inputs, *self.masks.values()):
            allowed = [(self.batch_size,)] if name in token_inputs else [(self.batch_size,), (1,)]
            if self._inputs[name].shape[:1] not in allowed:
                found = self._inputs[name]
                raise self._graph.refusal(f"takes {name} as {found}, but gives logits as {self.logits}")

    def _ring_sizes(self, state: StateSpec) -> tuple[int, ...]:
        """The ring's length or, if its axis is not known, each size that could be it."""
        shape = self._inputs[state.name].shape
        return shape if state.axis is None else (shape[state.axis],)

    def _check_exported_prefill(self, name: str, signature: SignatureInfo, needed: set[str]) -> None:
        self._check(name, signature, needed)
        known = {*needed, names.PARAMETERS, names.EMBEDDINGS, names.PER_LAYER_EMBEDDINGS}
        if unknown := sorted(key for key in signature.inputs.keys() - known if _LORA not in key):
            raise self._graph.refusal(f"has the unsupported input {unknown[0]}")

    def _check(self, name: str, signature: SignatureInfo, needed: set[str]) -> None:
        inputs = signature.inputs
        refusal = self._graph.refusal
        if missing := sorted(needed - inputs.keys()):
            raise refusal(f"lacks the input {missing[0]} in {name}")
        for state in self._states:
            if state.name not in signature.outputs:
                raise refusal(f"lacks the output {state.name} in {name}")
            if state.axis is not None and not 0 <= state.axis < len(inputs[state.name].shape):
                raise refusal(f"has no axis {state.axis} in {state.name}")
        for key in self.masks.values():
            if len(inputs[key].shape) != 4 or inputs[key].dtype not in _MASK_TYPES:
                raise refusal(f"takes {key} as {inputs[key]}")
        if not inputs[self.positions].shape:
            raise refusal(f"takes {self.positions} as {inputs[self.positions]}")
