"""`Image` and `Audio` as values: their sources, their errors, and what they import."""

import copy
import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image as Pillow

from edge.errors import MediaError, UsageError
from edge.media.inputs import Audio, Image
from tests.support.media_files import muxed, recorded, saved, tone
from tests.support.paths import ROOT

pytestmark = pytest.mark.filterwarnings("error")

COLOURS = np.array([[[200, 40, 40], [40, 160, 60]], [[50, 70, 190], [220, 210, 90]]], np.uint8)
SCENE = COLOURS.repeat(32, 0).repeat(48, 1)


@pytest.mark.parametrize(("kind", "path"), [(Image, "assets/house.jpg"), (Audio, "assets/speech.flac")])
def test_every_kind_of_source_gives_one_value(kind, path):
    value, data = kind(ROOT / path), (ROOT / path).read_bytes()
    written = io.BytesIO()
    written.write(data)
    others = [kind(source) for source in (str(ROOT / path), data, bytearray(data), memoryview(data), written)]
    assert {*others, pickle.loads(pickle.dumps(value))} == {value}
    assert not written.closed
    assert copy.deepcopy(value) is value
    assert Path(path).name in repr(value)
    with pytest.raises(AttributeError, match="cannot be changed"):
        value.name = "other"


def test_a_pipe_is_read():
    reader, writer = os.pipe()
    os.write(writer, recorded(np.full(9, 0.5)))
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        assert Audio(pipe).waveform(16_000).tolist() == [0.5] * 9


@pytest.mark.parametrize("kind", [Image, Audio])
@pytest.mark.parametrize("by_path", [False, True])
def test_a_pipe_without_end_is_refused(kind, by_path, monkeypatch):
    monkeypatch.setattr("edge.media.files.MAX_PIPED_BYTES", 1 << 21)
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as writer:
        source = f"/dev/fd/{writer.stdout.fileno()}" if by_path else writer.stdout
        with pytest.raises(MediaError, match=r"^the piped \w+ has more than the limit"):
            kind(source)


def test_inputs_are_private_copies_that_compare_by_content():
    array, picture, samples = SCENE.copy(), Pillow.fromarray(SCENE), tone(8000)
    first, second, clip = Image(array), Image(picture, token_budget=70), Audio(samples, sample_rate=8000)
    array[:], samples[:] = 0, 0
    picture.paste("black", (0, 0, 96, 64))
    assert first.pixels.tobytes() == second.pixels.tobytes() == SCENE.tobytes()
    assert (first._digest, second.token_budget) == (second._digest, 70)
    assert second != first != Image(SCENE.reshape(96, 64, 3))
    assert (clip.waveform(8000) == tone(8000)).all()
    assert not clip.waveform(8000).flags.writeable
    assert clip != Audio(tone(8000), sample_rate=16_000)


@pytest.mark.parametrize("kind", [Image, Audio])
def test_a_bad_file_is_named(kind, tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("Neither a picture nor a clip.")
    (tmp_path / "folder").mkdir()
    for name, message in {"empty": "is empty", "text": "is not a", "folder": "is a folder", "gone": "No such"}.items():
        with pytest.raises(MediaError, match=f"{name}:? {message}"):
            kind(tmp_path / name)


@pytest.mark.parametrize(
    ("kind", "source", "options", "message"),
    [
        (Image, "file:///picture.png", {}, "URL"),
        (Image, None, {}, "not NoneType"),
        (Image, io.StringIO("text"), {}, "'rb'"),
        (Image, np.zeros((4, 4)), {}, "uint8"),
        (Image, np.zeros((3, 8, 8), np.uint8), {}, r"\[3, 8, 8\]"),
        *((Image, SCENE, {"token_budget": budget}, "token_budget") for budget in (0, -1, 1.5, True, "70")),
        (Audio, np.zeros(9), {}, "give sample_rate"),
        (Audio, b"RIFF", {"sample_rate": 8000}, "only for NumPy"),
        *((Audio, np.zeros(9), {"sample_rate": rate}, "sample_rate") for rate in (0, 16, 0.5, 10**7)),
        (Audio, np.zeros(9, complex), {"sample_rate": 8000}, "floats or integers"),
        (Audio, np.zeros((80, 300)), {"sample_rate": 8000}, r"\[80, 300\]"),
    ],
)
def test_a_wrong_argument_is_refused(kind, source, options, message):
    with pytest.raises(UsageError, match=message):
        kind(source, **options)


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    heic, m4a = saved(SCENE, "HEIF"), muxed(tmp_path / "clip", "ipod", "aac", tone(48_000))
    for module in ("av", "pillow_heif.as_plugin"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MediaError, match=r"pip install 'edge-lm\[heif\]'"):
        Image(heic)
    with pytest.raises(MediaError, match=r"pip install 'edge-lm\[av\]'"):
        Audio(m4a)


def test_the_decoders_are_imported_on_first_use():
    code = "import sys, edge.media.inputs; assert not {'PIL', 'soundfile', 'soxr', 'av'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_painting_on_the_pixels_leaves_the_picture_as_it_was():
    picture = Image(np.zeros((4, 4, 3), np.uint8))
    picture.pixels.paste("red", (0, 0, 4, 4))
    assert not np.asarray(picture.pixels).any()
