"""`edge inspect` describes a bundle without running it."""

import dataclasses
import json
import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

import click

from edge.bundle.container import Bundle
from edge.bundle.metadata import read_metadata
from edge.bundle.provenance import Provenance, SourceRecord
from edge.bundle.signatures import TensorInfo
from edge.cli import common
from edge.cli.output import echo
from edge.evaluation.inspection import BundleInfo, SectionInfo, inspect

_LOG = logging.getLogger("edge")
_FACTS = ("path", "bytes", "checksums", "family", "modalities", "quantization", "context")
_CHAT_FACTS = ("start_token", "stop_tokens", "sampling", "chat_template", "system")
_MEMORY = {
    "weights": "weights",
    "encoders": "encoders, from the first picture, clip or spoken sentence",
    "cache": "KV cache at the full context",
    "cache_per_token": "KV cache for each token",
    "on_disk": "tables that stay on disk, but for the rows in use",
}


@click.command("inspect")
@common.model_argument
@click.option("--verify", is_flag=True, help="Read the whole bundle, and test it against its checksums.")
@common.json_flag
@common.verbose_flag
def command(model: str, verify: bool, as_json: bool) -> None:
    """Describe a bundle without running it.

    This shows what it holds, the memory that it needs, and how LiteRT-LM runs it.
    """
    info = inspect(common.bundle_path(model), verify=verify)
    if verify and info.checksums == "none":
        _LOG.warning("%s has no checksums, so damage to its weights would not show: convert it again", info.path)
    if as_json:
        sections = list(map(_section_json, info.sections))
        common.print_json(dataclasses.asdict(info) | {"path": str(info.path), "sections": sections})
    else:
        _show(info)
    for graph, ops in info.gpu_rejected_ops.items():
        _LOG.warning("%s uses %s, which phone GPUs reject: run it on the CPU there", graph, ", ".join(ops))


def _section_json(section: SectionInfo) -> dict[str, Any]:
    facts = {key: value for key, value in dataclasses.asdict(section).items() if value is not None}
    for sides in facts.get("signatures", {}).values():
        for side, tensors in sides.items():
            sides[side] = {name: tensor._asdict() for name, tensor in tensors.items()}
    return facts


def _show(info: BundleInfo) -> None:
    facts = {key: getattr(info, key) for key in (*_FACTS, *_CHAT_FACTS)}
    facts["path"] = str(info.path)
    facts["bytes"] = f"{info.bytes:,}"
    facts["chat_template"] = "yes" if info.chat_template else "no"
    facts["modalities"] = ", ".join(info.modalities) or None
    common.print_table([[key.replace("_", " ").capitalize(), _text(value)] for key, value in facts.items()])
    if info.source.edge_lm_version:
        echo()
        _show_source(info.source)
    echo()
    common.print_litert_lm_support(info.litert_lm)
    echo()
    echo("Memory, estimated")
    for runtime, peak in (("edge-lm", info.memory.peak.edge_lm), ("LiteRT-LM", info.memory.peak.litert_lm)):
        if peak:
            echo(f"{common.size_text(peak):>10}  peak in {runtime}, at the full context")
    for key, label in _MEMORY.items():
        if size := getattr(info.memory, key):
            echo(f"{common.size_text(size):>10}  {label}")
    echo()
    echo("Sections")
    states = {state.name for state in read_metadata(Bundle(info.path)).states}
    for section in info.sections:
        weights = "" if section.quantization in (None, "none") else f", {section.quantization}"
        echo(f"{common.size_text(section.bytes):>10}  {section.name}{weights}")
        for name, tensors in (section.signatures or {}).items():
            echo(f"{'':14}{name}: {_summary(tensors.inputs, states)} -> {_summary(tensors.outputs, states)}")


def _show_source(source: Provenance) -> None:
    rows = [["Source", _origin_text(SourceRecord(source.id, source.revision, source.license))]]
    for title, origin in (("Adapter", source.adapter), ("Drafter", source.drafter)):
        if origin:
            rows.append([title, _origin_text(origin)])
    options = {name: value for name, value in source.options.items() if value}
    rows.append(["Options", ", ".join(f"{name}={_text(value)}" for name, value in options.items())])
    rows.append(["Converted by", f"edge-lm {source.edge_lm_version}"])
    common.print_table(rows)


def _origin_text(origin: SourceRecord) -> str:
    parts = [f"{origin.id} at {origin.revision}" if origin.id else "a local folder"]
    if origin.sha256:
        parts.append(f"SHA-256 {origin.sha256}")
    parts.append(f"licence {origin.license}" if origin.license else "no licence named")
    return ", ".join(parts)


def _text(value: Any) -> str:
    if value is None:
        return "-"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _summary(tensors: Mapping[str, TensorInfo], states: set[str]) -> str:
    """List a signature's tensors with their shapes. Those in `states` are only counted."""
    parts = [f"{name} {list(info.shape)}" for name, info in tensors.items() if name not in states]
    caches = Counter(info.dtype for name, info in tensors.items() if name in states)
    return ", ".join(parts + [f"{count} {dtype} cache tensors" for dtype, count in caches.items()])
