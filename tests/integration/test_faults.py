"""Kills, full disks, rivals and long use. A fault gives one clear error, loses nothing, and spoils no later run."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import types

import psutil
import pytest

import converters
import edge
from tests.support.command import EDGE, edge_json
from tests.support.processes import ASKING, LIMITED


@pytest.fixture(params=["full", "killed"])
def fault(request):
    """Runs a command that cannot write more than `size` bytes to any file."""

    def run(size, *words):
        command = [sys.executable, "-c", LIMITED, size, request.param, *words]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
        if request.param == "killed":
            assert done.returncode == -signal.SIGXFSZ, done.stderr
        else:
            assert done.returncode == 2, done.stderr
            (line,) = (line for line in done.stderr.splitlines() if not line.startswith("Converting"))
            assert line.startswith("edge: cannot write")

    return run


@pytest.fixture
def expected(engine):
    return engine.conversation().send("Who is there?", max_tokens=5, ignore_eos=True).token_ids


def reply_of(model):
    with edge.Engine(model, threads=1) as engine:
        return engine.conversation().send("Who is there?", max_tokens=5, ignore_eos=True).token_ids


def test_a_conversion_that_stops_part_way_keeps_the_old_bundle(fault, checkpoint, bundle, tmp_path):
    (target := tmp_path / "model.litertlm").write_bytes(b"LITERTLM, the old one")
    fault(bundle.stat().st_size // 2, "convert", checkpoint, "-o", target, "--quantize", "none")
    assert target.read_bytes() == b"LITERTLM, the old one"
    converters.convert(checkpoint, target, quantize="none")
    assert target.read_bytes() == bundle.read_bytes()
    assert list(tmp_path.iterdir()) == [target]


@pytest.mark.parametrize("fault", ["killed"], indirect=True)
def test_packed_weights_that_stop_part_way_are_never_used(fault, bundle, expected, home):
    reply_of(bundle)
    (packed,) = home.glob("*.xnnpack")
    size = packed.stat().st_size
    packed.unlink()
    fault(size // 2, "run", bundle, *ASKING)
    assert not packed.exists()
    assert reply_of(bundle) == expected
    assert {path.name for path in home.glob("*xnnpack*")} == {packed.name, f"{packed.name}.json"}


def test_weights_that_another_processor_packed_are_replaced_and_never_rewritten(bundle, expected, home, monkeypatch):
    reply_of(bundle)
    (packed,) = home.glob("*.xnnpack")
    with packed.open("rb") as mapped:
        monkeypatch.setattr("edge.cpu.identity", lambda: ["another"])
        assert reply_of(bundle) == expected
        assert not os.path.samestat(os.fstat(mapped.fileno()), packed.stat())


def test_weights_are_packed_in_memory_when_the_disk_has_no_room(bundle, expected, home, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=bundle.stat().st_size // 2))
    assert reply_of(bundle) == expected
    assert "No space left" in caplog.text
    assert not list(home.glob("*xnnpack*"))


def test_a_save_that_stops_part_way_keeps_the_old_chat(fault, engine, bundle, tmp_path):
    chat = engine.conversation(system="Be brief.")
    chat.save(path := tmp_path / "a.chat")
    fault(4096, "run", bundle, *ASKING, "--restore", path, "--save", path)
    assert engine.restore(path).messages == chat.messages
    chat.save(path)
    assert list(tmp_path.iterdir()) == [path]


def test_rivals_convert_and_load_one_model_at_once(checkpoint, home):
    command = list(map(str, [*EDGE, "run", checkpoint, *ASKING]))
    rivals = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in range(3)]
    outputs = [rival.communicate(timeout=300) for rival in rivals]
    assert [rival.returncode for rival in rivals] == [0] * 3, outputs
    assert {text for text, _ in outputs} == {edge_json("run", checkpoint, *ASKING)["text"] + "\n"}
    assert not list(home.glob(".*"))


@pytest.mark.models
def test_a_cached_model_runs_and_converts_with_no_network(home, tmp_path, monkeypatch):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    online = edge_json("run", model, *ASKING)["text"]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert edge_json("run", model, *ASKING)["text"] == online
    monkeypatch.setenv("EDGE_HOME", str(tmp_path / "another"))
    assert edge_json("run", model, *ASKING)["text"] == online


def growth(work, count):
    """Of resident megabytes, file handles and threads over `count` calls, after some that fill the caches."""
    process, marks = psutil.Process(), []
    for calls in (count // 5, count):
        for _ in range(calls):
            work()
        gc.collect()
        marks.append((process.memory_info().rss / 1e6, process.num_fds(), process.num_threads()))
    return [after - before for before, after in zip(*marks, strict=True)]


def test_200_turns_hold_no_more_than_the_first(engine):
    chat = engine.conversation(drop_oldest=True)
    megabytes, *handles = growth(lambda: chat.send("And then what happened?", max_tokens=8, ignore_eos=True), 200)
    assert len(chat.messages) < 200
    assert megabytes < 4
    assert max(handles) <= 0


def test_50_closed_engines_hold_nothing(bundle):
    closed = []

    def work():
        with edge.Engine(bundle, threads=2) as engine:
            engine.conversation().send("Hi", max_tokens=2)
        closed.append(engine)

    megabytes, *handles = growth(work, 50)
    assert megabytes < 8
    assert max(handles) <= 0
