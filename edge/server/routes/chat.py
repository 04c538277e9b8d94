"""The route /v1/chat/completions, which answers a list of messages."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Request, Response

from edge.chat.call_stream import arguments_json
from edge.chat.conversation import Conversation
from edge.decoding.results import Logprob, Piece, Reply, ToolCallDelta
from edge.prompt.messages import ChatMessage
from edge.server import fields, spellings
from edge.server.callers import salt_of
from edge.server.choices import ChoiceGenerator, Json, ObjectNames, clamp_logprob, finish_reason
from edge.server.errors import APIError
from edge.server.media import MediaLoader
from edge.server.messages import (
    MOST_MESSAGES,
    MOST_TOOLS,
    RequestMessage,
    count_characters,
    media_parts,
    to_chat_messages,
)
from edge.server.queue import Job
from edge.server.served import ServedModel
from edge.session import Session

router = APIRouter()

_NAMES = ObjectNames("chatcmpl-", "chat.completion", "chat.completion.chunk")
# The tokens of reasoning for each `reasoning_effort`. -1 is no limit.
_THINKING_BUDGETS = {"none": 0, "minimal": 128, "low": 512, "medium": 2048, "high": -1, "xhigh": -1, "max": -1}
_DEFAULT_EFFORTS = ("default", "auto")


class _ToolDefinition(msgspec.Struct):
    function: dict[str, Any]
    type: Literal["function"] = "function"


class _FunctionName(msgspec.Struct):
    name: str


class _NamedToolChoice(msgspec.Struct, tag="function"):
    function: _FunctionName


class _AllowedTools(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: Annotated[list[_NamedToolChoice], msgspec.Meta(max_length=MOST_TOOLS)]


class _AllowedToolsChoice(msgspec.Struct, tag="allowed_tools"):
    allowed_tools: _AllowedTools


class ChatCompletionRequest(fields.GenerationRequest):
    messages: Annotated[list[RequestMessage], msgspec.Meta(min_length=1, max_length=MOST_MESSAGES)]
    tools: Annotated[list[_ToolDefinition], msgspec.Meta(max_length=MOST_TOOLS)] = msgspec.field(default_factory=list)
    tool_choice: str | _NamedToolChoice | _AllowedToolsChoice | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    modalities: list[Literal["text"]] | None = None


@router.post("/v1/chat/completions")
async def create(request: Request) -> Response:
    served = await ServedModel.of(request, "chat")
    body, options = fields.parse_request(await request.body(), ChatCompletionRequest, spellings.CHAT)
    places = [f"messages[{index}].content" for index in range(len(body.messages))]
    begin = prepare(served, body, options, salt_of(request, body), places)
    return await served.run(request, lambda job: begin(job).respond())


def prepare(
    served: ServedModel, body: ChatCompletionRequest, options: Json, salt: str, places: Sequence[str]
) -> Callable[[Job], ChoiceGenerator]:
    """Check what can be checked without the model, and return the function that begins the chat within a job.

    `places` has the path of each message's content in the request, for errors.
    """
    tools, tool_choice = _select_tools(body)
    options = {"tool_choice": tool_choice, **_effort_options(body.reasoning_effort), **options}

    def begin(job: Job) -> ChoiceGenerator:
        markup = served.model.text.markup
        calls_are_off = (tool_choice or served.options.tool_choice) == "none"
        shown_tools = [] if calls_are_off and not markup.calls else tools
        usable_options = options if markup.thinks or markup.has_switch else _without_thinking(options)
        messages = _read_messages(job, served, body, shown_tools, places)
        handler = _ChatHandler(served, body, messages, shown_tools, bool(options.get("logprobs")), salt)
        return ChoiceGenerator(job, served, body, usable_options, _NAMES, [lambda: handler])

    return begin


def _read_messages(
    job: Job, served: ServedModel, body: ChatCompletionRequest, tools: list[Json], places: Sequence[str]
) -> list[ChatMessage]:
    """The library's messages, with their media decoded."""
    messages = to_chat_messages(body.messages, places)
    _check_ending(body)
    # The library checks the length too, but only after the media have been decoded.
    message_characters = sum(count_characters(message) for message in messages)
    tool_characters = sum(len(str(tool)) for tool in tools)
    served.model.text.check_length(message_characters + tool_characters)
    MediaLoader(served, job).decode(media_parts(messages, places))
    return messages


def _select_tools(body: ChatCompletionRequest) -> tuple[list[Json], str | None]:
    """Return the schemas of the tools that the model sees, and the library's `tool_choice`."""
    tools = [tool.function for tool in body.tools]
    choice = body.tool_choice
    if isinstance(choice, _NamedToolChoice):
        name = choice.function.name
        if name in ("auto", "none", "required"):
            raise APIError(f"tool_choice cannot name a tool {name}, which is a mode: rename it", param="tool_choice")
        return tools, name
    known = [tool.get("name") for tool in tools]
    if choice == "any" and choice not in known:  # Mistral's and Anthropic's word
        return tools, "required"
    if not isinstance(choice, _AllowedToolsChoice):
        return tools, choice

    allowed = [tool.function.name for tool in choice.allowed_tools.tools]
    if missing := [name for name in allowed if name not in known]:
        raise APIError(f"tool_choice allows {missing[0]}, which is not among the tools", param="tool_choice")
    allowed_tools = [tool for tool in tools if tool.get("name") in allowed]
    return allowed_tools, choice.allowed_tools.mode


def _effort_options(effort: str | None) -> Json:
    if effort is None or effort in _DEFAULT_EFFORTS:
        return {}
    fields.require_one_of("reasoning_effort", effort, _THINKING_BUDGETS)
    return {"thinking_budget": _THINKING_BUDGETS[effort]}


def _without_thinking(options: Json) -> Json:
    """The options for a model that has no thinking mode. Apps send their setting for it to whatever model is chosen."""
    usable = dict(options)
    if usable.get("thinking") is True:
        del usable["thinking"]
    budget = usable.get("thinking_budget")
    if isinstance(budget, int) and (budget > 0 or budget == -1):  # a mistake stays, and is refused with the others
        del usable["thinking_budget"]
    return usable


class _ChatHandler:
    """The `PromptHandler` of a chat. The last message is its prompt, and the earlier ones are its history."""

    def __init__(
        self,
        served: ServedModel,
        body: ChatCompletionRequest,
        messages: list[ChatMessage],
        tools: list[Json],
        logprobs: bool,
        salt: str,
    ) -> None:
        self._model = served.model
        self._most_calls = None if body.parallel_tool_calls else 1
        self._wants_logprobs = logprobs
        self._shows_reasoning = body.include_reasoning
        self._history_length = _history_length(messages)
        history = messages[: self._history_length]
        self._chat = served.conversation(
            messages=history, tools=tools or None, automatic_tool_calling=False, cache_salt=salt
        )
        self.session: Conversation | Session = self._chat
        self.prompt: Any = messages[self._history_length :]

    def rewind(self) -> None:
        self._chat.rewind(self._history_length)

    def choice_format(self) -> "_ChatHandler":
        """A chat's chunks do not depend on earlier ones, so the handler serves for every choice."""
        return self

    def first_chunk(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def chunk(self, piece: Piece) -> Json | None:
        delta: Json = {}
        if piece.text:
            delta["content"] = piece.text
        if piece.reasoning and self._shows_reasoning:
            delta["reasoning_content"] = piece.reasoning
        if calls := [_call_chunk(call) for call in piece.call_deltas if self._is_wanted(call)]:
            delta["tool_calls"] = calls
        if not delta and not piece.logprobs:
            return None
        return {"delta": delta, "logprobs": self._logprobs(piece.logprobs)}

    def last_chunks(self, reply: Reply) -> list[Json]:
        chunks: list[Json] = []
        if unsent := _content(reply)[len(reply.text) :]:
            chunks.append({"delta": {"content": unsent}})
        chunks.append({"delta": {}, "finish_reason": self._finish_reason(reply)})
        return chunks

    def full_choice(self, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": _content(reply), "refusal": None}
        if reply.reasoning and self._shows_reasoning:
            message["reasoning_content"] = reply.reasoning
        if calls := self._tool_calls(reply):
            message["content"] = message["content"] or None
            message["tool_calls"] = calls
        return {
            "message": message,
            "logprobs": self._logprobs(reply.logprobs),
            "finish_reason": self._finish_reason(reply),
        }

    def _is_wanted(self, call: ToolCallDelta) -> bool:
        return self._most_calls is None or call.valid_before < self._most_calls

    def _finish_reason(self, reply: Reply) -> str:
        return "tool_calls" if reply.finish_reason == "stop" and self._tool_calls(reply) else finish_reason(reply)

    def _tool_calls(self, reply: Reply) -> list[Json]:
        """The reply's valid tool calls, in OpenAI's format."""
        calls = []
        for call in reply.tool_calls:
            if not call.error:
                function = {"name": call.name, "arguments": arguments_json(call.arguments)}
                calls.append({"id": call.id, "type": "function", "function": function})
        return calls[: self._most_calls]

    def _logprobs(self, logprobs: Sequence[Logprob]) -> Json | None:
        if not logprobs and not self._wants_logprobs:
            return None
        content = []
        for entry in logprobs:
            top = [self._token_logprob(token, logprob) for token, logprob in entry.top.items()]
            content.append({**self._token_logprob(entry.token_id, entry.logprob), "top_logprobs": top})
        return {"content": content, "refusal": None}

    def _token_logprob(self, token: int, logprob: float) -> Json:
        data = self._model.vocabulary.bytes_of(token)
        return {"token": data.decode(errors="replace"), "bytes": list(data), "logprob": clamp_logprob(logprob)}


def _check_ending(body: ChatCompletionRequest) -> None:
    """A last message of the assistant's is continued. vLLM's two fields for that may agree, and change nothing."""
    last = body.messages[-1]
    ends_with_assistant = last.role == "assistant"
    is_continued = ends_with_assistant and bool(last.content)
    continues = {"continue_final_message": body.continue_final_message}
    if body.add_generation_prompt is not None:
        continues["add_generation_prompt"] = not body.add_generation_prompt
    for field, asked in continues.items():
        if asked and not ends_with_assistant:
            raise APIError(f"only the assistant's message can be continued: end with one, or drop {field}", param=field)
        if asked is False and is_continued:
            raise APIError(f"a last message of the assistant's is always continued: drop {field}", param=field)


def _history_length(messages: list[ChatMessage]) -> int:
    """How many messages come before the prompt, which is the last message or all the tool results at the end.

    Results are put in the order of their calls, so those at the end are sent, and taken back, together.
    """
    last_other = max((index for index, message in enumerate(messages) if message["role"] != "tool"), default=-1)
    return min(last_other + 1, len(messages) - 1)


def _call_chunk(call: ToolCallDelta) -> Json:
    """Only a call's first chunk has its id and name, as clients join all the texts of one index."""
    if call.status != "begun":
        return {"index": call.index, "function": {"arguments": call.arguments}}
    return {"index": call.index, "id": call.id, "type": "function", "function": {"name": call.name, "arguments": ""}}


def _content(reply: Reply) -> str:
    """The reply's text, followed by the raw text of each tool call that cannot be read or breaks its schema."""
    invalid_calls = dict.fromkeys(call.raw for call in reply.tool_calls if call.error)  # calls in a list share a text
    return "\n".join(text for text in [reply.text, *invalid_calls] if text)
