"""A Python function as a tool: its schema from its signature and docstring, and its arguments from a call."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import docstring_parser
import msgspec

from edge.errors import UsageError
from edge.grammars.schema_tree import JsonSchema

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}


class Function:
    """A tool that is a Python function. Arguments that `functools.partial` has bound are hidden from the model."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        plain = function
        bound: Mapping[str, Any] = {}
        if isinstance(function, functools.partial):
            plain = function.func
            bound = function.keywords
        self.name: str = getattr(plain, "__name__", "")
        if not self.name.isidentifier():
            raise UsageError(f"the tool {function!r} has no name for the model to call: define it with `def`")
        if inspect.iscoroutinefunction(plain) or inspect.isasyncgenfunction(plain):
            raise UsageError(f"the tool {self.name} is async: wrap it in a plain function that waits for it")
        try:
            parameters = inspect.signature(function, eval_str=True).parameters
        except Exception as error:  # a hint that is a string is evaluated, and can fail in any way
            raise UsageError(f"cannot read the signature of the tool {self.name}: {error}") from error
        self._parameters = {
            name: parameter
            for name, parameter in parameters.items()
            if name not in bound and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }
        self._required = [name for name, parameter in self._parameters.items() if parameter.default is parameter.empty]
        self.schema = self._build_schema(docstring_parser.parse(inspect.getdoc(plain) or ""))

    def bind(self, arguments: Mapping[str, Any]) -> Callable[[], Any]:
        """The function with the arguments converted to their hints. Raises ValueError, in words for the model."""
        if unknown := [name for name in arguments if name not in self._parameters]:
            raise ValueError(f"{self.name} has no argument {unknown[0]}; it takes: {', '.join(self._parameters)}")
        if missing := [name for name in self._required if name not in arguments]:
            raise ValueError(f"{self.name} needs the argument {missing[0]}")
        values = {}
        for name, value in arguments.items():
            try:
                values[name] = _convert(value, self._hint(name))
            except Exception as error:  # a dataclass may check its fields, and raise anything
                raise ValueError(f"the argument {name} is wrong: {error}") from error
        ordered = [entry for entry in self._parameters.values() if entry.kind is entry.POSITIONAL_ONLY]
        positional = [values.pop(entry.name, entry.default) for entry in ordered]
        return functools.partial(self._function, *positional, **values)

    def _hint(self, name: str) -> Any:
        hint = self._parameters[name].annotation
        return Any if hint is inspect.Parameter.empty else hint

    def _build_schema(self, doc: docstring_parser.Docstring) -> JsonSchema:
        notes = {entry.arg_name: " ".join(entry.description.split()) for entry in doc.params if entry.description}
        properties = {}
        for name in self._parameters:
            try:
                schema = msgspec.json.schema(self._hint(name))
            except (TypeError, NameError) as error:
                raise UsageError(
                    f"the argument {name} of the tool {self.name} has a type that JSON cannot describe, "
                    f"{self._hint(name)}: use plain types or a dataclass, or give the tool as a schema"
                ) from error
            definitions = schema.pop("$defs", {})
            properties[name] = _simplify(schema, definitions)
            if name in notes:
                properties[name]["description"] = notes[name]
        required = {"required": self._required} if self._required else {}
        parameters = {"type": "object", "properties": properties, **required}
        function = {"name": self.name, "description": (doc.description or "").strip(), "parameters": parameters}
        return {"type": "function", "function": function}


def _convert(value: Any, hint: Any) -> Any:
    """Convert a JSON value to the type of a hint.

    No value becomes one of another JSON type, as "null" would None or 1 True. But in JSON, 1.0 is an integer.
    """
    try:
        return msgspec.convert(value, hint, str_keys=True)
    except msgspec.ValidationError:
        return msgspec.convert(_with_integers(value), hint, str_keys=True)


def _with_integers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_integers(item) for item in value]
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:  # a larger one may have been rounded
        return int(value)
    return value


def _simplify(schema: Any, definitions: Mapping[str, JsonSchema]) -> Any:
    """The schema as chat templates expect it: no references, a type beside each enum, and `nullable` for None."""
    if not isinstance(schema, dict):
        return schema
    result = {key: value for key, value in schema.items() if key not in ("title", "$ref", "anyOf")}
    for key in result.keys() & {"items", "additionalProperties"}:
        result[key] = _simplify(result[key], definitions)
    if "prefixItems" in result:
        result["prefixItems"] = [_simplify(item, definitions) for item in result["prefixItems"]]
    if "properties" in result:
        result["properties"] = {name: _simplify(item, definitions) for name, item in result["properties"].items()}
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        others = {key: value for key, value in definitions.items() if key != name}
        return _simplify(definitions.get(name, {"type": "object"}), others) | result  # a type within itself ends here
    if "anyOf" in schema:
        return _simplify_union([_simplify(option, definitions) for option in schema["anyOf"]]) | result
    kinds = {_JSON_TYPES.get(type(value)) for value in result.get("enum", ())} - {None}
    if len(kinds) == 1:
        return {"type": kinds.pop()} | result
    return result


def _simplify_union(options: list[JsonSchema]) -> JsonSchema:
    kept = [option for option in options if option != {"type": "null"}]
    nullable = {"nullable": True} if len(kept) < len(options) else {}
    if len(kept) == 1:
        return kept[0] | nullable
    if all(option.keys() == {"type"} for option in kept):
        return {"type": sorted(option["type"] for option in kept), **nullable}
    return {"anyOf": kept, **nullable}
