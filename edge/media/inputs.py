"""`Image` and `Audio`, the pictures and clips that users put in prompts. Their decoders are imported on first use."""

from __future__ import annotations

import functools
import numbers
import os
from typing import IO, TYPE_CHECKING, Any, NoReturn, TypeAlias, TypeVar

from edge.errors import UsageError

if TYPE_CHECKING:
    import numpy as np
    import PIL.Image
    from numpy.typing import NDArray

    from edge.media.audio import Clip, LengthCheck
    from edge.media.image import Picture

File: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]
T = TypeVar("T")


class _Input:
    """An immutable picture or clip. Two are equal if their content is, whatever their names."""

    name: str
    _digest: bytes  # a hash of the content, by which caches and saved chats identify it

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
    _picture: Picture

    def __init__(self, source: File | PIL.Image.Image | NDArray[Any], *, token_budget: int | None = None) -> None:
        from edge.media import image

        token_budget = _check_positive("token_budget", token_budget)
        picture = image.read(source)
        vars(self).update(name=picture.name, size=picture.size, token_budget=token_budget)
        vars(self).update(_picture=picture, _digest=picture.digest())

    @property
    def pixels(self) -> PIL.Image.Image:
        """A copy of the pixels. Caches identify the picture by its content, so the original must not change."""
        return self._picture.at_least(self.size).copy()

    def _key(self) -> tuple[object, ...]:
        return (self._digest, self.token_budget)

    def __repr__(self) -> str:
        budget = "" if self.token_budget is None else f", token_budget={self.token_budget}"
        return f"<Image {self.name}, {self.size[0]}x{self.size[1]}{budget}>"


class Audio(_Input):
    """A clip, mixed down to one channel.

    `source` is a path, the bytes of a file, a binary file, or an array of shape [samples], [samples, channels] or
    [channels, samples]. It is copied and decoded at once; MediaError says why if it cannot be. Only a file that
    declares more than 2^24 samples is decoded later, when they are needed.
    An array needs its `sample_rate`, and holds floats from -1 to 1 or integers over the range of their type.
    """

    sample_rate: int
    _clip: Clip

    def __init__(self, source: File | NDArray[Any], *, sample_rate: int | None = None) -> None:
        from edge.media import audio

        sample_rate = _check_positive("sample_rate", sample_rate)
        self._initialise(audio.read(source, sample_rate))

    def _initialise(self, clip: Clip) -> None:
        vars(self).update(name=clip.name, sample_rate=clip.rate, _clip=clip)

    @property
    def seconds(self) -> float:
        return len(self._clip.samples()) / self.sample_rate

    @functools.cached_property
    def _digest(self) -> bytes:  # type: ignore[override]
        return self._clip.digest()

    def waveform(self, rate: int) -> NDArray[np.float32]:
        """The samples at `rate`. At the clip's own rate they are shared, so they are read-only."""
        from edge.media import audio

        return audio.resample(self._clip.samples(), self.sample_rate, rate)

    def __repr__(self) -> str:
        return f"<Audio {self.name}, {self._clip.declared_seconds:.2f} s at {self.sample_rate} Hz>"


def watched_audio(source: File, watch: LengthCheck) -> Audio:
    """Decode a clip at once, under a limit of the caller's.

    `watch` gets a number of samples and their rate, and may raise an EdgeError to end the decoding. It is called first
    with the number that the file declares, and then before each block is kept, with the total including that block.
    """
    from edge.media import audio

    clip = Audio.__new__(Audio)
    clip._initialise(audio.read(source, None, watch))
    return clip


def _check_positive(name: str, value: object) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise UsageError(f"{name} must be a positive integer, not {value!r}")
    return int(value)
