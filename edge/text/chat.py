"""Turns messages into token ids.

Only the template can write the tokens that give a chat its structure: in a message, their spelling is plain text. Other
special tokens, such as `<doc>`, are text too, except in the model's own turns or where the caller asks otherwise.

To tell the two apart, a random mark is put before each such spelling in the messages, and then the template is
rendered. The control tokens with no mark are the template's. They are replaced by random aliases, the marks are
removed, and the text is encoded by a tokenizer that knows control tokens only by those aliases.
"""

import re
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from edge.errors import TemplateError
from edge.templates.chat_template import Message
from edge.templates.controls import find_control_tokens
from edge.templates.markup import Markup
from edge.text.history import adapt_history, with_mapping_result
from edge.text.tokenizer import Tokenizer
from edge.text.turns import fit_turns

HOLE = -1  # the id of `ChatEncoder.hole`


@dataclass(frozen=True)
class PromptOptions:
    """What shapes a chat's prompt besides its messages."""

    tools: Sequence[Mapping[str, Any]] = ()
    thinking: bool | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # further ones for the template
    parse_special_tokens: bool = False  # in the user's and the system's messages
    continues: bool = False  # the last message is the start of the assistant's reply, and the prompt ends with it


class ChatEncoder:
    """Renders a chat with its template, and tokenizes it.

    `reserved` and `end_tokens` are further control tokens. `start` is a token that opens every chat, whether or not the
    template writes it. `check_length` may refuse a text, by its number of characters, before it is tokenized.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        markup: Markup,
        reserved: Collection[str],
        end_tokens: Collection[int],
        start: int | None,
        check_length: Callable[[int], object],
    ) -> None:
        self._start = start
        self._check_length = check_length
        self._tokenizer = tokenizer
        self._markup = markup
        self._template = markup.template

        added = {token.content for token in tokenizer.added_tokens.values()}
        ends = {tokenizer.spelling(token) or "" for token in end_tokens}
        controls = find_control_tokens(markup, added, tokenizer.special_texts, reserved, ends)
        self._controls = controls.in_message
        # No message holds these digits, and no filter changes them, not even one that escapes all but ASCII.
        self._mark = str(1 << 96 | secrets.randbits(96))
        self._ending = str(1 << 96 | secrets.randbits(96))
        self._key = secrets.randbits(96)
        self.hole = f"\ue002{self._key}\ue003"  # a text that becomes the id HOLE, to mark a place in the ids

        # Each of these patterns finds the places for a mark, in one kind of message.
        self._before_control = re.compile(f"(?={_any_of(self._controls)})")
        self._before_structure = re.compile(f"(?={_any_of(controls.in_parsed_message)})")
        self._before_structure_in_reply = re.compile(f"(?={_any_of(controls.in_reply)})")

    def encode(
        self,
        messages: Sequence[Message],
        replacements: Mapping[str, Sequence[str]],
        options: PromptOptions,
    ) -> list[int]:
        """The ids of the messages, followed by the opening of the assistant's turn.

        `replacements` has, for each placeholder of pictures or clips, the texts that stand for it one after another.
        """
        # Results are parsed first, since JSON's escapes can hide a control token from the marks.
        parsed = [with_mapping_result(self._markup, message) for message in messages]
        marked = [self._escape_message(message, options.parse_special_tokens) for message in parsed]
        rendered = self._render_start(marked, options) if options.continues else self._render(marked, options)
        text = self._expand_placeholders(rendered, replacements)
        self._check_length(len(text))
        ids = self._tokenize(text)
        if self._start is not None and ids[:1] != [self._start]:
            return [self._start, *ids]
        return ids

    def _tokenize(self, text: str) -> list[int]:
        if self._mark not in text and self.hole not in text:
            return self._tokenizer.encode(text)
        tokenizer, originals = self._aliased_tokenizer
        unmarked = f"(?<!{self._mark})(?:{_any_of(self._controls)})"
        text = re.sub(unmarked, lambda match: self._alias(match[0]), text)
        text = text.replace(self._mark, "")
        return [originals.get(token, token) for token in tokenizer.encode(text)]

    def _render_start(self, messages: Sequence[Message], options: PromptOptions) -> str:
        """Render a chat up to the end of its last message's text, as `continue_final_message` does in transformers.

        A template that trims its messages drops the white space at that end too.
        """
        *earlier, last = messages
        ending = f"{self._ending} "
        content = last["content"]
        if isinstance(content, str):
            content += ending
        else:
            content = [*content, {"type": "text", "text": ending}]
        text = self._render([*earlier, {**last, "content": content}], options)
        start, found, rest = text.rpartition(self._ending)
        if not found:
            raise TemplateError("the chat template leaves out the start of the reply: end with a user's message")
        return start if rest.startswith(" ") else start.rstrip()

    def _render(self, messages: Sequence[Message], options: PromptOptions) -> str:
        """Render the template, and raise if it ignores the tools or the thinking switch.

        Some templates heed those only in some chats, such as those with no system message.
        """
        tools = self._escape(options.tools, self._before_control)
        variables = self._escape(options.variables, self._before_control)
        thinking = options.thinking
        opens_turn = not options.continues
        fitted = fit_turns(self._markup, messages, tools, variables)

        def render(tools: Sequence[Mapping[str, Any]], thinking: bool | None) -> str:
            history = adapt_history(self._markup, fitted, tools)
            return self._template.render(
                history, add_generation_prompt=opens_turn, tools=tools, thinking=thinking, variables=variables
            )

        text = render(tools, thinking)
        if tools and text == render((), thinking):
            raise TemplateError("the chat template leaves the tools out of this chat: try without the system message")
        if thinking and opens_turn and self._markup.has_switch and text == render(tools, False):
            cure = "leave out thinking, or the system message and the tools"
            raise TemplateError(f"the chat template cannot switch thinking on in this chat: {cure}")
        return text

    def _expand_placeholders(self, text: str, replacements: Mapping[str, Sequence[str]]) -> str:
        """Replace each placeholder that the template wrote with the text for its picture or clip."""
        pieces = re.split(f"(?<!{self._mark})({_any_of(replacements)})", text)
        for placeholder, texts in replacements.items():
            places = [index for index in range(1, len(pieces), 2) if pieces[index] == placeholder]
            if len(places) != len(texts):
                raise TemplateError(
                    f"the chat template wrote {placeholder} {len(places)} times for {len(texts)} pictures or clips: "
                    "put them in the user's messages"
                )
            for place, replacement in zip(places, texts, strict=True):
                pieces[place] = replacement
        return "".join(pieces)

    def _escape_message(self, message: Message, parse_special_tokens: bool) -> Any:
        """Mark the control tokens in a message that are to stay plain text. Which they are depends on its role."""
        if message["role"] == "assistant":
            places = self._before_structure_in_reply
        elif parse_special_tokens and message["role"] != "tool":
            places = self._before_structure
        else:
            places = self._before_control
        content = message["content"]
        if isinstance(content, list):
            content = [part if "placeholder" in part else self._escape(part, places) for part in content]
        else:
            content = self._escape(content, places)
        rest = {key: value for key, value in message.items() if key != "content"}
        rest = self._escape(rest, self._before_control)
        if "reasoning_content" in message:
            rest["reasoning_content"] = self._escape(message["reasoning_content"], places)
        return {**rest, "content": content}

    def _escape(self, value: Any, places: re.Pattern[str]) -> Any:
        """Put the mark at each of the `places`, in every string within `value`."""
        if isinstance(value, str):
            return places.sub(self._mark, value)
        if isinstance(value, Mapping):
            return {self._escape(key, places): self._escape(item, places) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape(item, places) for item in value]
        return value

    def _alias(self, control: str) -> str:
        token = self._tokenizer.id_of(control)  # a medium's placeholder may be plain text to the tokenizer
        return control if token is None else f"\ue002{self._key}.{token}\ue003"

    @cached_property
    def _aliased_tokenizer(self) -> tuple[Tokenizer, dict[int, int]]:
        """A tokenizer that knows the control tokens only by their aliases, and the original of each id that it moved.

        Encoding the whole prompt with it keeps every rule about the spaces around a control token.
        """
        added = {token.content: token_id for token_id, token in self._tokenizer.added_tokens.items()}
        aliases = {text: self._alias(text) for text in self._controls & added.keys()}
        spellings = {aliases.get(text, text): token_id for text, token_id in added.items()}
        spellings[self.hole] = HOLE
        tokenizer = self._tokenizer.with_aliases(aliases, self.hole)
        originals = {}
        for spelling, original_id in spellings.items():
            new_id = tokenizer.id_of(spelling)
            if new_id is not None:
                originals[new_id] = original_id
        return tokenizer, originals


def _any_of(texts: Collection[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
