"""Writes jinja2's statements as portable source.

Text becomes string constants and every tag strips the space before it, so no engine's whitespace settings matter.
"""

from collections.abc import Iterable, Iterator, Sequence

from jinja2 import nodes

from converters.templates.expressions import BLOCK, expression, text
from converters.templates.literals import unsupported

# LiteRT-LM's MiniJinja is built without `break` and `continue`, so they set flags that guard what follows.
_FLOW = "_lm_flow"


def tag(source: str) -> str:
    return f"{{%- {source} %}}"


def output(source: str) -> str:
    return f"{{{{- {source} }}}}"


def block(opening: str, lines: Iterable[str]) -> list[str]:
    """The lines of a block: its opening tag, the indented `lines`, and the matching end tag."""
    return [tag(opening), *_indent(lines), tag(f"end{opening.split()[0]}")]


def macro(signature: str, body: Sequence[nodes.Node]) -> list[str]:
    # MiniJinja gives a macro only the outer variables that it sees read, and overlooks some reads, such as the one
    # in `set x = x + 1`. Naming them all first leaves it none to overlook.
    names = {name.name for node in body for name in node.find_all((nodes.Name, nodes.NSRef))}  # type: ignore[attr-defined]
    mention = tag(f"set _lm_outer = [{', '.join(sorted(names - {'loop', 'caller'}))}]")
    return block(f"macro {signature}", [mention, *_statements(body)])


def _indent(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _statements(body: Sequence[nodes.Node]) -> Iterator[str]:
    for index, node in enumerate(body):
        yield from _statement(node)
        rest = body[index + 1 :]
        if _jumps(node) and rest:
            yield from block(f"if not {_FLOW}.skip", _statements(rest))
            return


def _statement(node: nodes.Node) -> list[str]:
    match node:
        case nodes.Output():
            return [output(text(child)) for child in node.nodes]
        case nodes.If():
            return _if(node)
        case nodes.For():
            return _for(node)
        case nodes.Continue():
            return [tag(f"set {_FLOW}.skip = true")]
        case nodes.Break():
            return [tag(f"set {_FLOW}.skip = true"), tag(f"set {_FLOW}.stop = true")]
        case nodes.Assign():
            return [tag(f"set {_target(node.target)} = {expression(node.node)}")]
        case nodes.AssignBlock():
            return [*_capture(node), tag(f"set {_target(node.target)} = {expression(node.filter)}")]
        case nodes.FilterBlock():
            return [*_capture(node), output(text(node.filter))]
        case nodes.Scope():
            return block("with", _statements(node.body))
        case nodes.With():
            # jinja2 computes all the values before it binds any name.
            targets = nodes.Tuple(node.targets, "store")
            values = nodes.List(node.values)
            opening = f"with {_target(targets)} = {expression(values)}" if node.targets else "with"
            return block(opening, _statements(node.body))
        case nodes.Macro():
            required = len(node.args) - len(node.defaults)
            defaults = [""] * required + [f"={expression(default)}" for default in node.defaults]
            parameters = (arg.name + default for arg, default in zip(node.args, defaults, strict=True))
            return macro(f"{node.name}({', '.join(parameters)})", node.body)
    raise unsupported(f"a `{type(node).__name__}` statement")


def _if(node: nodes.If) -> list[str]:
    lines = []
    for branch in (node, *node.elif_):
        keyword = "if" if branch is node else "elif"
        lines.append(tag(f"{keyword} {expression(branch.test)}"))
        lines += _indent(_statements(branch.body))
    return [*lines, *_else(node.else_), tag("endif")]


def _else(body: Sequence[nodes.Node]) -> list[str]:
    return [tag("else"), *_indent(_statements(body))] if body else []


def _for(node: nodes.For) -> list[str]:
    jumps = any(map(_jumps, node.body))
    if node.recursive:
        raise unsupported("a recursive loop")
    if node.else_ and (jumps or any(map(_jumps, node.else_))):
        raise unsupported("`break` or `continue` in a loop that has an `else`")
    # MiniJinja keeps a variable from one iteration to the next, unless the body has a scope of its own.
    body = block("with", _statements(node.body))
    if jumps:
        body = block(f"if not {_FLOW}.stop", [tag(f"set {_FLOW}.skip = false"), *body])
    # Without `list`, MiniJinja's `loop.last` is never true for a string.
    opening = f"for {_target(node.target)} in {expression(node.iter)}|list"
    if node.test is not None:
        opening += f" if {expression(node.test)}"
    lines = [tag(opening), *_indent(body), *_else(node.else_), tag("endfor")]
    return block(f"with {_FLOW} = namespace(skip=false, stop=false)", lines) if jumps else lines


def _capture(node: nodes.AssignBlock | nodes.FilterBlock) -> list[str]:
    """The lines that render a block's body into the variable `BLOCK`."""
    if _jumps(node):
        raise unsupported("`break` or `continue` in a `set` or `filter` block")
    return block(f"set {BLOCK}", block("with", _statements(node.body)))


def _jumps(node: nodes.Node) -> bool:
    """Whether the statement can leave an iteration of the loop around it."""
    if isinstance(node, nodes.Break | nodes.Continue):
        return True
    return not isinstance(node, nodes.For) and any(map(_jumps, node.iter_child_nodes()))


def _target(node: nodes.Node) -> str:
    if isinstance(node, nodes.NSRef):
        return f"{node.name}.{node.attr}"
    if isinstance(node, nodes.Tuple):
        trailing_comma = "," if len(node.items) == 1 else ""
        return f"({', '.join(map(_target, node.items))}{trailing_comma})"
    return expression(node)
