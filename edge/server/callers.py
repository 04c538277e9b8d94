"""Tells one caller from another, so that neither learns from the caches what the other has sent."""

import hashlib
from typing import Annotated, Any

import msgspec
from starlette.requests import Request

_KEY_HEADERS = ("authorization", "api-key", "x-api-key")  # as OpenAI's, Azure's and Anthropic's clients send a key


class Caller(msgspec.Struct, kw_only=True):
    """The fields of a request that identify who sent it."""

    cache_salt: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    extra_key: Any = None  # SGLang's


def salt_of(request: Request, caller: Caller) -> str:
    """The request's cache salt. Two requests share one only if their API keys and all `Caller` fields agree."""
    keys = [request.headers.get(name) for name in _KEY_HEADERS]
    names = [getattr(caller, name) for name in Caller.__struct_fields__]
    return hashlib.sha256(msgspec.json.encode([keys, names], order="sorted")).hexdigest()
