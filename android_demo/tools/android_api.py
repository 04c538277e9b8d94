"""Reads the list of Android's public API, `api/current.txt` in its source, into the JVM's terms."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

OBJECT = "java/lang/Object"

_PRIMITIVES = dict(zip("boolean byte char short int long float double void".split(), "ZBCSIJFDV", strict=True))  # noqa: SIM905
_MODIFIERS = {"public", "protected", "static", "final", "abstract", "default", "volatile", "transient", "synchronized"}
_KINDS = {"class", "interface", "enum", "@interface"}
_TOKEN = re.compile(r"\.\.\.|\[\]|@?\w+(?:\.\w+)*|[<>(),?&]")
_STRING = re.compile(r'"(?:\\.|[^"\\])*"')
_PARENTHESES = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_OTHER_ANNOTATION = re.compile(rf"@(?!(?:NonNull|Nullable|interface)\b)[\w.]+(?:{_PARENTHESES})?")


@dataclass(frozen=True)
class JavaType:
    descriptor: str  # erased
    signature: str  # with type arguments
    nullness: str | None = None  # "NonNull" or "Nullable"


@dataclass(frozen=True)
class Member:
    """A method, or with no `parameters` a field."""

    name: str
    modifiers: frozenset[str]
    result: JavaType
    parameters: Sequence[JavaType] | None = None
    type_parameters: str = ""

    @property
    def descriptor(self) -> str:
        if self.parameters is None:
            return self.result.descriptor
        return f"({''.join(each.descriptor for each in self.parameters)}){self.result.descriptor}"

    @property
    def signature(self) -> str:
        if self.parameters is None:
            return self.result.signature
        return f"{self.type_parameters}({''.join(each.signature for each in self.parameters)}){self.result.signature}"


@dataclass
class ApiClass:
    name: str  # as in android/os/Build$VERSION
    modifiers: frozenset[str]  # with its kind, such as "interface"
    supertypes: Sequence[JavaType]  # the superclass, and then the interfaces
    type_parameters: str
    bounds: Mapping[str, str]  # the descriptor to which each type variable is erased
    members: list[Member] = field(default_factory=list)


def read_api(path: Path) -> dict[str, ApiClass]:
    classes: dict[str, ApiClass] = {}
    package = ""
    for line in path.read_text(encoding="utf-8").splitlines():
        declaration = _OTHER_ANNOTATION.sub("", _STRING.sub("", line)).partition("=")[0]
        tokens = _TOKEN.findall(declaration)
        if not tokens or line.startswith("//"):
            continue
        if tokens[0] == "package":
            package = tokens[1]
        elif line.endswith("{"):
            current = _Parser(tokens, {}).read_class(package)
            classes[current.name] = current
        else:
            current.members.append(_Parser(tokens[1:], current.bounds).read_member(tokens[0], current))
    return classes


def _binary_name(dotted: str) -> str:
    """The list leaves out `java.lang.`. A class's name begins at the first capital letter."""
    qualified = f"java.lang.{dotted}" if dotted[0].isupper() else dotted
    package = re.match(r"(?:[a-z]\w*\.)*", qualified)
    assert package
    return package[0].replace(".", "/") + qualified[package.end() :].replace(".", "$")


def _plain(name: str) -> JavaType:
    return JavaType(f"L{name};", f"L{name};")


class _Parser:
    """Reads the tokens of one declaration from the front."""

    def __init__(self, tokens: Sequence[str], bounds: Mapping[str, str]) -> None:
        self._tokens = [*tokens, ""]
        self._bounds = dict(bounds)

    def read_class(self, package: str) -> ApiClass:
        modifiers = frozenset(self._take_all(_MODIFIERS | _KINDS))
        name = _binary_name(f"{package}.{self._tokens.pop(0)}")
        type_parameters = self._type_parameters()
        superclass = _plain(OBJECT)
        if "enum" in modifiers:
            superclass = JavaType("Ljava/lang/Enum;", f"Ljava/lang/Enum<L{name};>;")
        if self._take("extends") and "class" in modifiers:
            superclass = self._type()
        self._take("implements")
        supertypes = [superclass, *self._types_until("")]
        if "@interface" in modifiers:
            supertypes.append(_plain("java/lang/annotation/Annotation"))
        return ApiClass(name, modifiers, [] if name == OBJECT else supertypes, type_parameters, self._bounds)

    def read_member(self, kind: str, owner: ApiClass) -> Member:
        marks = list(self._take_all(_MODIFIERS | {"@NonNull", "@Nullable"}))
        nullness = next((mark[1:] for mark in marks if mark.startswith("@")), None)
        modifiers = {*marks, kind}
        type_parameters = self._type_parameters()
        if kind == "ctor":
            result = JavaType("V", "V")
            name = "<init>"
            self._tokens.pop(0)
        else:
            declared = self._type()
            result = JavaType(declared.descriptor, declared.signature, nullness)
            name = self._tokens.pop(0)
        if not self._take("("):
            return Member(name, frozenset(modifiers), result)
        if "..." in self._tokens:
            modifiers.add("varargs")
        if "interface" in owner.modifiers and modifiers.isdisjoint({"default", "static"}):
            modifiers.add("abstract")
        return Member(name, frozenset(modifiers), result, self._types_until(")"), type_parameters)

    def _type(self) -> JavaType:
        nullness = next((mark[1:] for mark in list(self._take_all({"@NonNull", "@Nullable"}))), None)
        name = self._tokens.pop(0)
        if name == "?":
            variance = "+" if self._take("extends") else "-" if self._take("super") else None
            return JavaType("", variance + self._type().signature if variance else "*")
        if name in _PRIMITIVES:
            descriptor = signature = _PRIMITIVES[name]
        elif name in self._bounds:
            descriptor = self._bounds[name]
            signature = f"T{name};"
        else:
            descriptor = signature = f"L{_binary_name(name)};"
            if self._take("<"):
                signature = f"{descriptor[:-1]}<{''.join(each.signature for each in self._types_until('>'))}>;"
        dimensions = "[" * len(list(self._take_all({"[]", "..."})))
        return JavaType(dimensions + descriptor, dimensions + signature, nullness)

    def _types_until(self, end: str) -> list[JavaType]:
        types = []
        while not self._take(end):
            types.append(self._type())
            self._take(",")
        return types

    def _type_parameters(self) -> str:
        if not self._take("<"):
            return ""
        signature = ""
        while not self._take(">"):
            variable = self._tokens.pop(0)
            self._bounds[variable] = f"L{OBJECT};"
            bounds = [self._type() if self._take("extends") else _plain(OBJECT)]
            while self._take("&"):
                bounds.append(self._type())
            self._bounds[variable] = bounds[0].descriptor
            signature += variable + "".join(f":{bound.signature}" for bound in bounds)
            self._take(",")
        return f"<{signature}>"

    def _take(self, token: str) -> bool:
        is_next = self._tokens[0] == token
        if is_next:
            self._tokens.pop(0)
        return is_next

    def _take_all(self, wanted: set[str]) -> Iterator[str]:
        while self._tokens[0] in wanted:
            yield self._tokens.pop(0)
