"""Writes and maps the .litertlm container: a header, and then the sections, each on a 16 KiB boundary."""

import contextlib
import functools
import hashlib
import mmap
import os
import struct
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

from edge.bundle import checksums, header, names
from edge.bundle.header import Kind as Kind
from edge.bundle.header import Section as Section
from edge.bundle.mapping import ByteRange, PrivateMapping, evict, joined_places
from edge.bundle.tables import Flaw
from edge.errors import BundleError
from edge.storage.files import FileKind, fingerprint, replacing
from edge.storage.lease import ReadLease

_DIGEST_PIECE = 8 << 20
BLOCK = 16 * 1024

# A graph's section may hold a second TFLite model, which starts this far in and adds edge-lm's own signatures to the
# first. Other runtimes then spend no time on them. The mark follows the first model's root offset.
OWN_MODEL_AT = 64
OWN_MODEL_MARK = b"TFL3edge-lm\0"

# What the flatbuffers package raises when it follows a bad offset.
FLATBUFFER_ERRORS = (struct.error, IndexError, TypeError, ValueError, AttributeError, OverflowError)


class Extent(NamedTuple):
    """Where in the file a part has written one of its sections."""

    kind: Kind
    begin: int
    end: int
    is_guest: bool = False


@dataclass(frozen=True)
class Part:
    """A section to write: its bytes, or a function that writes them and leaves the file at their end.

    A function may write several sections, such as a graph and its weights, and then returns their extents. Those of a
    guest overlap the others, and so share bytes with them. They get `guest_items`.
    """

    kind: Kind
    content: bytes | Callable[[BinaryIO], Sequence[Extent] | None]
    items: Mapping[str, str] = field(default_factory=dict)
    guest_items: Mapping[str, str] = field(default_factory=dict)


def _is_bundle(path: Path) -> bool:
    """Whether a file is a bundle. Its suffix is enough, so that converting again can replace a damaged one."""
    with path.open("rb") as file:
        return path.suffix == ".litertlm" or file.read(len(header.MAGIC)) == header.MAGIC


BUNDLE_FILE = FileKind("a bundle", _is_bundle, private=False, cached=True)


def write_bundle(path: Path, parts: Sequence[Part], *, with_checksums: bool = True) -> None:
    """Write a bundle atomically. The header has no date or random id, so equal parts give equal bytes."""
    with replacing(path, BUNDLE_FILE) as draft, draft.open("r+b") as file:
        sections = []
        file.seek(BLOCK)
        for part in parts:
            sections += _write_part(file, part)
        system_items = {"Authors": "edge-lm"}
        if with_checksums:
            # A graph's weights are not written in order, so its checksum comes from reading it back.
            sums = [checksums.of_section(file, section) for section in sections]
            system_items[checksums.KEY] = checksums.encode(sections, sums)
        file.seek(0)
        file.write(header.encode(sections, system_items))


def next_block(position: int) -> int:
    """The first place from `position` on at which a section may begin."""
    return -(-position // BLOCK) * BLOCK


def _write_part(file: BinaryIO, part: Part) -> list[Section]:
    begin = file.seek(next_block(file.tell()))
    extents = None
    if isinstance(part.content, bytes):
        file.write(part.content)
    else:
        extents = part.content(file)
    sections = []
    for extent in extents or [Extent(part.kind, begin, file.tell())]:
        items = part.guest_items if extent.is_guest else part.items
        if extent.kind != part.kind:  # a graph's weights need only its name
            items = {"model_type": items.get("model_type", names.DECODER)}
        sections.append(Section(extent.kind, items, extent.begin, extent.end))
    return sections


class Bundle:
    """A bundle mapped into memory, whose sections are known to lie inside the file.

    The mapping lasts as long as this object or a view of a section does, also if another file takes the path.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                header_end = header.read_end(path, file.read(header.PREAMBLE.size))
                self._memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self._descriptor = os.dup(file.fileno())
        except OSError as error:
            raise BundleError(f"cannot read {path}: {error.strerror or error}") from error
        except OverflowError as error:
            raise BundleError(f"{path} is too large for a 32-bit system: use a smaller model") from error
        weakref.finalize(self, os.close, self._descriptor)
        self.fingerprint = fingerprint(status)
        self._written_ns = status.st_mtime_ns
        self._lease = ReadLease(self._descriptor)
        self._verifying = threading.Lock()  # the descriptor has one position for all threads
        self.edits = 0  # a checksum of what `patch` has changed
        self._private: PrivateMapping | None = None  # of the whole file, which the first `patch` makes
        self._joined: dict[tuple[str, ByteRange], PrivateMapping | None] = {}  # for each graph that `_join` has seen
        self.size = len(self._memory)
        self._require_bytes(header_end, "header")
        self._header = self._memory[header.PREAMBLE.size : header_end]
        try:
            self.sections, system_items = header.decode(self._header)
            self._checksums = checksums.decode(self.sections, system_items, self._header)
        except FLATBUFFER_ERRORS as error:
            raise self.damaged("header") from error
        if not self.sections:
            raise self.damaged("header", "it lists no sections")
        for section in self.sections:
            if not header_end <= section.begin <= section.end:
                raise self.damaged("header", f"it misplaces the {section.label} section")
            self._require_bytes(section.end, f"{section.label} section")

    @property
    def has_checksums(self) -> bool:
        return self._checksums is not None

    def verify(self) -> None:
        """Read the whole file, and raise BundleError for the first section that does not match its checksum."""
        if self._checksums is None:
            return
        try:
            with self._verifying, open(self._descriptor, "rb", closefd=False) as file:
                for section, expected in zip(self.sections, self._checksums, strict=True):
                    if checksums.of_section(file, section) != expected:
                        raise self.damaged(f"{section.label} section", "its checksum is wrong")
        except OSError as error:
            raise BundleError(f"cannot read {self.path}: {error.strerror or error}") from error

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """For work that reads the mapping. Raises BundleError if the file was written over in place, as by `cp`."""
        with self._lease.held() as has_no_writer:
            if not (has_no_writer and self._is_unchanged()):
                advice = "load it again. To replace a bundle that is in use, rename the new file over it"
                raise BundleError(f"{self.path} was written over after it was loaded: {advice}")
            yield

    def _is_unchanged(self) -> bool:
        """A new time alone is no change, if the checksums can show that."""
        status = os.fstat(self._descriptor)
        if status.st_size != self.size:
            return False
        if status.st_mtime_ns == self._written_ns:
            return True
        current = self._memory[header.PREAMBLE.size : header.PREAMBLE.size + len(self._header)]
        is_patched = any(mapping.is_patched for mapping in self._private_mappings())
        if current != self._header or is_patched or not self.has_checksums:
            return False
        self.verify()
        self._written_ns = status.st_mtime_ns
        return True

    def find(self, kind: Kind, name: str | None = None) -> Section | None:
        """Find a section by its kind and name. If several match, the last counts, as in LiteRT-LM."""
        matches = [section for section in self.sections if section.kind == kind and name in (None, section.name)]
        return matches[-1] if matches else None

    def require(self, kind: Kind, name: str | None = None) -> Section:
        if section := self.find(kind, name):
            return section
        label = f"{name or ''} {header.LABELS[kind]}".strip()
        raise BundleError(f"{self.path} has no {label} section, which edge-lm needs: convert it with `edge convert`")

    def view(self, section: Section) -> memoryview:
        """A section's bytes, without a copy. If a graph holds edge-lm's own model too, the view shows that model.

        A graph with external weights is shown as an ordinary one that holds them, so its readers need no case for it.
        """
        with self.reading():
            if joined := self._joined_graph(section):
                return joined.view()
            whole = self._private.view() if self._private else memoryview(self._memory)
            return whole[self._start(section) : section.end]

    def stored(self, section: Section) -> memoryview:
        """A section's bytes as they are in the file, and as other runtimes see them."""
        with self.reading():
            return memoryview(self._memory)[section.begin : section.end]

    def weights_of(self, graph: Section) -> ByteRange | None:
        """Where the weights section lies that is paired with a graph, if there is one."""
        weights = self.find(Kind.WEIGHTS, graph.name)
        return weights.span if weights else None

    def _joined_graph(self, section: Section) -> PrivateMapping | None:
        """A graph that is joined with its external weights, or None for any other section."""
        if section.kind != Kind.GRAPH:
            return None
        key = (section.name, section.span)
        if key not in self._joined:
            self._joined.setdefault(key, self._join(section))  # of two threads, the first counts
        return self._joined[key]

    def _join(self, section: Section) -> PrivateMapping | None:
        """Map a graph and its weights one after the other, behind a head that points the tensors at the weights."""
        from edge.bundle import external  # it loads TFLite's schema, which only the readers of graphs need

        graph = ByteRange(self._start(section), section.end)
        data = memoryview(self._memory)[graph.begin : graph.end]
        if not external.has_external_weights(data):
            return None
        weights = self.weights_of(section)
        try:
            slices = external.read_slices(data, weights)
            assert weights is not None
            graph_at, weights_at = joined_places([graph, weights])
            head = external.ordinary_head(data, slices, graph_at, weights_at)
        except Flaw as flaw:
            raise self.damaged(f"{section.label} section", str(flaw)) from None
        except FLATBUFFER_ERRORS as error:
            raise self.damaged(f"{section.label} section") from error
        with self._mapping():
            return PrivateMapping.joined(self._descriptor, head, [graph, weights])

    @contextlib.contextmanager
    def _mapping(self) -> Iterator[None]:
        """For making a mapping, which the system may refuse."""
        try:
            yield
        except (OSError, ValueError, OverflowError) as error:
            raise BundleError(f"cannot map {self.path}: {error}") from error

    def _private_mappings(self) -> list[PrivateMapping]:
        return [mapping for mapping in (self._private, *self._joined.values()) if mapping]

    def _start(self, section: Section) -> int:
        mark = self._memory[section.begin + 4 : section.begin + 4 + len(OWN_MODEL_MARK)]
        return section.begin + (OWN_MODEL_AT if section.kind == Kind.GRAPH and mark == OWN_MODEL_MARK else 0)

    def patch(self, section: Section, edits: Mapping[int, bytes]) -> None:
        """Change what later views show at these offsets. Only the pages that change are copied, and not to the file."""
        start = self._start(section)
        with self.reading():
            mapping = self._joined_graph(section)
        origin = 0 if mapping else start
        if mapping is None:
            with self._mapping():
                self._private = self._private or PrivateMapping.of_file(self._descriptor, self.size)
            mapping = self._private
        for offset, data in edits.items():
            mapping.write(origin + offset, data)
            self.edits = zlib.crc32(b"%d %b" % (start + offset, data), self.edits)

    @functools.cached_property
    def digest(self) -> str:
        """The SHA-256 of the whole file. It is read in pieces, so that it does not become resident."""
        digest = hashlib.sha256()
        for start in range(0, self.size, _DIGEST_PIECE):
            with self.reading():
                digest.update(self._memory[start : start + _DIGEST_PIECE])
            self.evict()
        return digest.hexdigest()

    def evict(self) -> None:
        """Give back the pages that have been read. They return from the file if they are needed again."""
        evict(self._memory)
        for mapping in self._private_mappings():
            mapping.evict()

    def damaged(self, part: str, detail: str = "") -> BundleError:
        """The error to raise for a damaged part of this bundle."""
        reason = f" ({detail})" if detail else ""
        return BundleError(f"{self.path} has a damaged {part}{reason}: download or convert it again")

    def _require_bytes(self, end: int, part: str) -> None:
        if end > self.size:
            raise BundleError(
                f"{self.path} is cut short: its {part} ends at byte {end:,}, but the file has {self.size:,}. "
                "Download or convert it again"
            )
