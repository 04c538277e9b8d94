"""Renders sample chats, to learn how a template opens a chat and joins its turns.

LiteRT-LM never feeds a chat again. It renders the chat so far and the chat with the new message, and feeds what the
second adds to the first. So the first must end exactly where the model stopped.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from converters.sources.tokenizer import SourceTokenizer
from edge.bundle.affixes import Affixes
from edge.errors import TemplateError
from edge.templates.chat_template import ChatTemplate, Message, with_default_system
from edge.templates.markup import SAMPLE_TOOLS, Markup

# The texts are arbitrary numbers, which no template contains.
_SYSTEM_TEXT = "9046113"
_QUESTION_TEXT = "3371906"
_REPLY_TEXT = "5820417"
NEXT_TEXT = "6604829"

_SYSTEM: Message = {"role": "system", "content": _SYSTEM_TEXT}
_QUESTION: Message = {"role": "user", "content": _QUESTION_TEXT}
_REPLY: Message = {"role": "assistant", "content": _REPLY_TEXT}
_NEXT: Message = {"role": "user", "content": NEXT_TEXT}
_MARKER = re.compile(r"<[^\s<>]+>")


@dataclass(frozen=True)
class Seam:
    """How a reply is joined to the next message: the text between the two, cut where the model stops."""

    stop: str  # the marker with which the model ends; empty if the template writes none
    absorbed: str  # the white space after it that the tokenizer takes as part of that token
    rest: str

    @property
    def written(self) -> str:
        """What the cache already stands for when the reply is over."""
        return self.stop + self.absorbed


def reply_seam(markup: Markup, tokenizer: SourceTokenizer) -> Seam:
    """The seam between a reply and the user's next message."""
    return _cut(markup.after_reply, _closing_marker(markup.after_reply, tokenizer), tokenizer)


def call_seam(markup: Markup, tokenizer: SourceTokenizer) -> Seam | None:
    """The seam between a tool call and its result, if the template has such calls."""
    form = markup.calls
    if form is None:
        return None
    text = markup.before_result
    if form.end:
        text = text.split(form.end, 1)[-1]
    stops = (form.handover, reply_seam(markup, tokenizer).stop)
    stop = next((stop for stop in stops if stop and stop in text), None)
    return _cut(text, stop or _closing_marker(text, tokenizer), tokenizer)


def _closing_marker(text: str, tokenizer: SourceTokenizer) -> str:
    """The first added token in `text`, unless it begins with a marker that the tokenizer spells in several tokens."""
    added = tokenizer.added_ids
    marker = _MARKER.match(text.lstrip())
    if marker and marker[0] not in added:
        return marker[0]
    found = [token for token in added if token.strip() and token in text]
    return min(found, key=lambda token: (text.index(token), -len(token)), default="")


def _cut(text: str, stop: str, tokenizer: SourceTokenizer) -> Seam:
    if not stop:
        return Seam("", "", text)
    after = text.partition(stop)[2]
    absorbs = any(token["content"] == stop and token["rstrip"] for token in tokenizer.definition["added_tokens"])
    rest = after.lstrip() if absorbs else after
    return Seam(stop, after.removesuffix(rest), rest)


def opens_with_bos(template: ChatTemplate) -> bool:
    """Whether every chat starts with the `bos_token` variable. The same text as a constant does not count."""
    if not template.tokens.get("bos_token"):
        return False
    marker = "<1958372>"
    marked = ChatTemplate(template.source, {**template.tokens, "bos_token": marker})
    chats = [[*system, *history, _NEXT] for system in ([], [_SYSTEM]) for history in ([], [_QUESTION, _REPLY])]
    texts = list(filter(None, (_try_render(marked, chat) for chat in chats)))
    return bool(texts) and all(text.startswith(marker) for text in texts)


def shows_system(template: ChatTemplate) -> bool:
    """Whether the model gets to read a system message."""
    return _SYSTEM_TEXT in _try_render(template, [_SYSTEM, _QUESTION])


def moves_preamble(template: ChatTemplate) -> bool:
    """Whether the system message or the tools stand in the last turn, and so move on as the chat does."""
    chat = [_QUESTION, _REPLY, _NEXT]
    with_system = _try_render(template, [_SYSTEM, *chat])
    with_tools = _try_render(template, chat, tools=SAMPLE_TOOLS)
    preambles = {_SYSTEM_TEXT: with_system, SAMPLE_TOOLS[0]["function"]["name"]: with_tools}
    return any(text.find(clue) > text.find(_REPLY_TEXT) for clue, text in preambles.items())


def require_growing_chat(template: ChatTemplate) -> None:
    """Raise TemplateError unless each message only adds to the text, whatever it says."""
    other: Message = {"role": "user", "content": "Why?"}
    continued = _try_render(template, [_QUESTION, _REPLY, _NEXT])
    if NEXT_TEXT not in continued:  # it takes no second turn in any runtime
        return
    seen, reply, added = continued.partition(_REPLY_TEXT)
    is_in_order = _QUESTION_TEXT in seen and NEXT_TEXT in added and _QUESTION_TEXT not in added
    if not (is_in_order and _try_render(template, [_QUESTION, _REPLY, other]).startswith(seen + reply)):
        raise TemplateError(
            "the chat template rewrites earlier turns as a chat goes on, which LiteRT-LM does not allow"
        )


def first_turn(template: ChatTemplate, seam: Seam, system: str | None = None) -> Affixes | None:
    """What stands around the user's text in a chat of one message, after the default `system` message.

    An opening that tells today's date cannot be stored, so that of a later turn takes its place.
    """
    opening, question, closing = _try_render(template, with_default_system([_QUESTION], system)).rpartition(
        _QUESTION_TEXT
    )
    if not question:
        return None
    if "strftime_now" in template.source:
        opening = seam.rest.lstrip()
    return Affixes(opening, closing, seam.stop)


def _try_render(template: ChatTemplate, messages: Sequence[Message], **variables: Any) -> str:
    try:
        return template.render(messages, **variables)
    except TemplateError:  # many templates refuse a system message
        return ""
