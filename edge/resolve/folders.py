"""Tells when the model in a checkpoint's or an adapter's folder has changed, without reading its weights."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from edge.errors import CheckpointError
from edge.storage import gguf_names
from edge.storage.files import fingerprint

_SUFFIXES = (".json", ".jinja", ".safetensors", ".pt")
_SUBFOLDERS = ("additional_chat_templates", "custom_generate")


def is_model_file(name: str) -> bool:
    """Whether a conversion may depend on a file. It does not on a model card or on weights of other formats."""
    is_code = name.startswith(("modeling_", "configuration_", "custom_generate/")) and name.endswith(".py")
    return is_code or name.endswith(_SUFFIXES)


def checkpoint_files(folder: Path) -> dict[str, Any]:
    """Fingerprint each file of the folder's model. Other subfolders, such as a Trainer's checkpoints, do not count."""
    try:
        names = {path.name for path in folder.iterdir()}
        for subfolder in _SUBFOLDERS:
            names.update(f"{subfolder}/{path.name}" for path in (folder / subfolder).glob("*"))
        names.update(_named_weights(folder))
        return {name: _file_fingerprint(folder / name) for name in sorted(names) if is_model_file(name)}
    except OSError as error:
        raise CheckpointError(f"cannot read {error.filename}: {error.strerror}") from error


def gguf_files(path: Path) -> dict[str, Any]:
    """Fingerprint a GGUF file or, if it is one part of a model, all the parts."""
    try:
        return {name: _file_fingerprint(path.with_name(name)) for name in gguf_names.parts_of(path.name)}
    except OSError as error:
        raise CheckpointError(f"cannot read {error.filename}: {error.strerror}") from error


def _file_fingerprint(path: Path) -> list[int] | None:
    """The fingerprint of a file, or of the file that a link leads to. None if there is no such file."""
    return fingerprint(path.stat()) if path.is_file() else None


def _named_weights(folder: Path) -> Iterator[str]:
    """The files that config.json and the index name, which may lie in subfolders."""
    name = _read_json_key(folder / "config.json", "transformers_weights")
    if not isinstance(name, str):
        name = "model.safetensors.index.json"
    yield name
    shards = _read_json_key(folder / name, "weight_map") if name.endswith(".json") else None
    if isinstance(shards, dict):
        yield from map(str, shards.values())


def _read_json_key(path: Path, key: str) -> object:
    """Read one key of a JSON file. A missing or damaged file gives None, and is left for the converter to report."""
    try:
        return json.loads(path.read_bytes()).get(key) if path.is_file() else None
    except (AttributeError, OSError, RecursionError, ValueError):
        return None
