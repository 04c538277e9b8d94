"""Decodes a picture into the RGB pixels that a viewer shows."""

import contextlib
import hashlib
import importlib
import io
import struct
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from edge.errors import MediaError, UsageError
from edge.media import rendering
from edge.media.files import decoder_errors, open_source

MAX_PIXELS = 250_000_000
MOST_KEPT_PIXELS = 1 << 24  # more than a phone's usual photo, and four times what SmolVLM sees

# Raster formats only: Pillow opens others by starting a program, as it does Ghostscript for EPS.
_PLUGINS = {"JPEG": "Jpeg", "PNG": "Png", "WEBP": "WebP", "GIF": "Gif", "BMP": "Bmp", "TIFF": "Tiff", "AVIF": "Avif"}
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
# What these decoders hold beside Pillow's pixels, in copies of the whole picture. The others work row by row.
_WORKING_COPIES = {"WEBP": 3, "AVIF": 3, "HEIF": 3, "TIFF": 2}
_PROGRESSIVE_JPEG_COPIES = 2
_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations
_PILLOW_LOCK = threading.RLock()

Size = tuple[int, int]  # width, height


@dataclass(frozen=True)
class Picture:
    """A decoded picture, upright and in RGB. Of a large file it keeps a smaller copy, and the file itself."""

    name: str
    size: Size
    kept: Image.Image
    file: bytes | None = None

    def at_least(self, size: Size) -> Image.Image:
        """Pixels with enough detail to be resized to `size`. They may be shared, so they must not be changed."""
        if self.file is None or (self.kept.width >= size[0] and self.kept.height >= size[1]):
            return self.kept
        factor = min(self.size[0] // size[0], self.size[1] // size[1])
        with decoder_errors(self.name), _strict_pillow(self.name):
            pixels, _ = _decode(_open(self.name, io.BytesIO(self.file)), max(factor, 1))
        return pixels

    def png(self) -> bytes:
        """All its pixels as a PNG file."""
        file = io.BytesIO()
        self.at_least(self.size).save(file, "PNG", compress_level=1)
        return file.getvalue()

    def digest(self) -> bytes:
        """A hash of the content, by which caches and saved chats identify it."""
        if self.file is not None:
            return hashlib.sha256(self.file).digest()
        width, height = self.size
        result = hashlib.sha256(f"picture {width} {height}\0".encode())
        for _, strip in rendering.strips(self.kept):
            result.update(strip.tobytes())
        return result.digest()


def read(source: object) -> Picture:
    """Decode a file, a PIL image or an array. The result shares nothing with `source`."""
    if isinstance(source, np.ndarray):
        return _copy_of("the picture", _from_array(source))
    if isinstance(source, Image.Image):
        name = str(getattr(source, "filename", None) or "the picture")
        if isinstance(source, ImageFile.ImageFile) and source.tile and source.fp is None:
            raise UsageError(f"{name} was closed before it was loaded; give its path, or keep it open")
        with decoder_errors(name), _strict_pillow(name):
            return _copy_of(name, source)
    with open_source(source, "picture") as (name, file), _strict_pillow(name):
        return _from_file(name, file)


def measure(source: object) -> tuple[Size, int]:
    """From a file's header alone: its size as it is stored, and how many further copies of it the decoder holds."""
    with open_source(source, "picture") as (name, file), _strict_pillow(name):
        opened = _open(name, file)
        _check_size(name, *opened.size)
        if opened.info.get("progressive"):
            return opened.size, _PROGRESSIVE_JPEG_COPIES
        return opened.size, _WORKING_COPIES.get(opened.format or "", 0)


def _copy_of(name: str, source: Image.Image) -> Picture:
    _check_size(name, *source.size)
    pixels = rendering.in_srgb(source)
    pixels = rendering.upright(pixels, rendering.orientation_of(source))
    return Picture(name, pixels.size, pixels)


def _from_file(name: str, file: IO[bytes]) -> Picture:
    opened = _open(name, file)
    width, height = opened.size
    _check_size(name, width, height)
    factor = 1
    while width * height > MOST_KEPT_PIXELS * factor**2:
        factor *= 2
    if factor == 1:
        pixels, _ = _decode(opened, factor)
        return Picture(name, pixels.size, pixels)
    file.seek(0)
    data = file.read()
    pixels, is_turned = _decode(opened, factor)
    return Picture(name, (height, width) if is_turned else (width, height), pixels, data)


def _decode(opened: Image.Image, factor: int) -> tuple[Image.Image, bool]:
    """The picture with each side divided by `factor` or by less, and whether turning it upright swapped its sides."""
    width, height = opened.size
    if opened.format in ("JPEG", "MPO"):  # this decoder can itself leave out the detail
        opened.draft(None, (max(1, width // factor), max(1, height // factor)))
    drafted = round(max(width, height) / max(opened.size))
    pixels = rendering.in_srgb(opened, factor // drafted)
    orientation = rendering.orientation_of(opened)
    opened.close()  # so that turning the copy does not take the memory of a third
    return rendering.upright(pixels, orientation), orientation in _QUARTER_TURNS


@contextlib.contextmanager
def _strict_pillow(name: str) -> Iterator[None]:
    """Make Pillow refuse cut files and keep its warnings to itself, inside the block."""
    # These settings belong to the process, so two threads must not save and restore them across each other.
    with _PILLOW_LOCK, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        lenient = ImageFile.LOAD_TRUNCATED_IMAGES  # some libraries turn this on as they are imported
        ImageFile.LOAD_TRUNCATED_IMAGES = False
        try:
            yield
        except Image.DecompressionBombError as error:
            limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
            raise MediaError(f"{name} has more than Pillow's limit of {limit:,} pixels; scale it down") from error
        finally:
            ImageFile.LOAD_TRUNCATED_IMAGES = lenient


def _open(name: str, file: IO[bytes]) -> Image.Image:
    # Image.open refuses a 200-megapixel photo unless a global is changed, so this calls the formats' own openers.
    start = file.read(16)
    heif = start[4:8] == b"ftyp" and start[8:12] in _HEIF_BRANDS
    for kind, plugin in _PLUGINS.items():
        importlib.import_module(f"PIL.{plugin}ImagePlugin")
        opener, accepts = Image.OPEN[kind]
        if accepts and accepts(start) is True:
            file.seek(0)
            try:
                return opener(file, "")
            except (SyntaxError, struct.error, RuntimeError):
                if not heif:  # AVIF and HEIC share two brands
                    raise
    if heif:
        return _open_heif(name, file)
    raise MediaError(f"{name} is not a picture that can be read; save it as JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF")


def _open_heif(name: str, file: IO[bytes]) -> Image.Image:
    try:
        from pillow_heif.as_plugin import HeifImageFile
    except ImportError as error:
        raise MediaError(f"{name} is HEIC, which needs an extra: pip install 'edge-lm[heif]'") from error
    file.seek(0)
    opener: Callable[[IO[bytes]], Image.Image] = HeifImageFile
    return opener(file)


def _from_array(array: NDArray[Any]) -> Image.Image:
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        given = f"{array.dtype} {list(array.shape)}"
        raise UsageError(f"a picture's array must be uint8 [H, W], [H, W, 3] or [H, W, 4], not {given}")
    _check_size("the picture", array.shape[1], array.shape[0])
    return Image.fromarray(array)


def _check_size(name: str, width: int, height: int) -> None:
    if width < 1 or height < 1:
        raise MediaError(f"{name} has no pixels: it is {width}x{height}")
    if width * height > MAX_PIXELS:
        raise MediaError(f"{name} is {width}x{height}, more than the limit of {MAX_PIXELS:,} pixels; scale it down")
