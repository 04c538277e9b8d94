"""Grammars and held tool calls with released weights."""

import json
import re

import jsonschema
import lark
import pytest

import converters
import edge
from tests.support.grammars import LARK
from tests.support.released import GRANITE, get_temperature

pytestmark = pytest.mark.models

DATE = r"\d{4}-\d\d-\d\d"
PROPERTIES = {"city": {"type": "string", "maxLength": 20}, "millions": {"type": "integer", "minimum": 0, "maximum": 99}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES), "additionalProperties": False}


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", GRANITE])
def test_answers_and_calls_keep_to_their_grammars(tmp_path, model):
    path = converters.convert(model, tmp_path / "int8.litertlm", context=1024)
    with edge.Engine(path, temperature=0, max_tokens=80) as engine:
        chat = engine.conversation()
        answer = json.loads(
            chat.send("Give the capital of France and its population as JSON.", json_schema=SCHEMA).text
        )
        jsonschema.validate(answer, SCHEMA)
        assert answer["city"] == "Paris"
        assert re.fullmatch(DATE, chat.send("When was the Bastille stormed?", regex=DATE).text)
        lark.Lark(LARK).parse(chat.send("Write a sum.", grammar=LARK).text)
        if model == GRANITE:
            chat = engine.conversation(tools=[get_temperature])
            assert "17" in chat.send("Say hello to my friend in Oslo.", tool_choice="required").text
            assert chat.messages[1]["tool_calls"][0]["function"]["arguments"] == {"city": "Oslo"}
            assert "29" in chat.send("What is the temperature in Rome?").text
            chat.send("What is the temperature in Oslo?", tool_choice="none", max_tokens=12)
            assert [message["role"] for message in chat.messages[-2:]] == ["user", "assistant"]
