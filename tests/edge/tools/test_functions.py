"""Schemas from Python functions."""

import dataclasses
import datetime
import enum
import functools
import json
from typing import Annotated, Literal

import msgspec
import pytest
from transformers.utils import get_json_schema

import edge
from edge.prompt.messages import result_text
from edge.tools.functions import Function
from tests.support.dialects import weather


def book(
    town: str,
    nights: int,
    guests: list[str],
    prices: dict[str, float],
    room: Literal["double", "single"],
    floor: int | str = 1,
    note: str | None = None,
    pets: bool = False,
):
    """Book a room.

    It is held for a day.

    Args:
        town: Where, by its
            English name.
        nights: How long.
        guests: Who.
        prices: At most.
        room: Which kind.
        floor: How high.
        note: Anything else.
        pets: Whether a pet comes.
    """


def now():
    """Tell the time."""


@pytest.mark.parametrize("function", [weather, book, now])
def test_a_schema_is_that_of_transformers_to_the_order_of_its_keys(function):
    assert json.dumps(Function(function).schema) == json.dumps(get_json_schema(function))


@pytest.mark.parametrize(
    "doc", ["Add.\n\n:param a: The first.", "Add.\n\nParameters\n----------\na : int\n    The first."]
)
def test_other_styles_of_docstring_are_read(doc):
    def add(a: "int", *others, **options): ...

    add.__doc__ = doc
    described = Function(add).schema["function"]
    assert described["description"] == "Add."
    assert described["parameters"]["properties"] == {"a": {"type": "integer", "description": "The first."}}


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Box:
    title: Colour
    inside: "Box | None" = None


def test_richer_types_are_described_without_references_and_arrive_as_objects():
    def pack(box: Box, day: datetime.date, count: Annotated[int, msgspec.Meta(ge=1)] = 1):
        return box, day

    tool = Function(pack)
    properties = tool.schema["function"]["parameters"]["properties"]
    assert properties["box"]["properties"]["title"] == {"type": "string", "enum": ["red"]}
    assert properties["count"] == {"type": "integer", "minimum": 1}
    assert "$ref" not in json.dumps(properties)
    box = {"title": "red", "inside": {"title": "red", "inside": None}}
    result = tool.bind({"box": box, "day": "2030-01-02"})()
    assert result == (Box(Colour.RED, Box(Colour.RED)), datetime.date(2030, 1, 2))
    assert result_text(result) == json.dumps([box, "2030-01-02"])


def test_what_is_bound_already_is_out_of_the_models_reach():
    class Station:
        def read(self, city: str, key: str):
            return city, key

    tool = Function(functools.partial(Station().read, key="mine"))
    assert (tool.name, list(tool.schema["function"]["parameters"]["properties"])) == ("read", ["city"])
    assert tool.bind({"city": "Oslo"})() == ("Oslo", "mine")
    with pytest.raises(ValueError, match="no argument key"):
        tool.bind({"city": "Oslo", "key": "other"})


async def waits(): ...


def opaque(engine: edge.Engine): ...


def unresolved(a: "Missing"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda: 1, "no name"), (waits, "is async"), (opaque, "JSON cannot describe"), (unresolved, "Missing")],
)
def test_a_function_that_cannot_be_a_tool_is_refused(function, message):
    with pytest.raises(edge.UsageError, match=message):
        Function(function)
