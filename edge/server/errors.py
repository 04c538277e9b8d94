"""Turns whatever goes wrong into an HTTP status and an error in OpenAI's format."""

import logging
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from edge.errors import BundleError, ContextError, EdgeError, MediaError, TemplateError, UsageError
from edge.server.wire import json_response

_LOG = logging.getLogger("edge")
_LONGEST_MESSAGE = 2000  # characters of a message, which may quote a value of any size
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class APIError(EdgeError):
    """An error that is sent to the client. `param` names the field of the request that is at fault."""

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
        self.status = status
        self._code = code
        self._param = param
        self._headers = headers

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _ERROR_TYPES.get(self.status, "invalid_request_error")
        message = str(self).encode(errors="replace").decode()
        if len(message) > _LONGEST_MESSAGE:
            message = f"{message[: _LONGEST_MESSAGE // 2]} ... {message[-_LONGEST_MESSAGE // 2 :]}"
        return {"error": {"message": message, "type": kind, "param": self._param, "code": self._code}}

    def response(self) -> Response:
        return json_response(self.body(), self.status, self._headers)


def unsupported(name: str, advice: str) -> APIError:
    return APIError(f"{name} is not supported: {advice}", code="unsupported_parameter", param=name)


def server_stopping() -> APIError:
    """The error of a cancelled request. A client that has left reads nothing, so it speaks only of a shutdown."""
    return APIError("the server is stopping: try again once it is back", 503, code="server_stopping")


def model_unavailable(name: str) -> APIError:
    return APIError(f"{name} cannot be loaded: the server's log has the cause", 503, code="model_unavailable")


def to_api_error(error: BaseException) -> APIError:
    """Decide what the client is told. An error that is not the request's fault is logged, and becomes a 500."""
    if isinstance(error, APIError):
        return error
    if isinstance(error, ContextError):
        return APIError(str(error), code="context_length_exceeded")
    if isinstance(error, UsageError | TemplateError | MediaError):
        return APIError(str(error))
    if isinstance(error, HTTPException):
        return APIError(error.detail, error.status_code, headers=error.headers)
    if isinstance(error, ClientDisconnect):
        return APIError("the request was cut short")
    if isinstance(error, RecursionError):
        return APIError("the request is nested too deeply: flatten it")
    exc_info = None if isinstance(error, EdgeError) else error  # our own errors need no traceback
    _LOG.error("a request failed: %s", error, exc_info=exc_info)
    if isinstance(error, BundleError):  # whose message has a path
        return APIError("the model's file is damaged, or was written over: check it, and restart the server", 503)
    return APIError("the server failed: its log has the cause", 500)
