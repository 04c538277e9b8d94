"""Python's methods and jinja2's filters and tests, spelt in the Jinja that MiniJinja shares with jinja2.

A spelling takes the source of its subject and of its arguments, under the names that Python gives them. Each of those
is atomic (it needs no brackets, whatever surrounds it), and so is the result. `_lm_` names are in prelude.jinja.
"""

import ast
import string
from collections.abc import Callable

from converters.templates.literals import literal, unsupported

Spelling = Callable[..., str]

_GUARD = literal("\uffff")  # a non-character, which shields one end of a string from `trim`
_MAPPABLE_FILTERS = ("trim", "upper", "lower", "capitalize", "string", "length", "first", "last", "int", "tojson")


def _native(name: str, *keywords: str) -> Spelling:
    """The spelling of a filter that both engines have. MiniJinja takes its options only by name."""

    def spell(value: str, *args: str, **kwargs: str) -> str:
        if len(args) > len(keywords) or not kwargs.keys() <= set(keywords):
            raise unsupported(f"the filter `{name}` with these arguments")
        options = {**dict(zip(keywords, args, strict=False)), **kwargs}
        arguments = ", ".join(f"{key}={option}" for key, option in options.items())
        return f"({value}|{name}({arguments}))"

    return spell


def _strip(text: str, chars: str = "none") -> str:
    return f"({text}|trim({'_lm_blank' if chars == 'none' else chars}))"


def _split(text: str, sep: str = "none", maxsplit: str = "-1") -> str:
    # jinja2 has no such filter, but LiteRT-LM turns the method into MiniJinja's.
    return f"({text}.split({sep}, {maxsplit})|list)"


def _rsplit(text: str, sep: str = "none", maxsplit: str = "-1") -> str:
    backwards = _split(f"({text}|reverse)", sep if sep == "none" else f"({sep}|reverse)", maxsplit)
    return f"({backwards}|map('reverse')|list|reverse|list)"


def _splitlines(text: str) -> str:
    lines = _split(f"_lm_lines({text})", literal("\n"))
    return f"({lines} if {text} else [])"


def _indent(text: str, width: str = "4", first: str = "false", blank: str = "false") -> str:
    return f"_lm_indent({text}, {width}, {first}, {blank})"


def _replace(text: str, old: str, new: str, count: str = "none") -> str:
    if count == "none":
        return f"({text}|replace({old}, {new}))"
    return f"({_split(text, old, count)}|join({new}))"


def _find(text: str, sub: str) -> str:
    before = f"({_split(text, sub)}|first if {sub} else '')"  # nothing can be split at an empty text
    return f"({before}|length if {sub} in {text} else -1)"


def _starts(text: str, prefix: str) -> str:
    return f"(_lm_matches({text}, {prefix}, false) != '')"


def _ends(text: str, suffix: str) -> str:
    return f"(_lm_matches({text}, {suffix}, true) != '')"


def _format(pattern: str, /, *args: str, **kwargs: str) -> str:
    """Spell `str.format` on a constant pattern as a concatenation."""
    if not pattern.startswith("'"):
        raise unsupported("the method `format` on a string that is not a constant")
    values = {**{str(index): value for index, value in enumerate(args)}, **kwargs}
    pieces = ["''"]
    next_index = 0
    for text, field, specification, conversion in string.Formatter().parse(ast.literal_eval(pattern)):
        pieces.append(literal(text))
        if field == "":
            field = str(next_index)
            next_index += 1
        if field is not None:
            if specification or conversion or field not in values:
                raise unsupported(f"the method `format` with the pattern {pattern}")
            pieces.append(f"_lm_str({values[field]})")
    return f"({' ~ '.join(pieces)})"


def _tojson(
    value: str, ensure_ascii: str = "false", indent: str = "none", separators: str = "none", sort_keys: str = "false"
) -> str:
    if ensure_ascii != "false":  # nothing in MiniJinja gives a character's code point
        raise unsupported("`tojson` with `ensure_ascii` on")
    return f"_lm_json({value}, {indent}, {separators}, {sort_keys})"


def _join(items: str, d: str = "''", attribute: str | None = None) -> str:
    if attribute is not None:
        items = f"{items}|map(attribute={attribute})"
    return f"_lm_join({items}, {d})"


def _default(value: str, default_value: str = "''", boolean: str = "false") -> str:
    # Given none, MiniJinja's own filter returns an empty string.
    return f"({default_value} if {value} is undefined or ({boolean} and not {value}) else {value})"


def _length(value: str) -> str:
    return f"({value}|default('')|length)"  # in MiniJinja, undefined has no length


def _map(items: str, name: str | None = None, /, **options: str) -> str:
    if name is None:
        return _native("map", "attribute", "default")(items, **options)
    if options or name not in map(literal, _MAPPABLE_FILTERS):
        raise unsupported(f"the filter `map` with {name}")
    return f"({items}|map({name}))"


def _selection(name: str, test_position: int) -> Spelling:
    """The spelling of `select` and its like, whose argument at `test_position` names a test."""

    def spell(items: str, *args: str) -> str:
        test = args[test_position:]
        if test == ("'none'",):
            args = (*args[:test_position], "'=='", "none")
        elif test and test[0] not in map(literal, (*_NATIVE_TESTS, *_OPERATOR_TESTS)):
            raise unsupported(f"the filter `{name}` with the test {test[0]}")
        return f"({items}|{name}({', '.join(args)}))"

    return spell


def _on_text(spelling: Spelling) -> Spelling:
    """Wrap a spelling so that it first prints its subject as Python does, like jinja2's text filters."""
    return lambda value, /, *args, **kwargs: spelling(f"_lm_str({value})", *args, **kwargs)


def _native_test(name: str) -> Spelling:
    return lambda value, *args: f"({value} is {name}({', '.join(args)}))"


def _iterable(value: str) -> str:
    return f"({value} is iterable and {value} != none)"  # MiniJinja can iterate over none


METHODS: dict[str, Spelling] = {
    "get": lambda mapping, key, default="none": f"({mapping} [{key}] if {key} in {mapping} else {default})",
    "items": lambda mapping: f"({mapping}|items|list)",
    "keys": lambda mapping: f"({mapping}|list)",
    "values": lambda mapping: f"({mapping}|items|map('last')|list)",
    "startswith": _starts,
    "endswith": _ends,
    "removeprefix": lambda text, prefix: f"({text} [{prefix}|length:] if {_starts(text, prefix)} else {text})",
    "removesuffix": lambda text, suffix: (
        f"({text} [:{text}|length - {suffix}|length] if {_ends(text, suffix)} else {text})"
    ),
    "strip": _strip,
    "lstrip": lambda text, chars="none": _strip(f"({text} + {_GUARD})", chars) + " [:-1]",
    "rstrip": lambda text, chars="none": _strip(f"({_GUARD} + {text})", chars) + " [1:]",
    "split": _split,
    "rsplit": _rsplit,
    "splitlines": _splitlines,
    "find": _find,
    "replace": _replace,
    "join": lambda separator, items: _join(items, separator),
    "format": _format,
    "title": lambda text: f"_lm_title({text})",
    **{name: _native(name) for name in ("upper", "lower", "capitalize")},
}

FILTERS: dict[str, Spelling] = {
    "tojson": _tojson,
    "join": _join,
    "default": _default,
    "d": _default,
    "length": _length,
    "count": _length,
    "items": lambda mapping: f"({mapping}|default({{}})|items)",
    "map": _map,
    "string": _on_text(lambda text: text),
    "safe": _on_text(lambda text: text),
    "trim": _on_text(_strip),
    "replace": _on_text(_replace),
    "indent": _on_text(_indent),
    "title": _on_text(lambda text: f"_lm_title({text}, _lm_blank ~ '-({{[<')"),
    "format": lambda pattern, *args: f"({pattern}|format({', '.join(args)}))",
    "sort": _native("sort", "reverse", "case_sensitive", "attribute"),
    "dictsort": _native("dictsort", "case_sensitive", "by", "reverse"),
    "unique": _native("unique", "case_sensitive", "attribute"),
    **{name: _on_text(_native(name)) for name in ("upper", "lower", "capitalize")},
    **{
        name: _native(name) for name in ("list", "first", "last", "reverse", "min", "max", "sum", "abs", "int", "float")
    },
    **{name: _selection(name, 0) for name in ("select", "reject")},
    **{name: _selection(name, 1) for name in ("selectattr", "rejectattr")},
}

_NATIVE_TESTS = (
    *("defined", "undefined", "string", "mapping", "boolean", "true", "false", "integer", "float", "sameas", "in"),
    *("odd", "even", "divisibleby", "eq", "equalto", "ne", "lt", "lessthan", "le", "gt", "greaterthan", "ge"),
)
_OPERATOR_TESTS = ("==", "!=", "<", "<=", ">", ">=")

TESTS: dict[str, Spelling] = {
    "none": lambda value: f"({value} == none)",  # LiteRT-LM's own `none` test means undefined
    "iterable": _iterable,
    "sequence": _iterable,  # MiniJinja's leaves out strings, mappings, slices and sums of lists
    "number": lambda value: f"({value} is number or {value} is boolean)",
    **{name: _native_test(name) for name in _NATIVE_TESTS},
}
