"""Decodes a clip into mono float32 samples, a block at a time."""

import array
import contextlib
import hashlib
import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from edge.errors import MediaError, UsageError
from edge.media import containers
from edge.media.downmix import Downmix
from edge.media.files import damaged, decoder_errors, open_source

MAX_HOURS = 6
MAX_SAMPLES = 1 << 30  # 4 GiB; a clip of MAX_HOURS reaches this just above 48 kHz
MIN_RATE = 1_000
MAX_RATE = 768_000
MAX_CHANNELS = 64  # an array with more is not a waveform

_MOST_SAMPLES_AT_ONCE = 1 << 24  # 17 minutes at 16 kHz
_BLOCK = 2**18
_UNKNOWN_LENGTH = 2**63 - 1
_UNRECOGNISED = 1  # libsndfile's SF_ERR_UNRECOGNISED_FORMAT

Samples = NDArray[np.float32]
LengthCheck = Callable[[float, int], object]  # gets a number of samples and their rate, and raises if that is too long


class Clip:
    """Mono samples, or a file that is decoded when they are first needed.

    A clip that is too long for a prompt can so be refused by `declared_seconds`, at no cost.
    """

    def __init__(self, name: str, content: Samples | bytes, rate: int, declared_frames: float | None = None) -> None:
        self.name = name
        self.rate = rate
        self.declared_seconds = (declared_frames or len(content)) / rate
        self._content = content

    def samples(self) -> Samples:
        """They are shared, so they are read-only."""
        content = self._content
        if isinstance(content, bytes):
            file = io.BytesIO(content)
            with decoder_errors(self.name):
                content = _decode(self.name, file, containers.whole_parts(self.name, file), self.rate, None)
            self._content = content
        content.flags.writeable = False
        return content

    def digest(self) -> bytes:
        """A hash of the content, by which caches and saved chats identify it."""
        result = hashlib.sha256(f"clip {self.rate}\0".encode())
        result.update(self.samples().data)
        return result.digest()


def read(source: object, rate: int | None, check_length: LengthCheck | None = None) -> Clip:
    """Read a file or an array. With `check_length`, even a long file is decoded at once."""
    if isinstance(source, np.ndarray):
        if rate is None:
            raise UsageError("an array does not say its rate; give sample_rate")
        if not MIN_RATE <= rate <= MAX_RATE:
            raise UsageError(f"sample_rate must be from {MIN_RATE} to {MAX_RATE} Hz, not {rate}")
        return Clip("the clip", _from_array("the clip", source, rate), rate)
    if rate is not None:
        raise UsageError("sample_rate is only for NumPy arrays; a file says its own rate")
    with open_source(source, "clip") as (name, file):
        parts = containers.whole_parts(name, file)
        kind = containers.ffmpeg_format(file)
        frames, rate = _ffmpeg_length(name, parts[0], kind) if kind else _libsndfile_length(name, parts)
        _check_limits(name, rate, frames, check_length)
        if frames > _MOST_SAMPLES_AT_ONCE and check_length is None:
            file.seek(0)
            return Clip(name, file.read(), rate, frames)
        return Clip(name, _decode(name, file, parts, rate, check_length), rate)


def _decode(
    name: str, file: IO[bytes], parts: list[containers.View], rate: int, check_length: LengthCheck | None
) -> Samples:
    """Decode the recordings of a file, and join them at the rate of the first."""
    if kind := containers.ffmpeg_format(file):
        blocks = _ffmpeg_blocks(name, parts[0], kind, rate)
    else:
        blocks = itertools.chain.from_iterable(_sound_blocks(name, part, rate) for part in parts)
    return _mixed(name, blocks, rate, check_length)


def resample(samples: Samples, rate: int, target_rate: int) -> Samples:
    if rate == target_rate or not len(samples):
        return samples.view()
    return np.asarray(soxr.resample(samples, rate, target_rate), dtype=np.float32)


def _check_limits(name: str, rate: int, frames: float, check_length: LengthCheck | None = None) -> None:
    if not MIN_RATE <= rate <= MAX_RATE:
        raise MediaError(f"{name} has a sample rate of {rate} Hz; save it at {MIN_RATE} to {MAX_RATE} Hz")
    if frames > MAX_HOURS * 3600 * rate:
        raise MediaError(f"{name} is longer than the limit of {MAX_HOURS} hours; split it")
    if frames > MAX_SAMPLES:
        raise MediaError(f"{name} has more than the limit of {MAX_SAMPLES:,} samples; split it, or lower its rate")
    if check_length:
        check_length(frames, rate)


def _mixed(name: str, blocks: Iterable[NDArray[Any]], rate: int, check_length: LengthCheck | None = None) -> Samples:
    """Mix blocks of [samples, channels] down to mono, and join them.

    The result grows as the blocks come, because the length in a header cannot be trusted.
    """
    samples = array.array("f")
    downmix = Downmix(1, rate)
    for block in blocks:
        _check_limits(name, rate, len(samples) + len(block), check_length)
        if block.shape[1] != downmix.channels:
            downmix = Downmix(block.shape[1], rate)
        with np.errstate(all="ignore"):
            mono = downmix.mix(block)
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
    _check_limits(name, rate, frames)
    blocks = (values[start : start + _BLOCK] for start in range(0, frames, _BLOCK))
    return _mixed(name, blocks, rate)


class _SequentialSoundFile(soundfile.SoundFile):  # type: ignore[misc]
    """A sound file that is only read forwards.

    soundfile seeks after every read of a seekable file, which garbles MP3 and fails at the end of a streamed FLAC.
    """

    def seekable(self) -> bool:
        return False


def _libsndfile_length(name: str, parts: list[containers.View]) -> tuple[float, int]:
    """How many samples the headers declare, at the rate of the first recording, and that rate."""
    seconds = 0.0
    rates = []
    for part in parts:
        with _open_sound(name, part) as sound:
            _check_limits(name, sound.samplerate, 0)
            rates.append(int(sound.samplerate))
            seconds += _declared_frames(part, sound) / sound.samplerate
    return round(seconds * rates[0]), rates[0]


def _open_sound(name: str, part: containers.View) -> _SequentialSoundFile:
    unknown = MediaError(f"{name} is not a clip that can be read; save it as WAV, FLAC, OGG, MP3 or AIFF")
    part.seek(0)
    try:
        sound = _SequentialSoundFile(part)
    except soundfile.LibsndfileError as error:
        if error.code != _UNRECOGNISED:
            raise
        raise unknown from error
    if sound.format not in containers.SNDFILE_FORMATS:
        sound.close()
        raise unknown
    return sound


def _declared_frames(part: containers.View, sound: _SequentialSoundFile) -> int:
    """The number of samples that the header states, or 0 if it states none that can be trusted."""
    return int(sound.frames) if part.has_length and sound.frames != _UNKNOWN_LENGTH else 0


def _sound_blocks(name: str, part: containers.View, rate: int) -> Iterator[Samples]:
    """Yield one recording as blocks of [samples, channels] at `rate`. Raises if it is shorter than it declares."""
    with _open_sound(name, part) as sound:
        resampler = None if sound.samplerate == rate else soxr.ResampleStream(sound.samplerate, rate, sound.channels)
        frames = 0
        while len(block := sound.read(_BLOCK // sound.channels, dtype="float32", always_2d=True)):
            frames += len(block)
            yield resampler.resample_chunk(block) if resampler else block
        if resampler:
            yield resampler.resample_chunk(block, last=True)
        declared = _declared_frames(part, sound)
        if frames < declared:
            raise damaged(name, f"it has {frames} of its {declared} samples")


@contextlib.contextmanager
def _sound_track(name: str, file: containers.View, kind: str) -> Iterator[Any]:
    """Open the file in FFmpeg, and yield its first audio stream."""
    try:
        import av
    except ImportError as error:
        raise MediaError(f"{name} is M4A, AAC or WebM, which needs an extra: pip install 'edge-lm[av]'") from error

    # With the format fixed and no protocol allowed, nothing in the file can make FFmpeg open another.
    options = {"protocol_whitelist": "none"}
    file.seek(0)
    with av.open(file, "r", format=kind, options=options, metadata_errors="ignore") as container:
        if not container.streams.audio:
            raise MediaError(f"{name} has no sound track")
        stream = container.streams.audio[0]
        if stream.codec_context is None:
            raise MediaError(f"{name} has a sound track that cannot be decoded; save it as WAV or FLAC")
        if not stream.rate:
            raise damaged(name, "it has no whole frame")
        yield stream


def _ffmpeg_length(name: str, file: containers.View, kind: str) -> tuple[float, int]:
    """About how many samples the container declares, and their rate."""
    with _sound_track(name, file, kind) as stream:
        if kind == "aac":  # which has no length of its own, only FFmpeg's guess from the bit rate
            return 0, stream.rate
        if stream.duration:  # a film may go on after its sound
            return float(stream.duration * stream.time_base * stream.rate), stream.rate
        microseconds = stream.container.duration or 0
        return microseconds / 1e6 * stream.rate, stream.rate


def _ffmpeg_blocks(name: str, file: containers.View, kind: str, rate: int) -> Iterator[NDArray[Any]]:
    """Yield the sound track as blocks of [samples, channels]."""
    with _sound_track(name, file, kind) as stream:
        for packet in stream.container.demux(stream):
            if packet.is_corrupt:
                raise damaged(name, "a packet is incomplete")
            for frame in packet.decode():
                if frame.sample_rate != rate:
                    raise MediaError(f"{name} changes its sample rate midway; save it as WAV or FLAC")
                values = frame.to_ndarray()
                yield values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
