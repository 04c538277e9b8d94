"""Tells when the converter has changed. Its version does not: every commit between two releases has the same one."""

import functools
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path(__file__).parents[2]
# The converter, and the parts of the runtime with which it writes a bundle.
_PACKAGES = ("converters", "edge/bundle", "edge/storage", "edge/templates")


@functools.cache
def converter_digest(root: Path = _ROOT) -> str:
    """A digest of the code that decides a bundle's contents. It is the same wherever that code is installed."""
    digest = hashlib.sha256()
    for package in _PACKAGES:
        for path in _files_in(root / package):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _files_in(package: Path) -> Iterator[Path]:
    """The files in a fixed order, without those that Python, an editor or a file manager leaves there."""
    for folder, subfolders, names in os.walk(package):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))
