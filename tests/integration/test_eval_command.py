"""What `edge eval` prints, and its exit status."""

import json

import pytest

import converters
from tests.support.command import edge_command
from tests.support.dialects import WEATHER, save_reciter
from tests.support.examples import write_rows


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """One that always says Oslo, and one that says Rome in red."""
    folder = tmp_path_factory.mktemp("reciters")

    def reciter(name, word):
        return converters.convert(save_reciter(folder / name, "granite3.3", [word]), folder / f"{name}.litertlm")

    return reciter("old", "Oslo"), reciter("new", "\x1b[31mRome")


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(f'prompt;completion\n"Where,\nZoë\x07?";Oslo\n{"7" * 3000};Oslo\n', encoding="utf-16")
    return path


def test_a_model_that_does_worse_than_the_baseline_fails_with_its_examples_shown(models, data):
    old, new = models
    output, errors = edge_command("eval", new, "--baseline", old, "--data", data, "--threads", 1, status=1)
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert lines[0] == f"{old} {new}"
    assert "Exact match 50.0% 0.0%" in lines
    start = lines.index("The models differ on 1 of 2 examples.") + 2
    example = [r"Line 2 Where,\nZoë\x07?", "expected Oslo", f"{old} right Oslo", rf"{new} wrong \x1b[31mRome"]
    assert lines[start : start + 4] == example
    assert lines[-1] == f"Failed: {new} has 0.0% exact match, where the baseline has 50.0%."
    assert f"a.csv, line 4 counts as wrong for {new}: the prompt comes to" in errors


def test_json_has_the_scores_and_every_reply_from_litert_lm(models, data):
    old, _ = models
    flags = ["--runtime", "litert-lm", "--min-exact-match", 1, "--limit", 1, "--threads", 1, "--json"]
    report = json.loads(edge_command("eval", old, "--data", data, *flags)[0])
    (result,) = report["results"]
    assert (report["passed"], report["runtime"]) == (True, "litert-lm")
    assert (result["model"], result["examples"], result["exact_match"]) == (str(old), 1, 1)
    assert result["loss"] > 0
    assert result["size_bytes"] == old.stat().st_size
    assert result["outcomes"][0]["reply"] == {"text": "Oslo", "calls": []}


def test_a_row_that_a_model_cannot_take_is_one_line_and_status_2(bundle, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", "", {"prompt": "q", "completion": "a", "tools": [WEATHER]})
    output, errors = edge_command("eval", bundle, "--data", data, status=2)
    assert output == ""
    assert errors.splitlines()[-1].startswith(f"edge: {bundle} cannot take {data}, line 2: this model's chat template")
