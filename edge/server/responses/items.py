"""Reads the items of a request's `input`, and converts them to the messages of a chat completion."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import msgspec

from edge.server.errors import APIError
from edge.server.fields import parse_field
from edge.server.messages import MOST_TOOLS, Parts, RequestMessage

Json = dict[str, Any]


class _Message(msgspec.Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Parts


class _ReasoningText(msgspec.Struct):
    text: str


class _Reasoning(msgspec.Struct, tag="reasoning"):
    """Its `summary` and `encrypted_content` are another provider's, and are left out."""

    content: list[_ReasoningText] | None = None


class _FunctionCall(msgspec.Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    status: str | None = None


class _FunctionCallOutput(msgspec.Struct, tag="function_call_output"):
    call_id: str
    output: str | Parts


class _ItemReference(msgspec.Struct):
    id: str


Item = _Message | _Reasoning | _FunctionCall | _FunctionCallOutput
PlacedItem = tuple[str, Item]  # with its path in the request, for errors

_ITEM_TYPES: dict[str, type[Item]] = {
    "message": _Message,
    "reasoning": _Reasoning,
    "function_call": _FunctionCall,
    "function_call_output": _FunctionCallOutput,
}


def read_input(given: str | list[Json], find_item: Callable[[str], Json | None]) -> list[PlacedItem]:
    """Check a request's `input`. `find_item` gives the stored item that has an id."""
    if isinstance(given, str):
        return [("input", _Message("user", given))]
    items = []
    referred_to = set()
    for index, entry in enumerate(given):
        place = f"input[{index}]"
        if _type_of(entry) != "item_reference":
            items.append((place, _read_item(entry, place)))
            continue
        item_id = parse_field(entry, _ItemReference, place).id
        if item_id in referred_to:
            raise APIError(f"{place} refers to an item for the second time: leave it out", param=place)
        referred_to.add(item_id)
        stored = find_item(item_id)
        if stored is None:
            message = f"{place} refers to {item_id!r:.80}, which is not stored: send the item itself"
            raise APIError(message, 404, code="item_not_found", param=place)
        items.append((place, _read_item(stored, place)))
    return items


def _type_of(entry: Json) -> Any:
    """A message and a reference may leave their type out."""
    return entry.get("type") or ("item_reference" if entry.keys() - {"type"} == {"id"} else "message")


def _read_item(entry: Json, place: str) -> Item:
    kind = _type_of(entry)
    if not (isinstance(kind, str) and kind in _ITEM_TYPES):
        message = f"{place} has the type {kind!r:.80}, which is not supported: send only {', '.join(_ITEM_TYPES)}"
        raise APIError(message, code="unsupported_parameter", param=f"{place}.type")
    for field in ("content", "output"):
        _refuse_files(entry.get(field), f"{place}.{field}")
    return parse_field({**entry, "type": kind}, _ITEM_TYPES[kind], place)


def _refuse_files(parts: Any, place: str) -> None:
    for index, part in enumerate(parts if isinstance(parts, list) else []):
        if isinstance(part, dict) and (part.get("type") == "input_file" or part.get("file_id")):
            advice = "send a document as input_text, and a picture as a data: URL in image_url"
            message = f"{place}[{index}] is a file, which is not supported: {advice}"
            raise APIError(message, code="unsupported_parameter", param=f"{place}[{index}]")


def with_output(earlier: Sequence[Item], output: Sequence[Item]) -> list[Item]:
    """The items of a conversation after a response. A message that the response has continued stays one message."""
    last = earlier[-1] if earlier else None
    first = output[0] if output else None
    if not (isinstance(last, _Message) and last.role == "assistant" and isinstance(first, _Message)):
        return [*earlier, *output]
    return [*earlier[:-1], _Message("assistant", _parts_of(last) + _parts_of(first)), *output[1:]]


def _parts_of(message: _Message) -> Parts:
    return [message.content] if isinstance(message.content, str) else message.content


def to_messages(items: Sequence[PlacedItem]) -> tuple[list[RequestMessage], list[str]]:
    """The messages, and the path of each one's content. A turn's thought, text and calls become one message."""
    answered = {item.call_id for _, item in items if isinstance(item, _FunctionCallOutput)}
    messages: list[RequestMessage] = []
    places: list[str] = []
    previous: Item | None = None
    for place, item in items:
        if isinstance(item, _FunctionCallOutput):
            messages.append(RequestMessage("tool", item.output, tool_call_id=item.call_id))
            places.append(f"{place}.output")
        elif isinstance(item, _Message) and item.role != "assistant":
            messages.append(RequestMessage(item.role, item.content))
            places.append(f"{place}.content")
        elif isinstance(item, _FunctionCall) and item.status == "incomplete" and item.call_id not in answered:
            pass  # it proved invalid in a stream, and a message has its text
        else:
            follows_text = isinstance(item, _Message) and isinstance(previous, _Message)
            if follows_text or not messages or messages[-1].role != "assistant":
                messages.append(RequestMessage("assistant", []))
                places.append(f"{place}.content")
            if isinstance(item, _Message) and not messages[-1].content:
                places[-1] = f"{place}.content"
            _add_to_turn(messages[-1], item, place)
        previous = item
    return messages, places


def _add_to_turn(turn: RequestMessage, item: _Message | _Reasoning | _FunctionCall, place: str) -> None:
    if isinstance(item, _Message):
        assert isinstance(turn.content, list)
        turn.content += _parts_of(item)
    elif isinstance(item, _Reasoning):
        thoughts = [turn.reasoning_content, *(part.text for part in item.content or [])]
        turn.reasoning_content = "\n\n".join(filter(None, thoughts)) or None
    else:
        turn.tool_calls = turn.tool_calls or []
        if len(turn.tool_calls) == MOST_TOOLS:
            raise APIError(f"a turn has more than {MOST_TOOLS} function calls: send fewer", param=place)
        turn.tool_calls.append({"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}})
