"""The questions that a file of examples puts to a model, each with its right answer."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edge.dataset import Example, at_line, example_of, read_rows
from edge.decoding.options import Options
from edge.errors import UsageError
from edge.prompt.messages import ChatMessage, extend_history, history_of
from edge.tools.toolbox import Toolbox


@dataclass(frozen=True)
class Case:
    """One message of the assistant's, with all before it. `variables` are further ones for the chat template."""

    line: int
    prompt: list[ChatMessage]
    answer: ChatMessage
    tools: list[dict[str, Any]]
    variables: dict[str, Any]

    @property
    def calls(self) -> list[dict[str, Any]]:
        """The name and the arguments of each call in the answer."""
        return [call["function"] for call in self.answer.get("tool_calls", ())]

    @property
    def has_pictures(self) -> bool:
        return any(isinstance(message["content"], list) for message in self.prompt)

    @property
    def question(self) -> str:
        """The last message of the prompt, for a report."""
        content = self.prompt[-1]["content"]
        if isinstance(content, str):
            return content
        return " ".join(part["text"] if part["type"] == "text" else _label(part["image"]) for part in content)


def read_cases(file: str | os.PathLike[str], *, all_turns: bool, raw: bool) -> list[Case]:
    """Read and check the whole file, with its pictures, which are not kept."""
    cases = []
    for row in read_rows("data", file):
        example = example_of(row)
        with at_line(row.file, row.line):
            if raw:
                _require_plain(example)
            for index in _answer_indices(example.messages, all_turns):
                cases.append(_checked_case(example, index))
    return cases


def _require_plain(example: Example) -> None:
    is_pair = [message["role"] for message in example.messages] == ["user", "assistant"]
    if not is_pair or example.tools or not isinstance(example.messages[0]["content"], str):
        raise UsageError("this row needs the chat template: give a plain prompt and completion, or leave out --raw")


def _answer_indices(messages: list[ChatMessage], all_turns: bool) -> list[int]:
    """A weight of 0 is how OpenAI's form marks a message that is not to be learnt."""
    indices = [index for index, each in enumerate(messages) if each["role"] == "assistant" and each.get("weight") != 0]
    first_question = next((index for index, each in enumerate(messages) if each["role"] == "user"), len(messages))
    indices = [index for index in indices if index > first_question]
    if not indices:
        raise UsageError("the row has no answer to compare with: give a user's message, and then the assistant's")
    return indices if all_turns else indices[-1:]


def _checked_case(example: Example, index: int) -> Case:
    case = Case(example.line, example.messages[:index], example.messages[index], example.tools, example.variables)
    role = case.prompt[-1]["role"]
    if role not in ("user", "tool"):
        raise UsageError(f"the answer follows the {role}'s message: put a user's message or a tool's result before it")
    if not isinstance(case.answer["content"], str):
        raise UsageError("the answer has a picture, which no model here can write: move it to the user's message")
    if not (case.answer["content"].strip() or case.calls):
        raise UsageError("the answer is empty: fill it in, or remove the row")
    extend_history(history_of(case.prompt[:-1]), case.prompt[-1:])
    history_of([case.answer])
    Options().overridden({"chat_template_kwargs": case.variables})
    toolbox = Toolbox(case.tools, rounds=0)
    toolbox.check_schemas()
    names = [schema["function"]["name"] for schema in toolbox.schemas]
    for call in case.calls:
        if call["name"] not in names:
            raise UsageError(f"the answer calls {call['name']}, which the row's tools lack: add its schema there")
    return case


def _label(picture: Path | bytes) -> str:
    return f"[{picture.name}]" if isinstance(picture, Path) else "[picture]"
