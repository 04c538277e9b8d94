"""What can be said of a bundle without loading its graphs: `edge.inspect`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from edge.bundle import footprint, gpu, names
from edge.bundle.container import Bundle, Kind, Section
from edge.bundle.contents import Contents, quantization, read_contents
from edge.bundle.footprint import Footprint
from edge.bundle.litert_lm import LiteRtLmSupport, litert_lm_support
from edge.bundle.metadata import modalities, read_metadata
from edge.bundle.provenance import Provenance
from edge.bundle.signatures import TensorInfo, read_signatures
from edge.resolve import resolve_model


@dataclass(frozen=True)
class SignatureTensors:
    inputs: Mapping[str, TensorInfo]
    outputs: Mapping[str, TensorInfo]


@dataclass(frozen=True)
class SectionInfo:
    """One part of a bundle. Only a graph has a `quantization` and `signatures`."""

    name: str
    offset: int
    bytes: int
    quantization: str | None = None
    signatures: Mapping[str, SignatureTensors] | None = None


@dataclass(frozen=True)
class BundleInfo:
    """What a bundle holds and needs. Its fields are the keys of `edge inspect --json`."""

    path: Path
    bytes: int
    checksums: Literal["none", "present", "verified"]
    family: str | None
    modalities: list[str]
    quantization: str
    context: int | None
    start_token: int | str | None
    stop_tokens: list[int | str]
    sampling: Mapping[str, Any]
    chat_template: str | None
    system: str | None
    source: Provenance
    memory: Footprint
    litert_lm: LiteRtLmSupport
    gpu_rejected_ops: Mapping[str, list[str]]
    sections: list[SectionInfo]


def inspect(model: str | os.PathLike[str], *, verify: bool = False) -> BundleInfo:
    """Describe a bundle, or that of a checkpoint folder or a Hub id.

    With `verify`, the whole file is read, and BundleError says if it does not match its checksums.
    """
    bundle = Bundle(resolve_model(model))
    if verify:
        bundle.verify()
    metadata = read_metadata(bundle)
    graphs = read_contents(bundle)
    checked: Literal["present", "verified"] = "verified" if verify else "present"
    return BundleInfo(
        path=bundle.path,
        bytes=bundle.size,
        checksums=checked if bundle.has_checksums else "none",
        family=metadata.extras.family,
        modalities=modalities(bundle, metadata),
        quantization=metadata.extras.quantization or quantization(graphs, [names.DECODER]),
        context=metadata.context,
        start_token=metadata.start_token,
        stop_tokens=list(metadata.stop_tokens),
        sampling=metadata.extras.sampling,
        chat_template=metadata.extras.source_template or metadata.template,
        system=metadata.extras.system,
        source=metadata.extras.source,
        memory=footprint.estimate(bundle, metadata, graphs),
        litert_lm=litert_lm_support(bundle, metadata),
        gpu_rejected_ops=gpu.rejected_ops(bundle, graphs),
        sections=[_describe_section(bundle, section, graphs) for section in bundle.sections],
    )


def _describe_section(bundle: Bundle, section: Section, graphs: Mapping[str, Contents]) -> SectionInfo:
    size = section.end - section.begin
    if section.kind != Kind.GRAPH:
        return SectionInfo(section.label, section.begin, size)
    signatures = read_signatures(bundle, section)
    tensors = {name: SignatureTensors(each.inputs, each.outputs) for name, each in signatures.items()}
    return SectionInfo(section.label, section.begin, size, quantization(graphs, [section.name]), tensors)
