"""/v1/chat/completions"""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Request, Response

from edge.chat.conversation import Conversation
from edge.decoding.results import Logprob, Piece, Reply
from edge.server import fields, spellings
from edge.server.callers import salt_of
from edge.server.choices import Choices, Json, finish_reason, finite
from edge.server.errors import Failure
from edge.server.media import MediaLoader
from edge.server.messages import MOST_MESSAGES, MOST_TOOLS, RequestMessage, characters, entries, files
from edge.server.queue import Job
from edge.server.served import Served
from edge.session import Session

router = APIRouter()

_BUDGETS = {"none": 0, "minimal": 128, "low": 512, "medium": 2048, "high": -1, "xhigh": -1, "max": -1}


class _Tool(msgspec.Struct):
    function: dict[str, Any]
    type: Literal["function"] = "function"


class _Name(msgspec.Struct):
    name: str


class _Named(msgspec.Struct, tag="function"):
    function: _Name


class _Subset(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: Annotated[list[_Named], msgspec.Meta(max_length=MOST_TOOLS)]


class _Allowed(msgspec.Struct, tag="allowed_tools"):
    allowed_tools: _Subset


class _Body(fields.Body):
    messages: Annotated[list[RequestMessage], msgspec.Meta(min_length=1, max_length=MOST_MESSAGES)]
    tools: Annotated[list[_Tool], msgspec.Meta(max_length=MOST_TOOLS)] = msgspec.field(default_factory=list)
    tool_choice: str | _Named | _Allowed | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    modalities: list[Literal["text"]] | None = None


@router.post("/v1/chat/completions")
async def create(request: Request) -> Response:
    served = Served.of(request, "chat")
    body, options = fields.read(await request.body(), _Body, spellings.CHAT)
    tools, choice = _tools(body)
    options = {"tool_choice": choice, **_effort(body.reasoning_effort), **options}
    salt = salt_of(request, body)

    def work(job: Job) -> Response | None:
        form = _Chat(job, served, body, tools, bool(options.get("logprobs")), salt)
        return Choices(job, served, body, options, form).answer()

    return await served.jobs.run(request, work)


def _tools(body: _Body) -> tuple[list[Json], str | None]:
    """The schemas that the model sees, and our `tool_choice`."""
    tools, choice = [tool.function for tool in body.tools], body.tool_choice
    if isinstance(choice, _Named):
        if (name := choice.function.name) in ("auto", "none", "required"):
            raise Failure(f"tool_choice cannot name a tool {name}, which is a mode: rename it", param="tool_choice")
        return tools, name
    if not isinstance(choice, _Allowed):
        return tools, choice
    allowed, known = [tool.function.name for tool in choice.allowed_tools.tools], [tool.get("name") for tool in tools]
    if missing := [name for name in allowed if name not in known]:
        raise Failure(f"tool_choice allows {missing[0]}, which is not among the tools", param="tool_choice")
    return [tool for tool in tools if tool.get("name") in allowed], choice.allowed_tools.mode


def _effort(effort: str | None) -> Json:
    return {} if effort is None else {"thinking_budget": _BUDGETS[fields.chosen("reasoning_effort", effort, _BUDGETS)]}


class _Chat:
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, job: Job, served: Served, body: _Body, tools: list[Json], logprobs: bool, salt: str) -> None:
        messages = entries(body.messages)
        served.model.text.check_length(sum(map(characters, messages)) + sum(len(str(tool)) for tool in tools))
        MediaLoader(served, job).decode(files(messages))
        # Results are put in the order of their calls, so those at the end are sent, and taken back, together.
        last = max((index for index, entry in enumerate(messages) if entry["role"] != "tool"), default=-1)
        self._kept, self._model = min(last + 1, len(messages) - 1), served.model
        self._most_calls, self._wants_logprobs = None if body.parallel_tool_calls else 1, logprobs
        self._shows_reasoning = body.include_reasoning
        self._chat = served.engine.conversation(
            messages=messages[: self._kept], tools=tools or None, automatic_tool_calling=False, cache_salt=salt
        )
        self.speaker: Conversation | Session = self._chat
        self.prompts: Sequence[Any] = [messages[self._kept :]]

    def rewind(self) -> None:
        self._chat.rewind(self._kept)

    def opening(self, prompt: Any) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def delta(self, piece: Piece) -> Json | None:
        reasoning = piece.reasoning if self._shows_reasoning else ""
        delta = {key: text for key, text in (("content", piece.text), ("reasoning_content", reasoning)) if text}
        return {"delta": delta, "logprobs": self._logprobs(piece.logprobs)} if delta or piece.logprobs else None

    def closing(self, reply: Reply) -> list[Json]:
        deltas: list[Json] = [{"content": rest}] if (rest := _content(reply)[len(reply.text) :]) else []
        deltas += [{"tool_calls": [{"index": index, **call}]} for index, call in enumerate(self._calls(reply))]
        return [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": self._reason(reply)}]

    def whole(self, prompt: Any, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": _content(reply), "refusal": None}
        if reply.reasoning and self._shows_reasoning:
            message["reasoning_content"] = reply.reasoning
        if calls := self._calls(reply):
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return {"message": message, "logprobs": self._logprobs(reply.logprobs), "finish_reason": self._reason(reply)}

    def _reason(self, reply: Reply) -> str:
        return "tool_calls" if reply.finish_reason == "stop" and self._calls(reply) else finish_reason(reply)

    def _calls(self, reply: Reply) -> list[Json]:
        return [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for call in reply.tool_calls
            if not call.error
        ][: self._most_calls]

    def _logprobs(self, logprobs: Sequence[Logprob]) -> Json | None:
        def spelled(token: int, logprob: float) -> Json:
            data = self._model.vocabulary.bytes_of(token)
            return {"token": data.decode(errors="replace"), "bytes": list(data), "logprob": finite(logprob)}

        content = [
            spelled(entry.token_id, entry.logprob) | {"top_logprobs": [spelled(*pair) for pair in entry.top.items()]}
            for entry in logprobs
        ]
        return {"content": content, "refusal": None} if content or self._wants_logprobs else None


def _content(reply: Reply) -> str:
    """A call that cannot be read, or breaks its schema, stays the text that it is."""
    return "\n".join(filter(None, [reply.text, *(call.raw for call in reply.tool_calls if call.error)]))
