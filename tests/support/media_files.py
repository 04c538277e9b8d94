"""Pictures and clips in the formats that people save."""

import io
import struct
import zlib

import av
import numpy as np
import pillow_heif
import soundfile
from PIL import Image as Pillow


def saved(picture, kind, **options):
    picture = Pillow.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    file = io.BytesIO()
    if kind == "HEIF":
        pillow_heif.from_pillow(picture).save(file, **options)
    else:
        picture.save(file, kind, **options)
    return file.getvalue()


def png(width, height, depth=8, colour=0, row=b"", key=None):
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    chunks = [b"IHDR" + header, *([b"tRNS" + key] if key else []), b"IDAT" + zlib.compress(b"\0" + row), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def recorded(samples, rate=16_000, kind="WAV", subtype=None, **options):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=kind, **options)
    return file.getvalue()


def muxed(path, kind, codec, samples, rate=48_000, **options):
    with av.open(str(path), "w", format=kind, options=options) as container:
        stream = container.add_stream(codec, rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.stack([1.5 * samples, 0.5 * samples]), "fltp", "stereo")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def tone(rate, seconds=1.0):
    return (0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)).astype(np.float32)
