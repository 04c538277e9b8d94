"""A Jinja environment for strangers' templates. They reach only plain data, and have a budget of memory and time.

Jinja's own sandbox hides Python's internals but bounds nothing. Here every value that a template makes is charged at
the size that it would print at, and what can multiply a size is charged before it runs.
"""

import contextvars
import functools
import re
import string
import time
from collections.abc import Callable, Iterable, Mapping, MappingView, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import jinja2
from jinja2 import nodes, runtime, utils
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from edge.errors import TemplateError

T = TypeVar("T")

MOST_SOURCE = 200_000  # characters; real templates have up to 20,000
_ROOM = 32 << 20  # characters in all, for a short chat
_LARGEST = 1 << 20  # characters in one value
_SECONDS = 5.0  # of processor time
_ITEM = 32  # what a list, or an entry of one, counts for beside its text
_INTEGER_BITS = 256
_CHARGE = "edge_lm_charge"

_PLAIN = (dict, list, tuple, runtime.LoopContext, runtime.Undefined, utils.Cycler, utils.Namespace)
_TEXT_METHODS = {name for name in dir("") if not name.startswith("_")}
_TEXT_METHODS -= {"encode", "expandtabs", "format_map", "maketrans", "translate"}
_UNBOUNDED_FILTERS = ("pprint", "striptags", "urlize", "wordwrap")


@dataclass
class _Budget:
    """What one rendering may still use: characters in all, characters in one value, and processor time."""

    room: int
    largest: int
    deadline: float


_budget = contextvars.ContextVar[_Budget]("budget")


def _spend(amount: int) -> None:
    """Take `amount` from the budget. Raises TemplateError if the room or the time has run out."""
    budget = _budget.get()
    budget.room -= max(amount, 0)
    if amount > budget.largest or budget.room < 0:
        raise TemplateError("the chat template makes far more text than its messages hold: use another bundle")
    if time.thread_time() > budget.deadline:
        raise TemplateError("the chat template runs for too long: use another bundle")


def _size(value: object, limit: float) -> int:
    """Estimate the size at which a value would print.

    It stops counting past `limit`, since a list that holds one thing many times costs nothing to make.
    """
    total = 0
    waiting = [value]
    while waiting and total <= limit:
        item = waiting.pop()
        if isinstance(item, str):
            total += len(item)
        elif isinstance(item, list | tuple | set | dict | MappingView):
            total += _ITEM * (1 + len(item))
            waiting += [*item, *item.values()] if isinstance(item, dict) else item  # type: ignore[arg-type]
        elif isinstance(item, int) and item.bit_length() > _INTEGER_BITS:
            raise TemplateError(f"the chat template has a number of more than {_INTEGER_BITS} bits")
    return total


def charge(value: T) -> T:
    """Spend a value's size from the budget, and return the value."""
    _spend(len(value) if isinstance(value, str) else _size(value, _budget.get().largest))
    return value


def _format_size(pattern: str, specifications: Iterable[str], arguments: object) -> int:
    """An upper bound on the size of a formatted string. Raises TemplateError for a width that cannot be bounded."""
    specifications = list(specifications)
    if any(re.search(r"\d{4}|[*{(]", each) for each in specifications):
        raise TemplateError("the chat template formats a value to a huge or computed width, or by name after a %")
    return len(pattern) + len(specifications) * _size(arguments, _budget.get().largest)


def _percent_format_size(pattern: object, arguments: object) -> int:
    return _format_size(str(pattern), re.findall(r"%([^a-zA-Z%]*)", str(pattern)), arguments)


def _growth(name: str, subject: Any, given: Sequence[Any]) -> int:
    """An upper bound, in characters or in steps, for those methods and filters that outdo the sum of their operands."""
    number = max((abs(each) for each in given if isinstance(each, int)), default=0)
    match name:
        case "center" | "ljust" | "rjust" | "zfill" | "round":
            return number
        case "batch" | "slice":
            return number * _size(given, _budget.get().largest)
        case "indent":
            return (len(str(subject).splitlines()) + 1) * max([number, *(len(str(each)) for each in given)])
        case "join":
            return len(subject) * max((len(str(each)) for each in given), default=0)
        case "replace":  # by keyword, the two may come in either order
            pairs = [given[:2]] if len(given) == 2 else [(old, new) for old in given for new in given]
            return max(str(subject).count(str(old)) * len(str(new)) for old, new in pairs)
        case "strip" | "lstrip" | "rstrip" | "trim" | "rfind" | "rindex" | "rsplit" | "rpartition":
            return len(str(subject)) * sum(len(each) for each in given if isinstance(each, str)) // 64
        case "sum" if any(isinstance(each, list | tuple) for each in given):
            return len(subject) * sum(map(len, filter(lambda each: isinstance(each, list | tuple), subject)))
    return 0


def _meter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a filter or a test so that it charges for its work."""
    at = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja passes some a context before their subject

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        subject, *rest = arguments[at:]
        if name in ("join", "sum"):
            subject = charge(list(subject))
        given = [*rest, *named.values()]
        if named:
            given.append(None)  # so that `_growth` does not take two operands to be in their positional order
        _spend(_percent_format_size(subject, given) if name == "format" else _growth(name, subject, given))
        return charge(function(*arguments[:at], subject, *rest, **named))

    return call


class _Namespace(utils.Namespace):
    """A namespace that does not print its contents. A template can change it, so its size is not known."""

    def __repr__(self) -> str:
        return "<Namespace>"


class _Charging(NodeTransformer):
    """Rewrites a template so that the expressions and loops that compile to plain Python charge for what they make."""

    def generic_visit(self, node: nodes.Node, *_: Any, **__: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = list(map(self._charge, node.nodes))
        if isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(self._charge(nodes.Const("."))).set_lineno(node.lineno))
        builds = isinstance(node, nodes.List | nodes.Dict | nodes.Compare | nodes.Concat)
        builds |= isinstance(node, nodes.Tuple) and node.ctx == "load"
        builds |= isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        return self._charge(node) if builds else node

    @staticmethod
    def _charge(node: Any) -> nodes.Expr:
        return nodes.Filter(node, _CHARGE, [], [], None, None, lineno=node.lineno)


class Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's immutable sandbox, with every call, operator, filter and test charged to the budget."""

    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **settings: Any) -> None:
        super().__init__(optimized=False, **settings)
        kept = {name: each for name, each in {**self.filters, **filters}.items() if name not in _UNBOUNDED_FILTERS}
        self.filters = {name: _meter(name, each) for name, each in kept.items()} | {_CHARGE: charge}
        self.tests = {name: _meter(name, each) for name, each in self.tests.items()}  # type: ignore[arg-type]
        self.globals["namespace"] = _Namespace
        del self.globals["lipsum"]

    def compile_metered(self, source: str) -> jinja2.Template:
        """Compile a template that charges for its work. Only this module's `render` can run it."""
        return self.from_string(_Charging().visit(self.parse(source)).set_environment(self))

    def handle_exception(self, source: str | None = None) -> NoReturn:
        """Raise a template's error as it is.

        Jinja would rewrite its traceback, and leave a reference cycle that keeps every caller's frame alive. Templates
        are often tried on what they refuse, and those frames hold a chat's KV cache.
        """
        raise

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if isinstance(obj, str):
            return attr in _TEXT_METHODS and super().is_safe_attribute(obj, attr, value)
        return isinstance(obj, _PLAIN) and attr != "fromkeys" and super().is_safe_attribute(obj, attr, value)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if getattr(value, "__name__", None) != "format":
            return None
        safe = super().wrap_str_format(value)
        if safe is None:
            return None

        def metered_format(*arguments: Any, **named: Any) -> str:
            fields = [each or "" for _, name, each, _ in string.Formatter().parse(value.__self__) if name is not None]
            _spend(_format_size(value.__self__, fields, (arguments, named)))
            return safe(*arguments, **named)

        return metered_format

    def call(self, context: runtime.Context, callee: Any, /, *arguments: Any, **named: Any) -> Any:
        given = [*arguments, *(value for key, value in named.items() if key not in ("_loop_vars", "_block_vars"))]
        charge(given)
        text = getattr(callee, "__self__", None)
        if isinstance(text, str):
            if callee.__name__ == "join" and len(arguments) == 1:
                arguments = (charge(list(arguments[0])),)
                _spend(_growth("join", arguments[0], [text]))
            else:
                _spend(_growth(callee.__name__, text, given[:2]))
        return charge(super().call(context, callee, *arguments, **named))

    def call_binop(self, context: runtime.Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%" and isinstance(left, str):
            _spend(_percent_format_size(left, right))
        elif operator == "**" and isinstance(right, int):
            charge(1 << min(max(right, 0), _INTEGER_BITS + 1))
            charge(left)
        elif operator == "*":
            for count, repeated in ((left, right), (right, left)):
                _spend(count * _size(repeated, _budget.get().largest) if isinstance(count, int) else 0)
        return charge(super().call_binop(context, operator, left, right))


def render(template: jinja2.Template, variables: Mapping[str, Any], message_count: int) -> str:
    """Render a template within a budget.

    The budget grows with the input, since many templates add each message to a text that holds those before it.
    """
    size = _size(dict(variables), float("inf"))
    budget = _Budget(
        room=_ROOM + 16 * size * (4 + message_count),
        largest=_LARGEST + 16 * size,
        deadline=time.thread_time() + _SECONDS + size / 1e5,
    )
    token = _budget.set(budget)
    try:
        return charge(template.render(variables))
    finally:
        _budget.reset(token)
