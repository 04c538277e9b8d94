"""Checks of the values that a caller passes, whose errors name the argument."""

import contextlib
import math
import numbers
from collections.abc import Callable
from typing import Any

from edge.errors import UsageError

# A check takes an argument's name and value. It returns the value in its normal form, or raises UsageError.
Check = Callable[[str, Any], Any]


def integer(least: int, most: int | None = None) -> Check:
    """A check for a whole number from `least` to `most`."""

    def check(name: str, value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
            raise UsageError(f"{name} must be a whole number, {least} or more, not {value!r}")
        if most is not None and int(value) > most:
            raise UsageError(f"{name} must be at most {most:,}, not {value!r}")
        return int(value)

    return check


def one_of(known: tuple[str, ...]) -> Check:
    def check(name: str, value: object) -> object:
        if value not in known:
            raise UsageError(f"{name} must be one of {', '.join(known)}, not {value!r}")
        return value

    return check


def real(wanted: str, accepts: Callable[[float], bool] = math.isfinite) -> Check:
    """A check for a number that `accepts` takes. `wanted` describes such numbers in the error."""

    def check(name: str, value: Any) -> float:
        with contextlib.suppress(OverflowError):
            if isinstance(value, numbers.Real) and not isinstance(value, bool) and accepts(float(value)):
                return float(value)
        raise UsageError(f"{name} must be {wanted}, not {value!r:.80}")

    return check


def switch(name: str, value: Any) -> bool:
    """The check for True or False."""
    if not isinstance(value, bool):
        raise UsageError(f"{name} must be True or False, not {value!r}")
    return value
