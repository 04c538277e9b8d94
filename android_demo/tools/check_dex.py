"""Fails if a dex file uses what Android 10 lacks: `check_dex.py current.txt classes.dex`.

On a phone, such a class, member or bootstrap method is an error only when the code that names it runs.
"""

import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from android_api import read_api

_CLASS = re.compile(r"  Class descriptor +: '(.+)'")
_SUPERTYPE = re.compile(r"(?:  Superclass|    #\d+) +: '(.+)'")
_MEMBER_NAME = re.compile(r" +name +: '(.+)'")
_MEMBER_TYPE = re.compile(r" +type +: '(.+)'")
_MEMBER_USE = re.compile(r"\|\w+: (?:invoke|[is]get|[is]put)\S* .* (L[^ ;]+;)\.(\S+:\S+) // (?:method|field)@")
_TYPE_USE = re.compile(r"\|\w+: (?!const-string).* \[*(L[^ ;]+;) // type@|^ +\[*(L[^ ;]+;) -> 0x")
_BOOTSTRAP = re.compile(r"\|\w+: invoke-custom")


@dataclass
class _Class:
    supertypes: list[str] = field(default_factory=list)
    members: set[str] = field(default_factory=set)  # each as name:descriptor


def find_problems(api_list: Path, dex: Path) -> list[str]:
    """dexdump also verifies the file's structure, and fails if that is wrong."""
    dump = subprocess.run(["dexdump", "-d", dex], capture_output=True, check=True).stdout
    lines = dump.decode(errors="replace").split("\n")
    classes = _platform_classes(api_list) | _own_classes(lines)
    return sorted({f"{user} {problem}" for user, problem in _problems(lines, classes)})


def _platform_classes(api_list: Path) -> dict[str, _Class]:
    classes = {}
    for api in read_api(api_list).values():
        members = {f"{member.name}:{member.descriptor}" for member in api.members}
        if "enum" in api.modifiers:
            members |= {f"values:()[L{api.name};", f"valueOf:(Ljava/lang/String;)L{api.name};"}
        classes[f"L{api.name};"] = _Class([each.descriptor for each in api.supertypes], members)
    return classes


def _own_classes(lines: list[str]) -> dict[str, _Class]:
    classes: dict[str, _Class] = {}
    current = _Class()
    name = ""
    for line in lines:
        if found := _CLASS.match(line):
            current = classes[found[1]] = _Class()
        elif found := _SUPERTYPE.match(line):
            current.supertypes.append(found[1])
        elif found := _MEMBER_NAME.match(line):
            name = found[1]
        elif found := _MEMBER_TYPE.match(line):
            current.members.add(f"{name}:{found[1]}")
    return classes


def _problems(lines: list[str], classes: Mapping[str, _Class]) -> Iterator[tuple[str, str]]:
    user = ""
    for line in lines:
        if found := _CLASS.match(line):
            user = found[1]
        elif _BOOTSTRAP.search(line):
            yield user, "has an invoke-custom, and Android has none of javac's bootstrap methods"
        elif found := _MEMBER_USE.search(line):
            if not _has_member(classes, found[1], found[2]):
                yield user, f"uses {found[1]}.{found[2]}"
        elif (found := _SUPERTYPE.match(line) or _TYPE_USE.search(line)) and found[found.lastindex or 1] not in classes:
            yield user, f"uses {found[found.lastindex or 1]}"


def _has_member(classes: Mapping[str, _Class], owner: str, member: str) -> bool:
    if owner not in classes:
        return False
    inherited = [] if member.startswith("<init>") else classes[owner].supertypes
    return member in classes[owner].members or any(_has_member(classes, each, member) for each in inherited)


if __name__ == "__main__":
    sys.exit("\n".join(find_problems(Path(sys.argv[1]), Path(sys.argv[2]))) or None)
