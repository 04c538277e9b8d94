"""Finds what a bundle records of its source."""

import contextlib
import hashlib
import importlib.metadata
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from converters.sources import lora
from converters.sources.checkpoint import Checkpoint
from converters.sources.repository import MODEL_CARD, Repository
from edge.bundle.provenance import Provenance, SourceRecord
from edge.errors import CheckpointError

_LONGEST_LICENSE = 200  # characters
_PIECE = 1 << 20


def describe(checkpoint: Checkpoint, drafter: Checkpoint | None, options: Mapping[str, Any]) -> Provenance:
    """`options` are those of the conversion that name no file."""
    source = _origin(checkpoint.files)
    if source.id and checkpoint.file_name:
        options = {**options, "file": checkpoint.file_name}
    adapter = None
    if files := checkpoint.adapter_files:
        adapter = replace(_origin(files), sha256=file_digest(files.path(lora.WEIGHTS)))
    return Provenance(
        id=source.id,
        revision=source.revision,
        license=source.license or checkpoint.license,
        adapter=adapter,
        drafter=_origin(drafter.files) if drafter else None,
        options=options,
        edge_lm_version=_own_version(),
    )


def file_digest(path: str | os.PathLike[str]) -> str:
    """The SHA-256 of a file that the conversion has read."""
    digest = hashlib.sha256()
    with Path(path).expanduser().open("rb") as file:
        while piece := file.read(_PIECE):
            digest.update(piece)
    return digest.hexdigest()


def _origin(files: Repository) -> SourceRecord:
    return SourceRecord(files.hub_id, files.commit, _license(files))


def _license(files: Repository) -> str | None:
    """From the front matter of the model card. A card that is absent or broken names none, and is no error."""
    card = None
    with contextlib.suppress(CheckpointError):
        card = files.text(MODEL_CARD)
    if not (card and card.lstrip().startswith("---")):
        return None
    from huggingface_hub import ModelCard  # slow to import

    try:
        facts = vars(ModelCard(card, ignore_metadata_errors=True).data)
    except Exception:  # the client lets its YAML parser's own errors through
        return None
    named = facts.get("license")
    if named == "other":
        named = facts.get("license_name") or named
    names = named if isinstance(named, list) else [named]
    return ", ".join(name for name in names if isinstance(name, str))[:_LONGEST_LICENSE] or None


def _own_version() -> str:
    try:
        return importlib.metadata.version("edge-lm")
    except importlib.metadata.PackageNotFoundError:  # it runs from its source, without being installed
        return "unknown"
