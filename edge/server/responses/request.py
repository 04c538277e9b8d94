"""The fields of a request for a response: what a chat completion calls them, and how the response repeats them."""

from typing import Annotated, Any, Literal

import msgspec

from edge.server.callers import Caller
from edge.server.errors import APIError
from edge.server.fields import parse_field
from edge.server.messages import MOST_MESSAGES, MOST_TOOLS

Json = dict[str, Any]

_MOST_ITEMS = 4 * MOST_MESSAGES  # a turn of the assistant's is several items
_LOGPROBS = "message.output_text.logprobs"
_MetadataKey = Annotated[str, msgspec.Meta(max_length=64)]  # these limits are OpenAI's
_MetadataValue = Annotated[str, msgspec.Meta(max_length=512)]
_Metadata = Annotated[dict[_MetadataKey, _MetadataValue], msgspec.Meta(max_length=16)]
_Items = Annotated[list[Json], msgspec.Meta(max_length=_MOST_ITEMS)]


class _FunctionTool(msgspec.Struct, tag="function"):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _NamedTool(msgspec.Struct, tag="function"):
    name: str


class _AllowedTools(msgspec.Struct, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: Annotated[list[_NamedTool], msgspec.Meta(max_length=MOST_TOOLS)]


class _TextFormat(msgspec.Struct, tag="text"):
    pass


class _ObjectFormat(msgspec.Struct, tag="json_object"):
    pass


class _SchemaFormat(msgspec.Struct, tag="json_schema"):
    schema: Json
    name: str = "response"
    description: str | None = None
    strict: bool | None = None


class _TextSettings(msgspec.Struct):
    format: _TextFormat | _ObjectFormat | _SchemaFormat | None = None


class ResponseRequest(Caller, kw_only=True):
    input: str | _Items = msgspec.field(default_factory=list)  # a request that goes on from another needs none
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    tools: Annotated[list[Json], msgspec.Meta(max_length=MOST_TOOLS)] = msgspec.field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool = True
    text: _TextSettings = msgspec.field(default_factory=_TextSettings)
    reasoning_effort: str | None = None  # `spellings` has moved it here from `reasoning.effort`
    include_reasoning: bool = True
    include: list[str] = msgspec.field(default_factory=list)
    metadata: _Metadata = msgspec.field(default_factory=dict)


def chat_fields(body: ResponseRequest) -> Json:
    """The fields of the same request to /v1/chat/completions, but for its messages and its generation options."""
    return {
        "tools": [{"function": msgspec.structs.asdict(tool)} for tool in _tools(body)],
        "tool_choice": _chat_tool_choice(_tool_choice(body)),
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning_effort": body.reasoning_effort,
        "include_reasoning": body.include_reasoning,
    }


def chat_options(body: ResponseRequest, given: Json) -> Json:
    """The generation options that were given, with those that this API has under other names."""
    options = dict(given)
    if _LOGPROBS in body.include:
        options["logprobs"] = True
    text_format = body.text.format
    if isinstance(text_format, _ObjectFormat | _SchemaFormat):
        if "json_schema" in options:
            raise APIError("text.format and json_schema cannot go together: give one", param="text.format")
        options["json_schema"] = text_format.schema if isinstance(text_format, _SchemaFormat) else {"type": "object"}
    return options


def repeated_fields(body: ResponseRequest) -> Json:
    """The fields that a response repeats from its request."""
    effort = None if body.reasoning_effort in ("default", "auto") else body.reasoning_effort  # not OpenAI's words
    names = {name: getattr(body, name) for name in ("user", "safety_identifier", "prompt_cache_key")}
    return {
        **{name: value if isinstance(value, str) else None for name, value in names.items()},
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "store": body.store,
        "background": False,
        "truncation": "disabled",
        "tools": _tools(body),
        "tool_choice": _tool_choice(body) or "auto",
        "parallel_tool_calls": body.parallel_tool_calls,
        "text": {"format": body.text.format or _TextFormat()},
        "reasoning": {"effort": effort, "summary": None},
        "metadata": body.metadata,
    }


def _tools(body: ResponseRequest) -> list[_FunctionTool]:
    tools = []
    for index, tool in enumerate(body.tools):
        place = f"tools[{index}]"
        _require_function(tool, place)
        tools.append(parse_field(tool, _FunctionTool, place))
    return tools


def _tool_choice(body: ResponseRequest) -> str | _NamedTool | _AllowedTools | None:
    choice = body.tool_choice
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") == "allowed_tools":
        return parse_field(choice, _AllowedTools, "tool_choice")
    _require_function(choice, "tool_choice")
    return parse_field(choice, _NamedTool, "tool_choice")


def _require_function(tool: Json, place: str) -> None:
    kind = tool.get("type", "function")
    if kind != "function":
        advice = "the server runs no tools itself, so offer a tool of the type function, and run its calls yourself"
        message = f"{place} has the type {kind!r:.80}, which is not supported: {advice}"
        raise APIError(message, code="unsupported_parameter", param=f"{place}.type")


def _chat_tool_choice(choice: str | _NamedTool | _AllowedTools | None) -> str | Json | None:
    if isinstance(choice, _NamedTool):
        return {"type": "function", "function": {"name": choice.name}}
    if isinstance(choice, _AllowedTools):
        tools = [_chat_tool_choice(tool) for tool in choice.tools]
        return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": tools}}
    return choice
