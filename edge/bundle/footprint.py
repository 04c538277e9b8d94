"""An estimate of the memory that a bundle takes on the CPU."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from edge.bundle import names
from edge.bundle.container import Bundle, Kind
from edge.bundle.contents import Contents
from edge.bundle.metadata import Metadata
from edge.bundle.signatures import TensorInfo, read_signatures

_MEDIA = (names.VISION_ENCODER, names.VISION_ADAPTER, names.AUDIO_ENCODER, names.AUDIO_ADAPTER)
_SOUND = (names.FLOW, names.VOCODER)
_ITEM_BYTES = {"int8": 1, "uint8": 1, "int16": 2, "float16": 2, "bfloat16": 2}


@dataclass(frozen=True)
class Footprint:
    """Sizes in bytes. They leave out the process itself, the tokenizer and the graphs' activations."""

    weights: int  # resident from the first token
    encoders: int  # resident from the first picture, clip or spoken sentence
    on_disk: int  # tables of which only the rows in use are read
    cache_per_token: int
    cache: int  # at the full context
    total: int  # with everything in use


def estimate(bundle: Bundle, metadata: Metadata, graphs: Mapping[str, Contents]) -> Footprint:
    """Estimate the footprint. XNNPACK keeps a packed copy of each multiplied weight; a lookup reads the bundle."""
    packed = {name: sum(matrix.bytes for matrix in graph.multiplied.values()) for name, graph in graphs.items()}
    encoders = sum(packed.get(name, 0) for name in (*_MEDIA, *_SOUND))
    weights = sum(packed.values()) - encoders
    on_disk = sum(
        matrix.bytes
        for graph in graphs.values()
        for buffer, matrix in graph.looked_up.items()
        if buffer not in graph.multiplied
    )
    per_token, cache = _cache_bytes(bundle, metadata)
    return Footprint(weights, encoders, on_disk, per_token, cache, weights + encoders + cache)


def _cache_bytes(bundle: Bundle, metadata: Metadata) -> tuple[int, int]:
    """The size of the decoder's state: for each token, and at the full context."""
    section = bundle.find(Kind.GRAPH, names.DECODER)
    decode = read_signatures(bundle, section).get(names.DECODE) if section else None
    inputs = decode.inputs if decode else {}
    per_token = 0
    full = sum(_bytes(info) for name, info in inputs.items() if name.startswith(names.CROSS))
    for state in metadata.states:
        if (info := inputs.get(state.name)) is None:
            continue
        if state.axis is None or state.reach != "global":
            full += _bytes(info)
        elif 0 <= state.axis < len(info.shape):
            length = max(1, info.shape[state.axis])
            token_bytes = _bytes(info) // length
            context = metadata.context or length
            tokens = context if length == 1 else min(length, context)  # a dynamic axis is stored as 1
            per_token += token_bytes
            full += token_bytes * tokens
    return per_token, full


def _bytes(info: TensorInfo) -> int:
    return math.prod(info.shape) * _ITEM_BYTES.get(info.dtype, 4)
