"""A request's JSON: the fields that a route declares, and the generation options among the rest."""

import dataclasses
import difflib
import functools
import logging
import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from edge.decoding.options import Options
from edge.errors import UsageError
from edge.server.callers import Caller
from edge.server.errors import Failure
from edge.server.spellings import FieldRules, respelled
from edge.server.wire import check_shape

MOST_CHOICES = 128
MOST_TOP_LOGPROBS = 20

_LOG = logging.getLogger("edge")
_MOST_UNKNOWN, _LONGEST_NAME = 100, 80
_MOST_STOPS = 256  # each is sought after every token
_LONGEST_OPTION = 1_000_000  # characters; some options are JSON within a string
_OPTIONS = frozenset(option.name for option in dataclasses.fields(Options))
# OpenAI's fields for its own records, billing and speed, none of which changes what is asked.
_IDLE = frozenset(
    {"metadata", "model", "prediction", "service_tier", "store", "verbosity"}
    | {"prompt_cache_options", "prompt_cache_retention"}
)


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _Schema(msgspec.Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None
    schema: dict[str, Any] | None = None  # where llama.cpp has it


class Body(Caller, kw_only=True):
    """What both kinds of completion take."""

    n: Annotated[int, msgspec.Meta(ge=1, le=MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    max_completion_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    response_format: ResponseFormat | None = None


B = TypeVar("B", bound=msgspec.Struct)


def read(data: bytes, kind: type[B], rules: FieldRules) -> tuple[B, dict[str, Any]]:
    """The declared fields, and the generation options, after the `rules` have respelled other servers' fields."""
    check_shape(data)
    try:
        given = respelled(msgspec.json.decode(data, type=dict[str, Any]), rules)
        body = msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise _invalid(str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Failure(f"the request is not JSON in UTF-8: {error}") from None
    rest = {name: value for name, value in given.items() if name not in kind.__struct_fields__}
    _check_unknown({name: value for name, value in rest.items() if name not in _OPTIONS and name not in _IDLE}, kind)
    options = {name: value for name, value in rest.items() if name in _OPTIONS}
    if isinstance(body, Body) and body.max_completion_tokens is not None:
        options["max_tokens"] = body.max_completion_tokens
    if isinstance(body, Body) and body.response_format and (schema := _schema(body.response_format)) is not None:
        if "json_schema" in options:
            raise Failure("response_format and json_schema cannot go together: give one", param="response_format")
        options["json_schema"] = schema
    _check_sizes(options)
    return body, options


def checked(defaults: Options, options: Mapping[str, Any]) -> Options:
    """Apart from `read`, as a grammar takes a while to check and must not hold up the event loop."""
    try:
        return defaults.overridden(options)
    except UsageError as error:
        named = (word for word in re.findall(r"\w+", str(error)[:_LONGEST_NAME]) if word in options)
        raise Failure(str(error), param=next(named, None)) from None


def chosen(name: str, value: str, known: Collection[str]) -> str:
    if value not in known:
        raise Failure(f"{name} must be one of {', '.join(known)}, not {value!r}", param=name)
    return value


def _invalid(report: str) -> Failure:
    """From msgspec's words, which end with the place."""
    match = re.fullmatch(r"(.*) - at `\$\.(.*)`", report, re.DOTALL)
    problem, place = match.groups() if match else (report, None)
    missing = re.fullmatch(r"Object missing required field `(\w+)`", problem)
    param = ".".join(filter(None, [place, missing and missing[1]])) or None
    return Failure(f"{place or 'the request'} is not valid: {problem}", param=param)


def _check_sizes(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if isinstance(value, str) and len(value) > _LONGEST_OPTION:
            raise Failure(f"{name} has more than the limit of {_LONGEST_OPTION:,} characters: shorten it", param=name)
    if isinstance(stops := options.get("stop"), list | dict) and len(stops) > _MOST_STOPS:
        raise Failure(f"stop has {len(stops):,} strings: give at most {_MOST_STOPS}", param="stop")
    if isinstance(count := options.get("top_logprobs"), int) and count > MOST_TOP_LOGPROBS:
        raise Failure(f"top_logprobs must be at most {MOST_TOP_LOGPROBS}, not {count}", param="top_logprobs")


def _check_unknown(fields: Mapping[str, Any], kind: type[msgspec.Struct]) -> None:
    """Apps send what other servers take, so only a misspelling is refused."""
    if len(fields) > _MOST_UNKNOWN:
        raise Failure(f"the request has {len(fields):,} fields that mean nothing here: leave them out")
    for whole in fields:
        name = whole[:_LONGEST_NAME]
        if close := difflib.get_close_matches(name, [*_OPTIONS, *kind.__struct_fields__], n=1, cutoff=0.85):
            raise Failure(f"{name} is not a field: did you mean {close[0]}?", code="unknown_parameter", param=name)
        _warn_once(name)


@functools.lru_cache(_MOST_UNKNOWN)
def _warn_once(name: str) -> None:
    _LOG.warning("a request has the field %r, which means nothing here", name)


def _schema(form: ResponseFormat) -> dict[str, Any] | None:
    if form.type == "text":
        return None
    if form.schema is not None:
        return form.schema
    if form.type == "json_object":
        return {"type": "object"}
    if form.json_schema is None:
        raise Failure("this response_format needs json_schema, as in {'schema': {...}}", param="response_format")
    return form.json_schema.schema or {}
