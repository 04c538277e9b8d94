"""Terminals, in Lark, that match the JSON numbers of a range, in plain and in scientific notation."""

from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

_WHOLE = "(?:0|[1-9][0-9]*)"
_FRACTION = r"(?:\.[0-9]+)?"
_ZEROS = r"(?:\.0{1,8})?"
_POWERS = range(-99, 100)  # of ten, in a number that has bounds
_SPARE_DIGITS = 20  # after the point, beyond those of the bounds. Without a limit, a bound could run on in zeros.


class Bound(NamedTuple):
    value: Decimal
    exclusive: bool = False


def among(values: Sequence[float]) -> str:
    """The terminal for any of `values`."""
    return "/" + "|".join(_spellings(Decimal(str(value))) for value in values) + "/"


def _spellings(value: Decimal) -> str:
    if value == 0:
        return f"-?0{_ZEROS}"
    mantissa = Decimal(f"{value:e}".partition("e")[0])
    sign = "-" if value < 0 else ""
    return f"{sign}(?:{_plain(value)}|{_plain(mantissa)}{_exponent([value.adjusted()])})"


def _plain(value: Decimal) -> str:
    whole, fraction = _digits(value)
    return rf"{whole}\.{fraction}0{{0,8}}" if fraction else whole + _ZEROS


def between(lower: Sequence[Bound], upper: Sequence[Bound], *, integer: bool) -> str:
    """The terminal for the numbers within all of the bounds.

    An integer has only zeros after its point. If 4.5e1 counted as one, a model that writes 4.5 would be led on to it.
    """
    if not (lower or upper):
        rest = rf"{_ZEROS}(?:[eE]\+?[0-9]{{1,2}})?" if integer else f"{_FRACTION}(?:[eE][+-]?[0-9]+)?"
        return f"/-?{_WHOLE}{rest}/"
    if integer:
        unsigned = f"/{_WHOLE}{_ZEROS}|[1-9]{_ZEROS}{_exponent(range(_POWERS.stop))}/"
    else:
        digits = max(len(_digits(bound.value)[1]) for bound in [*lower, *upper]) + _SPARE_DIGITS
        fraction = rf"(?:\.[0-9]{{1,{digits}}})?"
        unsigned = f"/{_WHOLE}{fraction}|[1-9]{fraction}{_exponent(_POWERS)}/"
    signs = {"": _magnitudes(lower, upper), '"-" ': _magnitudes(_negate(upper), _negate(lower))}
    options = []
    for sign, conditions in signs.items():
        if conditions is not None:
            options.append(f"{sign}({' & '.join([unsigned, *conditions])})")
    return " | ".join(options)


def _negate(bounds: Sequence[Bound]) -> list[Bound]:
    return [Bound(bound.value.copy_negate(), bound.exclusive) for bound in bounds]


def _magnitudes(lower: Sequence[Bound], upper: Sequence[Bound]) -> list[str] | None:
    """The conditions on a number with no sign, or None if none can meet them."""
    if any(bound.value < 0 or bound == Bound(Decimal(0), exclusive=True) for bound in upper):
        return None
    terms = [_above(bound.value, or_equal=not bound.exclusive) for bound in lower if bound.value >= 0]
    return terms + [f"~{_above(bound.value, or_equal=bound.exclusive)}" for bound in upper]


def _above(value: Decimal, *, or_equal: bool) -> str:
    """A term for the numbers with no sign that are above `value`, in either notation."""
    options = [_plain_above(value, or_equal)]
    if value == 0:
        options.append(".*[eE].*")
    else:
        power = value.adjusted()
        mantissa = Decimal(f"{value:e}".partition("e")[0])
        options.append(_plain_above(mantissa, or_equal) + _exponent([power]))
        if higher := [other for other in _POWERS if other > power]:
            options.append(f"[1-9]{_FRACTION}{_exponent(higher)}")
    return f"/{'|'.join(options)}/"


def _plain_above(value: Decimal, or_equal: bool) -> str:
    """A pattern for the numbers in plain notation that are above `value`.

    A greater number is longer, or has a greater digit where the two first differ.
    """
    whole, fraction = _digits(value)
    options = [f"[1-9][0-9]{{{len(whole)},}}{_FRACTION}", rf"{whole}\.{fraction}0*[1-9][0-9]*"]
    for index, digit in enumerate(whole):
        if digit != "9":
            options.append(f"{whole[:index]}[{int(digit) + 1}-9][0-9]{{{len(whole) - index - 1}}}{_FRACTION}")
    for index, digit in enumerate(fraction):
        if digit != "9":
            options.append(rf"{whole}\.{fraction[:index]}[{int(digit) + 1}-9][0-9]*")
    if or_equal:
        options.append(rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(?:\.0+)?")
    return f"(?:{'|'.join(options)})"


def _digits(value: Decimal) -> tuple[str, str]:
    """The digits before the point, and those after it without trailing zeros."""
    whole, _, fraction = f"{value.copy_abs():f}".partition(".")
    return whole, fraction.rstrip("0")


def _exponent(powers: Sequence[int]) -> str:
    """A pattern for an exponent that is one of `powers`."""
    options = []
    if positive := "|".join(str(power) for power in powers if power >= 0):
        options.append(rf"\+?0{{0,2}}(?:{positive})")
    if negative := "|".join(str(-power) for power in powers if power <= 0):
        options.append(f"-0{{0,2}}(?:{negative})")
    return f"[eE](?:{'|'.join(options)})"
