"""The tests of an app that reads till receipts. Each runs in edge-lm, and in LiteRT-LM as a phone would."""

import json
from pathlib import Path

import pytest

import converters
import edge

RECEIPT = Path(__file__).parent.parent / "assets" / "receipt.jpg"


@pytest.fixture(scope="session")
def reader_bundle(tmp_path_factory):
    """An app's tests would name the bundle that it ships. Five views are enough for print of this size."""
    path = tmp_path_factory.mktemp("reader") / "reader.litertlm"
    return converters.convert("HuggingFaceTB/SmolVLM-256M-Instruct", path, image_tokens=320, context=1024)


@pytest.fixture
def chat(edge_engine, reader_bundle):
    return edge_engine(reader_bundle, max_tokens=40).conversation()


def test_it_answers_several_questions_about_one_photo(chat):
    assert "63.19" in chat.send([edge.Image(RECEIPT), "What is the total?"]).text
    assert "Miriam" in chat.send("Who is the cashier?").text
    assert "2031-03-17" in chat.send("What is the date?").text


def test_it_gives_the_cashier_as_json(chat):
    name = {"enum": ["Oskar", "Miriam", "Zoë"]}
    schema = {"type": "object", "properties": {"cashier": name}, "required": ["cashier"], "additionalProperties": False}
    reply = chat.send([edge.Image(RECEIPT), "Who is the cashier?"], json_schema=schema)
    assert json.loads(reply.text) == {"cashier": "Miriam"}
