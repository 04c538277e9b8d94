"""Parses the container of a sound file, to check that it is whole and to make the decoders read all of it.

On their own, libsndfile and FFmpeg take a cut file for a shorter clip, skip over damage, and stop after the first of
two joined files. libsndfile's log (`extra_info`) notes some cuts, but it cannot replace these checks: it reports a
streamed WAV in the same words as a cut one, and it misses cuts in other formats.
"""

import os
import re
import struct
import zlib
from collections.abc import Iterator
from typing import IO, Literal

from edge.errors import MediaError
from edge.media.files import damaged

# libsndfile's names for the formats that are checked. It also reads some rare ones, and notices no cut in those.
SNDFILE_FORMATS = ("WAV", "WAVEX", "RF64", "W64", "AIFF", "CAF", "AU", "NIST", "FLAC", "OGG", "MP3")

_EBML = b"\x1a\x45\xdf\xa3"
_SEGMENT = b"\x18\x53\x80\x67"
_CLUSTER = b"\x1f\x43\xb6\x75"
_OGG_HEADER = struct.Struct("<5xB8xIIIB")  # flags, stream, page number, checksum, count of segments
_OGG_FIRST_PAGE = 2
_OGG_LAST_PAGE = 4
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_MPEG_SYNC = 0xFFE00000  # the bits that are set in every frame's header
_MPEG_1 = 3
_MPEG_RESERVED = 1  # not a version
_LAYER_3 = 1
_LAYER_2 = 2
_MPEG_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}  # by MPEG version
_MPEG_1_KBPS = {
    _LAYER_3: (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    _LAYER_2: (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
}
_MPEG_2_KBPS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_MISCOUNT = 100  # bytes by which a writer may overstate raw samples, when it counts its header or padding among them
_LONGEST_TAG = 1 << 16  # bytes that are searched for more sound, after what seems to be the end


class View:
    """A virtual file that joins `pieces`: byte ranges of `file`, and literal bytes. By default it is all of `file`.

    It has no name, so no decoder goes by the extension. `has_length` says whether the length in its header is true.
    """

    def __init__(self, file: IO[bytes], *pieces: range | bytes, has_length: bool = True) -> None:
        self.has_length = has_length
        self._file = file
        self._pieces = pieces or (range(_size(file)),)
        self._size = sum(map(len, self._pieces))
        self._position = 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def read(self, count: int) -> bytes:
        data = b""
        start = self._position
        for piece in self._pieces:
            wanted = piece[start : start + count - len(data)]
            data += wanted if isinstance(wanted, bytes) else _peek(self._file, wanted.start, len(wanted))
            start = max(0, start - len(piece))
        self._position += len(data)
        return data


def ffmpeg_format(file: IO[bytes]) -> str | None:
    """FFmpeg's name for the format, if it is one of those that are left to FFmpeg."""
    start = _peek(file, _after_id3(file), 8)
    if start[4:] in (b"ftyp", b"moov", b"mdat", b"wide"):
        return "mp4"
    if start[:4] == _EBML:
        return "matroska"
    is_adts = int.from_bytes(start[:2], "big") & 0xFFF6 == 0xFFF0
    return "aac" if is_adts else None


def whole_parts(name: str, file: IO[bytes]) -> list[View]:
    """Split a file into the recordings that were joined in it; most have one. Raises if it is cut or damaged."""
    start = _peek(file, 0, 12)
    if start[:4] in (b"RIFF", b"RF64", b"RIFX") and start[8:] == b"WAVE":
        return [_chunked_view(name, file, "big" if start[:4] == b"RIFX" else "little", b"data")]
    if start[:4] == b"FORM" and start[8:] in (b"AIFF", b"AIFC"):
        return [_chunked_view(name, file, "big", b"SSND")]
    if start[:4] == b"OggS":
        return [View(file, link) for link in _ogg_links(name, file)]
    first = _after_id3(file)
    kind = ffmpeg_format(file)
    if kind is None and _word(file, first) & _MPEG_SYNC == _MPEG_SYNC:
        return [_mpeg_view(name, file, part) for part in _mpeg_parts(name, file, first)]
    if kind == "mp4":
        declared = _mp4_size(name, file, first)
    elif kind == "matroska":
        declared = _matroska_size(name, file, first)
    else:
        declared = _declared_size(file)
    if declared > _size(file) + (0 if kind else _MISCOUNT):
        raise damaged(name, f"it has {_size(file)} of its {declared} bytes")
    if declared and not kind:
        _require_one_recording(name, file, declared)
    return [View(file)]


def _require_one_recording(name: str, file: IO[bytes], end: int) -> None:
    """Refuse a file that begins again where its samples end, or after a byte of padding."""
    if _peek(file, 0, 4) in _peek(file, end, 5):
        raise _joined(name)


def _joined(name: str) -> MediaError:
    return MediaError(f"{name} is several files joined end to end; give them one at a time")


# Formats with one header


def _declared_size(file: IO[bytes]) -> int:
    """The size that an AU, W64, CAF or NIST SPHERE file says it has. 0 for a stream, and for other formats."""
    start = _peek(file, 0, 128).ljust(128, b"\0")
    if start[:4] == b".snd":
        length = int.from_bytes(start[8:12], "big")
        return 0 if _is_placeholder(length) else int.from_bytes(start[4:8], "big") + length
    if start[:4] == b"riff":
        length = int.from_bytes(start[16:24], "little")
        return length if length < 2**62 else 0
    if start[:4] == b"caff":
        at = 8
        while len(chunk := _peek(file, at, 12)) == 12:
            length = int.from_bytes(chunk[4:], "big")
            if length >= 2**63:  # negative, which stands for the rest of the file
                break
            at += 12 + length
            if chunk[:4] == b"data":
                break
        return at
    if start[:8] == b"NIST_1A\n":
        header = _peek(file, 0, 1024)
        if b"embedded-" in header:  # the samples are compressed
            return 0
        fields = {key: int(value) for key, value in re.findall(rb"(\w+) -i (\d+)", header)}
        frame = fields.get(b"channel_count", 1) * fields.get(b"sample_n_bytes", 1)
        return int(start[8:16]) + fields.get(b"sample_count", 0) * frame
    return 0


def _chunked_view(name: str, file: IO[bytes], order: Literal["big", "little"], wanted: bytes) -> View:
    """Check a WAV or AIFF file, whose samples are in the `wanted` chunk. Mends a length that was never filled in."""
    size = _size(file)
    at = 12
    rf64_length = 0  # the length that RF64 gives in place of the chunk's own
    while len(chunk := _peek(file, at, 8)) == 8:
        length = int.from_bytes(chunk[4:], order)
        left = size - at - 8
        if chunk[:4] == b"ds64":
            rf64_length = int.from_bytes(_peek(file, at + 16, 8), order)
        if chunk[:4] == wanted:
            finished = int.from_bytes(_peek(file, 4, 4), order) == size - 8
            streamed = length > left and _is_placeholder(length)
            # A recorder that dies leaves the length that it last wrote, with more samples after those.
            stale = not finished and (length == 0 or _samples_follow(file, at + 8 + length))
            if (streamed or stale) and not rf64_length:
                true_length = min(left, 0xFFFFFFFF).to_bytes(4, order)
                return View(file, range(at + 4), true_length, range(at + 8, size))
            declared = rf64_length or length
            if declared > left + _MISCOUNT:
                raise damaged(name, f"it has {left} of its {declared} bytes of samples")
            _require_one_recording(name, file, at + 8 + declared)
            return View(file)
        at += 8 + length + length % 2
    if at < size:
        raise damaged(name, "it ends inside its header")
    return View(file)


def _samples_follow(file: IO[bytes], at: int) -> bool:
    """Whether what lies past the end of a chunk is neither padding, a tag, nor a chunk that fits in the file."""
    after = _peek(file, at, 9)
    return len(after) == 9 and not re.match(rb"(?s)\0?(ID3|TAG|APET|[ -~]{4}(...\0|\0))", after)


def _is_placeholder(length: int) -> bool:
    """Whether a length stands for "unknown". Programs that write to a pipe declare about 2 or 4 GiB."""
    return 0x7EFF0000 <= length <= 0x80010000 or length >= 0xFFFF0000


# MP4 and Matroska


def _mp4_size(name: str, file: IO[bytes], at: int) -> int:
    """The size that an MP4 file declares, which is where its last box ends."""
    movies = 0
    while len(box := _peek(file, at, 16)) >= 8 and box[4:8].isalnum():
        if box[4:8] == b"moov":
            movies += 1
        if movies > 1:
            raise _joined(name)
        length = int.from_bytes(box[:4], "big")
        if length == 1:
            length = int.from_bytes(box[8:], "big")
        if length < 8:  # 0 stands for the rest of the file
            break
        if at + length > _size(file) and box[4:8] not in (b"moov", b"moof", b"mdat"):
            break  # a phone's own trailer, or a box that holds no sound
        at += length
    return at


def _matroska_size(name: str, file: IO[bytes], at: int) -> int:
    """The size that a Matroska file declares, which is where its last element ends.

    A live recording gives no size for its segment and clusters, only for blocks.
    """
    segment_end = None
    while at != segment_end and (header := _peek(file, at, 12)):
        header = header.ljust(12, b"\xff")
        id_width = 9 - header[0].bit_length()
        size_width = 9 - header[id_width].bit_length()
        if id_width > 4 or size_width > 8:
            raise damaged(name, f"nothing can be read at byte {at}")
        unknown = (1 << 7 * size_width) - 1
        length = int.from_bytes(header[id_width : id_width + size_width], "big") & unknown
        at += id_width + size_width
        if length != unknown and at + length > _size(file):
            return at + length
        if header[:4] == _SEGMENT and length not in (0, unknown):
            segment_end = at + length
        if header[:4] not in (_SEGMENT, _CLUSTER):
            at += length
    return at


# Ogg


def _ogg_links(name: str, file: IO[bytes]) -> Iterator[range]:
    """Yield the byte range of each link in a chained Ogg file, and check every page on the way.

    A link holds one or more streams. A stream's pages are numbered, and its last page is marked.
    """
    next_pages: dict[int, int] = {}  # the page number that is due in each stream that has not ended
    start = 0
    at = 0
    while (header := _peek(file, at, _OGG_HEADER.size + 255)) and b"OggS".startswith(header[:4]):
        flags, stream, number, checksum, segments = _OGG_HEADER.unpack_from(header.ljust(_OGG_HEADER.size, b"\0"))
        segment_lengths = header[_OGG_HEADER.size :][:segments]
        length = _OGG_HEADER.size + segments + sum(segment_lengths)
        page = _peek(file, at, length)
        if len(page) < length:
            raise damaged(name, "its last page is incomplete")
        if _ogg_checksum(page) != checksum:
            raise damaged(name, f"the page at byte {at} fails its checksum")
        at += length
        if flags & _OGG_FIRST_PAGE and stream not in next_pages:
            next_pages[stream] = number
        if stream not in next_pages and not segments:
            continue  # some encoders mark the end once more, on an empty page
        if next_pages.get(stream) != number:
            raise damaged(name, f"a page is missing before byte {at - length}")
        next_pages[stream] += 1
        if flags & _OGG_LAST_PAGE:
            del next_pages[stream]
        if not next_pages:
            yield range(start, at)
            start = at
    if next_pages:
        raise damaged(name, "its last page is missing")
    if b"OggS" in _peek(file, at, _LONGEST_TAG):
        raise damaged(name, f"nothing can be read at byte {at}")


def _ogg_checksum(page: bytes) -> int:
    """Ogg's CRC is zlib's with the bits in the other order, and with no inversion before or after."""
    blanked = page[:22] + bytes(4) + page[26:]
    mirrored = zlib.crc32(blanked.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int(f"{mirrored:032b}"[::-1], 2)


# MP3


def _mpeg_parts(name: str, file: IO[bytes], first: int) -> Iterator[range]:
    """Yield the byte range of each MP3 file that was joined into this one.

    They are decoded one by one, because a decoder stops where the first ends, or where the rate changes.
    """
    size = _size(file)
    start: int | None = first
    while start is not None:
        end, complete = _mpeg_run(file, start)
        if end > size:
            raise damaged(name, "its last frame is incomplete")
        following = _next_mpeg_frame(file, end) if end > start else None
        tagged = _peek(file, end, 3) in (b"ID3", b"TAG", b"APE")
        if following not in (None, end) and not (complete or tagged):
            raise damaged(name, f"nothing can be read at byte {end}")
        yield range(start, end if complete or following else size)
        start = following


def _mpeg_run(file: IO[bytes], start: int) -> tuple[int, bool]:
    """Walk the frames of one format. Returns where they end, and whether the count in the Xing frame was reached."""
    stated = _xing_frames(file, start)
    wanted = _mpeg_format(_word(file, start))
    at = start
    frames = 0
    while True:
        header = _word(file, at)
        length = _mpeg_frame_size(header)
        if not length or _mpeg_format(header) != wanted:
            return at, False
        at += length
        if frames == stated:
            return at, True
        frames += 1


def _mpeg_format(header: int) -> tuple[int, int]:
    """What stays the same in one recording: the version, the layer, the rate, and whether it is mono."""
    return header & 0x1E0C00, _side_info_size(header)


def _next_mpeg_frame(file: IO[bytes], at: int) -> int | None:
    """Find where frames go on after any tags. Three must come in a row, as a cover picture may look like one."""
    if _peek(file, at, 3) == b"TAG":
        at += 128
    at = _after_id3(file, at)
    for match in re.finditer(b"\xff", _peek(file, at, _LONGEST_TAG)):
        end = at + match.start()
        for _ in range(3):
            if not (length := _mpeg_frame_size(_word(file, end))):
                break
            end += length
        else:
            return at + match.start()
    return None


def _mpeg_frame_size(header: int) -> int:
    """A frame's size in bytes, or 0 unless `header` starts a frame of layer 2 or 3 that states its bit rate."""
    version = header >> 19 & 3
    layer = header >> 17 & 3
    bit_rate = header >> 12 & 15
    rate = header >> 10 & 3
    if header & _MPEG_SYNC != _MPEG_SYNC or version == _MPEG_RESERVED or layer not in _MPEG_1_KBPS:
        return 0
    if bit_rate in (0, 15) or rate == 3:  # free or reserved values
        return 0
    kbps_table = _MPEG_1_KBPS[layer] if version == _MPEG_1 else _MPEG_2_KBPS
    kbps = kbps_table[bit_rate - 1]
    samples = 576 if layer == _LAYER_3 and version != _MPEG_1 else 1152
    padding = header >> 9 & 1
    return samples * kbps * 125 // _MPEG_RATES[version][rate] + padding


def _side_info_size(header: int) -> int:
    mono = header >> 6 & 3 == 3
    if header >> 19 & 3 == _MPEG_1:
        return 17 if mono else 32
    return 9 if mono else 17


def _xing_frames(file: IO[bytes], at: int) -> int | None:
    """How many frames follow this one, if it is a Xing or Info frame that says so."""
    at += 4 + _side_info_size(_word(file, at))
    if _peek(file, at, 4) in (b"Xing", b"Info") and _word(file, at + 4) & 1:
        return _word(file, at + 8) or None
    return None


def _mpeg_view(name: str, file: IO[bytes], part: range) -> View:
    """A view of one MP3 recording that libsndfile will read to its end."""
    header = _word(file, part.start)
    version = header >> 19 & 3
    layer = header >> 17 & 3
    rate = header >> 10 & 3
    if layer != _LAYER_3 or version == _MPEG_RESERVED or rate == 3:
        return View(file, part, has_length=False)
    side = _side_info_size(header)
    tag, flags, _, length = struct.unpack(">4sIII", _peek(file, part.start + 4 + side, 16))
    if tag in (b"Xing", b"Info"):
        # Some encoders count the tags as well, and the samples are counted later in any case.
        if flags & 3 == 3 and part.stop < 0.99 * length:
            raise damaged(name, f"it has {len(part)} of its {length} bytes")
        if _xing_frames(file, part.start):
            return View(file, part)
        part = part[_mpeg_frame_size(header) :]
    # Without a count of frames, libsndfile guesses one from the first frame and stops there. Give it one too high.
    header = header & 0xFFFF0DFF | 0x19000  # no checksum, no padding, and the ninth bit rate
    frame = struct.pack(f">I{side}x4sII", header, b"Xing", 1, min(len(part), 2**31 - 1))
    return View(file, frame.ljust(_mpeg_frame_size(header), b"\0"), part, has_length=False)


# Bytes


def _after_id3(file: IO[bytes], at: int = 0) -> int:
    while len(tag := _peek(file, at, 10)) == 10 and tag[:3] == b"ID3":
        has_footer = tag[5] & 0x10
        length = tag[6] << 21 | tag[7] << 14 | tag[8] << 7 | tag[9]
        at += length + (20 if has_footer else 10)
    return at


def _size(file: IO[bytes]) -> int:
    return file.seek(0, os.SEEK_END)


def _peek(file: IO[bytes], at: int, count: int) -> bytes:
    if count <= 0:
        return b""
    file.seek(at)
    return file.read(count)


def _word(file: IO[bytes], at: int) -> int:
    return int.from_bytes(_peek(file, at, 4), "big")
