"""The routes /v1/models and /health, which describe the model and the server's load."""

from typing import Any

from fastapi import APIRouter, Request, Response

from edge.server.errors import APIError
from edge.server.served import ServedModel
from edge.server.wire import json_response

router = APIRouter()


@router.api_route("/health", methods=["GET", "HEAD"])
async def health(request: Request) -> Response:
    return json_response({"status": "ok", **ServedModel.of(request).queue.load()})


@router.get("/v1/models")
async def models(request: Request) -> Response:
    return json_response({"object": "list", "data": [_card(ServedModel.of(request))]})


@router.get("/v1/models/{name:path}")
async def model(request: Request, name: str) -> Response:
    served = ServedModel.of(request)
    if name != served.name:
        raise APIError(f"this server has {served.name}, not {name}", 404, code="model_not_found", param="model")
    return json_response(_card(served))


def _card(served: ServedModel) -> dict[str, Any]:
    return {
        "id": served.name,
        "object": "model",
        "created": served.created,
        "owned_by": "edge-lm",
        "context_length": served.engine.context,
        "input_modalities": served.modalities,
        "tasks": served.tasks,
    }
