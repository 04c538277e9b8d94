"""A folder or a Hub repository: text files, and safetensors files that are read a few rows at a time."""

import contextlib
import json
import math
import os
import struct
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
import safetensors
from numpy.typing import NDArray

from converters.sources import hub
from converters.weights import Floats, Grid, Origin, Weight
from edge.errors import CheckpointError, UsageError
from edge.storage.hub import refuse_address
from edge.storage.pickles import read_pickle
from edge.storage.texts import decode_text

TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
MODEL_CARD = "README.md"
TEMPLATE_FILE = "chat_template.jinja"
LEGACY_TEMPLATE_FILE = "chat_template.json"  # as older processors saved it
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
TEMPLATE_FILES = [TEMPLATE_FILE, LEGACY_TEMPLATE_FILE, TOOL_TEMPLATE_FILE]

_FLOATS: dict[str, np.dtype[Any]] = {
    "F64": np.dtype("<f8"),
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
_INTEGERS: dict[str, np.dtype[Any]] = {"I32": np.dtype("<i4"), "I64": np.dtype("<i8")}
# The codes of a quantised matrix, which mean nothing without their scales.
_CODES: dict[str, np.dtype[Any]] = {
    "I8": np.dtype("i1"),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
}
_TYPES = _FLOATS | _INTEGERS | _CODES
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class StoredTensor:
    """A tensor's place in a file.

    It is read and not mapped, so that pages that have been converted do not stay resident.
    """

    name: str
    file: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOATS

    @property
    def bits(self) -> float:
        """What a value takes in the file. A type that cannot be read counts as wide."""
        return 8 * _TYPES[self.dtype].itemsize if self.dtype in _TYPES else math.inf

    @property
    def grid_bits(self) -> int | None:
        """The bits of its weight's `Grid`, if that has one."""
        return None

    def as_matrix(self) -> "StoredTensor":
        """The same values with all axes but the last as one, so that each expert's rows follow the one's before."""
        return replace(self, shape=(math.prod(self.shape[:-1]), math.prod(self.shape[-1:])))

    def weight(self) -> Weight:
        if not self.is_float:
            advice = "use the original checkpoint, in float32, float16 or bfloat16"
            raise CheckpointError(f"{self.name} is stored as {self.dtype}: {advice}")
        return self._lazy_weight()

    def integers(self) -> NDArray[np.int64]:
        if self.dtype not in _INTEGERS:
            raise CheckpointError(f"{self.name} is stored as {self.dtype}, but it should hold integers")
        return self.entries(0, self.shape[0]).astype(np.int64)

    def values(self, start: int, stop: int) -> Floats:
        return self.entries(start, stop).astype(np.float32, copy=False)

    def entries(self, start: int, stop: int) -> NDArray[Any]:
        """Some rows, in the type that they are stored in."""
        rows = np.empty((stop - start, *self.shape[1:]), _TYPES[self.dtype])
        self._fill([(start * math.prod(self.shape[1:]), rows)])
        return rows

    def columns(self, start: int, stop: int) -> NDArray[Any]:
        """Some columns of a matrix, in the type that they are stored in."""
        height, width = self.shape
        if stop - start == width:
            return self.entries(0, height)
        columns = np.empty((height, stop - start), _TYPES[self.dtype])
        self._fill((index * width + start, row) for index, row in enumerate(columns))
        return columns

    def finite(self, values: Floats) -> Floats:
        """Pass on some of its values, unless they show damage."""
        if not np.isfinite(values).all():
            raise CheckpointError(f"{self.name} in {self.file} holds NaN or infinity: the checkpoint is damaged")
        return values

    def _fill(self, runs: Iterable[tuple[int, NDArray[Any]]]) -> None:
        """Fill each array with the entries from its index on."""
        try:
            with self.file.open("rb") as file:
                for index, array in runs:
                    file.seek(self.offset + index * array.itemsize)
                    if file.readinto(array.view(np.uint8).data) != array.nbytes:
                        raise CheckpointError(f"{self.file} was cut short while it was being read")
        except OSError as error:
            raise CheckpointError(f"cannot read {self.file}: {error.strerror}") from error

    def _lazy_weight(self, grid: Grid | None = None) -> Weight:
        origins = (Origin(self.name, self.shape[0], range(self.shape[0])),) if len(self.shape) == 2 else ()
        return Weight(self.name, self.shape, grid or self._rows, origins=origins)

    def _rows(self, start: int, stop: int) -> Floats:
        return self.finite(self.values(start, stop))


@dataclass(frozen=True, eq=False)
class _Pickled(StoredTensor):
    """A tensor from a pickle, which is already in memory."""

    array: NDArray[Any]

    def entries(self, start: int, stop: int) -> NDArray[Any]:
        return self.array[start:stop].copy()


class Repository:
    """The files of a folder, or of a repository on the Hub.

    From the Hub, `small_files` are downloaded at once, and other files when they are asked for. `revision` is a
    branch, a tag or a commit there.
    """

    def __init__(self, source: str | os.PathLike[str], small_files: Sequence[str], revision: str | None = None) -> None:
        self.name = os.fspath(source)
        self.folder = Path(source).expanduser()
        may_be_hub_id = isinstance(source, str) and not source.startswith((".", "/", "~"))
        self.is_remote = not self.folder.exists() and may_be_hub_id
        if self.is_remote:
            refuse_address(source)
            self.folder = hub.download(self.name, small_files, revision)  # it is not made if there are none of them
        elif revision is not None:
            raise UsageError(f"{self.name} is no Hub id, so it has no revisions: leave out --revision")
        elif not self.folder.is_dir():
            problem = "is a file" if self.folder.exists() else "does not exist"
            raise CheckpointError(f"{self.name} {problem}: give the folder that holds {small_files[0]}, or a Hub id")
        self._snapshot = hub.HubSnapshot.at(self.folder)
        self._small_files = small_files

    @property
    def hub_id(self) -> str | None:
        """The repository on the Hub that these files are known to come from."""
        return self._snapshot.repository if self._snapshot else None

    @property
    def commit(self) -> str | None:
        return self._snapshot.commit if self._snapshot else None

    def path(self, name: str) -> Path:
        """The path of a file, whether or not it exists. From the Hub, the file is downloaded first."""
        self.fetch([name])
        return self.folder / name

    def has(self, name: str) -> bool:
        """Whether the file is there to read. One that may be missing only from the Hub's cache is an error."""
        if name not in self._small_files:
            self.fetch([name])
        if self._snapshot and self._is_unaccounted_for(name):
            raise self._incomplete(self._snapshot, name)
        return self._is_on_disk(name)

    def is_known_to_have(self, name: str) -> bool:
        """Like `has`, but it downloads nothing, and a file of which the Hub's cache knows nothing counts as absent."""
        return self._is_on_disk(name) or bool(self._snapshot and self._snapshot.lists(name))

    def listing(self, depth: int) -> list[str]:
        """The names of the files that are known to be there, at most `depth` folders down."""
        if self.is_remote and self._snapshot:
            return [name for name in self._snapshot.listing or () if name.count("/") <= depth]
        patterns = ("*/" * level + "*" for level in range(depth + 1))
        return [path.relative_to(self.folder).as_posix() for pattern in patterns for path in self.folder.glob(pattern)]

    def _is_unaccounted_for(self, name: str) -> bool:
        """Whether the file is neither on disk nor known to be absent."""
        if self._is_on_disk(name):
            return False
        return self._snapshot is None or self._snapshot.lists(name) is not False

    def _incomplete(self, snapshot: hub.HubSnapshot, name: str) -> CheckpointError:
        wanted = dict.fromkeys([name, *self._small_files])
        missing = ", ".join(filter(self._is_unaccounted_for, wanted))
        command = f"hf download {snapshot.repository}"
        if not self.is_remote:
            command += f" --revision {snapshot.commit}"
        return CheckpointError(
            f"the Hub's cache may hold only part of {snapshot.repository}, as these files are neither there nor known "
            f"to be absent: {missing}. Run `{command}` when the Hub can be reached"
        )

    def _is_on_disk(self, name: str) -> bool:
        """Whether the folder has the file. A broken link counts, so that reading it fails and it is not skipped."""
        try:
            (self.folder / name).lstat()
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError as error:
            raise CheckpointError(f"cannot read {self.folder / name}: {error.strerror}") from error
        return True

    def text(self, name: str) -> str | None:
        """The contents of a file, or None if it is absent."""
        if not self.has(name):
            return None
        path = self.folder / name
        with open_file(path) as file:
            return decode_text(file.read(), path, CheckpointError)

    def json(self, name: str) -> dict[str, Any]:
        """The object in a JSON file, which is empty if the file is absent."""
        text = self.text(name)
        if text is None:
            return {}
        try:
            values = json.loads(text, parse_int=_integer)
        except (RecursionError, ValueError) as error:
            cure = "correct it or, if it was cut short, download it again"
            raise CheckpointError(f"{self.folder / name} is not valid JSON ({error}): {cure}") from error
        if not isinstance(values, dict):
            raise CheckpointError(f"{self.folder / name} should hold a JSON object")
        return values

    def fetch(self, files: list[str]) -> None:
        """Download missing files from the commit that gave the small files. The folder is named after that commit."""
        missing = [name for name in files if self._is_unaccounted_for(name)]
        if self.is_remote and missing:
            hub.download(self.name, missing, revision=self.folder.name)
            self._snapshot = hub.HubSnapshot.at(self.folder)  # the download may have brought the commit's listing

    def pickled(self, file: str) -> dict[str, StoredTensor]:
        """The tensors in a file from `torch.save`, once it has been fetched."""
        path = self.folder / file
        with open_file(path):
            found = read_pickle(path)
        if not isinstance(found, dict) or not all(isinstance(array, np.ndarray) for array in found.values()):
            raise CheckpointError(f"{path} should hold only tensors by name: save the model's state_dict() in it")
        kinds = {dtype: name for name, dtype in (_FLOATS | _INTEGERS).items()}
        return {
            str(name): _Pickled(str(name), path, 0, kinds.get(array.dtype, array.dtype.name), array.shape, array)
            for name, array in found.items()
        }

    def tensors(self, files: list[str], advice: str) -> dict[str, StoredTensor]:
        """The tensors in safetensors files, by name. A tensor that is in two files is taken from the later one.

        `advice` ends the error for a file that is missing.
        """
        self.fetch(files)
        for name in files:
            if not self.has(name):
                raise CheckpointError(f"{self.name} has no {name}: {advice}")
        return {stored.name: stored for name in files for stored in _read_header(self.folder / name)}


@contextlib.contextmanager
def open_file(path: Path) -> Iterator[BinaryIO]:
    """Open a file, but refuse the broken link or Git LFS pointer that a copy or a clone can leave in its place."""
    try:
        if path.is_symlink() and not path.exists():
            cure = "download it again, or copy the folder with `cp -rL`"
            raise CheckpointError(f"{path} is a link to {path.readlink()}, which is missing: {cure}")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise CheckpointError(f"{path} is a Git LFS pointer, so fetch the file with `git lfs pull`")
            file.seek(0)
            yield file
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror or error}") from error


def _read_header(path: Path) -> list[StoredTensor]:
    try:
        with open_file(path) as file, safetensors.safe_open(path, "numpy"):  # the library checks the offsets
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(length))
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{path} is not a whole safetensors file ({error}): download it again") from error
    header.pop("__metadata__", None)
    return [
        StoredTensor(name, path, 8 + length + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
    ]


def _integer(digits: str) -> int | float:
    """One that no float can hold becomes infinite, as 1e999 does, and is refused wherever it is read."""
    return int(digits) if len(digits) <= sys.float_info.max_10_exp else float(digits)
