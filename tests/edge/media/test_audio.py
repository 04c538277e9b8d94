"""Clips as phones, browsers and recorders save them."""

import re
import struct

import av
import numpy as np
import pytest

from edge.errors import MediaError
from edge.media import audio
from edge.media.inputs import Audio
from tests.support.media_files import muxed, recorded, tone

pytestmark = pytest.mark.filterwarnings("error")


def assert_tone(clip, seconds=1.0):
    """For lossy formats, which may add a delay and some padding."""
    assert seconds <= clip.seconds < seconds + 0.2
    middle = clip.waveform(16_000)[4000:12_000]
    assert np.abs(np.fft.rfft(middle)).argmax() == 220
    assert middle.std() == pytest.approx(0.5**1.5, rel=0.1)


@pytest.mark.parametrize(
    ("kind", "subtype", "tolerance"),
    [
        *(("WAV", subtype, 4e-5) for subtype in ("PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")),
        *(("WAV", subtype, 0.02) for subtype in ("PCM_U8", "ULAW", "ALAW")),
        *((kind, "PCM_16", 4e-5) for kind in ("WAVEX", "RF64", "W64", "FLAC", "AIFF", "CAF", "AU", "NIST")),
        ("OGG", "VORBIS", 0.05),
        ("OGG", "OPUS", 0.05),
        ("MP3", None, 0.05),
    ],
)
def test_m4_formats_whatever_the_extension(kind, subtype, tolerance, tmp_path):
    (tmp_path / "clip.raw").write_bytes(recorded(tone(16_000), 16_000, kind, subtype))
    clip = Audio(tmp_path / "clip.raw")
    assert (clip.seconds, clip.sample_rate) == (1, 16_000)
    assert np.abs(clip.waveform(16_000) - tone(16_000))[500:-500].max() <= tolerance


@pytest.mark.parametrize("subtype", ["IMA_ADPCM", "MS_ADPCM", "GSM610"])
def test_m4_compressed_wav(subtype):
    assert_tone(Audio(recorded(tone(8000), 8000, "WAV", subtype)))


@pytest.mark.parametrize(
    ("kind", "codec", "options"),
    [
        ("ipod", "aac", {}),
        ("mp4", "aac", {"movflags": "frag_keyframe+empty_moov"}),
        ("ipod", "alac", {}),
        ("adts", "aac", {}),
        ("webm", "libopus", {}),
        ("webm", "libopus", {"live": "1"}),
        ("matroska", "pcm_s16le", {}),
    ],
)
def test_m4_what_phones_and_browsers_record(kind, codec, options, tmp_path):
    assert_tone(Audio(muxed(tmp_path / "clip", kind, codec, tone(48_000), **options)))


@pytest.mark.parametrize(("kind", "codec"), [("mp4", "aac"), ("adts", "aac"), ("webm", "libopus")])
def test_m4_a_cut_recording_is_refused(kind, codec, tmp_path):
    options = {"movflags": "faststart"} if kind == "mp4" else {}
    data = muxed(tmp_path / "clip", kind, codec, tone(48_000, 2), **options).read_bytes()
    for length in (30, len(data) // 2):
        with pytest.raises(MediaError, match="cut short"):
            Audio(data[:length])


def test_m4_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    muxed("clip.aac", "adts", "aac", tone(48_000))
    for text in ("ffconcat version 1.0\nfile clip.aac\n", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nclip.aac\n"):
        with pytest.raises(MediaError, match="not a clip"):
            Audio(text.encode())


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (11_025, 2), (44_100, 2), (48_000, 6), (192_000, 2)])
def test_m4_rates_and_channels(rate, channels):
    gains = 2 * np.arange(1, channels + 1) / (channels + 1)
    samples = Audio(recorded(tone(rate)[:, None] * gains, rate)).waveform(16_000)
    assert (samples.dtype, samples.shape) == (np.float32, (16_000,))
    assert np.abs(samples - tone(16_000))[300:-300].max() < 1e-3


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i2", ">i2", "i4", "i8", "u1", "u2", "u4"])
def test_m4_arrays(dtype):
    wanted = np.array([-1, -0.5, 0, 0.25, 0.5])
    kind, bits = np.dtype(dtype).kind, 8 * np.dtype(dtype).itemsize
    values = (wanted if kind == "f" else (wanted + (kind == "u")) * 2.0 ** (bits - 1)).astype(dtype)
    for source in (values, values[None], values[:, None], np.stack([values] * 2), np.stack([values] * 2, 1)):
        assert Audio(source, sample_rate=8000).waveform(8000).tolist() == wanted.tolist()


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.parametrize("rate", [8000, 16_000, 48_000])
def test_m4_no_samples_and_one(count, rate):
    values = np.full(count, 0.5)
    arrays = [Audio(source, sample_rate=rate) for source in (values, np.stack([values] * 2, 1))]
    for clip in [*arrays, Audio(recorded(values, rate)), Audio(recorded(values, rate, "AIFF"))]:
        assert clip.waveform(rate).tolist() == values.tolist()
        assert len(clip.waveform(16_000)) == round(count * 16_000 / rate)


@pytest.mark.parametrize("kind", ["FLAC", "MP3"])
def test_m4_blocks_join_without_a_seam(kind):
    samples = tone(16_000, 20)
    assert np.abs(Audio(recorded(samples, kind=kind)).waveform(16_000) - samples)[2000:-2000].max() < 0.03


@pytest.mark.parametrize("length", [0, 0x7FFF0000, 0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF])
def test_m4_a_streamed_wav_is_read_to_its_end(length):
    whole = recorded(tone(16_000))
    data = bytearray(whole)
    data[4:8], data[40:44] = struct.pack("<I", min(length + 36, 0xFFFFFFFF)), struct.pack("<I", length)
    assert Audio(data) == Audio(whole)


def test_m4_a_streamed_flac_is_read_to_its_end():
    whole = recorded(tone(16_000), kind="FLAC")
    assert Audio(whole[:22] + bytes(4) + whole[26:]) == Audio(whole)


@pytest.mark.parametrize("rate", [8000, 16_000, 44_100])
def test_m4_an_mp3_that_does_not_say_its_length_is_read_to_its_end(rate, tmp_path):
    assert_tone(Audio(muxed(tmp_path / "clip", "mp3", "libmp3lame", tone(rate), rate, write_xing="0")))
    samples = np.concatenate([np.random.default_rng(0).uniform(-0.5, 0.5, rate), np.zeros(4 * rate)])
    data = recorded(samples, rate, "MP3", bitrate_mode="VARIABLE", compression_level=0.0)
    assert 5 <= Audio(data[data.index(data[:2], 4) :]).seconds < 5.3


@pytest.mark.parametrize("kind", ["WAV", "WAVEX", "RF64", "AIFF", "FLAC", "OGG", "MP3", "W64", "AU", "CAF", "NIST"])
def test_m4_a_cut_clip_is_refused(kind, tmp_path):
    data = recorded(np.random.default_rng(0).uniform(-0.5, 0.5, 48_000), kind=kind)
    least_loss = 10 if kind in ("FLAC", "OGG", "MP3") else 102
    for length in (30, 42, len(data) // 2, len(data) - least_loss):
        (tmp_path / "cut").write_bytes(data[:length])
        with pytest.raises(MediaError, match="cut is damaged or cut short"):
            Audio(tmp_path / "cut")


@pytest.mark.parametrize("kind", ["WAV", "WAVEX", "RF64", "AIFF", "W64", "AU", "CAF", "NIST"])
@pytest.mark.parametrize("excess", [1, 2, 8, 36, 44])
def test_w4_a_header_may_overstate_raw_samples_by_a_few_bytes(kind, excess):
    data = recorded(tone(16_000), kind=kind)
    samples = Audio(data[:-excess]).waveform(16_000)
    assert len(samples) >= 16_000 - excess
    np.testing.assert_array_equal(samples, Audio(data).waveform(16_000)[: len(samples)])


def test_a_quicktime_file_may_begin_with_a_wide_box(tmp_path):
    data = muxed(tmp_path / "clip", "mov", "aac", tone(48_000)).read_bytes()
    assert data[4:8] == b"ftyp"
    assert_tone(Audio(data[:4] + b"wide" + data[8:]))


@pytest.mark.parametrize("kind", ["FLAC", "OGG", "MP3", "mp4", "webm"])
def test_a_long_file_is_decoded_when_it_is_needed_to_the_same_clip(kind, tmp_path, monkeypatch):
    path = tmp_path / "clip"
    if kind.isupper():
        path.write_bytes(recorded(tone(48_000), 48_000, kind))
    else:
        muxed(path, kind, "aac" if kind == "mp4" else "libopus", tone(48_000))
    expected = Audio(path)
    monkeypatch.setattr(audio, "_MOST_SAMPLES_AT_ONCE", 1000)
    with monkeypatch.context() as patch:
        patch.delattr(audio, "_decode")
        clip = Audio(path)
        assert "1.0" in repr(clip)
    path.write_bytes(b"another file")
    assert clip == expected
    assert clip.seconds == expected.seconds


@pytest.mark.parametrize("kind", ["FLAC", "OGG"])
def test_m4_a_clip_with_a_hole_is_refused(kind):
    data = recorded(np.random.default_rng(0).uniform(-0.5, 0.5, 96_000), kind=kind)
    with pytest.raises(MediaError, match="damaged"):
        Audio(data[: len(data) // 2] + bytes(500) + data[len(data) // 2 + 500 :])


def hiss(seconds, rate=48_000, seed=0):
    return np.random.default_rng(seed).uniform(-0.4, 0.4, round(seconds * rate)).astype(np.float32)


def ogg_pages(data):
    return re.split(b"(?=OggS)", data)[1:]


def packet_ends(path):
    with av.open(str(path)) as container:
        return [packet.pos + packet.size for packet in container.demux() if packet.size]


@pytest.mark.parametrize("codec", ["VORBIS", "OPUS"])
def test_an_ogg_file_that_lacks_any_page_is_refused(codec):
    pages = ogg_pages(recorded(hiss(4), 48_000, "OGG", codec))
    assert len(pages) > 4
    for index in range(1, len(pages)):
        before, after = b"".join(pages[:index]), b"".join(pages[index + 1 :])
        flipped = pages[index][:-1] + bytes([pages[index][-1] ^ 1])
        whole = b"".join(pages)
        for data in (before, before + after, before + flipped + after, whole + before, before + whole):
            with pytest.raises(MediaError, match="damaged or cut short"):
                Audio(data)


@pytest.mark.parametrize(("kind", "codec"), [("OGG", "VORBIS"), ("OGG", "OPUS"), ("MP3", None)])
def test_files_that_are_joined_end_to_end_are_all_read(kind, codec):
    first = recorded(hiss(1), 48_000, kind, codec)
    second = recorded(np.stack([tone(24_000)] * 2, 1), 24_000, kind, codec)
    tags = b"TAG".ljust(128) + b"ID3\4\0\0\0\0\0\5" + bytes(5) if kind == "MP3" else b""
    expected = np.concatenate([Audio(data).waveform(48_000) for data in (first, second, first)])
    np.testing.assert_allclose(Audio(first + tags + second + first + tags).waveform(48_000), expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["WAV", "RF64", "W64", "AIFF", "CAF", "AU", "NIST"])
def test_joined_files_of_a_format_with_one_header_are_refused(kind):
    data = recorded(tone(16_000), kind=kind)
    with pytest.raises(MediaError, match="joined end to end"):
        Audio(data + data)


def test_an_ogg_file_with_two_tracks_gives_the_first_and_must_be_whole():
    first, second = (recorded(hiss(3, seed=seed), 48_000, "OGG", "OPUS") for seed in range(2))
    pages = [page for pair in zip(ogg_pages(first), ogg_pages(second), strict=True) for page in pair]
    assert Audio(b"".join(pages)) == Audio(first)
    with pytest.raises(MediaError, match="cut short"):
        Audio(b"".join(pages[:-2]))


@pytest.mark.parametrize("options", [{"movflags": "faststart"}, {"movflags": "empty_moov"}])
def test_an_m4a_file_that_is_cut_between_two_packets_or_joined_is_refused(options, tmp_path):
    path = muxed(tmp_path / "clip", "mp4", "aac", hiss(1), **options)
    data = path.read_bytes()
    with pytest.raises(MediaError, match="cut short"):
        Audio(data[: packet_ends(path)[20]])
    with pytest.raises(MediaError, match="joined end to end"):
        Audio(data + data)
    assert Audio(data + b"a phone's trailer") == Audio(data)


@pytest.mark.parametrize(
    ("kind", "codec", "options"),
    [("webm", "libopus", {"live": "1"}), ("mp3", "libmp3lame", {"write_xing": "0"}), ("mp2", "mp2", {})],
)
def test_a_recording_that_states_no_length_is_refused_if_it_ends_inside_a_packet(kind, codec, options, tmp_path):
    path = muxed(tmp_path / "clip", kind, codec, hiss(1), **options)
    assert Audio(path).seconds == pytest.approx(1, abs=0.05)
    with pytest.raises(MediaError, match="cut short"):
        Audio(path.read_bytes()[: packet_ends(path)[20] - 50])


def test_an_mp3_that_states_no_length_is_read_past_a_change_of_rate(tmp_path):
    bare = {"write_xing": "0", "id3v2_version": "0"}
    parts = [
        muxed(tmp_path / "clip", "mp3", "libmp3lame", tone(rate), rate, **bare).read_bytes()
        for rate in (44_100, 16_000)
    ]
    assert Audio(b"".join(parts)).seconds == pytest.approx(sum(Audio(part).seconds for part in parts), abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "codec", "options"), [("webm", "libopus", {}), ("mp3", "libmp3lame", {"write_xing": "0"})]
)
def test_a_recording_with_a_hole_is_refused(kind, codec, options, tmp_path):
    data = muxed(tmp_path / "clip", kind, codec, hiss(2), **options).read_bytes()
    with pytest.raises(MediaError, match="damaged"):
        Audio(data[:5000] + bytes(1000) + data[6000:])


def test_a_wav_whose_header_fell_behind_is_read_to_its_end_but_a_tag_is_not_sound():
    whole = recorded(tone(16_000))
    assert Audio(recorded(tone(16_000, 0.25))[:44] + whole[44:]) == Audio(whole)
    for tag in (b"TAG".ljust(128), b"LIST\4\0\0\0INFO", b"\0"):
        assert Audio(whole + tag) == Audio(whole)


def test_a_rare_format_in_which_a_cut_would_pass_is_refused():
    with pytest.raises(MediaError, match="save it as WAV"):
        Audio(recorded(tone(16_000), kind="VOC"))


@pytest.mark.parametrize("gains", [(1, -1), (1, -0.8), (0, 1, -1), (1, 1, -1, -1)], ids=str)
def test_an_inverted_channel_does_not_cancel_another(gains):
    channels = tone(16_000)[:, None] * gains
    for clip in (Audio(channels, sample_rate=16_000), Audio(recorded(channels))):
        np.testing.assert_allclose(clip.waveform(16_000), tone(16_000) * np.abs(gains).mean(), atol=1e-4)


def test_a_channel_is_inverted_only_while_it_mirrors_the_other():
    left = hiss(15, 8000)
    right = np.concatenate([left[:40_000], -left[40_000:80_000], left[80_000:]])
    mixed = Audio(np.stack([left, right]), sample_rate=8000).waveform(8000)
    for end in (40_000, 80_000, 120_000):
        np.testing.assert_array_equal(mixed[end - 10_000 : end], left[end - 10_000 : end])
    unrelated = np.stack([left, hiss(15, 8000, seed=1)])
    np.testing.assert_allclose(Audio(unrelated, sample_rate=8000).waveform(8000), unrelated.mean(axis=0), atol=1e-7)


def test_m4_absurd_clips_are_refused(monkeypatch):
    for value in (np.nan, np.inf):
        with pytest.raises(MediaError, match="NaN or infinite"):
            Audio(np.array([0, value]), sample_rate=16_000)
        with pytest.raises(MediaError, match="NaN or infinite"):
            Audio(recorded(np.array([0, value]), subtype="FLOAT"))
    monkeypatch.setattr(audio, "_mixed", lambda *_: pytest.fail("it was decoded"))
    for rate in (1, 10_000_000):
        with pytest.raises(MediaError, match=f"rate of {rate} Hz"):
            Audio(recorded(tone(8000), rate))
    data = recorded(tone(16_000), kind="FLAC")
    with pytest.raises(MediaError, match="6 hours"):
        Audio(data[:22] + struct.pack(">I", 7 * 3600 * 16_000) + data[26:])
