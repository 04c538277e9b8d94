"""Rearranges a chat's turns for a template that would refuse them, or would leave some of them out.

No template's rules are listed here. The template is tried on the chat as it is, and then on ever more rearranged forms
of it, until it shows every message. Each rearrangement keeps all the text, in its order.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from edge.errors import TemplateError
from edge.templates.chat_template import Message
from edge.templates.markup import Markup
from edge.text.history import adapt_history

Rearrangement = Callable[[list[Message]], list[Message]]

_INSTRUCTING = ("system", "developer")
_BREAK = "\n\n"  # between the texts of messages that become one
_FILLER = "..."  # the text of a turn that the template demands, and that nobody took
_LABEL = "8406173"  # with a number after it, a text that no template writes itself


def fit_turns(
    markup: Markup, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
) -> list[Message]:
    """The least rearranged form of the chat of which the template shows every message.

    Raises TemplateError if it leaves some out of every form that it takes. If it takes none, the chat is returned as it
    is, so that rendering it gives the template's own reason.
    """
    is_taken = False
    for form in _forms(list(messages), _REARRANGEMENTS):
        try:
            if _shows_all(markup, form, tools, variables):
                return form
        except TemplateError:
            continue
        is_taken = True
    if is_taken:
        problem = "this model's chat template leaves out some of these messages, so the model would not see them"
        raise TemplateError(f"{problem}: send each message in a new conversation, or use another model")
    return list(messages)


def _forms(messages: list[Message], rearrangements: Sequence[Rearrangement]) -> Iterator[list[Message]]:
    """Yield the chat with each combination of the rearrangements. The first is used as late as can be."""
    if not rearrangements:
        yield messages
        return
    first, *rest = rearrangements
    yield from _forms(messages, rest)
    rearranged = first(messages)
    if rearranged != messages:
        yield from _forms(rearranged, rest)


def _shows_all(
    markup: Markup, messages: list[Message], tools: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
) -> bool:
    """Whether the template has a place for every message. Raises TemplateError if it refuses them.

    Labels stand in for the texts, since templates trim and edit those. Many leave out the text beside a call on
    purpose, so that is not looked for.
    """
    labelled = []
    wanted = set()
    for index, message in enumerate(messages):
        label = f"{_LABEL}{index:07}" if message["content"] else ""
        labelled.append({**message, "content": label})
        if label and not message.get("tool_calls"):
            wanted.add(label)
    text = markup.template.render(adapt_history(markup, labelled, tools), tools=tools, variables=variables)
    return wanted <= set(re.findall(rf"{_LABEL}\d{{7}}", text))


def _tools_as_text(messages: list[Message]) -> list[Message]:
    """Write calls into the assistant's text, and let the user report their results."""
    result = []
    for message in messages:
        if message["role"] == "tool":
            result.append(_reported_by_user(message))
        elif calls := message.get("tool_calls"):
            lines = [json.dumps(call["function"], ensure_ascii=False) for call in calls]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            result.append({**rest, "content": _join_content(message["content"], "\n".join(lines))})
        else:
            result.append(message)
    return result


def _instructions_as_user(messages: list[Message]) -> list[Message]:
    """Let the user say the system's messages."""
    return [{**message, "role": "user"} if message["role"] in _INSTRUCTING else message for message in messages]


def _stray_results_as_user(messages: list[Message]) -> list[Message]:
    """Let the user report each result whose call is gone, as it is when a client has cut off a chat's beginning."""
    result = []
    call_ids = set()
    for message in messages:
        if message["role"] != "tool":
            call_ids = {call["id"] for call in message.get("tool_calls", ())}
        is_stray = message["role"] == "tool" and message.get("tool_call_id") not in call_ids
        result.append(_reported_by_user(message) if is_stray else message)
    return result


def _one_system_message(messages: list[Message]) -> list[Message]:
    """Make one system message of those at the front. The user says the later ones, each where it stands."""
    leading = list(itertools.takewhile(lambda message: message["role"] in _INSTRUCTING, messages))
    system = _join_neighbours([{**message, "role": "system"} for message in leading])
    return system + _instructions_as_user(messages[len(leading) :])


def _join_neighbours(messages: list[Message]) -> list[Message]:
    """Make one turn of a role's messages in a row. An empty message, unless it is the last, is no turn at all."""
    spoken = [message for message in messages[:-1] if not _is_empty(message)]
    result: list[Message] = []
    for message in spoken + messages[-1:]:
        if result and result[-1]["role"] == message["role"] != "tool":
            result[-1] = _join_messages(result[-1], message)
        else:
            result.append(message)
    return result


def _fill_gaps(messages: list[Message]) -> list[Message]:
    """Add the user's turn before an opening greeting, and the assistant's between calls or results and the user's."""
    result: list[Message] = []
    user_has_spoken = False
    for message in messages:
        role = message["role"]
        awaits_answer = bool(result) and (result[-1]["role"] == "tool" or "tool_calls" in result[-1])
        if role == "assistant" and not user_has_spoken:
            result.append({"role": "user", "content": _FILLER})
        elif role == "user" and awaits_answer:
            result.append({"role": "assistant", "content": _FILLER})
        user_has_spoken |= role in ("user", "assistant")
        result.append(message)
    return result


# In the order in which they are applied. The first changes a chat most, and so is the last to be tried.
_REARRANGEMENTS = (
    _tools_as_text,
    _instructions_as_user,
    _stray_results_as_user,
    _one_system_message,
    _join_neighbours,
    _fill_gaps,
)


def _is_empty(message: Message) -> bool:
    """Whether a message says nothing. A tool's result always says that its call has returned."""
    has_substance = any(message.get(key) for key in ("content", "tool_calls", "reasoning_content"))
    return not has_substance and message["role"] != "tool"


def _reported_by_user(result: Message) -> Message:
    content = result["content"]
    if isinstance(content, Mapping):
        content = json.dumps(content, ensure_ascii=False)
    heading = f"Result of {result.get('name', 'a tool')}:"
    return {"role": "user", "content": _join_content(heading, content)}


def _join_messages(first: Message, second: Message) -> Message:
    joined = {**first, **second}
    for key in ("content", "reasoning_content"):
        if key in first and key in second:
            joined[key] = _join_content(first[key], second[key])
    if "tool_calls" in first and "tool_calls" in second:
        joined["tool_calls"] = first["tool_calls"] + second["tool_calls"]
    return joined


def _join_content(first: str | list[Any], second: str | list[Any]) -> str | list[Any]:
    """Join two contents with an empty line. Texts that meet become one part, as some templates trim each part."""
    if not (first and second):
        return first or second
    if isinstance(first, str) and isinstance(second, str):
        return first + _BREAK + second
    parts: list[Any] = []
    for part in [*_parts(first), *_parts(_BREAK), *_parts(second)]:
        if parts and parts[-1]["type"] == part["type"] == "text":
            parts[-1] = {"type": "text", "text": parts[-1]["text"] + part["text"]}
        else:
            parts.append(part)
    return parts


def _parts(content: str | list[Any]) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
