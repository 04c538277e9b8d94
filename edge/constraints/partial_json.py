"""Reads JSON byte by byte, to tell when it repeats an item of a set, or may be about to.

A finished value is kept in a form that is equal for all of its spellings: a string as its bytes in UTF-8, a number as
itself, `true`, `false` and `null` as their names, an array as a tuple and an object as a frozen set of pairs.
"""

import bisect
import json
from typing import Any, Literal, NamedTuple

from edge.grammars.sets import Place

SPACES = b" \t\r\n"
_EXACT_DIGITS = 15  # longer numbers that differ may be the same float
_STRING, _CONSTANT, _NUMBER = b"s", b"c", b"n"  # the first byte of a signature


class _Container(NamedTuple):
    """An array or an object that is still open."""

    place: Place
    is_object: bool
    parts: tuple[Any, ...] = ()  # its items so far, or its keys and values by turns
    signatures: tuple[bytes, ...] = ()  # of the parts that must be distinct, sorted, so that a long set is no slower

    @property
    def awaits_key(self) -> bool:
        return self.is_object and len(self.parts) % 2 == 0

    @property
    def awaits_distinct(self) -> bool:
        """Whether its next part must differ from the earlier ones of its kind."""
        return self.place.distinct_keys and self.awaits_key if self.is_object else self.place.distinct_items

    def taken(self) -> tuple[Any, ...]:
        """What its next part may not be."""
        if not self.awaits_distinct:
            return ()
        return self.parts[::2] if self.is_object else self.parts

    def has_taken(self, start: bytes) -> bool:
        """Whether one of `taken` has a signature that begins like this."""
        index = bisect.bisect_left(self.signatures, start)
        return self.awaits_distinct and index < len(self.signatures) and self.signatures[index].startswith(start)

    def pairs(self) -> dict[bytes, Any]:
        return dict(zip(self.parts[::2], self.parts[1::2], strict=False))


class PartialJson(NamedTuple):
    """The beginning of a JSON text. It takes only bytes that a grammar has allowed, and so looks for no mistakes."""

    containers: tuple[_Container, ...]  # the outermost first
    # A "word" is a number, true, false or null. "separator" is the state after a comma or a colon.
    within: Literal["", "separator", "string", "word"] = ""
    text: bytes = b""  # of the string or the word
    escape: bytes = b""  # an escape in the string that is not yet complete

    @classmethod
    def start(cls, outside: Place) -> "PartialJson":
        return cls((_Container(outside, is_object=False),))

    @property
    def is_watched(self) -> bool:
        """Whether it is within a set."""
        return any(
            container.place.distinct_keys if container.is_object else container.place.distinct_items
            for container in self.containers
        )

    def after(self, data: bytes) -> "PartialJson | None":
        """The state after more bytes, or None if they complete a repeat."""
        state: PartialJson | None = self
        for index in range(len(data)):
            if state is not None:
                state = state._after_byte(data[index : index + 1])
        return state

    def may_repeat(self) -> bool:
        """Whether a part of a set has been begun that may yet equal an earlier one."""
        for depth, container in enumerate(self.containers[:-1]):
            inner = self.containers[depth + 1 :]
            if any(self._may_become(inner, value) for value in container.taken()):
                return True
        return bool(self.within) and self.containers[-1].has_taken(self._signature_so_far())

    def _after_byte(self, byte: bytes) -> "PartialJson | None":
        if self.within == "string":
            return self._after_string_byte(byte)
        if self.within == "word":
            if byte not in SPACES + b",]}":
                return PartialJson(self.containers, "word", self.text + byte)
            ended = _with_part(self.containers, _value_of_word(self.text))
            return ended and ended._after_byte(byte)
        if byte in SPACES:
            return self
        if byte in b",:":
            return PartialJson(self.containers, "separator")
        if byte == b'"':
            return PartialJson(self.containers, "string")
        last = self.containers[-1]
        if byte in b"[{":
            place = last.place.member(last.parts[-1].decode()) if last.is_object else last.place.item(len(last.parts))
            return PartialJson((*self.containers, _Container(place, byte == b"{")))
        if byte in b"]}":
            return _with_part(self.containers[:-1], frozenset(last.pairs().items()) if last.is_object else last.parts)
        return PartialJson(self.containers, "word", byte)

    def _after_string_byte(self, byte: bytes) -> "PartialJson | None":
        if self.escape or byte == b"\\":
            escape = self.escape + byte.lower()
            if len(escape) < _length_of_escape(escape):
                return PartialJson(self.containers, "string", self.text, escape)
            character = json.loads(b'"' + escape + b'"')
            return PartialJson(self.containers, "string", self.text + character.encode())
        if byte == b'"':
            return _with_part(self.containers, self.text)
        return PartialJson(self.containers, "string", self.text + byte)

    def _may_become(self, containers: tuple[_Container, ...], value: Any) -> bool:
        """Whether the open containers, with the string or word in the last, may end as `value`. In doubt, they may."""
        if not containers:
            return self._scalar_may_become(value)
        container, inner = containers[0], containers[1:]
        if not container.is_object:
            count = len(container.parts)
            if not isinstance(value, tuple) or value[:count] != container.parts:
                return False
            return not (inner or self.within) or (count < len(value) and self._may_become(inner, value[count]))
        if not isinstance(value, frozenset):
            return False
        members = dict(value)
        key = None if container.awaits_key else container.parts[-1]
        if any(members.get(other) != item for other, item in container.pairs().items() if other != key):
            return False
        if key is None:
            return self.within != "string" or any(map(self._scalar_may_become, members))
        return key in members and self._may_become(inner, members[key])

    def _scalar_may_become(self, value: Any) -> bool:
        return _signature(value).startswith(self._signature_so_far())

    def _signature_so_far(self) -> bytes:
        """How the signature of the open string or word must begin."""
        if self.within == "string":
            return _STRING + self.text
        if self.within != "word":
            return b""
        if self.text[:1].isalpha():
            return _CONSTANT + self.text
        if b"e" in self.text.lower() or len(self.text) > _EXACT_DIGITS:
            return _NUMBER
        return _NUMBER + _digits(self.text.decode()).encode()


def _with_part(containers: tuple[_Container, ...], value: Any) -> PartialJson | None:
    """The state once the last container has one more part, or None if that is a repeat."""
    last = containers[-1]
    if value in last.taken():
        return None
    signatures = list(last.signatures)
    if last.awaits_distinct:
        bisect.insort(signatures, _signature(value))
    return PartialJson((*containers[:-1], last._replace(parts=(*last.parts, value), signatures=tuple(signatures))))


def _signature(value: Any) -> bytes:
    """A text that begins with the `_signature_so_far` of any string or word that may still end as this value."""
    if isinstance(value, bytes):
        return _STRING + value
    if isinstance(value, str):
        return _CONSTANT + value.encode()
    if isinstance(value, int | float):
        return _NUMBER + _digits(repr(value)).encode() + b"0" * _EXACT_DIGITS
    return b""


def _value_of_word(word: bytes) -> Any:
    if word.isalpha():
        return word.decode()
    return int(word) if len(word) < 100 and word.lstrip(b"-").isdigit() else float(word)


def _length_of_escape(begun: bytes) -> int:
    r"""How long the escape will be, as far as can be told: `\n`, `\u00fc` or a surrogate pair."""
    if not begun.startswith(b"\\u"):
        return 2
    return 12 if begun[2:4] in (b"d8", b"d9", b"da", b"db") else 6


def _digits(number: str) -> str:
    """A number's digits from the first that is not zero, without its exponent."""
    return number.partition("e")[0].replace(".", "").lstrip("-0")
