"""Writes jinja2's expressions as portable source. Every result is atomic, so precedence never matters."""

from collections.abc import Mapping
from itertools import pairwise

from jinja2 import nodes

from converters.templates.literals import literal, unsupported
from converters.templates.spellings import FILTERS, METHODS, TESTS, Spelling

_COMPARISONS = {"eq": "==", "ne": "!=", "gt": ">", "gteq": ">=", "lt": "<", "lteq": "<=", "in": "in", "notin": "not in"}
_MISSING_NAMES = {"cycler", "joiner", "lipsum", "varargs", "kwargs"}

BLOCK = "_lm_block"
"""The variable that holds the text of a block while its filters are applied."""


def expression(node: nodes.Node | None) -> str:
    """The source of an expression, which MiniJinja and jinja2 evaluate alike."""
    match node:
        case None:  # the subject of a block's filter
            return BLOCK
        case nodes.Const(value=value) | nodes.TemplateData(data=value):
            return literal(value)
        case nodes.Name():
            if node.name in _MISSING_NAMES and node.ctx == "load":
                raise unsupported(f"`{node.name}`")
            return node.name
        case nodes.List() | nodes.Tuple():
            return f"[{', '.join(map(expression, node.items))}]"
        case nodes.Dict():
            return "{ " + ", ".join(f"{expression(pair.key)}: {expression(pair.value)}" for pair in node.items) + " }"
        case nodes.Getattr():
            return f"{expression(node.node)}.{node.attr}"
        case nodes.Getitem():
            return _subscript(expression(node.node), node.arg)
        case nodes.Concat():
            return f"({' ~ '.join(map(text, node.nodes))})"
        case nodes.Mod(left=nodes.Const(value=str())):
            values = node.right.items if isinstance(node.right, nodes.Tuple) else [node.right]
            return FILTERS["format"](expression(node.left), *map(expression, values))
        case nodes.BinExpr():
            return f"({expression(node.left)} {node.operator} {expression(node.right)})"
        case nodes.Pos():
            return expression(node.node)
        case nodes.Neg():
            return f"(-{expression(node.node)})"
        case nodes.Not():
            return f"(not {expression(node.node)})"
        case nodes.Compare():
            return _comparison(node)
        case nodes.CondExpr():
            otherwise = "_lm_undefined" if node.expr2 is None else expression(node.expr2)
            return f"({expression(node.expr1)} if {expression(node.test)} else {otherwise})"
        case nodes.Filter():
            return _spell(FILTERS, "filter", node.name, node.node, node)
        case nodes.Test():
            return _spell(TESTS, "test", node.name, node.node, node)
        case nodes.Call():
            return _call(node)
    raise unsupported(f"a `{type(node).__name__}` expression")


def text(node: nodes.Node) -> str:
    """The expression as Python prints it: MiniJinja alone would write `true`, `none` and `["a"]`."""
    return expression(node) if _is_text(node) else f"_lm_str({expression(node)})"


def _is_text(node: nodes.Node) -> bool:
    if isinstance(node, nodes.Add):
        return _is_text(node.left) or _is_text(node.right)
    if isinstance(node, nodes.Const):
        return isinstance(node.value, str)
    return isinstance(node, nodes.TemplateData | nodes.Concat)


def _subscript(value: str, index: nodes.Expr) -> str:
    # LiteRT-LM would take `)[0]` for the end of any `.split(` earlier on the line.
    subject = f"{value} " if value.endswith(")") else value
    if not isinstance(index, nodes.Slice):
        return f"{subject}[{expression(index)}]"
    start, stop, step = ("" if bound is None else expression(bound) for bound in (index.start, index.stop, index.step))
    if not step or step.isdigit():
        bounds = [start, stop, step] if step else [start, stop]
        return f"{subject}[{':'.join(bounds)}]"
    # MiniJinja's backward slices have other bounds than Python's, and abort the process on an empty list.
    if (start, stop, step) == ("", "", "(-1)"):
        return f"({value}|reverse if {value} is string else {value}|reverse|list)"
    raise unsupported("a slice with a negative or computed step other than `[::-1]`")


def _comparison(node: nodes.Compare) -> str:
    """Write a chain of comparisons as pairs joined by `and`, since MiniJinja does not chain them."""
    operands = pairwise(map(expression, [node.expr, *(operand.expr for operand in node.ops)]))
    links = (f"({left} {_COMPARISONS[op.op]} {right})" for op, (left, right) in zip(node.ops, operands, strict=True))
    return f"({' and '.join(links)})" if len(node.ops) > 1 else next(links)


def _call(node: nodes.Call) -> str:
    match node.node:
        case nodes.Name() | nodes.Getattr(node=nodes.Name(name="loop"), attr="cycle" | "changed"):
            args, kwargs = _arguments(node)
            keywords = [f"{key}={value}" for key, value in kwargs.items()]
            return f"{expression(node.node)}({', '.join(args + keywords)})"
        case nodes.Getattr(node=subject, attr=name):
            return _spell(METHODS, "method", name, subject, node)
    raise unsupported("a call of a computed function")


def _spell(
    spellings: Mapping[str, Spelling],
    kind: str,
    name: str,
    subject: nodes.Node | None,
    call: nodes.Call | nodes.Filter | nodes.Test,
) -> str:
    """Write a method, a filter or a test by its entry in `spellings`. `kind` names which, for errors."""
    if name not in spellings:
        raise unsupported(f"the {kind} `{name}`")
    source = expression(subject)
    args, kwargs = _arguments(call)
    try:
        return spellings[name](source, *args, **kwargs)
    except (TypeError, ValueError) as error:
        raise unsupported(f"the {kind} `{name}` with these arguments") from error


def _arguments(call: nodes.Call | nodes.Filter | nodes.Test) -> tuple[list[str], dict[str, str]]:
    if call.dyn_args or call.dyn_kwargs:
        raise unsupported("`*` or `**` in a call")
    return [expression(arg) for arg in call.args], {str(pair.key): expression(pair.value) for pair in call.kwargs}
