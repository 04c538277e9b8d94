"""A conversation's history, and the prompt that it becomes."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from edge.decoding.options import Options
from edge.errors import ContextError
from edge.executor import Token
from edge.model import LoadedModel
from edge.prompt.content import text_of
from edge.prompt.messages import ChatMessage, latest_turns, replace_last_user_message
from edge.text.chat import PromptOptions

if TYPE_CHECKING:
    from edge.tools.toolbox import Toolbox


@dataclass
class History:
    messages: list[ChatMessage]
    position: int = 0  # how many tokens the last prompt and its reply took
    drops_oldest: bool = False


@dataclass(frozen=True)
class ChatRenderer:
    """Turns messages into prompts, with the tools and the options of one reply."""

    model: LoadedModel
    toolbox: "Toolbox | None"
    options: Options

    def prompt(self, messages: Sequence[ChatMessage]) -> list[Token]:
        """The messages through the chat template, and then the opening of the assistant's turn."""
        text = self.model.text
        text.check_length(sum(len(text_of(message["content"])) for message in messages), len(messages))
        prompt_options = PromptOptions(
            tools=self.toolbox.schemas if self.toolbox else (),
            thinking=self.options.thinking_switch,
            variables=self.options.template_variables,
            parse_special_tokens=self.options.parse_special_tokens,
        )
        return self.model.prompts.chat(text.chat_encoder, messages, prompt_options)

    def negative_prompt(self, messages: Sequence[ChatMessage]) -> list[Token]:
        """For guidance: the same chat with the negative prompt as the user's last message. Empty without guidance."""
        if not self.options.guided:
            return []
        return self.prompt(replace_last_user_message(messages, self.options.negative_prompt or ""))

    def without_oldest(self, messages: list[ChatMessage]) -> list[ChatMessage]:
        """The messages, less as many of the oldest turns as must go to leave room for a reply."""
        return messages if self._leaves_room(messages) else latest_turns(messages, self._leaves_room)

    def _leaves_room(self, messages: list[ChatMessage]) -> bool:
        options = self.options
        limit = self.model.decoder.context
        if options.max_tokens is None:
            limit = min(limit, options.max_length or limit)
        wanted = limit // 4 if options.max_tokens is None else min(options.max_tokens, limit // 2)
        with contextlib.suppress(ContextError):  # from a text too long to tokenize
            length = max(len(self.prompt(messages)), len(self.negative_prompt(messages)))
            return length + max(wanted, 1) <= limit
        return False
