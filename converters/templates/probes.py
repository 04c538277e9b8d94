"""Renders sample chats, to learn how a template opens a chat and joins its turns."""

from dataclasses import dataclass

from edge.errors import TemplateError
from edge.templates.chat_template import ChatTemplate, Message

# The texts are arbitrary numbers, which no template contains.
_REPLY = "5820417"
_SYSTEM: list[Message] = [{"role": "system", "content": "9046113"}]
_HISTORY: list[Message] = [{"role": "user", "content": "3371906"}, {"role": "assistant", "content": _REPLY}]

NEXT_TEXT = "6604829"
"""The text of the user's turn that `Seam.next_turn` describes."""

_NEXT: list[Message] = [{"role": "user", "content": NEXT_TEXT}]


@dataclass(frozen=True)
class Seam:
    """How a reply is joined to the user's next turn."""

    gap: str
    """The whitespace after the token that ends the reply."""

    next_turn: str | None
    """The text that the user's turn adds, if a finished chat is not how a continued one begins.

    Phi ends a finished chat with `eos_token`, and Qwen 3 gives only its last reply a `<think>` block.
    """


def opens_with_bos(template: ChatTemplate) -> bool:
    """Whether every chat starts with the `bos_token` variable. The same text as a constant does not count."""
    if not template.tokens.get("bos_token"):
        return False
    marker = "<1958372>"
    marked = ChatTemplate(template.source, {**template.tokens, "bos_token": marker})
    chats = [system + history + _NEXT for system in ([], _SYSTEM) for history in ([], _HISTORY)]
    renderings = [_try_render(marked, chat, True) for chat in chats]
    texts = [text for text in renderings if text is not None]
    return bool(texts) and all(text.startswith(marker) for text in texts)


def seam(template: ChatTemplate, thinking: bool | None = None) -> Seam:
    """Find how the template joins a reply to the next turn. Raises `TemplateError` if it rewrites earlier turns."""
    finished = _try_render(template, _HISTORY, False, thinking)
    continued = _try_render(template, _HISTORY + _NEXT, True, thinking)
    if finished is None or continued is None:
        return Seam("", None)
    ending = finished.rpartition(_REPLY)[2]
    rest = continued.rpartition(_REPLY)[2]
    if continued.startswith(finished):
        return Seam(_trailing_space(ending), None)
    if _REPLY in finished and _REPLY in continued:
        without_eos = ending.rstrip().removesuffix(template.tokens.get("eos_token", ""))
        for closing in (ending, without_eos, ending.rstrip()):
            if rest.startswith(closing):
                return Seam(_trailing_space(closing), rest.removeprefix(closing))
    raise TemplateError("the chat template rewrites earlier turns as a chat goes on, which LiteRT-LM does not allow")


def _trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]


def _try_render(
    template: ChatTemplate, messages: list[Message], add_generation_prompt: bool, thinking: bool | None = None
) -> str | None:
    try:
        return template.render(messages, add_generation_prompt=add_generation_prompt, thinking=thinking)
    except TemplateError:  # many templates refuse a system message
        return None
