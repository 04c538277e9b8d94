"""The tests of an app whose model calls a tool. Each runs in edge-lm, and in LiteRT-LM as a phone would."""

import pytest

import converters

TEMPERATURES = {"Oslo": 17, "Rome": 29}


def get_temperature(city: str):
    """Get the current temperature in a city.

    Args:
        city: The name of the city.
    """
    return {"celsius": TEMPERATURES[city]}


@pytest.fixture(scope="session")
def assistant_bundle(tmp_path_factory):
    """An app's tests would name the bundle that it ships."""
    path = tmp_path_factory.mktemp("assistant") / "assistant.litertlm"
    return converters.convert("ibm-granite/granite-4.0-350m", path, context=1024)


@pytest.fixture
def engine(edge_engine, assistant_bundle):
    return edge_engine(assistant_bundle, max_tokens=100)


def test_it_answers_from_the_tool_on_every_turn(engine):
    chat = engine.conversation(tools=[get_temperature])
    assert "17" in chat.send("What is the temperature in Oslo right now?").text
    assert "29" in chat.send("What is the temperature in Rome?").text


def test_it_asks_for_the_right_city(engine):
    chat = engine.conversation(tools=[get_temperature], automatic_tool_calling=False)
    (call,) = chat.send("How warm is it in Rome?").tool_calls
    assert (call.name, call.arguments) == ("get_temperature", {"city": "Rome"})
