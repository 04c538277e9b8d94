"""`edge inspect` describes a bundle without running it."""

import json
import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

import click

from edge.bundle.container import Bundle
from edge.bundle.metadata import read_metadata
from edge.bundle.summary import summarize
from edge.cli import common
from edge.cli.output import echo

_LOG = logging.getLogger("edge")
_MEMORY = {
    "weights": "weights",
    "encoders": "encoders, from the first picture, clip or spoken sentence",
    "cache": "KV cache at the full context",
    "total": "in all, besides the process and its activations",
    "cache_per_token": "KV cache for each token",
    "on_disk": "tables that stay on disk, but for the rows in use",
}


@click.command("inspect")
@common.model_argument
@click.option("--verify", is_flag=True, help="Read the whole bundle, and test it against its checksums.")
@common.json_flag
@common.verbose_flag
def command(model: str, verify: bool, as_json: bool) -> None:
    """Show what a bundle holds and the memory that it needs, without loading its graphs."""
    bundle = Bundle(common.bundle_path(model))
    if verify:
        bundle.verify()
    metadata = read_metadata(bundle)
    facts = summarize(bundle, metadata)
    if verify and bundle.has_checksums:
        facts["checksums"] = "verified"
    elif verify:
        _LOG.warning("%s has no checksums, so damage to its weights would not show: convert it again", bundle.path)
    if as_json:
        common.print_json(facts)
    else:
        _show(dict(facts), {state.name for state in metadata.states})
    for graph, ops in facts["gpu_rejected_ops"].items():
        _LOG.warning("%s uses %s, which phone GPUs reject: run it on the CPU there", graph, ", ".join(ops))


def _show(facts: dict[str, Any], states: set[str]) -> None:
    memory = facts.pop("memory")
    sections = facts.pop("sections")
    del facts["gpu_rejected_ops"]  # these become warnings
    facts["bytes"] = f"{facts['bytes']:,}"
    facts["chat_template"] = "yes" if facts["chat_template"] else "no"
    facts["modalities"] = ", ".join(facts["modalities"]) or None
    common.print_table([[key.replace("_", " ").capitalize(), _text(value)] for key, value in facts.items()])
    echo()
    echo("Memory, estimated")
    for key, label in _MEMORY.items():
        if memory[key]:
            echo(f"{common.size_text(memory[key]):>10}  {label}")
    echo()
    echo("Sections")
    for section in sections:
        quantization = section.get("quantization", "none")
        weights = "" if quantization == "none" else f", {quantization}"
        echo(f"{common.size_text(section['bytes']):>10}  {section['name']}{weights}")
        for name, sides in section.get("signatures", {}).items():
            inputs = _summary(sides["inputs"], states)
            outputs = _summary(sides["outputs"], states)
            echo(f"{'':14}{name}: {inputs} -> {outputs}")


def _text(value: Any) -> str:
    if value is None:
        return "-"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _summary(tensors: Mapping[str, Any], states: set[str]) -> str:
    """List a signature's tensors with their shapes. Those in `states` are only counted."""
    parts = [f"{name} {list(info['shape'])}" for name, info in tensors.items() if name not in states]
    caches = Counter(info["dtype"] for name, info in tensors.items() if name in states)
    return ", ".join(parts + [f"{count} {dtype} cache tensors" for dtype, count in caches.items()])
