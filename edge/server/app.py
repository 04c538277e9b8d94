"""The routes, behind the guard."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import ASGIApp

from edge.errors import EdgeError
from edge.server.errors import Failure, failure_of
from edge.server.middleware import Access, Guard
from edge.server.routes import chat, completions, page, speech, status, transcriptions
from edge.server.served import Served

_ROUTES = (chat, completions, transcriptions, speech, status, page)
_EXPOSED = ("Retry-After", "X-Watermarked")


def create_app(served: Served, access: Access) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False)  # FastAPI's own pages load scripts from elsewhere
    app.state.served = served
    for module in _ROUTES:
        app.include_router(module.router)
    for kind in (EdgeError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    guarded = Guard(app, access)
    if not access.origins:
        return guarded
    return CORSMiddleware(guarded, access.origins, ["GET", "POST"], ["*"], expose_headers=_EXPOSED)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code in (404, 405):
        message = f"there is no route {request.method} {request.url.path}: {_cure(request.url.path, error)}"
        error = Failure(message, error.status_code, code="unknown_url", headers=error.headers)
    return failure_of(error).response()


def _cure(path: str, error: HTTPException) -> str:
    if allowed := (error.headers or {}).get("Allow"):
        return f"use {allowed}"
    if not path.startswith("/v1/"):
        return "the API's base URL ends in /v1"
    routes = (route for module in _ROUTES for route in module.router.routes if isinstance(route, Route))
    return "the server has " + ", ".join(route.path_format for route in routes if route.path.startswith("/v1/"))
