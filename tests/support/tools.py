"""Scripted replies for chats with tools."""

import pytest

from tests.support.dialects import (
    turns,
)


@pytest.fixture
def say(dialects, script):
    """Gives an engine of the Hermes format, whose replies will be these."""
    _, engine = dialects("qwen3")

    def say(*replies):
        script(turns(engine, *replies))
        return engine

    return say
