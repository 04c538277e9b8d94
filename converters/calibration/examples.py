"""A user's examples as text to calibrate on, written out as the model saw them in training."""

import logging
import os

from edge.dataset import Example, Row, at_line, example_of, read_rows
from edge.dataset.columns import TEXT, chat_column, pair_of_columns
from edge.dataset.messages import Message, require_unicode
from edge.templates.chat_template import ChatTemplate, with_default_system

_LOG = logging.getLogger("edge")


def render_examples(
    file: str | os.PathLike[str], template: ChatTemplate | None, system: str | None = None
) -> list[str]:
    """The text of each row of a JSONL or CSV file, with its answers and without its pictures.

    `system` is the bundle's default system message, which opens each chat that has none.
    """
    texts = []
    has_pictures = False
    for row in read_rows("calibration", file):
        if _is_running_text(row):
            with at_line(row.file, row.line):
                require_unicode(row.fields[TEXT])
            texts.append(row.fields[TEXT] + "\n")
            continue
        example = example_of(row)
        has_pictures |= any(isinstance(message["content"], list) for message in example.messages)
        with at_line(row.file, row.line):
            texts.append(_render(example, template, system))
    if has_pictures:
        _LOG.warning("calibration sees no pictures, so it takes only the text of %s", file)
    return texts


def _is_running_text(row: Row) -> bool:
    is_example = chat_column(row.fields) or pair_of_columns(row.fields)
    return isinstance(row.fields.get(TEXT), str) and not is_example


def _render(example: Example, template: ChatTemplate | None, system: str | None) -> str:
    messages = [{**message, "content": _text_of(message)} for message in example.messages]
    if template is None:
        return "".join(message["content"] for message in messages) + "\n"
    chat = with_default_system(messages, system)
    return template.render(chat, add_generation_prompt=False, tools=example.tools, variables=example.variables)


def _text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
