"""Pictures as phones and editors save them."""

import io

import numpy as np
import pytest
from PIL import Image as Pillow
from PIL import ImageCms, ImageFile

from edge.errors import MediaError
from edge.media import image, rendering
from edge.media.inputs import Image
from tests.support.media_files import png, saved

pytestmark = pytest.mark.filterwarnings("error")

COLOURS = np.array([[[200, 40, 40], [40, 160, 60]], [[50, 70, 190], [220, 210, 90]]], np.uint8)
SCENE = COLOURS.repeat(32, 0).repeat(48, 1)
NOISE = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
RAMP = np.arange(256, dtype=np.uint8)[None]


def shown(source):
    picture = Image(source)
    assert (picture.pixels.mode, picture.pixels.size) == ("RGB", picture.size)
    return np.asarray(picture.pixels, dtype=int)


def assert_scene(source, tolerance=0):
    pixels = shown(source)
    assert pixels.shape == SCENE.shape
    assert np.abs(pixels[16::32, 24::48] - COLOURS).max() <= tolerance


FORMATS = {"PNG": 0, "BMP": 0, "TIFF": 0, "GIF": 0, "JPEG": 4, "WEBP": 4, "AVIF": 4, "HEIF": 4}


@pytest.mark.parametrize("kind", FORMATS)
def test_m1_formats_whatever_the_extension(kind, tmp_path):
    (tmp_path / "picture.eps").write_bytes(saved(SCENE, kind))
    assert_scene(tmp_path / "picture.eps", FORMATS[kind])


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF", "MPO", "AVIF"])
def test_m1_an_animation_gives_its_first_frame(kind):
    assert_scene(saved(SCENE, kind, save_all=True, append_images=[Pillow.fromarray(255 - SCENE)]), 6)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_m1_exif_orientation(kind, orientation):
    across = SCENE.swapaxes(0, 1)
    stored = [SCENE, SCENE[:, ::-1], SCENE[::-1, ::-1], SCENE[::-1]]
    stored += [across, across[::-1], across[::-1, ::-1], across[:, ::-1]]
    exif = Pillow.Exif()
    exif[0x0112] = orientation
    data = saved(stored[orientation - 1], kind, exif=exif.tobytes())
    assert_scene(data, FORMATS[kind])
    if kind != "HEIF":
        picture = Image(Pillow.open(io.BytesIO(data)))
        assert picture == Image(data) == Image(picture.pixels)


def test_m1_broken_exif_is_ignored():
    for kind in ("JPEG", "PNG", "WEBP"):
        assert_scene(saved(SCENE, kind, exif=b"Exif\0\0II*\0\x08\0\0\0\xff\xffbroken"), 4)


def test_m1_transparency_is_on_white():
    rgba = np.array([[[0, 0, 0, 0], [0, 0, 0, 128], [9, 9, 9, 255]]], np.uint8)
    picture = Pillow.fromarray(rgba)
    palette = Pillow.frombytes("P", (3, 1), bytes([0, 1, 2]))
    palette.putpalette([0, 0, 0, 0, 0, 0, 9, 9, 9])
    sources = [rgba, picture.convert("RGBa"), picture.convert("LA").convert("La"), saved(picture.convert("LA"), "PNG")]
    sources += [saved(rgba, "PNG"), saved(rgba, "TIFF"), saved(rgba, "WEBP", lossless=True)]
    for source in [*sources, saved(palette, "PNG", transparency=bytes([0, 128, 255]))]:
        assert shown(source).tolist() == [[[255] * 3, [127] * 3, [9] * 3]]


@pytest.mark.parametrize(
    ("data", "kept"),
    [
        (png(2, 1, 1, 0, b"\x40", b"\0\0"), 255),
        (png(2, 1, 2, 0, b"\x60", b"\0\1"), 170),
        (png(2, 1, 4, 0, b"\x12", b"\0\1"), 34),
        (png(2, 1, 8, 0, b"\1\2", b"\0\1"), 2),
        (png(2, 1, 16, 0, b"\1\1\2\2", b"\1\1"), 2),
        (png(2, 1, 8, 2, b"\1\1\1\2\2\2", b"\0\1" * 3), 2),
        (png(2, 1, 16, 2, b"\1\2" * 3 + b"\2\2" * 3, b"\1\2" * 3), 2),
        (saved(np.array([[1, 2]], np.uint8), "GIF", transparency=1, optimize=False), 2),
    ],
    ids=["grey1", "grey2", "grey4", "grey8", "grey16", "rgb8", "rgb16", "gif"],
)
def test_m1_a_transparent_colour_is_white(data, kept):
    assert shown(data).tolist() == [[[255] * 3, [kept] * 3]]


def test_m1_grey_of_every_depth_is_scaled():
    deep = RAMP.astype(np.uint16) * 257
    arrays = [RAMP, deep, deep.astype(">u2"), deep.astype(np.int32), RAMP.astype(np.int32)]
    arrays += [RAMP.astype(np.float32), RAMP.astype(np.float32) / 255]
    for source in [RAMP, saved(deep, "PNG"), *(saved(values, "TIFF") for values in arrays)]:
        assert (shown(source) == RAMP[..., None]).all()
    assert (shown(saved(RAMP > 99, "PNG")) == 255 * (RAMP > 99)[..., None]).all()
    odd = np.array([[np.nan, -np.inf, -1, 0.2, 1.01, np.inf]], np.float32)
    assert shown(Pillow.fromarray(odd))[0, :, 0].tolist() == [0, 0, 0, 51, 255, 255]


@pytest.mark.parametrize(("mode", "kind"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("YCbCr", "JPEG"), ("LAB", "TIFF")])
def test_m1_colour_modes(mode, kind):
    picture = Pillow.fromarray(SCENE).convert(mode)
    assert_scene(picture, 4)
    assert_scene(saved(picture, kind), 4)


def test_m1_profiles():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for profile in (None, srgb, b"broken", srgb[:200]):
        assert (shown(saved(NOISE, "PNG", icc_profile=profile)) == NOISE).all()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    assert_scene(saved(SCENE[..., ::-1], "PNG", icc_profile=swapped), 1)
    assert_scene(saved(Pillow.fromarray(SCENE[..., ::-1]).convert("RGBA"), "PNG", icc_profile=swapped), 1)
    assert (shown(saved(RAMP, "PNG", icc_profile=swapped)) == RAMP[..., None]).all()


@pytest.mark.parametrize("kind", FORMATS)
def test_m1_a_cut_picture_is_refused(kind, tmp_path):
    data = saved(NOISE, kind)
    for length in (20, len(data) // 2, len(data) * 9 // 10):
        (tmp_path / "cut").write_bytes(data[:length])
        with pytest.raises(MediaError, match="cut is damaged or cut short"):
            Image(tmp_path / "cut")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (saved(SCENE, "EPS"), "not a picture"),
        (np.zeros((0, 4), np.uint8), "no pixels"),
        (Pillow.new("RGB", (4, 0)), "no pixels"),
        (png(0, 0), "damaged"),
        (png(20_000, 20_000), "20000x20000.*250,000,000"),
        (png(16_320, 12_240), "cut short"),  # a 200-megapixel photo passes the limit
    ],
    ids=["eps", "array", "pillow", "png", "huge", "phone"],
)
def test_m1_what_cannot_be_shown_is_refused(source, message):
    with pytest.raises(MediaError, match=message):
        Image(source)


def test_a_cut_picture_is_refused_even_if_pillow_was_told_to_take_it(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(MediaError, match="cut short"):
        Image(saved(NOISE, "JPEG")[:2000])
    assert ImageFile.LOAD_TRUNCATED_IMAGES


def landscape(width=403, height=301):
    coarse = np.random.default_rng(0).integers(0, 256, (3, 4, 4), np.uint8)
    return Pillow.fromarray(coarse).resize((width, height), Pillow.Resampling.BICUBIC)


def mean_difference(a, b):
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


@pytest.mark.parametrize("mode", ["RGBA", "P", "LA", "I", "F", "CMYK"])
def test_strips_join_without_a_seam(mode, monkeypatch):
    source = landscape().convert(mode)
    if mode in ("I", "F"):
        source.putpixel((0, 300), 60_000)  # the last strip decides what is white in the first
    whole = Image(source)
    monkeypatch.setattr(rendering, "_STRIP_PIXELS", 1000)
    assert Image(source) == whole


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_a_large_file_is_kept_small_and_still_gives_all_its_detail(kind, orientation, monkeypatch):
    exif = Pillow.Exif()
    exif[0x0112] = orientation
    data = saved(landscape().convert("RGB") if kind == "JPEG" else landscape(), kind, exif=exif.tobytes())
    whole = Image(data)
    monkeypatch.setattr(image, "MOST_KEPT_PIXELS", 10_000)
    large = Image(data)
    picture = large._picture
    assert sorted(picture.kept.size) == [76, 101]
    assert large.size == whole.size
    assert large.pixels == whole.pixels
    assert picture.at_least((60, 60)) is picture.kept
    for wanted in ((60, 60), (130, 90), (150, 150), (900, 20)):
        found = picture.at_least(wanted)
        assert found.size == large.size or (found.width >= wanted[0] and found.height >= wanted[1])
        assert mean_difference(found.resize(wanted), whole.pixels.resize(wanted)) < 2
    assert large == Image(data) != Image(saved(landscape().rotate(180).convert("RGB"), kind))
