"""JSON bodies and server-sent events."""

from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.responses import Response

DONE = b"data: [DONE]\n\n"


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")


def event(value: Any) -> bytes:
    data = msgspec.json.encode(value)
    for separator in "\x85\u2028\u2029":  # JSON may hold them as they are, but some clients end a line there
        data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return b"data: %b\n\n" % data
