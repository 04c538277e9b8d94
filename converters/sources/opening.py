"""Opens a source as a checkpoint, whichever format it has."""

import importlib.util
import os
from pathlib import Path

from converters.sources.checkpoint import Checkpoint
from edge.errors import CheckpointError
from edge.storage import gguf_names


def open_checkpoint(
    source: str | os.PathLike[str], adapter: str | os.PathLike[str] | None = None, revision: str | None = None
) -> Checkpoint:
    if not (gguf_names.on_hub(source) or gguf_names.is_gguf(Path(source).expanduser())):
        return Checkpoint(source, adapter, revision)
    if importlib.util.find_spec("gguf") is None:
        raise CheckpointError(f"reading {source} needs the gguf package: run `pip install 'edge-lm[gguf]'`")
    from converters.sources.gguf.checkpoint import GgufCheckpoint

    return GgufCheckpoint(source, adapter, revision)
