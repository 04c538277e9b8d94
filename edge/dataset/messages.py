"""Brings one message from TRL's, OpenAI's or ShareGPT's form into the one that chat templates read."""

import json
import reprlib
from typing import Any

from edge.errors import UsageError

Message = dict[str, Any]
Part = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_TEXT_TYPES = ("text", "input_text", "output_text")
_PICTURE_TYPES = ("image", "image_url", "input_image")
_PICTURE_KEYS = ("image", "image_url", "url", "path")


def message_of(given: Any) -> Message:
    """The content becomes a string or, with pictures, a list of parts. A call's arguments become an object."""
    if not isinstance(given, dict):
        raise UsageError(f'write each message as {{"role": "user", "content": "Hi"}}, not {reprlib.repr(given)}')
    message = {key: value for key, value in given.items() if value is not None}
    if "from" in message and "role" not in message:
        speaker = str(message.pop("from"))
        message["role"] = _SHAREGPT_ROLES.get(speaker, speaker)
        message["content"] = message.pop("value", "")
    role = message.get("role")
    if role not in _ROLES:
        raise UsageError(f"a message's role is {reprlib.repr(role)}: make it one of {', '.join(_ROLES)}")
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_call_of(call) for call in decoded_json(calls, list, "tool_calls")]
    if "content" not in message and not calls:
        raise UsageError(f"the {role}'s message has no content: give it some, or remove it")
    message["content"] = _content_of(role, message.get("content", ""))
    return message


def decoded_json(value: Any, kind: type, name: str) -> Any:
    """A list or an object, which may have been saved as its JSON text."""
    noun = "list" if kind is list else "object"
    if isinstance(value, str):
        try:
            value = json.loads(value, strict=False)
        except ValueError as error:
            raise UsageError(f"{name} is not JSON ({error}): write it as a JSON {noun}") from error
        require_unicode(value)
    if not isinstance(value, kind):
        raise UsageError(f"{name} must be a JSON {noun}, not {reprlib.repr(value)}")
    return value


def require_unicode(value: Any) -> None:
    """JSON can spell half of a character, as it does when a program has cut a text in the middle of an emoji."""
    text = json.dumps(value, ensure_ascii=False)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"{text[error.start]!a} is half of a character: remove it") from error


def _content_of(role: str, content: Any) -> str | list[Part]:
    if isinstance(content, str):
        return content
    if role in ("assistant", "tool") and not _are_parts(content):
        return json.dumps(content, ensure_ascii=False)
    if not isinstance(content, list):
        raise UsageError(f"the {role}'s content must be a string or a list of parts, not {reprlib.repr(content)}")
    parts = [_part_of(part) for part in content]
    if all(part["type"] == "text" for part in parts):
        return "".join(part["text"] for part in parts)
    return parts


def _are_parts(content: Any) -> bool:
    types = (*_TEXT_TYPES, *_PICTURE_TYPES)
    return isinstance(content, list) and any(isinstance(part, dict) and part.get("type") in types for part in content)


def _part_of(part: Any) -> Part:
    """A picture that the part does not name has None as its source, and is taken from the row's images."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in _TEXT_TYPES and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if kind in _PICTURE_TYPES:
        source = next((part[key] for key in _PICTURE_KEYS if part.get(key)), None)
        return {"type": "image", "image": source}
    raise UsageError(f"the part {reprlib.repr(part)} cannot be read: give parts of the types text, image and image_url")


def _call_of(call: Any) -> Message:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UsageError(f'write each tool call as {{"function": {{"name": "f"}}}}, not {reprlib.repr(call)}')
    name = function["name"]
    arguments = decoded_json(function.get("arguments") or {}, dict, f"`arguments` in the call of {name}")
    call_id = {"id": call["id"]} if call.get("id") else {}
    return {**call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
