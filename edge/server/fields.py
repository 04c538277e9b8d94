"""A request's JSON: the fields that a route declares, and the generation options among the rest."""

import dataclasses
import difflib
import functools
import logging
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from edge.decoding.options import Options, integer
from edge.server.failures import Failure

MOST_CHOICES = 64
MOST_TOP_LOGPROBS = 20

_LOG = logging.getLogger("edge")
_MOST_UNKNOWN = 100
_OPTIONS = frozenset(option.name for option in dataclasses.fields(Options))
# OpenAI's fields for its own records, billing and speed, none of which changes what is asked.
_IDLE = frozenset(
    {"metadata", "model", "prediction", "safety_identifier", "service_tier", "store", "user", "verbosity"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
)
_REFUSED = {
    "audio": "a reply is text",
    "function_call": "use tool_choice",
    "functions": "use tools",
    "moderation": "leave it out",
    "suffix": "a prompt can only be continued",
    "web_search_options": "the server opens no URL",
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(msgspec.Struct, kw_only=True):
    """What both kinds of completion take."""

    n: Annotated[int, msgspec.Meta(ge=1, le=MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    max_completion_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None


B = TypeVar("B", bound=msgspec.Struct)


def read(data: bytes, kind: type[B]) -> tuple[B, dict[str, Any]]:
    """The declared fields, and the generation options. A null is as good as nothing."""
    try:
        given = msgspec.json.decode(data, type=dict[str, Any])
        given = {name: value for name, value in given.items() if value is not None}
        body = msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        param = place.rstrip("`") or None
        raise Failure(f"{param or 'the request'} is not valid: {problem}", param=param) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Failure(f"the request is not JSON in UTF-8: {error}") from None
    rest = {name: value for name, value in given.items() if name not in kind.__struct_fields__}
    _check_unknown({name: value for name, value in rest.items() if name not in _OPTIONS | _IDLE}, kind)
    options = {name: value for name, value in rest.items() if name in _OPTIONS}
    if isinstance(body, Body) and body.max_completion_tokens is not None:
        options["max_tokens"] = body.max_completion_tokens
    return body, _respelled(options)


def _check_unknown(fields: Mapping[str, Any], kind: type[msgspec.Struct]) -> None:
    """Apps send what other servers take, so only a misspelling, or what would change the answer, is refused."""
    if len(fields) > _MOST_UNKNOWN:
        raise Failure(f"the request has {len(fields):,} fields that mean nothing here: leave them out")
    for name, value in fields.items():
        if name in _REFUSED and value:
            raise Failure(f"{name} is not supported: {_REFUSED[name]}", code="unsupported_parameter", param=name)
        if close := difflib.get_close_matches(name, [*_OPTIONS, *kind.__struct_fields__], n=1, cutoff=0.85):
            raise Failure(f"{name} is not a field: did you mean {close[0]}?", code="unknown_parameter", param=name)
        _warn_once(name[:80])


@functools.lru_cache(_MOST_UNKNOWN)
def _warn_once(name: str) -> None:
    _LOG.warning("a request has the field %r, which means nothing here", name)


def _respelled(options: dict[str, Any]) -> dict[str, Any]:
    """Where OpenAI's form of an option is not ours."""
    if isinstance(biases := options.get("logit_bias"), dict):
        try:
            options["logit_bias"] = {int(token): bias for token, bias in biases.items()}
        except ValueError:
            raise Failure("the keys of logit_bias must be token ids", param="logit_bias") from None
    if isinstance(seed := options.get("seed"), int) and seed < 0:
        options["seed"] = seed % 2**64
    if "top_logprobs" in options:
        integer(0, MOST_TOP_LOGPROBS)("top_logprobs", options["top_logprobs"])
    return options
