"""Granite 4's released weights with tools, and SmolLM3's released template with thinking."""

import shutil
from typing import Literal

import huggingface_hub
import pytest

import converters
import edge
from tests.support.checkpoints import save_llama
from tests.support.dialects import OSLO, hermes, prompt_in_transformers
from tests.support.litert_lm import in_litert_lm
from tests.support.released import GRANITE, SMOLLM3, get_temperature

pytestmark = pytest.mark.models

QUESTION = "What is the temperature in Oslo right now?"


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    path = converters.convert(GRANITE, tmp_path_factory.mktemp("granite") / "int8.litertlm", context=1024)
    with edge.Engine(path, temperature=0, max_tokens=150) as engine:
        yield engine


def test_granite_answers_from_a_function_on_two_turns(granite):
    chat = granite.conversation(tools=[get_temperature])
    first, second = chat.send(QUESTION), chat.send("What is the temperature in Rome?")
    assert ("17" in first.text, "29" in second.text, "tool_call" in first.text + second.text) == (True, True, False)
    assert second.prompt_ids == prompt_in_transformers(GRANITE, chat.messages[:5], tools=[get_temperature])
    assert second.stats.cached_tokens > len(first.prompt_ids) + len(first.token_ids)


def test_granite_has_tokens_for_thoughts_but_does_not_think(granite):
    with pytest.raises(edge.UsageError, match="no thinking mode"):
        granite.conversation().send(QUESTION, thinking=True)


@pytest.mark.parametrize("thinking", [True, False])
def test_the_template_of_smollm3(tmp_path, load, script, thinking):
    source = save_llama(tmp_path / "source", vocab_size=128_256, max_position_embeddings=1024, eos_token_id=128_012)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copyfile(huggingface_hub.hf_hub_download(SMOLLM3, name), source / name)
    engine, call = load(source), hermes(OSLO | {"name": "get_temperature"})
    thought = "<think>\nAsk.\n</think>\n" * thinking
    script(engine.tokenize(f"{thought}{call}<|im_end|>It is 17.<|im_end|>"))
    chat = engine.conversation(tools=[get_temperature])
    reply = chat.send(QUESTION, thinking=thinking)
    assert (reply.reasoning, reply.text) == ("Ask." * thinking, "It is 17.")

    later = chat.send("Sure?", thinking=thinking, max_tokens=0)
    messages = chat.messages[:-1]
    messages[1] = {"role": "assistant", "content": call}  # the template passes over `tool_calls`
    variables = {"tools": [get_temperature], "enable_thinking": thinking}
    assert later.prompt_ids == prompt_in_transformers(source, messages, **variables)
    with in_litert_lm(engine.path) as phone:
        theirs = phone.conversation(tools=[get_temperature]).send(QUESTION, thinking=thinking, max_tokens=0)
    assert theirs.prompt_ids == reply.prompt_ids


def test_granite_asks_for_a_city_whose_name_it_escapes(granite):
    """It gets the letter wrong, also in transformers, so the right value is the one that it writes with no grammar."""

    def get_weather(city: str):
        """Get the current weather in a city.

        Args:
            city: The name of the city.
        """
        asked.append(city)
        return "sunny"

    asked = []
    for strict in (False, None, True):
        chat = granite.conversation(tools=[get_weather])
        first = chat.send("What is the weather in Zürich?", strict_tools=strict)
        chat.send("What is the weather in Köln?", strict_tools=strict)
        assert "Z\\u00f" in granite.detokenize(first.token_ids)
    assert len(asked) == 6
    assert asked == asked[:2] * 3


def test_granite_lights_no_other_room_than_the_one_it_was_asked_for(granite):
    def turn_on_lights(room: Literal["kitchen", "bedroom"]):
        """Turn on the lights in a room.

        Args:
            room: The room.
        """
        lit.append(room)
        return "done"

    lit = []
    chat = granite.conversation(tools=[turn_on_lights])
    call = chat.send("Turn on the garage lights").tool_calls[0]
    assert (call.arguments, lit) == ({"room": "garage"}, [])
    assert chat.messages[2]["content"] == f"Error: {call.error}"
    chat.send("Turn on the bedroom lights")
    assert lit == ["bedroom"]
