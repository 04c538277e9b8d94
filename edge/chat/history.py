"""A conversation's history."""

from dataclasses import dataclass

from edge.prompt.messages import ChatMessage


@dataclass
class History:
    messages: list[ChatMessage]
    position: int = 0  # how many tokens the last prompt and its reply took
    drops_oldest: bool = False
