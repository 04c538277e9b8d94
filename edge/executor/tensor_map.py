"""What each tensor of a decoder is for, and how long its cache is."""

from edge.backends import Graph
from edge.bundle import names
from edge.bundle.metadata import Metadata
from edge.bundle.signatures import FLOATS, SignatureInfo
from edge.executor.kv_cache import CacheLayout

_MASK_TYPES = ("bool", *FLOATS)
_LORA = "_prime_"  # in the name of each of LiteRT-LM's adapter inputs, which do nothing while they are zero


class TensorMap:
    """The names in one graph. Raises BundleError if it does not follow LiteRT-LM's contract."""

    def __init__(self, graph: Graph, metadata: Metadata) -> None:
        self._graph, self._states = graph, metadata.states
        decode = graph.signatures.get(names.DECODE)
        if decode is None or names.LOGITS not in decode.outputs:
            raise graph.refusal("has no decode signature that gives logits")
        self._inputs = inputs = decode.inputs
        self.logits = decode.outputs[names.LOGITS]
        if len(self.logits.shape) != 3 or self.logits.dtype not in FLOATS:
            raise graph.refusal(f"gives logits as {self.logits}")
        self.tokens = names.spelled(names.TOKENS, inputs)
        sources = [self.tokens] if self.tokens else [names.EMBEDDINGS]
        if not self.tokens and names.PER_LAYER_EMBEDDINGS in inputs:
            sources.append(names.PER_LAYER_EMBEDDINGS)
        self.embeddings = [] if self.tokens else sources
        self.positions = names.spelled(names.POSITIONS, inputs) or names.POSITIONS
        spellings = {role: names.spelled(role, inputs) for role in (names.MASK, names.LOCAL_MASK)}
        self.masks = {role: name for role, name in spellings.items() if name}
        prefills = {name: info for name, info in graph.signatures.items() if name.startswith(names.PREFILL)}

        if not self._states:
            raise graph.refusal("has no KV cache under a name that LiteRT-LM knows")
        needed = {*sources, self.positions, *self.masks.values(), *(state.name for state in self._states)}
        self._check(names.DECODE, decode, needed)
        if not metadata.extras.resizable:
            for name, signature in prefills.items():
                self._check(name, signature, needed)
                known = {*needed, names.PARAMETERS, names.EMBEDDINGS, names.PER_LAYER_EMBEDDINGS}
                if odd := sorted(key for key in signature.inputs.keys() - known if _LORA not in key):
                    raise graph.refusal(f"has the unsupported input {odd[0]}")
        self.verifiers = {
            info.inputs[self.positions].shape[-1]: name
            for name, info in graph.signatures.items()
            if name.startswith(names.VERIFY) and names.LOGITS in info.outputs and needed <= info.inputs.keys()
        }
        self.widths = {name: info.inputs[self.positions].shape[-1] for name, info in prefills.items()}

        spans = [(state.name, state.axis) for state in self._states if state.reach == "global"]
        self.dynamic = any(axis in decode.dynamic_axes(name) for name, axis in spans[:1])
        lengths = [inputs[name].shape[axis] for name, axis in spans if axis is not None]
        if names.MASK in self.masks:
            lengths = lengths or [inputs[self.masks[names.MASK]].shape[-1]]
        self.length = min(lengths, default=0) or max(max(inputs[state.name].shape) for state in self._states)
        self.rings = {size for state in self._states if state.reach == "local" for size in self._lengths(state.name)}
        self.rewinds = all(
            state.reach == "global" or (state.axis is not None and self._spans_context(state.name, state.axis))
            for state in self._states
        )

    def layouts(self) -> dict[str, CacheLayout]:
        """A tensor that cannot be cut by position, such as a ring, gets no axis."""
        layouts = {}
        for state in self._states:
            (shape, dtype), axis = self._inputs[state.name], state.axis
            cut = axis and shape[0] == 1 and self._spans_context(state.name, axis)
            layouts[state.name] = (
                CacheLayout(shape, dtype, axis) if cut else CacheLayout(shape, dtype, None, state.reach != "global")
            )
        return layouts

    def _spans_context(self, name: str, axis: int) -> bool:
        return self._inputs[name].shape[axis] == self.length

    def _lengths(self, name: str) -> tuple[int, ...]:
        axis, shape = next(state.axis for state in self._states if state.name == name), self._inputs[name].shape
        return shape if axis is None else (shape[axis],)

    def _check(self, name: str, signature: SignatureInfo, needed: set[str]) -> None:
        inputs, refusal = signature.inputs, self._graph.refusal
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
