"""Serves the files of the chat page, and parses the Markdown of its replies."""

import asyncio
import functools
from concurrent.futures import ThreadPoolExecutor
from importlib import resources

from fastapi import APIRouter, HTTPException, Request, Response

from edge.server import markdown
from edge.server.wire import json_response

router = APIRouter()

# Python takes media types from the system, where Windows may call a script plain text.
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' data:; "
        "media-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # a browser would look up the host of each link in a reply
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
_MARKDOWN_THREAD = ThreadPoolExecutor(1, "edge-markdown")


@functools.cache
def _files() -> dict[str, bytes]:
    folder = resources.files("edge.server") / "page"
    return {file.name: file.read_bytes() for file in folder.iterdir() if _extension(file.name) in _TYPES}


def _extension(name: str) -> str:
    return name.rpartition(".")[2]


@router.api_route("/", methods=["GET", "HEAD"])
async def index() -> Response:
    return await file("index.html")


@router.get("/page/{name}")
async def file(name: str) -> Response:
    if name not in _files():
        raise HTTPException(404)
    return Response(_files()[name], headers=_HEADERS, media_type=_TYPES[_extension(name)])


@router.post("/v1/page/markdown")
async def markdown_blocks(request: Request) -> Response:
    """The blocks of the text in the body. The route is under /v1 so that it needs the key."""
    text = (await request.body()).decode(errors="replace")
    markdown.check_length(text)  # before it waits in memory for the thread
    blocks = await asyncio.get_running_loop().run_in_executor(_MARKDOWN_THREAD, markdown.parse, text)
    return json_response(blocks)
