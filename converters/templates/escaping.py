"""Keeps a message's text from becoming control tokens in LiteRT-LM, which tokenizes a whole turn as one string.

The template puts a mark inside each control token that a message spells. The tokenizer looks for added tokens first,
and so finds none there. Its normalizer then removes the mark, and what is left gets the ids of plain text.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from converters.sources.tokenizer import SourceTokenizer
from converters.templates.literals import literal
from converters.templates.messages import IN_MINIJINJA, keep, rebuild_messages
from converters.templates.statements import block, tag
from edge.bundle.tokenizing import native_tokenizer
from edge.templates.controls import ControlTokens

MARK = "\ufdd0"  # a noncharacter: Unicode reserves it for a program's own use, so no text holds one
_VISIBLE_MARK = "\u200b"  # a space of no width, which the tokenizer keeps
_SHORTEST_NEEDLE = 2


@dataclass(frozen=True)
class Escaping:
    """The `mark` goes after the first character of each needle, which is how some control tokens begin."""

    mark: str
    needles_in_message: list[str]
    needles_in_reply: list[str]
    definition: dict[str, Any]  # the tokenizer.json that goes with it

    def escaped(self, text: str) -> str:
        """A message's text with its marks, as the template would write it."""
        for needle in self.needles_in_message:
            marked = needle[0] + self.mark + needle[1:]
            text = text.replace(needle, marked).replace(needle, marked)  # one pass misses a needle that overlaps itself
        return text


def plan_escaping(tokenizer: SourceTokenizer, controls: ControlTokens, template_source: str) -> Escaping:
    definition = _with_mark_removed(tokenizer.definition, controls.in_message)
    found_after_normalizing = {token["content"] for token in definition["added_tokens"] if token["normalized"]}
    if found_after_normalizing & controls.in_message:  # only a mark that stays can break those
        return Escaping(_VISIBLE_MARK, sorted(controls.in_message), sorted(controls.in_reply), definition)
    added = tokenizer.added_ids
    in_message = _needles(controls.in_message, added, template_source)
    in_reply = _needles(controls.in_reply, added, template_source)
    return Escaping(MARK, in_message, in_reply, definition)


def _with_mark_removed(definition: dict[str, Any], controls: Collection[str]) -> dict[str, Any]:
    """The tokenizer with a first step that removes the mark. Where it can, it finds control tokens before that."""
    normalizer = definition.get("normalizer")
    removal = {"type": "Replace", "pattern": {"String": MARK}, "content": ""}
    steps = {"type": "Sequence", "normalizers": [removal, normalizer]} if normalizer else removal
    late = [token["content"] for token in definition["added_tokens"] if token["normalized"]]
    with_controls = [text for text in late if any(control in text for control in controls)]
    movable = _unchanged_by(normalizer, with_controls)
    added = [
        token | {"normalized": False} if token["content"] in movable else token for token in definition["added_tokens"]
    ]
    return definition | {"normalizer": steps, "added_tokens": added}


def _unchanged_by(normalizer: dict[str, Any] | None, texts: list[str]) -> set[str]:
    """Those of the texts that the normalizer leaves as they are."""
    if not (normalizer and texts):
        return set(texts)
    vocabulary = {text: index for index, text in enumerate([MARK, *texts])}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": MARK}
    words = native_tokenizer(json.dumps({"version": "1.0", "normalizer": normalizer, "model": model}))
    return {text for text in texts if list(words.encode(text).ids) == [vocabulary[text]]}


def _needles(controls: Collection[str], added: Collection[str], template_source: str) -> list[str]:
    """A few texts with which all the control tokens begin, since some tokenizers have thousands of those.

    A mark must not break another added token, or a text that the template looks for.
    """
    spared = "\0".join([template_source, *(token for token in added if token not in controls)])
    needles: list[str] = []
    for token in sorted(controls):
        if len(token) < _SHORTEST_NEEDLE or (needles and token.startswith(needles[-1])):
            continue
        prefixes = (token[:length] for length in range(_SHORTEST_NEEDLE, len(token)))
        needles.append(next((prefix for prefix in prefixes if prefix not in spared), token))
    return needles


def escape_messages(escaping: Escaping) -> list[str]:
    """The lines that mark the control tokens in `_lm.messages` and in `_lm.tools`."""
    needles = f"({_list(escaping.needles_in_reply)} if message.role == 'assistant' else _lm_needles)"
    with_escaped_calls = [
        _escape("message.tool_calls", "_lm_needles", escaping),
        keep("dict(message, tool_calls=_lm_result.value) if message.tool_calls else message"),
    ]
    lines = [
        tag(f"set _lm_needles = {_list(escaping.needles_in_message)}"),
        *rebuild_messages(with_escaped_calls),
        *rebuild_messages([_escape("message", needles, escaping), keep("_lm_result.value")]),
        _escape("_lm.tools", "_lm_needles", escaping),
        tag("set _lm.tools = _lm_result.value"),
    ]
    return block(f"if {IN_MINIJINJA}", lines)


def _escape(value: str, needles: str, escaping: Escaping) -> str:
    return tag(f"set _lm_nothing = _lm_escape({value}, {needles}, {literal(escaping.mark)})")


def _list(texts: list[str]) -> str:
    return f"[{', '.join(map(literal, texts))}]"
