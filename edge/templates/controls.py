"""Which of a tokenizer's added tokens are control tokens: those whose spelling in a message must stay plain text."""

from collections.abc import Collection
from typing import NamedTuple

from edge.templates.markup import CALL_FORMATS, Markup


class ControlTokens(NamedTuple):
    """The spellings that stay text, in each kind of message."""

    in_message: frozenset[str]  # all of them
    in_parsed_message: frozenset[str]  # where the caller has asked that other special tokens be read
    in_reply: frozenset[str]  # the model writes markers such as <think> itself, and must find them again in its turns


def find_control_tokens(
    markup: Markup, added: Collection[str], special: Collection[str], reserved: Collection[str], ends: Collection[str]
) -> ControlTokens:
    """`special` are among the `added` tokens. `reserved` texts stand for media, and `ends` end a reply."""
    template = markup.template
    special = {*special, *reserved}
    # Some tokenizers do not flag their role markers as special, but the template gives them away.
    markers = {token for token in added if _is_marker(token) and token in template.source}
    call_markers = {text for form in CALL_FORMATS for text in (form.start, form.end, form.handover)}
    boundaries = map(template.tokens.get, ("bos_token", "eos_token"))
    structural = {text for text in special if text in markup.written_text or text in call_markers}
    structural |= special & {*reserved, *boundaries, *ends}
    return ControlTokens(
        in_message=frozenset(special | markers | call_markers.intersection(added)),
        in_parsed_message=frozenset(structural | markers),
        in_reply=frozenset(structural),
    )


def _is_marker(token: str) -> bool:
    return len(token) > 2 and token[0] in "<[" and token[-1] in ">]"
