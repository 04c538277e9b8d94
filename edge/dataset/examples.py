"""Turns a row, in any of the forms that trainers take, into one chat."""

import json
from dataclasses import dataclass
from typing import Any

from edge.dataset import columns
from edge.dataset.messages import Message, decoded_json, message_of, require_unicode
from edge.dataset.pictures import with_pictures
from edge.dataset.rows import Row, at_line
from edge.errors import UsageError


@dataclass(frozen=True)
class Example:
    """A chat in transformers' form. A picture's part holds its path or its bytes, which have not been read.

    `variables` are further ones for the chat template.
    """

    line: int
    messages: list[Message]
    tools: list[dict[str, Any]]
    variables: dict[str, Any]


def example_of(row: Row) -> Example:
    """Raises UsageError, with the row's line, unless the row is an example."""
    with at_line(row.file, row.line):
        fields = row.fields
        require_unicode(fields)
        messages = [message_of(message) for message in _given_messages(fields)]
        if fields.get("system") and messages[0]["role"] != "system":
            messages.insert(0, message_of({"role": "system", "content": fields["system"]}))
        messages = with_pictures(messages, fields.get("images") or fields.get("image"), row.file.parent)
        variables = decoded_json(fields.get("chat_template_kwargs") or {}, dict, "chat_template_kwargs")
        return Example(row.line, messages, _tools(fields), variables)


def _given_messages(fields: dict[str, Any]) -> list[Any]:
    if name := columns.chat_column(fields):
        messages: list[Any] = decoded_json(fields[name], list, name)
        if not messages:
            raise UsageError(f"{name} is empty: give a user's message and the assistant's answer")
        return messages
    pair = columns.pair_of_columns(fields)
    if pair is None:
        found = ", ".join(list(fields)[:8]) or "nothing"
        raise UsageError(f"the row has {found}: give it messages, or a prompt and a completion")
    prompt_name, answer_name = pair
    prompt = fields[prompt_name]
    if prompt_name == "instruction" and fields.get("input"):  # Alpaca's form
        prompt = f"{prompt}\n\n{fields['input']}"
    if not prompt or (isinstance(prompt, str) and not prompt.strip()):
        raise UsageError(f"the {prompt_name} is empty: fill it in, or remove the row")
    return [*_as_messages(prompt, "user"), *_as_messages(_answer(fields[answer_name]), "assistant")]


def _answer(value: Any) -> Any:
    """An answer that was saved as a number, an object or a list, and not as its text, stands for its JSON."""
    if isinstance(value, str) or _are_messages(value):
        return value
    return json.dumps(value, ensure_ascii=False)


def _as_messages(value: Any, role: str) -> list[Any]:
    return list(value) if _are_messages(value) else [{"role": role, "content": value}]


def _are_messages(value: Any) -> bool:
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    return "role" in value[0] and ("content" in value[0] or "tool_calls" in value[0])


def _tools(fields: dict[str, Any]) -> list[dict[str, Any]]:
    tools: list[Any] = decoded_json(fields.get("tools") or [], list, "tools")
    if not all(isinstance(tool, dict) for tool in tools):
        raise UsageError('each of the tools must be a schema, such as {"type": "function", "function": {"name": "f"}}')
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
