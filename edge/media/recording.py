"""Encodes mono samples as the bytes of a sound file."""

import io
import struct
from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray

from edge.errors import UsageError

# For each format, libsndfile's container and encoding, and its media type.
FORMATS = {
    "wav": ("WAV", "PCM_16", "audio/wav"),
    "flac": ("FLAC", "PCM_16", "audio/flac"),
    "mp3": ("MP3", "MPEG_LAYER_III", "audio/mpeg"),
    "opus": ("OGG", "OPUS", "audio/ogg"),
    "pcm": ("RAW", "PCM_16", "audio/pcm"),
}

_BLOCK = 1 << 16  # samples; some of libsndfile's encoders take the room for a whole write from the stack
_UNKNOWN_SIZE = 0xFFFFFFFF


def format_of(path: Path) -> str:
    """The format that a path's suffix names."""
    suffix = path.suffix.lower().removeprefix(".")
    if suffix not in FORMATS:
        raise UsageError(f"{path} names no format for sound: end it with one of .{', .'.join(FORMATS)}")
    return suffix


def encode_samples(samples: NDArray[np.float32], rate: int, form: str) -> bytes:
    """Encode samples as a whole file. `form` is a key of FORMATS."""
    container, encoding, _ = FORMATS[form]
    if not soundfile.check_format(container, encoding):
        raise UsageError(f"this machine's libsndfile cannot write {form}: choose wav")
    buffer = io.BytesIO()
    endian = "LITTLE" if form == "pcm" else None
    with soundfile.SoundFile(buffer, "w", rate, 1, encoding, endian, container) as file:
        for start in range(0, len(samples), _BLOCK):
            file.write(samples[start : start + _BLOCK].clip(-1, 1))
    return buffer.getvalue()


def endless_wav_header(rate: int) -> bytes:
    """A WAV header for `pcm` data whose length is not yet known. Players read on to the end of the stream."""
    layout = struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, rate, 2 * rate, 2, 16)
    size = struct.pack("<I", _UNKNOWN_SIZE)
    return b"RIFF" + size + b"WAVE" + layout + b"data" + size
