"""OpenAI's messages as ours.

The library opens a path that a message's part names. So no part is passed on: each is built anew, from text or from
bytes that were inline, which `media` then decodes.
"""

import base64
from typing import Annotated, Any, Literal

import msgspec

from edge.prompt.content import text_of
from edge.prompt.messages import ChatMessage
from edge.server.errors import Failure, unsupported

MOST_MESSAGES, MOST_TOOLS, _MOST_PARTS = 4096, 512, 1024
_PASSED_ON = ("name", "tool_calls", "tool_call_id", "reasoning_content", "reasoning")


class _Text(msgspec.Struct, tag="text"):
    text: str


class _Refusal(msgspec.Struct, tag="refusal"):
    refusal: str


class _Url(msgspec.Struct):
    url: str


class _Picture(msgspec.Struct, tag="image_url"):
    image_url: _Url | str


class _Data(msgspec.Struct):
    data: str


class _Clip(msgspec.Struct, tag="input_audio"):
    input_audio: _Data


_Part = _Text | _Refusal | _Picture | _Clip


class RequestMessage(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[_Part], msgspec.Meta(max_length=_MOST_PARTS)] | None = None
    name: str | None = None
    tool_calls: Annotated[list[dict[str, Any]], msgspec.Meta(max_length=MOST_TOOLS)] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    audio: Any = None
    images: Any = None
    function_call: Any = None


def entries(messages: list[RequestMessage]) -> list[ChatMessage]:
    """The last is one that a conversation can be sent."""
    result = [_entry(message, f"messages[{index}]") for index, message in enumerate(messages)]
    if result[-1]["role"] == "assistant":
        raise Failure("the last message is the assistant's: end with a user's or a tool's", param="messages")
    if result[-1]["role"] == "system":  # a template answers only a user or a tool
        result[-1]["role"] = "user"
    return result


def characters(entry: ChatMessage) -> int:
    """Of all that a template may write of it."""
    rest = [value for key, value in entry.items() if value and key not in ("role", "content")]
    return len(text_of(entry["content"])) + sum(len(str(value)) for value in rest)


def files(messages: list[ChatMessage]) -> list[tuple[str, ChatMessage]]:
    """The parts that hold a picture or a clip, each with its place in the request."""
    return [
        (f"messages[{number}].content[{index}]", part)
        for number, entry in enumerate(messages)
        if isinstance(entry["content"], list)
        for index, part in enumerate(entry["content"])
        if part["type"] != "text"
    ]


def _entry(message: RequestMessage, place: str) -> ChatMessage:
    if message.function_call:
        raise unsupported(f"{place}.function_call", "use tool_calls")
    if message.audio:
        raise unsupported(f"{place}.audio", "give its transcript as content")
    if message.images:
        raise unsupported(f"{place}.images", "send pictures as image_url parts of the content")
    content: Any = message.refusal if message.content is None else message.content
    if content is None and message.role != "assistant":
        raise Failure(f"{place} needs content", param=f"{place}.content")
    if isinstance(content, list):
        content = [_part(part, f"{place}.content[{index}]") for index, part in enumerate(content)]
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": content or ""} | {key: getattr(message, key) for key in _PASSED_ON}


def _part(part: _Part, place: str) -> ChatMessage:
    if isinstance(part, _Text | _Refusal):
        return {"type": "text", "text": part.text if isinstance(part, _Text) else part.refusal}
    if isinstance(part, _Clip):
        return {"type": "audio", "audio": _inline(part.input_audio.data, place, bare=True)}
    url = part.image_url if isinstance(part.image_url, str) else part.image_url.url
    return {"type": "image", "image": _inline(url, place, bare=False)}


def _inline(text: str, place: str, *, bare: bool) -> bytes:
    """The bytes of a data URL or, if `bare`, also of base64 alone."""
    head, _, data = text.rpartition(",")
    try:
        if (head.lower().startswith("data:") and head.lower().endswith(";base64")) or (bare and not head):
            return base64.b64decode(data.encode().translate(None, b" \t\r\n"), validate=True)
    except ValueError:
        pass
    form = "base64" if bare else "a URL of the form data:image/png;base64,..."
    raise Failure(f"{place} must hold its file as {form}: the server opens no URL or path", param=place)
