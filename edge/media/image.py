"""Decodes a picture into the RGB pixels that a viewer shows."""

import contextlib
import hashlib
import importlib
import io
import struct
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps

from edge.errors import MediaError, UsageError
from edge.media.files import decoder_errors, open_source

MAX_PIXELS = 250_000_000

# Raster formats only: Pillow opens others by starting a program, as it does Ghostscript for EPS.
_PLUGINS = {"JPEG": "Jpeg", "PNG": "Png", "WEBP": "WebP", "GIF": "Gif", "BMP": "Bmp", "TIFF": "Tiff", "AVIF": "Avif"}
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
_ORIENTATION = ExifTags.Base.Orientation
_PILLOW_LOCK = threading.RLock()


def read(source: object) -> tuple[str, Image.Image]:
    """Decode a file, a PIL image or an array. Returns a name for messages, and a copy of the pixels in RGB."""
    if isinstance(source, np.ndarray):
        return "the picture", _render("the picture", _from_array(source))
    if isinstance(source, Image.Image):
        name = str(getattr(source, "filename", None) or "the picture")
        if isinstance(source, ImageFile.ImageFile) and source.tile and source.fp is None:
            raise UsageError(f"{name} was closed before it was loaded; give its path, or keep it open")
        with decoder_errors(name), _strict_pillow(name):
            return name, _render(name, source)
    with open_source(source, "picture") as (name, file), _strict_pillow(name):
        return name, _render(name, _open(name, file))


def size_of(source: object) -> tuple[int, int]:
    """A file's width and height as they are stored, from its header alone."""
    with open_source(source, "picture") as (name, file), _strict_pillow(name):
        size = _open(name, file).size
        _check_size(name, *size)
        return size


def digest(pixels: Image.Image) -> bytes:
    """Hash a picture's size and pixels, a strip at a time so that it is never copied whole."""
    width, height = pixels.size
    result = hashlib.sha256(f"picture {width} {height}\0".encode())
    rows = max(1, 2**20 // width)
    for top in range(0, height, rows):
        strip = pixels.crop((0, top, width, min(height, top + rows)))
        result.update(strip.tobytes())
    return result.digest()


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


def _render(name: str, source: Image.Image) -> Image.Image:
    """A copy of the picture as a viewer shows it: in sRGB, with transparency on white, and upright."""
    _check_size(name, *source.size)
    key = _colour_key(source)
    source.load()
    pixels, alpha = _split_alpha(source, key)
    pixels = _to_srgb(pixels, source.info.get("icc_profile"))
    if alpha is not None:
        pixels = _flatten_on_white(pixels, alpha)
    pixels = _turn_upright(pixels, source)
    pixels.info = {}
    return pixels


def _flatten_on_white(pixels: Image.Image, alpha: Image.Image) -> Image.Image:
    page = Image.new("RGB", pixels.size, "white")
    page.paste(pixels, mask=alpha)  # Image.composite would copy the page
    return page


def _turn_upright(pixels: Image.Image, source: Image.Image) -> Image.Image:
    """Apply the EXIF orientation of `source` to `pixels`. The result is never `source` itself.

    Errors in the EXIF data are ignored, since a viewer shows the picture whatever is wrong with it.
    """
    if pixels is source:
        with contextlib.suppress(Exception):
            return ImageOps.exif_transpose(source)  # this copies and turns in one pass, which spares memory
        pixels = source.copy()
    # Flattening transparency drops the EXIF data, so the tag is taken from the source.
    pixels.info = {}
    with contextlib.suppress(Exception):
        pixels.getexif()[_ORIENTATION] = source.getexif()[_ORIENTATION]
    ImageOps.exif_transpose(pixels, in_place=True)
    return pixels


def _colour_key(image: Image.Image) -> Any:
    """The colour that stands for transparent. Pillow brings a PNG's pixels to 8 bits, but leaves this as stored."""
    key = image.info.get("transparency")
    tiles = getattr(image, "tile", None)
    if key is None or image.format != "PNG" or not tiles:
        return key
    stored = tiles[0].args
    if stored == "RGB;16B":
        return tuple(value >> 8 for value in key)
    top = {"L;2": 3, "L;4": 15}.get(stored, 255)
    return key * 255 // top if top < 255 and key <= top else key


def _split_alpha(image: Image.Image, key: Any) -> tuple[Image.Image, Image.Image | None]:
    """Split a picture into its colours, as L, RGB, CMYK or LAB, and its opacity if it has one."""
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        values = np.asarray(image)
        grey = _to_grey(values, image.mode)
        alpha = None if key is None else Image.fromarray(values != key)
        return grey, alpha
    if image.mode in ("CMYK", "LAB"):
        return image, None
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if not image.has_transparency_data:
        colours = image if image.mode == mode else image.convert(mode)
        return colours, None
    if key is not None:
        image = image.copy()
        image.info["transparency"] = key
    image = image.convert(f"{mode}A")
    return image.convert(mode), image.getchannel("A")


def _to_grey(values: NDArray[Any], mode: str) -> Image.Image:
    """Scale 16-bit, integer or float pixels to 8 bits.

    The modes I and F do not say which value is white, so white is the first of the usual values that no pixel exceeds.
    """
    levels = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(mode, (65535,))
    slack = 1.5 if mode == "F" else 1  # filters overshoot white a little, which must not turn the picture black
    brightest = float(levels.max())
    white = next((white for white in whites if brightest <= white * slack), brightest)
    levels *= 255 / white
    levels[np.isposinf(values)] = 255
    levels.clip(0, 255, out=levels)
    levels.round(out=levels)
    return Image.fromarray(levels.astype(np.uint8))


def _to_srgb(image: Image.Image, embedded: bytes | None) -> Image.Image:
    """Convert to sRGB by the `embedded` ICC profile. A profile that cannot be used is ignored."""
    srgb = ImageCms.createProfile("sRGB")
    if image.mode == "LAB":
        exact = ImageCms.Flags.NOOPTIMIZE  # the faster table is up to 10 levels off in strong colours
        return ImageCms.buildTransform(ImageCms.createProfile("LAB"), srgb, "LAB", "RGB", flags=exact).apply(image)
    if embedded:
        with contextlib.suppress(ImageCms.PyCMSError, OSError, TypeError, ValueError):
            transform = ImageCms.buildTransform(io.BytesIO(embedded), srgb, image.mode, "RGB")
            if image.mode != "RGB" or not _changes_nothing(transform):
                return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _changes_nothing(transform: ImageCms.ImageCmsTransform) -> bool:
    """Whether the profile is one of the many copies of sRGB, which differ only by rounding."""
    steps = np.arange(0, 256, 17, dtype=np.uint8)
    grid = np.stack(np.meshgrid(steps, steps, steps), axis=-1).reshape(1, -1, 3)
    converted = np.asarray(transform.apply(Image.fromarray(grid)), dtype=int)
    return bool(np.abs(converted - grid).max() <= 2)
