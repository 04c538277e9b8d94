"""Kills, full disks, rivals and long use. A fault gives one clear error, loses nothing, and spoils no later run."""

import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import converters
import edge
from edge.backends.graph import Graph
from edge.bundle.container import Bundle
from tests.support.checkpoints import random_ids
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


def test_f2_a_first_load_runs_under_a_limit_on_the_size_of_files(bundle, home):
    command = [sys.executable, "-c", LIMITED, bundle.stat().st_size // 4, "full", "run", bundle, *ASKING]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout == edge_json("run", bundle, *ASKING)["text"] + "\n"
    assert done.stderr.count("\n") == 1
    assert not list(home.glob(".*"))


def test_f2_rivals_pack_the_weights_once_and_so_need_room_for_one_copy(bundle, expected, home, monkeypatch):
    drafts, compile_graph = [], Graph._compile

    def slowly(self, path, selected=()):
        if not selected:
            drafts.append(path)
            time.sleep(0.2)
        return compile_graph(self, path, selected)

    monkeypatch.setattr(Graph, "_compile", slowly)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(reply_of, [bundle] * 3)) == [expected] * 3
    assert len(drafts) == 1


@pytest.mark.parametrize("content", ["shorter", "same size", "empty"])
def test_f3_a_bundle_that_is_written_over_gives_an_error(bundle, tmp_path, content):
    path = shutil.copy(bundle, tmp_path / "served.litertlm")
    data = bundle.read_bytes()
    middle = len(data) // 2
    other = {"shorter": data[:20_000], "same size": data[:middle] + bytes(999) + data[middle + 999 :], "empty": b""}
    with edge.Engine(path, threads=1) as engine:
        chat = engine.conversation()
        chat.send("Who?", max_tokens=2)
        path.write_bytes(other[content])
        with pytest.raises(edge.BundleError, match=r"written over|checksum is wrong"):
            chat.send("And you?")
        assert len(chat.messages) == 2


@pytest.mark.parametrize("change", ["touched", "renamed over", "removed", "copied again"])
def test_f3_the_old_model_goes_on_while_its_bytes_last(bundle, expected, tmp_path, change):
    path = shutil.copy(bundle, tmp_path / "served.litertlm")
    (new := tmp_path / "new").write_bytes(b"another")
    changes = {"touched": path.touch, "renamed over": lambda: new.replace(path), "removed": path.unlink}
    with edge.Engine(path, threads=1) as engine:
        changes.get(change, lambda: shutil.copy(bundle, path))()
        assert engine.conversation().send("Who is there?", max_tokens=5, ignore_eos=True).token_ids == expected


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has leases")
def test_f3_a_writer_waits_for_the_call_that_is_running(bundle, tmp_path):
    path = shutil.copy(bundle, tmp_path / "served.litertlm")
    opened = Bundle(path)
    writer = threading.Thread(target=path.write_bytes, args=[b""])
    with opened.reading():
        writer.start()
        writer.join(0.3)
        assert path.stat().st_size == opened.size
    writer.join()
    assert path.stat().st_size == 0


def test_f4_threads_that_share_a_chat_are_served_in_turn(engine):
    chat = engine.conversation()
    questions = ["Who?", "When?", "Where?", "Why?"]
    options = {"max_tokens": 8, "ignore_eos": True, "on_piece": lambda _: time.sleep(0.002)}
    with ThreadPoolExecutor(4) as pool:
        replies = dict(zip(questions, pool.map(lambda text: chat.send(text, **options), questions), strict=True))
    asked = [message["content"] for message in chat.messages[::2]]
    assert sorted(asked) == sorted(questions)
    alone = engine.conversation()
    for question in asked:
        assert replies[question].token_ids == alone.send(question, **options).token_ids
    assert chat.messages == alone.messages


def test_f4_so_are_threads_that_share_a_session(engine):
    session = engine.session()
    options = {"max_tokens": 8, "ignore_eos": True, "on_piece": lambda _: time.sleep(0.002)}
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda token: session.generate([token], **options), range(10, 14)))
    assert sorted(len(reply.prompt_ids) for reply in replies) == [1, 10, 19, 28]
    assert session.position == 36


def test_f5_a_kept_prefix_takes_no_address_space_for_the_rest_of_the_context(editable, tmp_path):
    config = editable / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 1 << 17}))
    prompts = [[10 + index, *random_ids(40)] for index in range(20)]
    with edge.Engine(converters.convert(editable, tmp_path / "long.litertlm", context=1 << 17), threads=1) as engine:
        before = psutil.Process().memory_info().vms
        alive = engine.session()
        one_cache = psutil.Process().memory_info().vms - before
        assert one_cache > 10e6
        alive.generate(prompts[0], max_tokens=2)
        before = psutil.Process().memory_info().vms
        first = [engine.session().generate(prompt, max_tokens=2) for prompt in prompts]
        assert psutil.Process().memory_info().vms - before < 3 * one_cache
        again = engine.session().generate(prompts[7], max_tokens=2)
    assert again.stats.cached_tokens == 40
    assert again.token_ids == first[7].token_ids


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
