"""What counts as the same answer."""

import json
import unicodedata
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NoReturn


@dataclass(frozen=True)
class Answer:
    """A reply, or the right one, without its reasoning. Each of the `calls` has a name and arguments."""

    text: str
    calls: list[dict[str, Any]] = field(default_factory=list)

    @property
    def is_json(self) -> bool:
        """Whether the text is one JSON object or list, and nothing else."""
        return not self.calls and _json_value(self.text) is not None

    def matches(self, other: "Answer") -> bool:
        """Calls match in any order, whatever is said beside them. JSON matches by its value, and text as it is."""
        if self.calls or other.calls:
            return Counter(map(_comparable, self.calls)) == Counter(map(_comparable, other.calls))
        if self.is_json and other.is_json:
            return _json_value(self.text) == _json_value(other.text)
        return _comparable(self.text.strip()) == _comparable(other.text.strip())


def _json_value(text: str) -> Hashable | None:
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
        return _comparable(value) if isinstance(value, dict | list) else None
    except (ValueError, RecursionError):
        return None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON, though Python reads it")


def _comparable(value: Any) -> Hashable:
    """A form in which keys have no order, an accent has one spelling, and true is not 1 as it is to Python."""
    if isinstance(value, dict):
        return frozenset((_comparable(key), _comparable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_comparable, value))
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value)
    return (isinstance(value, bool), value)
