"""The tensors that a decoder carries from call to call: as the executor metadata lists them, or else by their names."""

from dataclasses import dataclass
from typing import Any, Literal

from litert_lm_builder.runtime.proto.executor_metadata_pb2 import StateBuffer

from edge.bundle import names
from edge.bundle.container import Bundle, Kind
from edge.bundle.signatures import read_signatures

Reach = Literal["global", "local", "recurrent"]

_REACHES: dict[int, Reach] = {
    StateBuffer.TYPE_GLOBAL_KEY_CACHE: "global",
    StateBuffer.TYPE_GLOBAL_VALUE_CACHE: "global",
    StateBuffer.TYPE_LOCAL_KEY_CACHE: "local",
    StateBuffer.TYPE_LOCAL_VALUE_CACHE: "local",
}
_KEY_TYPES = (StateBuffer.TYPE_GLOBAL_KEY_CACHE, StateBuffer.TYPE_LOCAL_KEY_CACHE)
_KEYS, _VALUES, _OTHERS = ("kv_cache_k_", "k_cache_"), ("kv_cache_v_", "v_cache_"), "kv_cache_"


@dataclass(frozen=True)
class StateSpec:
    """`axis` runs over positions, if one is known to. A local cache may be a ring that is shorter than the context."""

    name: str
    axis: int | None
    holds_keys: bool
    reach: Reach = "global"


def listed_states(buffers: Any) -> list[StateSpec]:
    return [
        StateSpec(
            buffer.decode_input_name or buffer.prefill_input_name,
            buffer.sequence_axis if buffer.type in _REACHES else None,
            buffer.type in _KEY_TYPES,
            _REACHES.get(buffer.type, "recurrent"),
        )
        for buffer in buffers
    ]


def named_states(bundle: Bundle, context: int | None) -> list[StateSpec]:
    """The positions lie along the axis that is dynamic, or else as long as the mask."""
    section = bundle.find(Kind.GRAPH, names.DECODER)
    decode = read_signatures(bundle, section).get(names.DECODE) if section else None
    if decode is None:
        return []
    caches = {name: info.shape for name, info in decode.inputs.items() if name.startswith(_KEYS + _VALUES)}
    sizes = {size for shape in caches.values() for size in shape}
    if mask := names.spelled(names.MASK, decode.inputs):
        length = max(decode.inputs[mask].shape[-1:], default=0)
    else:
        length = context if context and context in sizes else max(sizes, default=0)
    states = []
    for name, shape in caches.items():
        axes = decode.dynamic_axes(name) or [axis for axis, size in enumerate(shape) if size == length]
        axis = axes[0] if len(axes) == 1 else None
        states.append(StateSpec(name, axis, name.startswith(_KEYS), "global" if axes else "local"))
    others = (name for name in decode.inputs if name.startswith(_OTHERS) and name not in caches)
    return states + [StateSpec(name, None, holds_keys=False, reach="recurrent") for name in others]
