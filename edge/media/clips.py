"""Decodes a clip into mono float32 samples, a block at a time."""

import array
import os
import struct
from collections.abc import Iterable, Iterator
from typing import IO, Any, Literal

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from edge.errors import MediaError, UsageError
from edge.media.inputs import Watch, damaged, opened

MAX_HOURS = 6
MAX_SAMPLES = 1 << 30  # 4 GiB, which those hours reach just above 48 kHz
MIN_RATE = 1_000
MAX_RATE = 768_000
MAX_CHANNELS = 64  # of an array, where more means that it is not a waveform

_BLOCK = 2**18
_UNKNOWN_LENGTH = 2**63 - 1
_UNRECOGNISED = 1  # libsndfile's SF_ERR_UNRECOGNISED_FORMAT
_EBML, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_MP3_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}  # by MPEG version

Samples = NDArray[np.float32]


def read(source: object, rate: int | None, watch: Watch | None = None) -> tuple[str, Samples, int]:
    """A name for messages, samples that share nothing with `source`, and their rate."""
    if isinstance(source, np.ndarray):
        if rate is None:
            raise UsageError("an array does not say its rate; give sample_rate")
        if not MIN_RATE <= rate <= MAX_RATE:
            raise UsageError(f"sample_rate must be from {MIN_RATE} to {MAX_RATE} Hz, not {rate}")
        return "the clip", _from_array("the clip", source, rate), rate
    if rate is not None:
        raise UsageError("sample_rate is only for NumPy arrays; a file says its own rate")
    with opened(source, "clip") as (name, file):
        if (declared := _declared_size(file)) > _size(file):
            raise damaged(name, f"it has {_size(file)} of its {declared} bytes")
        if container := _container(file):
            return name, *_from_container(name, file, container, watch)
        return name, *_from_sound_file(name, file, watch)


def resample(samples: Samples, rate: int, wanted: int) -> Samples:
    if rate == wanted or not len(samples):
        return samples.view()
    return np.asarray(soxr.resample(samples, rate, wanted), dtype=np.float32)


def _check(name: str, rate: int, frames: float, watch: Watch | None = None) -> None:
    if not MIN_RATE <= rate <= MAX_RATE:
        raise MediaError(f"{name} has a sample rate of {rate} Hz; save it at {MIN_RATE} to {MAX_RATE} Hz")
    if frames > MAX_HOURS * 3600 * rate:
        raise MediaError(f"{name} is longer than the limit of {MAX_HOURS} hours; split it")
    if frames > MAX_SAMPLES:
        raise MediaError(f"{name} has more than the limit of {MAX_SAMPLES:,} samples; split it, or lower its rate")
    if watch:
        watch(frames, rate)


def _mixed(name: str, blocks: Iterable[NDArray[Any]], rate: int, watch: Watch | None = None) -> Samples:
    """Join blocks of [samples, channels]. The result grows in place, as a header's length cannot be trusted."""
    samples = array.array("f")
    for block in blocks:
        _check(name, rate, len(samples) + len(block), watch)
        with np.errstate(all="ignore"):
            mono = block.mean(axis=1, dtype=np.float64)
            if block.dtype.kind != "f":
                half = 2.0 ** (8 * block.dtype.itemsize - 1)
                mono = mono / half - (block.dtype.kind == "u")
            mono = mono.astype(np.float32)
        if not np.isfinite(mono).all():
            raise MediaError(f"{name} has samples that are NaN or infinite; replace them with zeros")
        samples.frombytes(mono.tobytes())
    return np.frombuffer(samples, dtype=np.float32)


def _from_array(name: str, values: NDArray[Any], rate: int) -> Samples:
    shape = list(values.shape)
    if values.dtype.kind not in "fiu":
        raise UsageError(f"a clip's array must hold floats or integers, not {values.dtype}")
    if values.ndim not in (1, 2) or (values.ndim == 2 and min(shape) > MAX_CHANNELS):
        raise UsageError(f"a clip's array must be [samples], [samples, channels] or [channels, samples], not {shape}")
    values = np.asarray(values)
    if values.ndim == 1:
        values = values[:, None]
    elif shape[0] < shape[1] and shape != [1, 2]:  # channels are the shorter side, but for one stereo sample
        values = values.T
    frames = len(values) if values.size else 0
    _check(name, rate, frames)
    return _mixed(name, (values[start : start + _BLOCK] for start in range(0, frames, _BLOCK)), rate)


class _Sequential(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        # Else soundfile seeks after every read, which garbles MP3 and fails at the end of a streamed FLAC.
        return False


def _from_sound_file(name: str, file: IO[bytes], watch: Watch | None) -> tuple[Samples, int]:
    view = _checked(name, file)
    try:
        sound = _Sequential(view)
    except soundfile.LibsndfileError as error:
        if error.code != _UNRECOGNISED:
            raise
        raise MediaError(f"{name} is not a clip that can be read; save it as WAV, FLAC, OGG, MP3 or AIFF") from error
    with sound:
        rate = int(sound.samplerate)
        declared = sound.frames if view.has_length and sound.frames != _UNKNOWN_LENGTH else 0
        _check(name, rate, declared, watch)
        samples = _mixed(name, _sound_blocks(sound), rate, watch)
    if len(samples) < declared:
        raise damaged(name, f"it has {len(samples)} of its {declared} samples")
    return samples, rate


def _sound_blocks(sound: _Sequential) -> Iterator[Samples]:
    while len(block := sound.read(_BLOCK // sound.channels, dtype="float32", always_2d=True)):
        yield block


def _from_container(name: str, file: IO[bytes], kind: str, watch: Watch | None) -> tuple[Samples, int]:
    try:
        import av
    except ImportError as error:
        raise MediaError(f"{name} is M4A, AAC or WebM, which needs an extra: pip install 'edge-lm[av]'") from error

    # With the format fixed and no protocol allowed, nothing in the file can make FFmpeg open another.
    options = {"protocol_whitelist": "none"}
    with av.open(_View(file), "r", format=kind, options=options, metadata_errors="ignore") as container:
        if not container.streams.audio:
            raise MediaError(f"{name} has no sound track")
        stream = container.streams.audio[0]
        if stream.codec_context is None:
            raise MediaError(f"{name} has a sound track that cannot be decoded; save it as WAV or FLAC")
        if not (rate := stream.rate):
            raise damaged(name, "it has no whole frame")
        # Raw AAC has no length of its own, only FFmpeg's guess from the bit rate.
        seconds = 0 if kind == "aac" else (container.duration or 0) / av.time_base
        _check(name, rate, seconds * rate, watch)

        def blocks() -> Iterator[NDArray[Any]]:
            for packet in container.demux(stream):
                if packet.is_corrupt:
                    raise damaged(name, "a packet is incomplete")
                for frame in packet.decode():
                    if frame.sample_rate != rate:
                        raise MediaError(f"{name} changes its sample rate midway; save it as WAV or FLAC")
                    values = frame.to_ndarray()
                    yield values.T if frame.format.is_planar else values.reshape(frame.samples, -1)

        return _mixed(name, blocks(), rate, watch), rate


class _View:
    """A file with `cut` bytes at `at` replaced by `patch`. It has no name, so no decoder goes by the extension."""

    def __init__(self, file: IO[bytes], at: int = 0, cut: int = 0, patch: bytes = b"", has_length: bool = True) -> None:
        self.has_length = has_length
        self._file, self._at, self._patch = file, at, patch
        self._shift = len(patch) - cut
        self._size = _size(file) + self._shift
        self._position = 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def read(self, count: int) -> bytes:
        start, end = self._position, min(self._position + count, self._size)
        after = max(start, self._at + len(self._patch))
        data = (
            _peek(self._file, start, min(end, self._at) - start)
            + self._patch[max(0, start - self._at) : max(0, end - self._at)]
            + _peek(self._file, after - self._shift, end - after)
        )
        self._position += len(data)
        return data


def _container(file: IO[bytes]) -> str | None:
    """FFmpeg's name for the format, if it is one of those that are left to FFmpeg."""
    start = _peek(file, _after_id3(file), 8)
    if start[4:] in (b"ftyp", b"moov", b"mdat", b"wide"):
        return "mp4"
    if start[:4] == _EBML:
        return "matroska"
    return "aac" if int.from_bytes(start[:2], "big") & 0xFFF6 == 0xFFF0 else None


def _declared_size(file: IO[bytes]) -> int:
    """The size that an AU, W64, CAF or WebM file says it has. 0 for a stream, and for other formats."""
    start = _peek(file, 0, 128).ljust(128, b"\0")
    if start[:4] == b".snd":
        length = int.from_bytes(start[8:12], "big")
        return 0 if _is_placeholder(length) else int.from_bytes(start[4:8], "big") + length
    if start[:4] == b"riff":
        length = int.from_bytes(start[16:24], "little")
        return length if length < 2**62 else 0
    if start[:4] == b"caff":
        at = 8
        while len(chunk := _peek(file, at, 12)) == 12 and (length := int.from_bytes(chunk[4:], "big")) < 2**63:
            at += 12 + length
            if chunk[:4] == b"data":
                break
        return at
    if start[:4] == _EBML and (at := start.find(_SEGMENT, 0, 100) + 4) >= 4:
        width = 9 - start[at].bit_length()
        unknown = 2 ** (7 * width) - 1
        length = int.from_bytes(start[at : at + width], "big") & unknown
        return 0 if length == unknown else at + width + length
    return 0


def _checked(name: str, file: IO[bytes]) -> _View:
    """The file as libsndfile must see it to read all of it. Left alone, it takes a cut file for a shorter clip."""
    start = _peek(file, 0, 12)
    if start[:4] in (b"RIFF", b"RF64", b"RIFX") and start[8:] == b"WAVE":
        return _chunks(name, file, "big" if start[:4] == b"RIFX" else "little", b"data")
    if start[:4] == b"FORM" and start[8:] in (b"AIFF", b"AIFC"):
        return _chunks(name, file, "big", b"SSND")
    if start[:4] == b"OggS":
        _check_pages(name, file)
    first = _after_id3(file)
    header = int.from_bytes(_peek(file, first, 4), "big")
    if header & 0xFFE00000 == 0xFFE00000:
        return _mpeg(name, file, first, header)
    return _View(file)


def _chunks(name: str, file: IO[bytes], order: Literal["big", "little"], wanted: bytes) -> _View:
    size, at, wide = _size(file), 12, 0
    while len(chunk := _peek(file, at, 8)) == 8:
        length, left = int.from_bytes(chunk[4:], order), size - at - 8
        if chunk[:4] == b"ds64":
            wide = int.from_bytes(_peek(file, at + 16, 8), order)
        if chunk[:4] == wanted:
            finished = int.from_bytes(_peek(file, 4, 4), order) == size - 8
            streamed = (length > left and _is_placeholder(length)) or (length == 0 and not finished)
            if streamed and not wide:
                return _View(file, at + 4, 4, min(left, 0xFFFFFFFF).to_bytes(4, order))
            if (wide or length) > left:
                raise damaged(name, f"it has {left} of its {wide or length} bytes of samples")
            return _View(file)
        at += 8 + length + length % 2
    if at < size:
        raise damaged(name, "it ends inside its header")
    return _View(file)


def _is_placeholder(length: int) -> bool:
    """Programs that write to a pipe declare about 2 or 4 GiB, each rounded in its own way."""
    return 0x7EFF0000 <= length <= 0x80010000 or length >= 0xFFFF0000


def _check_pages(name: str, file: IO[bytes]) -> None:
    size, at = _size(file), 0
    while (page := _peek(file, at, 27 + 255)) and b"OggS".startswith(page[:4]):
        segments = page[26] if len(page) > 26 else 0
        at += 27 + segments + sum(page[27 : 27 + segments])
    if at > size:
        raise damaged(name, "its last page is incomplete")


def _mpeg(name: str, file: IO[bytes], first: int, header: int) -> _View:
    version, layer, rate = header >> 19 & 3, header >> 17 & 3, header >> 10 & 3
    if layer != 1 or version == 1 or rate == 3:
        return _View(file, has_length=False)
    mono = header >> 6 & 3 == 3
    side = (17 if mono else 32) if version == 3 else (9 if mono else 17)
    tag, flags, _, length = struct.unpack(">4sIII", _peek(file, first + 4 + side, 16))
    left = _size(file) - first
    if tag in (b"Xing", b"Info"):
        # Some encoders count the tags as well, and the samples are counted later in any case.
        if flags & 3 == 3 and left < 0.99 * (length - first):
            raise damaged(name, f"it has {left} of its {length} bytes")
        return _View(file, has_length=bool(flags & 1))
    # Without a count of frames, libsndfile guesses one from the first frame and stops there. Give it one too high.
    header = header & 0xFFFF0DFF | 0x19000  # no checksum, no padding, and the ninth bit rate
    frame_size = (144 * 128_000 if version == 3 else 72 * 80_000) // _MP3_RATES[version][rate]
    frame = struct.pack(f">I{side}x4sII", header, b"Xing", 1, min(left, 2**31 - 1))
    return _View(file, first, 0, frame.ljust(frame_size, b"\0"), has_length=False)


def _after_id3(file: IO[bytes]) -> int:
    at = 0
    while len(tag := _peek(file, at, 10)) == 10 and tag[:3] == b"ID3":
        at += (20 if tag[5] & 0x10 else 10) + (tag[6] << 21 | tag[7] << 14 | tag[8] << 7 | tag[9])
    return at


def _size(file: IO[bytes]) -> int:
    return file.seek(0, os.SEEK_END)


def _peek(file: IO[bytes], at: int, count: int) -> bytes:
    if count <= 0:
        return b""
    file.seek(at)
    return file.read(count)
