"""Finds the bundle that stands for a MODEL. That of a checkpoint or an adapter is in float, to be the reference."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from edge import resolve
from edge.bundle import adapter_inputs
from edge.bundle.container import Bundle
from edge.bundle.litert_lm import SUFFIX
from edge.bundle.metadata import read_metadata, why_no_text
from edge.errors import CheckpointError, UsageError
from edge.storage.files import user_path

_ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Candidate:
    """`scratch` is the temporary folder of a bundle that was converted for this evaluation."""

    bundle: Path
    scratch: str | None = None

    def takes_adapters(self) -> bool:
        return bool(adapter_inputs.module_shapes(Bundle(self.bundle)))


@contextlib.contextmanager
def open_candidate(model: str, runtime: str, context: int | None, progress: resolve.Progress) -> Iterator[Candidate]:
    """A float bundle takes four bytes for each weight, so it is not left in the cache."""
    if resolve.is_bundle(model):
        yield Candidate(_writing_text(model, resolve.resolve_model(model)))
        return
    source, adapter = _source_and_adapter(model)
    with tempfile.TemporaryDirectory(prefix="edge-eval-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, f"float{SUFFIX}")
        edge_only = runtime == "edge"
        resolve.convert(
            source, path, quantize="none", lora=adapter, context=context, edge_only=edge_only, progress=progress
        )
        yield Candidate(_writing_text(model, path), folder)


def _source_and_adapter(model: str) -> tuple[str, str | None]:
    folder = user_path("model", model)
    if (folder / "config.json").exists() or not (folder / _ADAPTER_CONFIG).exists():
        return model, None
    base = resolve.open_adapter(folder).files.json(_ADAPTER_CONFIG).get("base_model_name_or_path")
    if not isinstance(base, str) or not base:
        cure = f"evaluate the bundle from `edge convert BASE --lora {model} --quantize none`"
        raise CheckpointError(f"the adapter {model} does not name its base model: {cure}")
    return base, model


def _writing_text(model: str, path: Path) -> Path:
    if reason := why_no_text(read_metadata(Bundle(path)).tasks):
        raise UsageError(f"{model} {reason}")
    return path
