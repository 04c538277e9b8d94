"""Parses a request's JSON into the fields that its route declares, and the generation options among the rest."""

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
from edge.server.errors import APIError
from edge.server.spellings import FieldRules, translate_fields
from edge.server.wire import check_shape

MOST_CHOICES = 128
MOST_TOP_LOGPROBS = 20

_LOG = logging.getLogger("edge")
_MOST_UNKNOWN = 100
_LONGEST_NAME = 80
_SLIP = 2  # letters that one slip of the fingers adds and removes, as when two change places
_MOST_STOPS = 256  # each is sought after every token
_LONGEST_OPTION = 1_000_000  # characters in any option, as some are JSON within a string
_OPTIONS = frozenset(option.name for option in dataclasses.fields(Options))
# OpenAI's fields for its own records, billing and speed, none of which changes what is asked.
_IGNORED = frozenset(
    {"metadata", "model", "prediction", "service_tier", "store", "verbosity"}
    | {"access_programs", "prompt_cache_options", "prompt_cache_retention", "storage_routing"}
)


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _JsonSchemaFormat(msgspec.Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchemaFormat | None = None
    schema: dict[str, Any] | None = None  # where llama.cpp has it


class GenerationRequest(Caller, kw_only=True):
    """The fields that chat and text completions share."""

    n: Annotated[int, msgspec.Meta(ge=1, le=MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    max_completion_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    response_format: ResponseFormat | None = None


B = TypeVar("B", bound=msgspec.Struct)


def parse_request(data: bytes, request_type: type[B], rules: FieldRules) -> tuple[B, dict[str, Any]]:
    """Return the declared fields and the generation options. `rules` first translate other servers' fields."""
    check_shape(data)
    try:
        raw_fields = msgspec.json.decode(data, type=dict[str, Any])
        given = translate_fields(raw_fields, rules)
        body = msgspec.convert(given, request_type)
    except msgspec.ValidationError as error:
        raise _validation_error(str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise APIError(f"the request is not JSON in UTF-8: {error}") from None

    undeclared = {name: value for name, value in given.items() if name not in request_type.__struct_fields__}
    unknown = [name for name in undeclared if name not in _OPTIONS and name not in _IGNORED]
    _check_unknown(unknown, request_type)
    options = {name: value for name, value in undeclared.items() if name in _OPTIONS}
    if isinstance(body, GenerationRequest):
        _add_openai_options(body, options)
    _check_sizes(options)
    return body, options


def _add_openai_options(body: GenerationRequest, options: dict[str, Any]) -> None:
    """Add the generation options that OpenAI's API has under other names."""
    if body.max_completion_tokens is not None:
        options["max_tokens"] = body.max_completion_tokens
    schema = _schema_of(body.response_format) if body.response_format else None
    if schema is not None:
        if "json_schema" in options:
            raise APIError("response_format and json_schema cannot go together: give one", param="response_format")
        options["json_schema"] = schema


def resolve_options(defaults: Options, options: Mapping[str, Any]) -> Options:
    """Check a request's options, and put them over the server's defaults.

    This is not part of `parse_request`, as a grammar takes a while to check and must not hold up the event loop.
    """
    try:
        return defaults.overridden(options)
    except UsageError as error:
        first_words = re.findall(r"\w+", str(error)[:_LONGEST_NAME])
        param = next((word for word in first_words if word in options), None)
        raise APIError(str(error), param=param) from None


def require_one_of(name: str, value: str, known: Collection[str]) -> str:
    if value not in known:
        raise APIError(f"{name} must be one of {', '.join(known)}, not {value!r}", param=name)
    return value


def parse_field(value: Any, field_type: type[B], place: str) -> B:
    """Parse a field that was left as plain JSON. `place` is its path in the request."""
    try:
        return msgspec.convert(value, field_type)
    except msgspec.ValidationError as error:
        raise _validation_error(str(error), place) from None


def _validation_error(report: str, place: str = "") -> APIError:
    """Reword msgspec's message, which ends with the path of the field at fault unless that is all of `place`."""
    problem = report
    if match := re.fullmatch(r"(.*) - at `\$\.(.*)`", report, re.DOTALL):
        problem = match[1]
        place = f"{place}.{match[2]}" if place else match[2]
    path = [place] if place else []
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        path.append(missing[1])
    return APIError(f"{place or 'the request'} is not valid: {problem}", param=".".join(path) or None)


def _check_sizes(options: Mapping[str, Any]) -> None:
    """Enforce the limits that the server sets on options, beyond the library's own."""
    for name, value in options.items():
        if isinstance(value, str) and len(value) > _LONGEST_OPTION:
            raise APIError(f"{name} has more than the limit of {_LONGEST_OPTION:,} characters: shorten it", param=name)
    stops = options.get("stop")
    if isinstance(stops, list | dict) and len(stops) > _MOST_STOPS:
        raise APIError(f"stop has {len(stops):,} strings: give at most {_MOST_STOPS}", param="stop")
    count = options.get("top_logprobs")
    if isinstance(count, int) and count > MOST_TOP_LOGPROBS:
        raise APIError(f"top_logprobs must be at most {MOST_TOP_LOGPROBS}, not {count}", param="top_logprobs")


def _check_unknown(names: Collection[str], request_type: type[msgspec.Struct]) -> None:
    """Refuse an unknown field if it looks like a misspelling. Others only get a warning, as apps send what other
    servers take.
    """
    if len(names) > _MOST_UNKNOWN:
        raise APIError(f"the request has {len(names):,} fields that mean nothing here: leave them out")
    for full_name in names:
        name = full_name[:_LONGEST_NAME]
        close = difflib.get_close_matches(name, [*_OPTIONS, *request_type.__struct_fields__], n=1, cutoff=0.85)
        if close and _is_slip(name, close[0]):
            raise APIError(f"{name} is not a field: did you mean {close[0]}?", code="unknown_parameter", param=name)
        _warn_once(name)


def _is_slip(name: str, ours: str) -> bool:
    """Whether a name is ours, mistyped. Other servers' names differ by whole words, as `repetition_penalty_range`."""
    blocks = difflib.SequenceMatcher(None, name, ours).get_matching_blocks()
    shared = sum(block.size for block in blocks)
    return len(name) + len(ours) - 2 * shared <= _SLIP


@functools.lru_cache(_MOST_UNKNOWN)
def _warn_once(name: str) -> None:
    _LOG.warning("a request has the field %r, which means nothing here", name)


def _schema_of(response_format: ResponseFormat) -> dict[str, Any] | None:
    """The JSON schema that a `response_format` asks for, or None for plain text."""
    if response_format.type == "text":
        return None
    if response_format.schema is not None:
        return response_format.schema
    if response_format.type == "json_object":
        return {"type": "object"}
    if response_format.json_schema is None:
        raise APIError("this response_format needs json_schema, as in {'schema': {...}}", param="response_format")
    return response_format.json_schema.schema or {}
