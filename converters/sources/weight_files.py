"""Chooses the files that hold a checkpoint's weights: those that transformers loads, whatever else is there."""

from pathlib import PureWindowsPath

from converters.sources.config import Config
from converters.sources.repository import Repository, StoredTensor
from edge.errors import CheckpointError

SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SETTING = "transformers_weights"
_WEIGHTS_SUFFIX = ".safetensors"
_INDEX_SUFFIX = ".safetensors.index.json"


def choose(files: Repository, config: Config) -> str | None:
    """The name of the weights' one file, or of their index. None if the checkpoint has no safetensors."""
    if _SETTING not in config:
        return next((name for name in (SINGLE, _INDEX) if files.has(name)), None)
    name = config.get(_SETTING, str)
    if not _stays_inside(name) or not name.endswith((_WEIGHTS_SUFFIX, _INDEX_SUFFIX)):
        raise config.refuse(_SETTING, "it should name a safetensors file, or an index of them, inside the folder")
    if not files.has(name):
        raise config.refuse(_SETTING, "there is no such file: correct the name, or download it again")
    return name


def read_tensors(files: Repository, config: Config) -> dict[str, StoredTensor]:
    name = choose(files, config)
    if name is None:
        raise CheckpointError(
            f"{files.name} has no {SINGLE}: if its download did not finish, run that again. edge-lm never reads "
            "pickles of a model: to trust them, load it in transformers and save it again"
        )
    names = _shards(files, name) if name.endswith(_INDEX_SUFFIX) else [name]
    return files.tensors(names, "download it again")


def _shards(files: Repository, index: str) -> list[str]:
    """The files that an index names. As in transformers, each is read whole, in the order of their names."""
    place = f"{files.name}/{index}"
    shards = Config(files.json(index), place).get("weight_map", dict).values()
    for shard in shards:
        if not _stays_inside(shard):
            raise CheckpointError(f"{place} names {shard!r}, which is not a file inside its folder: correct the name")
        if not shard.endswith(_WEIGHTS_SUFFIX):  # transformers would take it for a pickle
            raise CheckpointError(f"{place} names {shard!r}, which is not a {_WEIGHTS_SUFFIX} file: correct the name")
    return sorted(set(shards))


def _stays_inside(name: object) -> bool:
    """Whether a path stays inside its folder, by the rules of Windows, which has both separators and drives."""
    if not isinstance(name, str) or not name.isprintable():
        return False
    path = PureWindowsPath(name)
    return bool(path.parts) and not path.anchor and ".." not in path.parts
