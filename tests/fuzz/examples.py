"""Files of examples, in JSONL and CSV, as `edge eval` and calibration read them."""

import base64
import contextlib
import csv
import io
import json

import numpy as np

import edge
from converters.calibration.examples import render_examples
from edge.dataset import read_rows
from edge.evaluation.task.answers import Answer
from edge.evaluation.task.cases import read_cases
from edge.templates.chat_template import ChatTemplate
from tests.fuzz.damage import VALUES, changed, damaged, edited
from tests.support.media_files import saved
from tests.support.paths import TEMPLATES

_PNG = saved(np.zeros((2, 2, 3), np.uint8), "PNG")
_URL = "data:image/png;base64," + base64.b64encode(_PNG).decode()
_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
_ANSWER = {"role": "assistant", "content": "Yes", "reasoning_content": "So", "weight": 1}
_QUESTION = {"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": "image"}]}
_TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [_CALL]}]
_TURNS += [{"role": "tool", "tool_call_id": "1", "name": "f", "content": {"b": 2}}, _ANSWER]
_ROWS = [
    {"prompt": "Hi", "completion": {"a": [1]}, "system": "Be brief", "chat_template_kwargs": {"a": 1}},
    {"instruction": "Add", "input": "1, 2", "output": 3},
    {"text": "Running text"},
    {"prompt": [_QUESTION], "completion": [_ANSWER], "images": ["a.png"]},
    {"conversations": [{"from": "human", "value": "<image>Hi"}, {"from": "gpt", "value": "Yes"}], "image": _URL},
    {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": _URL}}]}, _ANSWER]},
    {"messages": _TURNS, "tools": [{"name": "f", "parameters": {"type": "object", "properties": {"a": {}}}}]},
]
_VALUES = [*VALUES, "assistant", "tool", "system", "<image>", "data:", "a.png", '"\\ud800"', '["\\ud800"]', "[" * 5000]
_VALUES += ['{"a": "\\ud800"}', '{"a": NaN}', "a" * 5000, [_QUESTION], [_ANSWER], [_CALL], {"type": "image"}]
_SCRAPS = [*'",;\t\n\r\0\ufeff\u2028\\{[ ', '""', "prompt", "9" * 5000]


def _table(rows, random):
    names = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.DictWriter(file := io.StringIO(), names, delimiter=random.choice(",;\t|"))
    writer.writeheader()
    for row in rows:
        cells = {key: cell if isinstance(cell, str) else json.dumps(cell) for key, cell in row.items()}
        writer.writerow({key: cell.replace("\0", "") for key, cell in cells.items()})  # Python 3.10 writes no NUL
    return file.getvalue()


def _check_cells(path, random):
    """Whatever Python's own writer puts in a table must come back."""
    letters = 'ab,;|"\n\t é\u2028'
    rows = [{key: "x" + "".join(random.choices(letters, k=5)) for key in ("prompt", "completion")} for _ in range(3)]
    path.write_bytes(_table(rows, random).encode(random.choice(["utf-8", "utf-8-sig", "utf-16"])))
    assert [row.fields for row in read_rows("data", path)] == rows


def prepare(folder):
    (folder / "a.png").write_bytes(_PNG)
    template = ChatTemplate((TEMPLATES / "tools/qwen3.jinja").read_text(), {})

    def attempt(random):
        if (kind := random.random()) < 0.05:
            return _check_cells(folder / "sound.csv", random)
        row = random.choice(_ROWS)
        rows = [row, changed(row, random, _VALUES) if kind < 0.75 else row]
        is_table = isinstance(rows[1], dict) and random.random() < 0.3
        text = _table(rows, random) if is_table else "\n".join(map(json.dumps, rows))
        text = edited(text, random, _SCRAPS) if 0.75 <= kind < 0.95 else text
        data = text.encode(random.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"]), "surrogatepass")
        path = folder / ("rows.csv" if is_table else "rows.jsonl")
        path.write_bytes(damaged(data, random) if kind >= 0.95 else data)
        with contextlib.suppress(edge.EdgeError):
            "".join(render_examples(path, random.choice([template, None]))).encode()
        for case in read_cases(path, all_turns=random.random() < 0.5, raw=random.random() < 0.1):
            answer = Answer(case.answer["content"], case.calls)
            json.dumps([case.question, answer.text, case.calls, case.tools], ensure_ascii=False).encode()
            assert answer.matches(Answer(answer.text, json.loads(json.dumps(case.calls)))), answer
        return None

    return attempt
