"""Converts OpenAI's chat messages to the library's.

The library opens a path that a message's part names. So no part is passed on: each is built anew, from text or from
bytes that were inline, which `media` then decodes.
"""

import base64
import contextlib
from typing import Annotated, Any, Literal

import msgspec

from edge.prompt.content import text_of
from edge.prompt.messages import ChatMessage
from edge.server.errors import APIError, unsupported

MOST_MESSAGES = 4096
MOST_TOOLS = 512
_MOST_PARTS = 1024
_PASSED_ON = ("name", "tool_calls", "tool_call_id", "reasoning_content", "reasoning")


class _TextPart(msgspec.Struct, tag="text"):
    text: str


class _RefusalPart(msgspec.Struct, tag="refusal"):
    refusal: str


class _ImageUrl(msgspec.Struct):
    url: str


class _ImagePart(msgspec.Struct, tag="image_url"):
    image_url: _ImageUrl | str


class _InputAudio(msgspec.Struct):
    data: str


class _AudioPart(msgspec.Struct, tag="input_audio"):
    input_audio: _InputAudio


_ContentPart = _TextPart | _RefusalPart | _ImagePart | _AudioPart


class RequestMessage(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[_ContentPart], msgspec.Meta(max_length=_MOST_PARTS)] | None = None
    name: str | None = None
    tool_calls: Annotated[list[dict[str, Any]], msgspec.Meta(max_length=MOST_TOOLS)] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    audio: Any = None
    images: Any = None
    function_call: Any = None


def to_chat_messages(messages: list[RequestMessage]) -> list[ChatMessage]:
    """Convert a request's messages, and make sure that the last is one that the model can answer."""
    result = [_to_chat_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
    if result[-1]["role"] == "assistant":
        raise APIError("the last message is the assistant's: end with a user's or a tool's", param="messages")
    if result[-1]["role"] == "system":  # a template answers only a user or a tool
        result[-1]["role"] = "user"
    return result


def count_characters(message: ChatMessage) -> int:
    """The length of everything in a message that a chat template may write."""
    other_values = [value for key, value in message.items() if value and key not in ("role", "content")]
    return len(text_of(message["content"])) + sum(len(str(value)) for value in other_values)


def media_parts(messages: list[ChatMessage]) -> list[tuple[str, ChatMessage]]:
    """The parts that hold a picture or a clip, each with its place in the request."""
    found = []
    for message_index, message in enumerate(messages):
        if not isinstance(message["content"], list):
            continue
        for part_index, part in enumerate(message["content"]):
            if part["type"] != "text":
                found.append((f"messages[{message_index}].content[{part_index}]", part))
    return found


def _to_chat_message(message: RequestMessage, place: str) -> ChatMessage:
    if message.function_call:
        raise unsupported(f"{place}.function_call", "use tool_calls")
    if message.audio:
        raise unsupported(f"{place}.audio", "give its transcript as content")
    if message.images:
        raise unsupported(f"{place}.images", "send pictures as image_url parts of the content")
    content: Any = message.refusal if message.content is None else message.content
    if content is None and message.role != "assistant":
        raise APIError(f"{place} needs content", param=f"{place}.content")
    if isinstance(content, list):
        content = [_convert_part(part, f"{place}.content[{index}]") for index, part in enumerate(content)]
    role = "system" if message.role == "developer" else message.role
    passed_on = {key: getattr(message, key) for key in _PASSED_ON}
    return {"role": role, "content": content or "", **passed_on}


def _convert_part(part: _ContentPart, place: str) -> ChatMessage:
    if isinstance(part, _TextPart):
        return {"type": "text", "text": part.text}
    if isinstance(part, _RefusalPart):
        return {"type": "text", "text": part.refusal}
    if isinstance(part, _AudioPart):
        return {"type": "audio", "audio": _decode_inline(part.input_audio.data, place, bare=True)}
    url = part.image_url if isinstance(part.image_url, str) else part.image_url.url
    return {"type": "image", "image": _decode_inline(url, place, bare=False)}


def _decode_inline(text: str, place: str, *, bare: bool) -> bytes:
    """Decode a base64 data URL. With `bare`, base64 without the URL's prefix is taken too."""
    prefix, _, data = text.rpartition(",")
    prefix = prefix.lower()
    is_data_url = prefix.startswith("data:") and prefix.endswith(";base64")
    if is_data_url or (bare and not prefix):
        with contextlib.suppress(ValueError):
            without_spaces = data.encode().translate(None, b" \t\r\n")
            return base64.b64decode(without_spaces, validate=True)
    wanted = "base64" if bare else "a URL of the form data:image/png;base64,..."
    raise APIError(f"{place} must hold its file as {wanted}: the server opens no URL or path", param=place)
