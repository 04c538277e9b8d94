"""What the runtime and the converter share of GGUF: how its files, their parts and their types are named."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

MAGIC = b"GGUF"
SUFFIX = ".gguf"

_ON_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*):(\w[\w./+-]*)", re.ASCII)
_PART = re.compile(r"(?P<model>.+)-\d{5}-of-(?P<count>(?!0{5})\d{5})\.gguf")
# Files that lie beside a model: its encoders, a drafter, or the statistics that it was quantised with.
_COMPANION = re.compile(r"mmproj|^(mtp|dflash|eagle3|dspark)-|^imatrix|\.imatrix\.gguf$", re.IGNORECASE)
_TYPE = re.compile(r"(?:^|[-._])((?:UD-)?(?:[IT]?Q\d\w*|B?FP?\d\d))$", re.IGNORECASE)


def is_gguf(path: Path) -> bool:
    """Whether a path is named as a GGUF file, or is a file that begins as one. Ollama's have no suffix."""
    if path.suffix.lower() == SUFFIX:
        return not path.is_dir()
    if path.suffix == ".litertlm" or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def has_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIX)


def on_hub(source: object) -> tuple[str, str] | None:
    """The repository and the tag in OWNER/NAME:TAG, or None for a source of any other form."""
    match = _ON_HUB.fullmatch(source) if isinstance(source, str) else None
    if match is None or os.path.lexists(match[0]):
        return None
    return match[1], match[2]


def parts_of(name: str) -> list[str]:
    """The names of all the files of the model that has this one. Unless it is split, that is only the one."""
    match = _PART.fullmatch(name)
    if match is None:
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['model']}-{number:05}-of-{match['count']}{SUFFIX}" for number in numbers]


def models_among(names: Iterable[str]) -> list[str]:
    """The first file of each GGUF model."""
    files = (name for name in names if has_suffix(name) and not _COMPANION.search(PurePosixPath(name).name))
    return sorted({parts_of(name)[0] for name in files})


def model_name(name: str) -> str:
    """A file's name without its folder, its part's number and its suffix."""
    path = PurePosixPath(name)
    match = _PART.fullmatch(path.name)
    return match["model"] if match else path.stem


def tag_of(name: str) -> str:
    """The type that a file's name ends with, such as Q4_K_M, or else the whole name."""
    match = _TYPE.search(model_name(name))
    return match[1].upper() if match else name
