"""Copy-on-write mappings of a file. Only the pages that are written take memory of their own."""

import contextlib
import ctypes
import functools
import itertools
import mmap
import os
import sys
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

_PAGE = mmap.PAGESIZE
_SLACK = 64  # kernels may read a few bytes past the last weight
_CAN_PLACE = sys.platform != "win32"  # whether a part of a file can be mapped at a chosen address
# The mmap module lacks these flags. The second lets a mapping that is hardly written be larger than the memory.
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
if sys.platform == "win32":
    _FLAGS = _PROTECTION = 0  # its mmap takes neither
else:
    _FLAGS = mmap.MAP_PRIVATE | _MAP_NORESERVE
    _PROTECTION = mmap.PROT_READ | mmap.PROT_WRITE


class ByteRange(NamedTuple):
    """Some consecutive bytes of a file."""

    begin: int
    end: int


def joined_places(spans: Sequence[ByteRange]) -> list[int]:
    """How far after the head's end each span lies in `PrivateMapping.joined`. Each keeps its place within a page."""
    places = []
    free = 0
    for span in spans:
        place = free + span.begin % _PAGE
        places.append(place)
        free = _whole_pages(place + span.end - span.begin)
    return places


def _whole_pages(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


class PrivateMapping:
    """Memory that shows a file until it is written to. What is written never reaches the file."""

    def __init__(self, memory: mmap.mmap, shown: ByteRange, head_pages: int = 0) -> None:
        self._memory = memory
        self._shown = shown  # the part of `memory` that `view` gives
        self._head_pages = range(head_pages)  # which no file backs
        self._patched: set[int] = set()  # the pages that differ from the file's

    @classmethod
    def of_file(cls, descriptor: int, size: int) -> "PrivateMapping":
        return cls(mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY), ByteRange(0, size))

    @classmethod
    def joined(cls, descriptor: int, head: bytes, spans: Sequence[ByteRange]) -> "PrivateMapping":
        """Show `head` and then the file's `spans`, wherever they lie in it. On Windows the spans are copied."""
        head_end = _whole_pages(len(head))
        places = [head_end + place for place in joined_places(spans)]
        end = places[-1] + spans[-1].end - spans[-1].begin + _SLACK
        memory = _reserve(_whole_pages(end))
        memory[head_end - len(head) : head_end] = head
        for place, span in zip(places, spans, strict=True):
            if _CAN_PLACE:
                _map_over(memory, place, descriptor, span)
            else:
                _copy_into(memory, place, descriptor, span)
        return cls(memory, ByteRange(head_end - len(head), end), head_end // _PAGE)

    @property
    def is_patched(self) -> bool:
        return bool(self._patched)

    def view(self) -> memoryview:
        return memoryview(self._memory)[self._shown.begin : self._shown.end]

    def write(self, offset: int, data: bytes) -> None:
        """Change the bytes at this offset of the view."""
        start = self._shown.begin + offset
        end = start + len(data)
        self._patched.update(range(start // _PAGE, (end - 1) // _PAGE + 1))
        self._memory[start:end] = data

    def evict(self) -> None:
        evict(self._memory, kept={*self._head_pages, *self._patched})


def evict(memory: mmap.mmap, kept: Collection[int] = ()) -> None:
    """Give back all of a mapping's pages but the `kept` ones. They return from the file if they are needed again."""
    if sys.platform == "win32":  # which has no madvise
        return
    bounds = [-1, *sorted(kept), _whole_pages(len(memory)) // _PAGE]
    with contextlib.suppress(OSError):
        for before, after in itertools.pairwise(bounds):
            if pages := after - before - 1:
                memory.madvise(mmap.MADV_DONTNEED, (before + 1) * _PAGE, pages * _PAGE)


def _reserve(size: int) -> mmap.mmap:
    """Take a range of addresses. Closing it also unmaps whatever was mapped over it."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    return mmap.mmap(-1, size, flags=_FLAGS)


def _map_over(memory: mmap.mmap, place: int, descriptor: int, span: ByteRange) -> None:
    """Replace the pages of `memory` from `place` on with those of the file that hold `span`."""
    if span.begin == span.end:
        return
    lead = span.begin % _PAGE
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory, place - lead))
    length = lead + span.end - span.begin
    if _system_mmap()(address, length, _PROTECTION, _FLAGS | _MAP_FIXED, descriptor, span.begin - lead) != address:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))


@functools.cache
def _system_mmap() -> Any:
    """The C library's mmap, which takes an address. On a 32-bit board only `mmap64` takes a 64-bit offset."""
    library = ctypes.CDLL(None, use_errno=True)
    function = getattr(library, "mmap64", library.mmap)
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    function.restype = ctypes.c_void_p
    return function


def _copy_into(memory: mmap.mmap, place: int, descriptor: int, span: ByteRange) -> None:
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as source, memoryview(source) as file:
        memory[place : place + span.end - span.begin] = file[span.begin : span.end]
