"""The Lark rules for an object whose members may come in any order."""

from typing import NamedTuple

# An object's rule has a parameter of 64 bits, which tells the keys that were written.
_FLAGS = 44  # one for each of the first keys
_LATER_REQUIRED = "[44:54]"  # counts the required keys that got no flag, and so must keep their order
_OPTIONAL = "[54:64]"  # counts the keys that are not required
_MOST_COUNTED = 1_000  # ten bits hold little more


class Member(NamedTuple):
    rule: str  # a key and its value
    required: bool
    repeats: bool = False  # the rule is for any number of keys


def any_order(name: str, members: list[Member], least: int, most: int | None, comma: str, close: str) -> list[str]:
    """The lines that define `name`, the rule for all that follows an object's opening brace. It starts as `name::0x0`.

    The required members come first in the list. `least` and `most` limit the number of the others.
    """
    required = sum(member.required for member in members)
    if max(required, least) > _MOST_COUNTED:
        raise ValueError(f"an object requires more than the limit of {_MOST_COUNTED:,} keys")
    steps = []  # each is a member, the rule that goes on from it, and the condition for it
    for index, member in enumerate(members):
        conditions = []
        change = "_"
        if not member.required and (least > 0 or most is not None):
            change = f"incr({_OPTIONAL})"  # a step makes one change, so `edge.grammars.sets` sees to repeats
            if most is not None:
                conditions.append(f"lt({_OPTIONAL}, {min(most, _MOST_COUNTED)})")
        elif index < _FLAGS and not member.repeats:
            conditions.append(f"bit_clear({index})")
            change = f"set_bit({index})"
        elif member.required:
            conditions.append(f"eq({_LATER_REQUIRED}, {index - _FLAGS})")
            change = f"incr({_LATER_REQUIRED})"
        steps.append(f"{member.rule} {name}_more::{change} {_guard(conditions)}")
    complete = [f"ge({_OPTIONAL}, {max(least, 0)})"]
    if required:
        complete.append(f"is_ones([0:{min(required, _FLAGS)}])")
    if required > _FLAGS:
        complete.append(f"eq({_LATER_REQUIRED}, {required - _FLAGS})")
    end = f"{close} {_guard(complete)}"
    return [
        f"{name}::_: " + " | ".join([end, *steps]),
        f"{name}_more::_: " + " | ".join([end, *(f"{comma} {step}" for step in steps)]),
    ]


def _guard(conditions: list[str]) -> str:
    """The `%if` clause that demands all of the conditions."""
    if not conditions:
        return ""
    joined = conditions[0]
    for condition in conditions[1:]:
        joined = f"and({joined}, {condition})"
    return f"%if {joined}"
