"""Files as editors and spreadsheets save them."""

import csv

import pytest

import edge
from edge.dataset import read_rows

JSONL = '{"prompt": "Zoë\u2028?", "completion": "a"}\n\n  \n{"prompt": "b", "completion": "c", "tools": null}'
CSV = 'prompt,completion\n"Zoë, ""hi""\nthere",a\n\n,\nb,c\n'


def rows_of(path, content, **how):
    path.write_text(content, **{"encoding": "utf-8"} | how)
    return [(row.line, row.fields) for row in read_rows("data", path)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_rows_and_their_lines_are_the_same_however_the_file_is_saved(tmp_path, encoding, newline):
    last = {"prompt": "b", "completion": "c"}
    found = rows_of(tmp_path / "a.jsonl", JSONL, encoding=encoding, newline=newline)
    assert found == [(1, {"prompt": "Zoë\u2028?", "completion": "a"}), (4, last)]
    found = rows_of(tmp_path / "a.csv", CSV, encoding=encoding, newline=newline)
    assert found == [(2, {"prompt": 'Zoë, "hi"\nthere', "completion": "a"}), (6, last)]


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("prompt;completion\n1,5;b\n", 2),
        ("prompt\tcompletion\n1,5\tb\n", 2),
        ("sep=;\n Prompt ;COMPLETION;;\n1,5;b;;\n", 3),
        ('Our examples,\n\nprompt, completion\n"1,5", b\n', 4),
    ],
)
def test_the_header_tells_the_delimiter(tmp_path, content, line):
    assert rows_of(tmp_path / "a.csv", content) == [(line, {"prompt": "1,5", "completion": "b"})]


def test_a_file_of_another_name_is_known_by_its_content(tmp_path):
    assert rows_of(tmp_path / "a.txt", JSONL) == rows_of(tmp_path / "a.jsonl", JSONL)
    assert rows_of(tmp_path / "b.txt", CSV) == rows_of(tmp_path / "a.csv", CSV)


def test_a_cell_may_pass_the_csv_modules_limit_which_stays_as_it_was(tmp_path):
    limit = csv.field_size_limit()
    cell = "x" * (limit + 1)
    assert rows_of(tmp_path / "a.csv", f"prompt,completion\n{cell},b")[0][1]["prompt"] == cell
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{}\n\n{"prompt": "a",}\n', "line 3: this is not JSON"),
        ("a.json", b'[\n{"prompt": "a"}\n]', "line 1: this is a JSON list"),
        ("a.jsonl", b'{}\n"a"', "line 2: this is not a JSON object"),
        ("a.jsonl", b'{"a":' * 100_000, "line 1: the row is nested too deeply"),
        ("a.jsonl", b"\n\n", "has no examples"),
        ("a.csv", b"", "has no examples"),
        ("a.csv", b"prompt,completion\n", "has no examples"),
        ("a.csv", b"\nfoo,bar\na,b\n", "line 2: 'foo,bar' names no prompt and answer"),
        ("a.csv", b"prompt,completion" + b",a" * 100_000, "more than the limit of 1,000 columns"),
        ("a.csv", b"prompt,prompt,completion\n", "line 1: two columns are named prompt"),
        ("a.csv", b'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: the row has 3 cells"),
        ("a.csv", b'prompt,completion\na,b\n"c,d\ne,f\n', "line 3: this is not CSV"),
        ("a.csv", "prompt,completion\nZoë,b".encode("cp1252"), "save it as UTF-8"),
        ("a.xlsx", b"PK\x03\x04", "export it as JSONL or CSV"),
        ("a.jsonl", None, "cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_at_its_line(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(edge.UsageError, match=message):
        read_rows("data", tmp_path / name)
