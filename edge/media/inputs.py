"""Pictures and clips as users give them. The decoders are imported on first use."""

from __future__ import annotations

import contextlib
import hashlib
import io
import numbers
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NoReturn, TypeAlias, TypeVar

from edge.errors import EdgeError, MediaError, UsageError

if TYPE_CHECKING:
    import numpy as np
    import PIL.Image
    from numpy.typing import NDArray

File: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]
Watch: TypeAlias = Callable[[float, int], object]
T = TypeVar("T")

_URL = re.compile(r"[a-z][a-z0-9+.-]+://|data:[\w/+.-]*[;,]", re.IGNORECASE)


class _Input:
    name: str
    _digest: bytes  # of the content, by which the prompt knows it

    def _key(self) -> tuple[object, ...]:
        return (self._digest,)

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, _Input) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __deepcopy__(self: T, memo: object) -> T:
        return self

    def __setattr__(self, name: str, value: object) -> NoReturn:
        self.__delattr__(name)

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"an {type(self).__name__} cannot be changed; make a new one")


class Image(_Input):
    """A picture as a viewer shows it: upright, in sRGB, and with transparency on white.

    `source` is a path, the bytes of a file, a binary file, a PIL image, or a uint8 array of shape [H, W], [H, W, 3]
    or [H, W, 4]. It is decoded and copied at once; MediaError says why if it cannot be.
    `token_budget` is the most tokens that the picture may take. `size` is its width and height.
    """

    size: tuple[int, int]
    token_budget: int | None
    _pixels: PIL.Image.Image

    def __init__(self, source: File | PIL.Image.Image | NDArray[Any], *, token_budget: int | None = None) -> None:
        from edge.media import image

        token_budget = _positive("token_budget", token_budget)
        name, pixels = image.read(source)
        digest = image.digest(pixels)
        vars(self).update(name=name, _pixels=pixels, size=pixels.size, _digest=digest, token_budget=token_budget)

    @property
    def pixels(self) -> PIL.Image.Image:
        """A copy, as caches know the picture by its content."""
        return self._pixels.copy()

    def _key(self) -> tuple[object, ...]:
        return (self._digest, self.token_budget)

    def __repr__(self) -> str:
        budget = "" if self.token_budget is None else f", token_budget={self.token_budget}"
        return f"<Image {self.name}, {self.size[0]}x{self.size[1]}{budget}>"


class Audio(_Input):
    """A clip, mixed down to one channel.

    `source` is a path, the bytes of a file, a binary file, or an array of shape [samples], [samples, channels] or
    [channels, samples]. It is decoded and copied at once; MediaError says why if it cannot be.
    An array needs its `sample_rate`, and holds floats from -1 to 1 or integers over the range of their type.
    """

    sample_rate: int
    seconds: float
    _samples: NDArray[np.float32]

    def __init__(self, source: File | NDArray[Any], *, sample_rate: int | None = None) -> None:
        from edge.media import audio

        self._hold(*audio.read(source, _positive("sample_rate", sample_rate)))

    def _hold(self, name: str, samples: NDArray[np.float32], rate: int) -> None:
        samples.flags.writeable = False
        digest = hashlib.sha256(f"clip {rate}\0".encode())
        digest.update(samples.data)
        seconds = len(samples) / rate
        vars(self).update(name=name, sample_rate=rate, seconds=seconds, _digest=digest.digest(), _samples=samples)

    def waveform(self, rate: int) -> NDArray[np.float32]:
        """The samples at `rate`. At the clip's own rate they are shared, so they are read-only."""
        from edge.media import audio

        return audio.resample(self._samples, self.sample_rate, rate)

    def __repr__(self) -> str:
        return f"<Audio {self.name}, {self.seconds:.2f} s at {self.sample_rate} Hz>"


def watched_audio(source: File, watch: Watch) -> Audio:
    """`watch` gets a number of samples and their rate, and may raise an EdgeError to end the decoding.

    The number is first what the file declares, and then, before each block is kept, how many there are with it.
    """
    from edge.media import audio

    clip = Audio.__new__(Audio)
    clip._hold(*audio.read(source, None, watch))
    return clip


def _positive(name: str, value: object) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise UsageError(f"{name} must be a positive integer, not {value!r}")
    return int(value)


@contextlib.contextmanager
def opened(source: Any, noun: str) -> Iterator[tuple[str, IO[bytes]]]:
    """Yield a name and a seekable file. Whatever a decoder raises inside the block becomes a MediaError."""
    name = _name(source, noun)
    try:
        file = _open(source, noun)
    except UsageError:
        raise
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise MediaError(f"cannot read {name}: {reason}") from error
    with file, decoding(name):
        if not file.seek(0, os.SEEK_END):
            raise MediaError(f"{name} is empty")
        file.seek(0)
        yield name, file


@contextlib.contextmanager
def decoding(name: str) -> Iterator[None]:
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


def _name(source: Any, noun: str) -> str:
    path = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    return os.fsdecode(path) if path and isinstance(path, str | os.PathLike) else f"the {noun}"


def _open(source: Any, noun: str) -> IO[bytes]:
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(bytes(source))
    if isinstance(source, str | os.PathLike):
        return _open_path(os.fsdecode(source), noun)
    if not hasattr(source, "read"):
        raise UsageError(f"a {noun} is read from a path, bytes, a binary file or an array, not {type(source).__name__}")
    if isinstance(source, io.TextIOBase) or not isinstance(source.read(0), bytes | bytearray):
        raise UsageError(f"the {noun}'s file is open as text; open it with mode 'rb'")
    # As in Pillow, a buffer that was just written to needs no rewinding.
    with contextlib.suppress(AttributeError, OSError):
        source.seek(0)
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
        return io.BytesIO(file.read())
