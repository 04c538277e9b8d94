"""Whatever goes wrong, as an HTTP status and an error in OpenAI's shape."""

import logging
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from edge.errors import ContextError, EdgeError, MediaError, TemplateError, UsageError
from edge.server.wire import json_response

_LOG = logging.getLogger("edge")
_LONGEST = 2000  # characters of a message, which may quote a value of any size
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Failure(EdgeError):
    """`param` is the field of the request that is at fault."""

    def __init__(
        self,
        message: str,
        status: int = 400,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self._code, self._param, self._headers = status, code, param, headers

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        message = str(self).encode(errors="replace").decode()
        if len(message) > _LONGEST:
            message = f"{message[: _LONGEST // 2]} ... {message[-_LONGEST // 2 :]}"
        return {"error": {"message": message, "type": kind, "param": self._param, "code": self._code}}

    def response(self) -> Response:
        return json_response(self.body(), self.status, self._headers)


def unsupported(name: str, cure: str) -> Failure:
    return Failure(f"{name} is not supported: {cure}", code="unsupported_parameter", param=name)


def interrupted() -> Failure:
    """A client that has left reads nothing, so only one whose server is stopping sees this."""
    return Failure("the server is stopping: try again once it is back", 503, code="server_stopping")


def failure_of(error: BaseException) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, ContextError):
        return Failure(str(error), code="context_length_exceeded")
    if isinstance(error, UsageError | TemplateError | MediaError):
        return Failure(str(error))
    if isinstance(error, HTTPException):
        return Failure(error.detail, error.status_code, headers=error.headers)
    if isinstance(error, ClientDisconnect):
        return Failure("the request was cut short")
    if isinstance(error, RecursionError):
        return Failure("the request is nested too deeply: flatten it")
    _LOG.error("a request failed: %s", error, exc_info=None if isinstance(error, EdgeError) else error)
    return Failure("the server failed: its log has the cause", 500)
