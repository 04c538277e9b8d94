"""What can be said of a bundle without loading its graphs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from edge.bundle import footprint, gpu, names
from edge.bundle.container import Bundle, Kind, Section
from edge.bundle.contents import Contents, quantization, read_contents
from edge.bundle.metadata import Metadata
from edge.bundle.signatures import TensorInfo, read_signatures


def summarize(bundle: Bundle, metadata: Metadata) -> dict[str, Any]:
    """The object that `edge inspect --json` prints."""
    graphs = read_contents(bundle)
    return {
        "path": str(bundle.path),
        "bytes": bundle.size,
        "checksums": "present" if bundle.has_checksums else "none",
        "family": metadata.extras.family,
        "modalities": modalities(bundle, metadata),
        "quantization": metadata.extras.quantization or quantization(graphs, [names.DECODER]),
        "context": metadata.context,
        "start_token": metadata.start_token,
        "stop_tokens": metadata.stop_tokens,
        "sampling": metadata.extras.sampling,
        "chat_template": metadata.extras.source_template or metadata.template,
        "memory": dataclasses.asdict(footprint.estimate(bundle, metadata, graphs)),
        "gpu_rejected_ops": gpu.rejected_ops(bundle, graphs),
        "sections": [_describe_section(bundle, section, graphs) for section in bundle.sections],
    }


def modalities(bundle: Bundle, metadata: Metadata) -> list[str]:
    """What the model takes as input."""
    if metadata.extras.transcription:
        return ["audio"]
    graphs = {"text": names.DECODER, "image": names.VISION_ENCODER, "audio": names.AUDIO_ENCODER}
    return [modality for modality, name in graphs.items() if bundle.find(Kind.GRAPH, name)]


def _describe_section(bundle: Bundle, section: Section, graphs: Mapping[str, Contents]) -> dict[str, Any]:
    facts: dict[str, Any] = {"name": section.label, "offset": section.begin, "bytes": section.end - section.begin}
    if section.kind == Kind.GRAPH:
        facts["quantization"] = quantization(graphs, [section.name])
        facts["signatures"] = {
            name: {"inputs": _describe_tensors(signature.inputs), "outputs": _describe_tensors(signature.outputs)}
            for name, signature in read_signatures(bundle, section).items()
        }
    return facts


def _describe_tensors(tensors: Mapping[str, TensorInfo]) -> dict[str, Any]:
    return {name: info._asdict() for name, info in tensors.items()}
