"""The tools that a conversation was given, and the answer to a call of one."""

import copy
import json
import logging
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from edge.decoding.options import DEEPEST, too_deep
from edge.decoding.results import ToolCall
from edge.errors import UsageError
from edge.grammars.schema_tree import JsonSchema
from edge.prompt.messages import result_text
from edge.templates.markup import CallFormat
from edge.tools.functions import Function

if TYPE_CHECKING:
    from edge.tools.grammar import CallGrammar
    from edge.tools.parameters import Parameters

_LOG = logging.getLogger("edge")


class Toolbox:
    """Holds a conversation's tools, checks the calls to them, and runs those that are functions.

    `rounds` is how many times within one reply the functions may be run.
    """

    def __init__(self, tools: Any, rounds: int, cache_salt: str | None = None) -> None:
        if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable):
            raise UsageError(f"tools must be a list of functions and schemas, not {reprlib.repr(tools)}")
        given = [Function(tool) if callable(tool) else _parse_tool(tool) for tool in tools]
        self.rounds = rounds
        self.schemas = [tool.schema if isinstance(tool, Function) else tool for tool in given]
        self._functions = {tool.name: tool for tool in given if isinstance(tool, Function)}
        self._names = [schema["function"]["name"] for schema in self.schemas]
        self._cache_salt = cache_salt
        self._parameters: dict[str, Parameters] = {}
        self._grammars: dict[tuple[CallFormat, tuple[str, ...]], CallGrammar] = {}
        if repeated := [name for name, count in Counter(self._names).items() if count > 1]:
            raise UsageError(f"two tools are named {repeated[0]}: give each a name of its own")

    def manual(self) -> "Toolbox":
        """The same tools, of which none is run."""
        toolbox = copy.copy(self)
        toolbox.rounds = 0
        return toolbox

    def check_choice(self, choice: str) -> None:
        known = ["auto", "none", "required", *self._names]
        if choice not in known:
            raise UsageError(f"tool_choice must be one of {', '.join(known)}, not {choice!r}")

    def check_schemas(self) -> None:
        """Raise if a tool has a schema against which no call could be checked."""
        for name in self._names:
            self._parameters_of(name)

    def strict_names(self, all_strict: bool) -> tuple[str, ...]:
        """The names of the tools whose calls are forced to fit their schemas."""
        functions = [schema["function"] for schema in self.schemas]
        return tuple(function["name"] for function in functions if all_strict or function.get("strict") is True)

    def grammar(self, form: CallFormat, term: Callable[[str], str], strict: tuple[str, ...]) -> "CallGrammar":
        """The grammar of calls. It is built once, so that a schema which cannot be forced is warned of once."""
        from edge.tools.grammar import CallGrammar

        if (form, strict) not in self._grammars:
            self._grammars[form, strict] = CallGrammar(self.schemas, strict, form, term)
        return self._grammars[form, strict]

    def with_types(self, name: str, texts: dict[str, str]) -> dict[str, Any]:
        """The arguments of a call that has them all as text, in the types that the tool's schema gives them."""
        return self._parameters_of(name).with_types(texts) if name in self._names else texts

    def stays_text(self, name: str, key: str, start: str) -> bool:
        """Whether `with_types` leaves an argument of a known tool a string, however its text goes on from `start`."""
        return self._parameters_of(name).stays_text(key, start)

    def has(self, name: str) -> bool:
        return name in self._names

    def problem(self, name: str, arguments: dict[str, Any]) -> str | None:
        """Why such a call must not run, in words for the model, or None if it may."""
        if name not in self._names:
            return f"there is no tool {name}; the tools are: {', '.join(self._names)}"
        if problem := self._parameters_of(name).validator.problem(arguments):
            return f"{name} was not run, as its arguments are wrong: {problem}"
        if name in self._functions:
            try:
                self._functions[name].bind(copy.deepcopy(arguments))
            except ValueError as error:
                return f"{name} was not run, as {error}"
        return None

    def _parameters_of(self, name: str) -> "Parameters":
        from edge.tools.parameters import read_parameters

        if name not in self._parameters:
            function = self.schemas[self._names.index(name)]["function"]
            try:
                self._parameters[name] = read_parameters(function.get("parameters"), self._cache_salt)
            except ValueError as error:
                raise UsageError(f"the schema of the tool {name} is not valid, so correct it: {error}") from error
        return self._parameters[name]

    def runs(self, call: ToolCall) -> bool:
        """Whether this is a sound call to a function."""
        return call.error is None and call.name in self._functions

    def result(self, call: ToolCall) -> str:
        """Run the call. An exception is a result too, so that the model can try again or tell the user."""
        run = self._functions[call.name].bind(copy.deepcopy(call.arguments))
        try:
            return result_text(run())
        except Exception as error:
            _LOG.warning("the tool %s raised %r, which the model gets as its result", call.name, error)
            return result_text(f"Error: {type(error).__name__}: {error}")


def _parse_tool(tool: Any) -> JsonSchema:
    """Check a tool that was given as a schema, and return a copy in the form that chat templates read."""
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if function is None or not isinstance(name, str) or not name:
        example = {"type": "function", "function": {"name": "f"}}
        raise UsageError(f"a tool is a function or a schema such as {example}, not {reprlib.repr(tool)}")
    if not isinstance(function.get("parameters"), Mapping | None):
        raise UsageError(f"the parameters of the tool {name} must be a JSON schema of an object")
    if any(map(too_deep, function.values())):
        raise UsageError(f"the schema of the tool {name} has more than {DEEPEST} levels: name its parts under $defs")
    fields = {key: value for key, value in function.items() if value is not None and key != "type"}
    try:
        return {"type": "function", "function": json.loads(json.dumps(fields))}
    except (TypeError, ValueError) as error:
        raise UsageError(f"the schema of the tool {name} is not JSON: {error}") from error
