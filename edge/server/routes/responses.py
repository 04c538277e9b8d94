"""The routes under /v1/responses. A response is a streamed chat completion, written in another format."""

import functools
from collections.abc import Sequence

import msgspec
from fastapi import APIRouter, Request, Response

from edge.server import fields, spellings
from edge.server.callers import Caller, salt_of
from edge.server.choices import Json
from edge.server.errors import APIError, to_api_error, unsupported
from edge.server.messages import MOST_MESSAGES, RequestMessage
from edge.server.queue import Job
from edge.server.responses.items import PlacedItem, read_input, to_messages
from edge.server.responses.request import ResponseRequest, chat_fields, chat_options, repeated_fields
from edge.server.responses.store import ResponseStore
from edge.server.responses.writer import ResponseWriter
from edge.server.routes import chat
from edge.server.served import ServedModel
from edge.server.wire import json_response

router = APIRouter()


@router.post("/v1/responses")
async def create(request: Request) -> Response:
    served = await ServedModel.of(request, "chat")
    body, given_options = fields.parse_request(await request.body(), ResponseRequest, spellings.RESPONSES)
    store = ResponseStore.of(request)
    owner = _owner_of(request)
    items = _conversation(body, store, owner)
    options = chat_options(body, given_options)
    chat_request, places = _chat_request(body, items)
    begin_chat = chat.prepare(served, chat_request, options, salt_of(request, body), places)
    repeated = {"model": served.name, **repeated_fields(body), **_sampling_fields(served, options)}

    def work(job: Job) -> Response | None:
        writer = ResponseWriter(repeated, job.send if body.stream else None)
        try:
            begin_chat(job).respond(on_chunk=writer.add)
        except Exception as error:
            if not (body.stream and writer.has_begun):
                raise
            writer.fail(to_api_error(error))
            return None
        writer.finish()
        response = writer.response
        if body.store:  # before the client hears of the end, as it may go on from there at once
            response["store"] = store.add(owner, response, [item for _, item in items])
        writer.send_response(response["status"])
        return None if body.stream else json_response(response)

    return await served.run(request, work)


@router.get("/v1/responses/{response_id}")
async def retrieve(request: Request, response_id: str) -> Response:
    if request.query_params.get("stream", "false").lower() != "false":
        raise unsupported("stream", "a stored response is given whole")
    stored = ResponseStore.of(request).find(_owner_of(request), response_id)
    if stored is None:
        raise APIError(_not_stored(response_id), 404, code="response_not_found")
    return Response(stored.response, media_type="application/json")


@router.delete("/v1/responses/{response_id}")
async def delete(request: Request, response_id: str) -> Response:
    if not ResponseStore.of(request).remove(_owner_of(request), response_id):
        raise APIError(_not_stored(response_id), 404, code="response_not_found")
    return json_response({"id": response_id, "object": "response", "deleted": True})


def _owner_of(request: Request) -> str:
    """Only the API key counts, as a GET and a DELETE have no fields that could name the caller."""
    return salt_of(request, Caller())


def _not_stored(response_id: str) -> str:
    return f"there is no response {response_id!r:.80}: only the latest are stored, and only until the server stops"


def _conversation(body: ResponseRequest, store: ResponseStore, owner: str) -> list[PlacedItem]:
    """The items of the response that the request goes on from, and then its own."""
    items = read_input(body.input, functools.partial(store.find_item, owner))
    if body.previous_response_id is None:
        return items
    previous = store.find(owner, body.previous_response_id)
    if previous is None:
        message = f"{_not_stored(body.previous_response_id)}, so send the whole conversation as input"
        raise APIError(message, code="previous_response_not_found", param="previous_response_id")
    earlier = [(f"previous_response_id[{index}]", item) for index, item in enumerate(previous.items())]
    return earlier + items


def _chat_request(body: ResponseRequest, items: Sequence[PlacedItem]) -> tuple[chat.ChatCompletionRequest, list[str]]:
    """The same request as a streamed chat completion, and the path that each message's content has in this one."""
    messages, places = to_messages(items)
    if not messages:
        raise APIError("there is nothing to reply to: send a user's message", param="input")
    if body.instructions:
        messages.insert(0, RequestMessage("system", body.instructions))
        places.insert(0, "instructions")
    if len(messages) > MOST_MESSAGES:
        problem = f"the conversation has {len(messages):,} messages: send at most {MOST_MESSAGES:,}"
        raise APIError(problem, param="input")
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    chat_request = msgspec.convert({"messages": messages, **chat_fields(body), **streaming}, chat.ChatCompletionRequest)
    return chat_request, places


def _sampling_fields(served: ServedModel, options: Json) -> Json:
    """The generation options that a response repeats, as they apply. No response goes out unless they are valid."""
    names = {name: name for name in ("temperature", "top_p", "top_logprobs")} | {"max_output_tokens": "max_tokens"}
    return {field: options.get(option, getattr(served.options, option)) for field, option in names.items()}
