"""The CRC-32s that show whether a bundle is as it was written.

They are one item of the header's system metadata, which other runtimes pass over: words of eight hex digits, the first
for the header's list of sections and then one for each section's bytes.
"""

import json
import zlib
from collections.abc import Mapping, Sequence
from typing import BinaryIO

from edge.bundle.header import Section

KEY = "edge_lm_crc32"

_PIECE = 1 << 20
# Google's builder adds this item. It carries ours over when it repacks a bundle, though the sections may have changed.
_REPACKED_KEY = "uuid"


def of_section(file: BinaryIO, section: Section) -> str:
    """A section's checksum. The file is read in pieces and not mapped, so that it does not become resident."""
    checksum = 0
    file.seek(section.begin)
    for start in range(section.begin, section.end, _PIECE):
        piece = file.read(min(_PIECE, section.end - start))
        checksum = zlib.crc32(piece, checksum)
    return f"{checksum:08x}"


def encode(sections: Sequence[Section], checksums: Sequence[str]) -> str:
    """Make the value of the header's item from the checksum of each section."""
    listing = []
    for section, checksum in zip(sections, checksums, strict=True):
        items = {key.lower(): value for key, value in section.items.items()}
        listing.append([int(section.kind), items, section.begin, section.end, checksum])
    header_checksum = zlib.crc32(json.dumps(listing, sort_keys=True).encode())
    return " ".join([f"{header_checksum:08x}", *checksums])


def decode(sections: Sequence[Section], system_items: Mapping[str, str], header: bytes) -> list[str] | None:
    """Return each section's checksum, or None if the bundle has none. Raises ValueError if the header is damaged."""
    if _REPACKED_KEY in system_items:
        return None
    if KEY not in system_items:
        if KEY.encode() in header:  # items share their layout, so damage to a section's can hide this one too
            raise ValueError("the header's checksum cannot be reached")
        return None
    checksums = system_items[KEY].split(" ")[1:]
    if encode(sections, checksums) != system_items[KEY]:
        raise ValueError("the header does not match its checksum")
    return checksums
