import pytest

import edge
from edge.evaluation.task.cases import read_cases
from tests.support.dialects import OSLO
from tests.support.examples import assistant, user, write_rows

GOOD = {"prompt": "q", "completion": "a"}


def test_the_last_answer_is_scored_or_each_that_has_weight(tmp_path):
    turns = [user("1"), assistant("a"), user("2"), assistant("b", weight=0), user("3"), assistant("c"), user("4")]
    file = write_rows(tmp_path / "a.jsonl", [assistant("Hello"), *turns])

    def found(all_turns):
        return [(len(case.prompt), case.answer["content"]) for case in read_cases(file, all_turns=all_turns, raw=False)]

    assert found(False) == [(6, "c")]
    assert found(True) == [(2, "a"), (6, "c")]


@pytest.mark.parametrize(
    ("row", "raw", "message"),
    [
        ([user("q")], False, "no answer to compare with"),
        ([user("q"), assistant(" ")], False, "the answer is empty"),
        ([user("q"), assistant("a"), assistant("b")], False, "follows the assistant's message"),
        ([user("q"), {"role": "tool", "content": "r"}, assistant("a")], False, "answers no tool call"),
        ([user("q"), assistant("", tool_calls=[OSLO])], False, "calls weather, which the row's tools lack"),
        (GOOD | {"tools": [{"name": "f", "parameters": {"type": 3}}]}, False, "schema of the tool f is not valid"),
        (GOOD | {"images": ["absent.png"]}, False, "cannot read .*absent.png"),
        (GOOD | {"images": ["a.jsonl"]}, False, "a.jsonl"),
        (GOOD | {"system": "s"}, True, "leave out --raw"),
    ],
)
def test_a_row_that_cannot_be_scored_is_named(tmp_path, row, raw, message):
    with pytest.raises(edge.UsageError, match=f"line 2: .*{message}"):
        read_cases(write_rows(tmp_path / "a.jsonl", GOOD, row), all_turns=False, raw=raw)
