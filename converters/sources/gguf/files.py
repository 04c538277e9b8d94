"""Finds a GGUF model's files, on disk or on the Hub, and joins the parts of a split one."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from converters.sources import advice
from converters.sources.gguf.header import Header, read_header
from converters.sources.gguf.tensors import GgufTensor
from converters.sources.repository import MODEL_CARD, Repository
from edge.errors import CheckpointError, UsageError
from edge.storage import gguf_names
from edge.storage.hub import refuse_address

_DEEPEST_FILE = 2  # folders; large models have one for each type


@dataclass(frozen=True)
class GgufModel:
    """The contents of all a model's parts. `repository` holds them, and `file_name` is the first one's name there."""

    repository: Repository
    file_name: str
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]


def read_model(source: str | os.PathLike[str], revision: str | None) -> GgufModel:
    """`source` is a file, any part of a split one, or OWNER/NAME:TAG."""
    repository, chosen = _locate(source, revision)
    names = gguf_names.parts_of(chosen)
    repository.fetch(names)
    for name in names:
        if not repository.has(name):
            raise CheckpointError(f"{source} lacks its part {name}: download all {len(names)} into one folder")
    headers = [read_header(repository.folder / name) for name in names]
    _require_whole(headers, os.fspath(source))
    tensors = {tensor.name: tensor for header in headers for tensor in header.tensors}
    return GgufModel(repository, names[0], headers[0].metadata, tensors)


def _locate(source: str | os.PathLike[str], revision: str | None) -> tuple[Repository, str]:
    """The folder or the repository, and the name of the file in it."""
    if on_hub := gguf_names.on_hub(source):
        hub_id, tag = on_hub
        repository = Repository(hub_id, [MODEL_CARD], revision)
        return repository, _choose(repository, tag)
    path = Path(source).expanduser()
    if not os.path.lexists(path):
        refuse_address(source)
        raise CheckpointError(f"{source} does not exist: give a GGUF file, or one on the Hub as OWNER/NAME:Q4_K_M")
    if revision is not None:
        raise UsageError(f"{source} is no Hub id, so it has no revisions: leave out --revision")
    return Repository(path.parent, [MODEL_CARD]), path.name


def _choose(repository: Repository, tag: str) -> str:
    """The model whose file has this name, or has this tag in its name."""
    names = repository.listing(_DEEPEST_FILE)
    if tag in names:
        return tag
    matches = _with_tag(gguf_names.models_among(names), tag)
    if not matches:
        cure = advice.for_gguf_files(repository) or "check the name and the network, or leave out the tag"
        raise CheckpointError(f"{repository.name} has no GGUF file for {tag}: {cure}")
    # A model may be there both whole and split. Two files that are alike but for their folders may be two models.
    forms = {len(gguf_names.parts_of(name)) for name in matches}
    if len(set(map(gguf_names.model_name, matches))) > 1 or len(forms) < len(matches):
        cure = f"give {repository.name}:FILE, where FILE is one of {', '.join(matches)}"
        raise CheckpointError(f"{repository.name} has several GGUF files for {tag}: {cure}")
    return min(matches, key=len)


def _with_tag(models: list[str], tag: str) -> list[str]:
    """Those of this type, or else whose names end with the tag, or else have it as a word. Case does not count."""
    if of_this_type := [name for name in models if gguf_names.tag_of(name) == tag.upper()]:
        return of_this_type
    word = re.escape(tag)
    for pattern in (rf"(^|[-.]){word}$", rf"(^|[-.]){word}[-.]"):
        if found := [name for name in models if re.search(pattern, gguf_names.model_name(name), re.IGNORECASE)]:
            return found
    return []


def _require_whole(headers: list[Header], source: str) -> None:
    """Each part says which of how many it is, and the first how many tensors they have in all."""
    for index, header in enumerate(headers):
        count = header.metadata.get("split.count") or 1
        if count != len(headers) or header.metadata.get("split.no", 0) != index:
            cure = "keep the names that end as in -00001-of-00002.gguf, and all the parts in one folder"
            raise CheckpointError(f"{source} has a file that is not part {index + 1} of {len(headers)}: {cure}")
    names = [tensor.name for header in headers for tensor in header.tensors]
    expected = headers[0].metadata.get("split.tensors.count", len(names))
    if not len(set(names)) == len(names) == expected:
        raise CheckpointError(f"{source} has {len(set(names))} different tensors of {expected}: download it again")
