"""Opens the file of a picture or a clip, and turns the errors of decoders into MediaErrors."""

import contextlib
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from edge.errors import EdgeError, MediaError, UsageError

MAX_PIPED_BYTES = 4 << 30  # as much as a WAV file can hold

_BLOCK = 1 << 20
_URL = re.compile(r"[a-z][a-z0-9+.-]+://|data:[\w/+.-]*[;,]", re.IGNORECASE)


@contextlib.contextmanager
def open_source(source: Any, noun: str) -> Iterator[tuple[str, IO[bytes]]]:
    """Yield a name for messages and a seekable file. Whatever is raised inside the block becomes a MediaError.

    `noun` is what messages call the source: "picture" or "clip".
    """
    name = _name_of(source, noun)
    try:
        file = _open(source, noun)
    except EdgeError:
        raise
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise MediaError(f"cannot read {name}: {reason}") from error
    with file, decoder_errors(name):
        if not file.seek(0, os.SEEK_END):
            raise MediaError(f"{name} is empty")
        file.seek(0)
        yield name, file


@contextlib.contextmanager
def decoder_errors(name: str) -> Iterator[None]:
    """Turn whatever a decoder raises inside the block into a MediaError."""
    try:
        yield
    except EdgeError:
        raise
    except MemoryError as error:
        raise MediaError(f"there is not enough memory to decode {name}; give a smaller one") from error
    except Exception as error:  # decoders raise every kind of error on a damaged file
        reason = getattr(error, "error_string", None) or getattr(error, "strerror", None) or error
        raise damaged(name, str(reason).strip(". \n") or type(error).__name__) from error


def damaged(name: str, reason: str) -> MediaError:
    return MediaError(f"{name} is damaged or cut short ({reason}); copy or save it again")


def read_pipe(pipe: IO[bytes], noun: str) -> io.BytesIO:
    """Read a pipe to its end, as decoders cannot seek in one."""
    content = io.BytesIO()
    while block := pipe.read(_BLOCK):
        content.write(block)
        if content.tell() > MAX_PIPED_BYTES:
            raise MediaError(f"the piped {noun} has more than the limit of {MAX_PIPED_BYTES >> 30} GiB; give a file")
    content.seek(0)
    return content


def _name_of(source: Any, noun: str) -> str:
    path = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    if path and isinstance(path, str | os.PathLike):
        return os.fsdecode(path)
    return f"the {noun}"


def _open(source: Any, noun: str) -> IO[bytes]:
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(bytes(source))
    if isinstance(source, str | os.PathLike):
        return _open_path(os.fsdecode(source), noun)
    if not hasattr(source, "read"):
        raise UsageError(f"a {noun} is read from a path, bytes, a binary file or an array, not {type(source).__name__}")
    if isinstance(source, io.TextIOBase) or not isinstance(source.read(0), bytes | bytearray):
        raise UsageError(f"the {noun}'s file is open as text; open it with mode 'rb'")
    try:
        source.seek(0)  # as in Pillow, a buffer that was just written to needs no rewinding
    except (AttributeError, OSError):
        return read_pipe(source, noun)
    return io.BytesIO(source.read())


def _open_path(text: str, noun: str) -> IO[bytes]:
    if not text:
        raise UsageError(f"the {noun}'s path is empty")
    if _URL.match(text):
        raise UsageError(f"a {noun} is not read from a URL; download it, then give its path or its bytes")
    path = Path(text).expanduser() if text.startswith("~/") else Path(text)
    if path.is_dir():
        raise MediaError(f"{text} is a folder; give the path of one {noun}")
    file = path.open("rb")
    if file.seekable():
        return file
    with file:
        return read_pipe(file, noun)
