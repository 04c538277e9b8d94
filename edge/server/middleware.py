"""Decides which requests reach the routes at all."""

import ipaddress
import re
import secrets
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from edge.server.errors import APIError

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^\[\]:]+?)\.?)(?::\d+)?")


@dataclass(frozen=True)
class AccessPolicy:
    """Who may call the server, and how much they may send.

    `hosts` and `origins` are allowed besides the server's own, and "*" among them allows any.
    """

    loopback: bool = True  # whether the server listens only on a loopback address
    hosts: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()
    api_key: str | None = None
    max_bytes: int = 32_000_000


class AccessMiddleware:
    """Checks a request's host, origin, API key and size before a route sees it."""

    def __init__(self, app: ASGIApp, policy: AccessPolicy) -> None:
        self._app = app
        self._policy = policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        received = 0
        try:
            self._check_host(headers.get("host", "").lower())
            self._check_origin(headers)
            if scope["path"].startswith("/v1/"):
                self._check_key(headers.get("authorization", ""))
            self._check_size(int(headers.get("content-length", 0)))
        except APIError as error:
            await error.response()(scope, receive, send)
            return

        async def receive_and_count() -> Message:
            """Check the size as the body arrives, since one that comes in chunks declares no length."""
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            self._check_size(received)
            return message

        await self._app(scope, receive_and_count, send)

    def _check_host(self, host: str) -> None:
        """Stop DNS rebinding, where a web page points its own name at this machine to count as the same origin."""
        match = _HOST.fullmatch(host)
        name = host
        if match:
            name = match[1] or match[2]  # without its port, or the brackets of an IPv6 address
        try:
            own = ipaddress.ip_address(name).is_loopback or not self._policy.loopback
        except ValueError:
            own = name == "localhost"
        if not (own or {name, "*"} & set(self._policy.hosts)):
            message = f"this server does not answer to the host {name!r}: start it with --allow-host to add a name"
            raise APIError(message, 403, code="host_not_allowed")

    def _check_origin(self, headers: Headers) -> None:
        """Refuse other sites' pages. Without CORS a browser hides the answer, but still sends a plain POST."""
        origin = headers.get("origin")
        if origin is None:
            return
        origin_host = origin.partition("://")[2]
        if origin_host.lower() == headers.get("host", "").lower():
            return
        if not {origin, "*"} & set(self._policy.origins):
            message = f"pages from {origin!r} may not call this server: start it with --allow-origin to let them"
            raise APIError(message, 403, code="origin_not_allowed")

    def _check_key(self, authorization: str) -> None:
        if self._policy.api_key is None:
            return
        scheme, _, key = authorization.partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode(), self._policy.api_key.encode()):
            message = "the API key is missing or wrong: send the server's as `Authorization: Bearer KEY`"
            raise APIError(message, 401, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    def _check_size(self, size: int) -> None:
        limit = self._policy.max_bytes
        if size > limit:
            message = f"the request is over {limit / 1e6:g} MB: send less, or raise the server's --max-request-mb"
            raise APIError(message, 413, code="request_too_large")
