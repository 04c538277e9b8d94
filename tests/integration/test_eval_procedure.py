"""`edge.evaluate`, with each model in a process of its own."""

import os
import signal
import tempfile

import numpy as np
import psutil
import pytest

import edge
from tests.support.checkpoints import assert_close
from tests.support.examples import assistant, reference_loss, user, write_rows
from tests.support.lora import save_adapter

CHAT = [user("Who is there?"), assistant("Alice counts the boats.")]
QUICK = {"threads": 1, "max_tokens": 4}


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path / "a.jsonl", CHAT)


def test_a_checkpoint_and_an_adapter_run_in_float_and_leave_nothing(checkpoint, data, tmp_path, home, monkeypatch):
    adapted = save_adapter(checkpoint, tmp_path / "adapter")
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    report = edge.evaluate([checkpoint, tmp_path / "adapter"], data, **QUICK)
    base, tuned = report.results
    assert_close(base.loss, reference_loss(checkpoint, [CHAT]))
    assert_close(tuned.loss, reference_loss(checkpoint, [CHAT], adapted))
    assert report.differences == [0]
    assert [*scratch.iterdir(), *home.glob("*")] == []


def test_the_peak_memory_is_that_of_the_model_alone(bundle, data):
    ballast = np.ones(400_000_000, np.uint8)
    (result,) = edge.evaluate(bundle, data, **QUICK).results
    assert result.size_bytes < result.peak_memory_bytes < ballast.nbytes


def test_the_whole_file_is_checked_before_any_model(tmp_path):
    with pytest.raises(edge.UsageError, match="line 2: the answer is empty"):
        edge.evaluate("absent.litertlm", write_rows(tmp_path / "a.jsonl", CHAT, [user("?"), assistant("")]), limit=1)


def test_every_bundle_is_found_before_any_work(checkpoint, data):
    steps = []
    with pytest.raises(edge.BundleError, match=r"absent\.litertlm does not exist"):
        edge.evaluate([checkpoint, "absent.litertlm"], data, progress=lambda *step: steps.append(step))
    assert steps == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"models": []}, "models is empty"),
        ({"models": 3}, "each model must be a path"),
        ({"limit": 0}, "limit must be"),
        ({"threads": 0}, "threads must be"),
        ({"runtime": "phone"}, "runtime must be"),
        ({"max_token": 3}, "did you mean max_tokens"),
    ],
)
def test_a_wrong_argument_is_refused(data, arguments, message):
    with pytest.raises(edge.UsageError, match=message):
        edge.evaluate(**{"models": "absent.litertlm", "data": data} | arguments)


def test_a_process_that_dies_is_an_error_and_no_score(bundle, data):
    earlier = psutil.Process().children()

    def kill_the_model(_step, done, _total):
        if done == 1:
            (child,) = set(psutil.Process().children()) - set(earlier)
            os.kill(child.pid, signal.SIGKILL)

    with pytest.raises(edge.BackendError, match="line 1: the model's process ended with status -9"):
        edge.evaluate(bundle, data, progress=kill_the_model, **QUICK)
