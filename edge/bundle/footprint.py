"""An estimate of the memory that a bundle takes on the CPU."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from edge.bundle import names
from edge.bundle.activations import Growth, Workload, branch_result_bytes, read_workload
from edge.bundle.container import FLATBUFFER_ERRORS, Bundle, Kind
from edge.bundle.contents import Contents
from edge.bundle.litert_lm import litert_lm_support
from edge.bundle.metadata import Metadata
from edge.bundle.signatures import SignatureInfo, TensorInfo, read_signatures
from edge.bundle.states import most_checkpoints

_MEDIA = (names.VISION_ENCODER, names.VISION_ADAPTER, names.AUDIO_ENCODER, names.AUDIO_ADAPTER)
_SOUND = (names.FLOW, names.VOCODER)
_ITEM_BYTES = {"int8": 1, "uint8": 1, "int16": 2, "float16": 2, "bfloat16": 2}
_CHUNK = 128  # the tokens that edge-lm prefills at once
_WIDEST_CHUNK = 288  # the most that it does, where a prompt does not divide evenly


class _Overheads(NamedTuple):
    """What a runtime takes beside weights and cache. The figures are fitted to those of benchmarks/memory.py."""

    process: float  # bytes, for Python and the libraries
    per_token: float  # of the vocabulary, for the tokenizer
    per_op: float
    decoder_activations: float  # a factor, as each signature and each branch keeps buffers of its own
    other_activations: float
    idle_experts: float  # the share of the experts' results that became resident, on text that uses few of them


_EDGE_LM = _Overheads(
    process=115e6, per_token=650, per_op=3500, decoder_activations=2, other_activations=1.3, idle_experts=0.75
)
_LITERT_LM = _Overheads(
    process=110e6, per_token=600, per_op=4000, decoder_activations=4, other_activations=2.2, idle_experts=0.4
)
PROCESS_BYTES = round(_EDGE_LM.process)  # the part of edge-lm's peak that the models of one process share


@dataclass(frozen=True)
class Peak:
    """The most resident bytes of a Python process with one chat at the full context, and every encoder in use."""

    edge_lm: int
    litert_lm: int | None  # None if it does not run the bundle


@dataclass(frozen=True)
class Footprint:
    """Sizes in bytes. Only `peak` has the process itself, the tokenizer and the graphs' activations."""

    weights: int  # resident from the first token
    encoders: int  # resident from the first picture, clip or spoken sentence
    on_disk: int  # tables of which only the rows in use are read
    cache_per_token: int
    cache: int  # at the full context
    total: int  # with everything in use
    peak: Peak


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
    section = bundle.find(Kind.GRAPH, names.DECODER)
    signatures = read_signatures(bundle, section) if section else {}
    per_token, cache = _cache_bytes(signatures.get(names.DECODE), metadata)

    growth = _growth(metadata, signatures)
    in_edge_lm = weights + encoders + cache + _edge_lm_extra(bundle, metadata, signatures, growth)
    in_litert_lm = None
    if litert_lm_support(bundle, metadata).runs:
        # On its first launch, LiteRT-LM holds a matrix twice as it packs it.
        largest = max((matrix.bytes for graph in graphs.values() for matrix in graph.multiplied.values()), default=0)
        in_litert_lm = weights + encoders + largest + _litert_lm_extra(bundle, metadata, signatures, growth, cache)
    peak = Peak(in_edge_lm, in_litert_lm)
    return Footprint(weights, encoders, on_disk, per_token, cache, weights + encoders + cache, peak)


def _edge_lm_extra(bundle: Bundle, metadata: Metadata, signatures: Mapping[str, SignatureInfo], growth: Growth) -> int:
    """What edge-lm takes beside weights and cache."""
    workloads = _workloads(bundle, growth, for_litert_lm=False)
    extra = _overhead(_EDGE_LM, workloads, signatures) + _checkpoint_bytes(signatures.get(names.DECODE), metadata)
    return extra + _idle_expert_bytes(bundle, metadata, for_litert_lm=False)


def _idle_expert_bytes(bundle: Bundle, metadata: Metadata, *, for_litert_lm: bool) -> int:
    """What the experts of a mixture take for their results until a token first chooses them."""
    section = bundle.find(Kind.GRAPH, names.DECODER)
    if not (section and metadata.extras.active_expert_share):
        return 0
    try:
        if for_litert_lm:
            return round(_LITERT_LM.idle_experts * branch_result_bytes(bundle.stored(section), more_rows=0))
        return round(_EDGE_LM.idle_experts * branch_result_bytes(bundle.view(section), _WIDEST_CHUNK - _CHUNK))
    except FLATBUFFER_ERRORS as error:
        raise bundle.damaged(f"{section.label} section") from error


def _checkpoint_bytes(decode: SignatureInfo | None, metadata: Metadata) -> int:
    """The size of a full chat's copies of the tensors that cannot be rewound."""
    inputs = decode.inputs if decode else {}
    kept = (state.name for state in metadata.states if state.reach != "global" and state.name in inputs)
    size = sum(_bytes(inputs[name]) for name in kept)
    return size * most_checkpoints(size)


def _litert_lm_extra(
    bundle: Bundle, metadata: Metadata, signatures: Mapping[str, SignatureInfo], growth: Growth, cache: int
) -> int:
    """What LiteRT-LM takes beside weights, with its cache. `cache` is the size of edge-lm's, which has no rings."""
    workloads = _workloads(bundle, growth._replace(scores=1), for_litert_lm=True)
    extra = _overhead(_LITERT_LM, workloads, signatures) + _idle_expert_bytes(bundle, metadata, for_litert_lm=True)
    if growth.scores > 1:  # it reads a whole prompt in one call, with a square mask and one head's scores
        extra += 2 * 4 * (metadata.context or 0) ** 2
    return extra + (workloads[names.DECODER].inputs if metadata.has_rings else cache)


def _growth(metadata: Metadata, signatures: Mapping[str, SignatureInfo]) -> Growth:
    prefill = next((each for name, each in signatures.items() if name.startswith(names.PREFILL)), None)
    mask = prefill.inputs.get(names.MASK) if prefill else None
    if not (prefill and mask and metadata.context and len(mask.shape) >= 2 and min(mask.shape) > 0):
        return Growth()
    width, length = mask.shape[-2:]
    if prefill.dynamic_axes(names.MASK):
        return Growth(scores=_CHUNK / width * metadata.context / length)
    return Growth(length, min(length, metadata.context))


def _workloads(bundle: Bundle, growth: Growth, *, for_litert_lm: bool) -> dict[str, Workload]:
    """Each graph's workload. A section may show each runtime another model."""
    workloads = {}
    for section in bundle.sections:
        if section.kind != Kind.GRAPH:
            continue
        data = bundle.stored(section) if for_litert_lm else bundle.view(section)
        try:
            workloads[section.name] = read_workload(data, growth if section.name == names.DECODER else Growth())
        except FLATBUFFER_ERRORS as error:
            raise bundle.damaged(f"{section.label} section") from error
    return workloads


def _overhead(costs: _Overheads, workloads: Mapping[str, Workload], signatures: Mapping[str, SignatureInfo]) -> int:
    decode = signatures.get(names.DECODE)
    logits = decode.outputs.get(names.LOGITS) if decode else None
    vocabulary_size = logits.shape[-1] if logits and logits.shape else 0
    total = costs.process + costs.per_token * vocabulary_size
    for name, workload in workloads.items():
        factor = costs.decoder_activations if name == names.DECODER else costs.other_activations
        total += costs.per_op * workload.ops + factor * workload.activations
    return round(total)


def _cache_bytes(decode: SignatureInfo | None, metadata: Metadata) -> tuple[int, int]:
    """The size of the decoder's state: for each token, and at the full context."""
    if decode is None:
        return 0, 0
    inputs = decode.inputs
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
            is_dynamic = length == 1 or state.axis in decode.dynamic_axes(state.name)
            tokens = context if is_dynamic else min(length, context)
            per_token += token_bytes
            full += token_bytes * tokens
    return per_token, full


def _bytes(info: TensorInfo) -> int:
    return math.prod(info.shape) * _ITEM_BYTES.get(info.dtype, 4)
