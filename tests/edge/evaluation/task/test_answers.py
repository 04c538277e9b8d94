import pytest

from edge.evaluation.task.answers import Answer
from tests.support.dialects import OSLO, ROME


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        (" Zoë\n", "Zoe\u0308", True),
        ("Paris", "paris", False),
        ("1", "1.0", False),
        ('{"a": 1, "b": "é"}', '{"b":"\\u00e9","a":1.0}', True),
        ('{"a": 1}', '{"a": true}', False),
        ('{"a": 1}', '{"a": "1"}', False),
        ("[1, 2]", "[2, 1]", False),
        ("{}", "[]", False),
    ],
)
def test_text_matches_as_it_is_and_json_by_its_value(one, other, same):
    assert Answer(one).matches(Answer(other)) == same


def test_calls_match_in_any_order_whatever_is_said_beside_them():
    assert Answer("Wait.", [OSLO, ROME]).matches(Answer("", [ROME, OSLO]))
    assert not Answer("", [OSLO, OSLO]).matches(Answer("", [OSLO]))
    assert not Answer("", [ROME]).matches(Answer("", [OSLO]))
    assert not Answer("Hi", [OSLO]).matches(Answer("Hi"))


@pytest.mark.parametrize(
    "text", ["3", '"a"', '{"a": NaN}', "```json\n{}\n```", "{} Done.", "[" * 100_000], ids=range(6)
)
def test_json_is_one_object_or_list_and_nothing_else(text):
    assert not Answer(text).is_json
    assert Answer(" {}\n").is_json
