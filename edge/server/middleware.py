"""Decides which requests reach the routes at all."""

import ipaddress
import re
import secrets
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from edge.server.errors import Failure

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^\[\]:]+?)\.?)(?::\d+)?")


@dataclass(frozen=True)
class Access:
    """`hosts` and `origins` are allowed besides the server's own, and "*" among them allows any."""

    loopback: bool = True  # whether the server listens there only
    hosts: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()
    api_key: str | None = None
    max_bytes: int = 32_000_000


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, received = Headers(scope=scope), 0
        try:
            self._check_host(headers.get("host", "").lower())
            self._check_origin(headers)
            if scope["path"].startswith("/v1/"):
                self._check_key(headers.get("authorization", ""))
            self._check_size(int(headers.get("content-length", 0)))
        except Failure as failure:
            await failure.response()(scope, receive, send)
            return

        async def counted() -> Message:
            """A body that comes in chunks declares no length."""
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            self._check_size(received)
            return message

        await self._app(scope, counted, send)

    def _check_host(self, host: str) -> None:
        """A web page can point a name of its own at this machine, and would then count as the same origin."""
        match = _HOST.fullmatch(host)
        name = (match[1] or match[2]) if match else host
        try:
            own = ipaddress.ip_address(name).is_loopback or not self._access.loopback
        except ValueError:
            own = name == "localhost"
        if not (own or {name, "*"} & set(self._access.hosts)):
            message = f"this server does not answer to the host {name!r}: start it with --allow-host to add a name"
            raise Failure(message, 403, code="host_not_allowed")

    def _check_origin(self, headers: Headers) -> None:
        """Without CORS a browser hides the answer from another site's page, but still sends its plain POST."""
        origin = headers.get("origin")
        if origin is None or origin.partition("://")[2].lower() == headers.get("host", "").lower():
            return
        if not {origin, "*"} & set(self._access.origins):
            message = f"pages from {origin!r} may not call this server: start it with --allow-origin to let them"
            raise Failure(message, 403, code="origin_not_allowed")

    def _check_key(self, authorization: str) -> None:
        if self._access.api_key is None:
            return
        scheme, _, key = authorization.partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode(), self._access.api_key.encode()):
            message = "the API key is missing or wrong: send the server's as `Authorization: Bearer KEY`"
            raise Failure(message, 401, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    def _check_size(self, size: int) -> None:
        if size > (limit := self._access.max_bytes):
            message = f"the request is over {limit / 1e6:g} MB: send less, or raise the server's --max-request-mb"
            raise Failure(message, 413, code="request_too_large")
