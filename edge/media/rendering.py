"""Makes a picture look as a viewer shows it: in sRGB, with transparency on white, and upright.

The work goes a strip at a time, since each step on a whole picture would hold one more copy of it.
"""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageOps

_ORIENTATION = ExifTags.Base.Orientation
_STRIP_PIXELS = 1 << 18


def in_srgb(source: Image.Image, factor: int = 1) -> Image.Image:
    """A copy in sRGB with transparency on white, and with each side divided by `factor`."""
    key = _colour_key(source)
    source.load()
    white = _white_level(source) if _is_deep(source) else None
    transform = _srgb_transform(_colour_mode(source), source.info.get("icc_profile"))
    result = Image.new("RGB", (-(-source.width // factor), -(-source.height // factor)))
    for top, strip in strips(source, factor):
        colours, alpha = _split_alpha(strip, key, white)
        colours = transform.apply(colours) if transform else colours.convert("RGB")
        if alpha is not None:
            page = Image.new("RGB", colours.size, "white")
            page.paste(colours, mask=alpha)
            colours = page
        result.paste(colours.reduce(factor), (0, top // factor))
    return result


def strips(picture: Image.Image, multiple: int = 1) -> Iterator[tuple[int, Image.Image]]:
    """Yield each strip's top row, which is a multiple of `multiple`, and a copy of its pixels."""
    width, height = picture.size
    rows = max(1, _STRIP_PIXELS // (width * multiple)) * multiple
    for top in range(0, height, rows):
        yield top, picture.crop((0, top, width, min(height, top + rows)))


def orientation_of(source: Image.Image) -> Any:
    """Its EXIF orientation, or None. A viewer shows the picture whatever is wrong with its EXIF data."""
    with contextlib.suppress(Exception):
        return source.getexif()[_ORIENTATION]
    return None


def upright(pixels: Image.Image, orientation: Any) -> Image.Image:
    """Turn `pixels` in place, and return them."""
    pixels.getexif()[_ORIENTATION] = orientation
    ImageOps.exif_transpose(pixels, in_place=True)
    pixels.getexif().clear()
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


def _is_deep(image: Image.Image) -> bool:
    """Whether it is grey with more than 8 bits."""
    return image.mode in ("I", "F") or image.mode.startswith("I;16")


def _colour_mode(image: Image.Image) -> str:
    """The mode of its colours without their opacity."""
    if image.mode in ("CMYK", "LAB"):
        return image.mode
    return "L" if _is_deep(image) or image.mode in ("1", "L", "LA", "La") else "RGB"


def _split_alpha(strip: Image.Image, key: Any, white: float | None) -> tuple[Image.Image, Image.Image | None]:
    """Split a strip into its colours, and its opacity if it has one. Only deep grey has a `white`."""
    if white is not None:
        values = np.asarray(strip)
        alpha = None if key is None else Image.fromarray(values != key)
        return _to_grey(values, white), alpha
    mode = _colour_mode(strip)
    if mode in ("CMYK", "LAB"):
        return strip, None
    if not strip.has_transparency_data:
        return strip.convert(mode), None
    if key is not None:
        strip.info["transparency"] = key
    strip = strip.convert(f"{mode}A")
    return strip.convert(mode), strip.getchannel("A")


def _white_level(image: Image.Image) -> float:
    """The modes I and F do not say which value is white, so it is the first of the usual ones that no pixel exceeds."""
    whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    slack = 1.5 if image.mode == "F" else 1  # filters overshoot white a little, which must not turn the picture black
    brightest = max(float(_finite(np.asarray(strip)).max()) for _, strip in strips(image))
    return next((white for white in whites if brightest <= white * slack), brightest)


def _finite(values: NDArray[Any]) -> NDArray[np.float32]:
    return np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)


def _to_grey(values: NDArray[Any], white: float) -> Image.Image:
    """Scale 16-bit, integer or float pixels to 8 bits."""
    levels = _finite(values) * np.float32(255 / white)
    levels[np.isposinf(values)] = 255
    return Image.fromarray(levels.clip(0, 255).round().astype(np.uint8))


def _srgb_transform(mode: str, embedded: bytes | None) -> ImageCms.ImageCmsTransform | None:
    """The conversion that the `embedded` ICC profile calls for. A profile that cannot be used is ignored."""
    srgb = ImageCms.createProfile("sRGB")
    if mode == "LAB":
        exact = ImageCms.Flags.NOOPTIMIZE  # the faster table is up to 10 levels off in strong colours
        return ImageCms.buildTransform(ImageCms.createProfile("LAB"), srgb, "LAB", "RGB", flags=exact)
    if embedded:
        with contextlib.suppress(ImageCms.PyCMSError, OSError, TypeError, ValueError):
            transform = ImageCms.buildTransform(io.BytesIO(embedded), srgb, mode, "RGB")
            if mode != "RGB" or not _changes_nothing(transform):
                return transform
    return None


def _changes_nothing(transform: ImageCms.ImageCmsTransform) -> bool:
    """Whether the profile is one of the many copies of sRGB, which differ only by rounding."""
    steps = np.arange(0, 256, 17, dtype=np.uint8)
    grid = np.stack(np.meshgrid(steps, steps, steps), axis=-1).reshape(1, -1, 3)
    converted = np.asarray(transform.apply(Image.fromarray(grid)), dtype=int)
    return bool(np.abs(converted - grid).max() <= 2)
