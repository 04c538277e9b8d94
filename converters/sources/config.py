"""A checkpoint's JSON config, which records the keys that are read so that no setting is silently ignored."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

from converters.sources.inert import is_inert
from edge.errors import CheckpointError

T = TypeVar("T")


class Config:
    """Typed, validated access to a JSON object. A null counts as absent, except in `assume`."""

    def __init__(self, values: Mapping[str, Any], file: str, prefix: str = "") -> None:
        self._values = {key: value for key, value in values.items() if value is not None}
        self._given = set(values)
        self._file = file
        self._prefix = prefix
        self._read: set[str] = set()
        self._children: dict[str, Config] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def is_list(self, key: str) -> bool:
        return isinstance(self._values.get(key), list)

    def assume(self, **defaults: Any) -> None:
        """Set a family's defaults for the keys that the file leaves out. A null stays, and switches a feature off."""
        self._values |= {key: value for key, value in defaults.items() if key not in self._given}
        self._read.update(defaults)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """The value of a setting, which must be of type `kind`. Without a default, the setting is required."""
        self._read.add(key)
        value = self._values.get(key, default)
        if value is None:
            raise CheckpointError(f"{self._file} lacks {self._prefix}{key}")
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
            raise self.refuse(key, f"it should be of type {kind.__name__}")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        """A positive integer."""
        value = self.get(key, int, default)
        if value < 1:
            raise self.refuse(key, "it should be above 0")
        return value

    def optional_size(self, key: str) -> int | None:
        return self.size(key) if key in self else None

    def divisor(self, key: str, of: int, default: int | None = None) -> int:
        """A positive integer that divides `of`."""
        value = self.size(key, default)
        if of % value:
            raise self.refuse(key, f"it should divide {of}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, float, default)
        if value <= 0:
            raise self.refuse(key, "it should be above 0")
        return value

    def numbers(self, key: str, count: int, default: Sequence[float] | None = None) -> tuple[float, ...]:
        """A list of `count` finite numbers."""
        values = self.get(key, list, None if default is None else list(default))
        if len(values) != count or not all(type(value) in (int, float) and math.isfinite(value) for value in values):
            raise self.refuse(key, f"it should be {count} numbers")
        return tuple(values)

    def choice(self, key: str, known: Collection[str], default: str | None = None) -> str:
        value = self.get(key, str, default)
        if value not in known:
            raise self.refuse(key, f"edge-lm supports {', '.join(sorted(known))}")
        return value

    def choices(self, key: str, known: Collection[str], default: Sequence[str]) -> list[str]:
        """A list of `known` strings, which must be as long as `default`."""
        values = list(self.get(key, list, list(default)))
        if len(values) != len(default) or not all(isinstance(value, str) and value in known for value in values):
            raise self.refuse(key, f"it should be {len(default)} of {', '.join(sorted(known))}")
        return values

    def expect(self, **only: Any) -> None:
        """Require each setting to be absent, or to have the one value that the graphs implement."""
        for key, value in only.items():
            self._read.add(key)
            if self._values.get(key, value) != value:
                raise self.refuse(key, f"edge-lm supports only {json.dumps(value)}")

    def ignore(self, *keys: str) -> None:
        """Count these settings as read, because they do not affect the converted model."""
        self._read.update(keys)

    def was_read(self, key: str) -> bool:
        return key in self._read

    def child(self, key: str, default: Mapping[str, Any] | None = None) -> "Config":
        """A nested object, which is `default` or empty if it is absent."""
        if key not in self._children:
            values = self.get(key, dict, dict(default or {}))
            self._children[key] = Config(values, self._file, f"{self._prefix}{key}.")
        return self._children[key]

    def refuse(self, key: str, reason: str) -> CheckpointError:
        """The error to raise for a setting, which names the file, the key and its value."""
        value = json.dumps(self._values.get(key))
        return CheckpointError(f"{self._file} has {self._prefix}{key} = {value}, but {reason}")

    def unread(self) -> list[str]:
        """The keys, nested ones too, that nothing has read and that might change the model."""
        plain = {"add_cross_attention": False, "is_causal": True, "is_encoder_decoder": False, "pruned_heads": {}}
        self.expect(**{key: value for key, value in plain.items() if key not in self._read})
        # Tools copy a text model's settings, such as `hidden_size`, to the top. There nothing reads them.
        text = self._children.get("text_config")
        read = self._read | (text._read if text else set())
        own = [self._prefix + key for key, value in self._values.items() if not (key in read or is_inert(key, value))]
        return own + [key for child in self._children.values() for key in child.unread()]
