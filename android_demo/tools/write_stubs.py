"""Writes an android.jar to compile against: `write_stubs.py current.txt android.jar`. Its methods have no code."""

import struct
import sys
import zipfile
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from android_api import ApiClass, JavaType, Member, read_api

_JAVA_8 = b"\xca\xfe\xba\xbe\0\0\0\x34"
_FLAGS = {
    "public": 0x1,
    "protected": 0x4,
    "static": 0x8,
    "final": 0x10,
    "varargs": 0x80,
    "abstract": 0x400,
    "interface": 0x600,
    "@interface": 0x2600,
    "enum": 0x4010,
    "enum_constant": 0x4000,
}


def _short(value: int) -> bytes:
    return struct.pack(">H", value)


def _list(entries: Sequence[bytes]) -> bytes:
    return _short(len(entries)) + b"".join(entries)


def _flags(modifiers: Collection[str]) -> bytes:
    return _short(sum({_FLAGS[modifier] for modifier in modifiers if modifier in _FLAGS}))


class _ClassFile:
    """Encodes one class, as chapter 4 of the JVM's specification lays it out."""

    def __init__(self) -> None:
        self._constants: dict[bytes, int] = {}

    def encode(self, api: ApiClass, nested: Sequence[ApiClass]) -> bytes:
        supertypes = [self._class(each.descriptor[1:-1]) for each in api.supertypes]
        signature = api.type_parameters + "".join(each.signature for each in api.supertypes)
        attributes = [self._attribute("InnerClasses", _list([self._nesting(each) for each in nested]))]
        if signature:
            attributes.append(self._attribute("Signature", self._text(signature)))
        body = [
            _flags({"public", *api.modifiers} - {"static", "protected"}),
            self._class(api.name),
            supertypes[0] if supertypes else _short(0),
            _list(supertypes[1:]),
            _list([self._member(member) for member in api.members if member.parameters is None]),
            _list([self._member(member) for member in api.members if member.parameters is not None]),
            _list(attributes),
        ]
        return _JAVA_8 + _short(len(self._constants) + 1) + b"".join([*self._constants, *body])

    def _nesting(self, api: ApiClass) -> bytes:
        outer, _, simple_name = api.name.rpartition("$")
        modifiers = api.modifiers if "class" in api.modifiers else {"static", *api.modifiers}
        return self._class(api.name) + self._class(outer) + self._text(simple_name) + _flags(modifiers)

    def _member(self, member: Member) -> bytes:
        """Kotlin reads the annotations, so that what compiles here also compiles against the SDK."""
        attributes = [
            self._attribute("Signature", self._text(member.signature)),
            self._attribute("RuntimeInvisibleAnnotations", self._nullness(member.result)),
        ]
        if member.parameters:
            annotations = bytes([len(member.parameters)]) + b"".join(map(self._nullness, member.parameters))
            attributes.append(self._attribute("RuntimeInvisibleParameterAnnotations", annotations))
        return _flags(member.modifiers) + self._text(member.name) + self._text(member.descriptor) + _list(attributes)

    def _nullness(self, java_type: JavaType) -> bytes:
        if java_type.nullness is None:
            return _list([])
        return _list([self._text(f"Landroid/annotation/{java_type.nullness};") + _list([])])

    def _attribute(self, name: str, content: bytes) -> bytes:
        return self._text(name) + struct.pack(">I", len(content)) + content

    def _class(self, name: str) -> bytes:
        return self._constant(b"\7" + self._text(name))

    def _text(self, text: str) -> bytes:
        return self._constant(b"\1" + _short(len(text)) + text.encode("ascii"))

    def _constant(self, entry: bytes) -> bytes:
        return _short(self._constants.setdefault(entry, len(self._constants) + 1))


def main(api_list: str, jar_path: str) -> None:
    classes = read_api(Path(api_list))
    nested = defaultdict(list)  # a nested class is listed in its own file and in that of its outer class
    for api in classes.values():
        if "$" in api.name:
            nested[api.name].append(api)
            nested[api.name.rpartition("$")[0]].append(api)
    with zipfile.ZipFile(jar_path, "w") as jar:
        for api in classes.values():
            jar.writestr(f"{api.name}.class", _ClassFile().encode(api, nested[api.name]))


if __name__ == "__main__":
    main(*sys.argv[1:])
