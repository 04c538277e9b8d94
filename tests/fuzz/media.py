"""Clips in every container, and pictures in the common formats."""

import numpy as np

import edge
from edge.media import audio
from tests.fuzz.damage import damaged, edited
from tests.support.media_files import muxed, recorded, saved, tone

_SCRAPS = [b"ID3\4\0\0\0\0\0\5", b"TAG", b"OggS", b"\xff\xfb\x90\0", b"data", b"moov", b"\xff" * 8, bytes(8)]
_MUXED = [("mp4", "aac"), ("webm", "libopus"), ("matroska", "aac"), ("adts", "aac"), ("ogg", "libopus")]


def prepare(folder):
    kinds = ["WAV", "WAVEX", "RF64", "W64", "AIFF", "CAF", "AU", "NIST", "FLAC", "OGG", "MP3"]
    clips = [recorded(tone(16_000, 0.1), kind=kind) for kind in kinds]
    clips += [muxed(folder / kind, kind, codec, tone(48_000, 0.1)).read_bytes() for kind, codec in _MUXED]
    pixels = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)
    pictures = [saved(pixels, kind) for kind in ("PNG", "JPEG", "GIF", "BMP", "TIFF", "WEBP", "HEIF")]

    def attempt(random):
        is_clip = random.random() < 0.85
        data = random.choice(clips if is_clip else pictures)
        if is_clip and random.random() < 0.15:
            data += random.choice([data, random.choice(clips)])
        if random.random() < 0.3:
            data = edited(data, random, _SCRAPS)
        else:
            data = bytes(damaged(data, random, [range(64), range(min(400, len(data))), range(len(data))]))
        if is_clip:
            assert np.isfinite(audio.read(data, None).samples()).all()
        else:
            np.asarray(edge.Image(data).pixels)

    return attempt
