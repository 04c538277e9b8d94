"""The tflite backend on ai-edge-litert's Interpreter. tests/tflite/board.py runs it on tflite-runtime."""

import logging
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import converters
import edge
from edge import disk_cache
from edge.backends.tflite import extraction
from edge.backends.tflite.legacy import UnsupportedError
from edge.bundle import names
from edge.bundle.container import Bundle, Kind
from edge.executor import Executor
from tests.support import jobs
from tests.support.cases import converted
from tests.support.checkpoints import assert_close, random_ids, save_llama
from tests.support.command import edge_command, edge_json
from tests.support.paths import FIXTURES
from tests.support.requirements import requirements
from tests.tflite.cases import Op, Type, one_op


@pytest.fixture(scope="module")
def interpreted(bundle):
    with edge.Engine(bundle, backend="tflite", threads=1) as engine:
        yield engine


@pytest.mark.parametrize("case", ["Llama with biases", "adapter inputs", "Gemma 4", "Whisper"])
def test_it_gives_what_the_cpu_backend_gives(case, tmp_path):
    work, (bundle,) = converted(case, tmp_path, "none")
    for job in work:
        assert_close(jobs.run(job, bundle, "tflite"), jobs.run(job, bundle, "cpu"))


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_quantised_weights_do_too(checkpoint, tmp_path, quantize):
    bundle = converters.convert(checkpoint, tmp_path / "model.litertlm", quantize=quantize)
    assert_close(jobs.run("text", bundle, "tflite"), jobs.run("text", bundle, "cpu"))


def test_a_bundle_of_fixed_sizes_does_too():
    bundle = FIXTURES / "llama-static/model.litertlm"
    assert_close(jobs.run("short", bundle, "tflite"), jobs.run("short", bundle, "cpu"))


def test_a_graph_that_was_patched_in_memory_has_a_file_of_its_own(bundle, home):
    opened = Bundle(bundle)
    section = opened.require(Kind.GRAPH, names.DECODER)
    before = extraction.extract_graph(opened, section, legacy=False)
    opened.patch(section, {len(opened.view(section)) - 1: b"!"})
    after = extraction.extract_graph(opened, section, legacy=False)
    assert (before.read_bytes()[-1:], after.read_bytes()[-1:]) == (b"\0", b"!")


class TestCache:
    def test_sessions_that_take_turns_keep_their_own(self, interpreted, engine):
        sessions, ids = [interpreted.session(), interpreted.session()], [random_ids(8, seed) for seed in (1, 2)]
        found = [[session.logits([own[i]])[0] for session, own in zip(sessions, ids, strict=True)] for i in range(8)]
        for index, own in enumerate(ids):
            assert_close([step[index] for step in found], engine.session().logits(own))

    def test_a_snapshot_loaded_between_two_steps_takes_effect(self, interpreted, engine):
        first, second = (Executor(interpreted._open().decoder) for _ in range(2))
        ids = random_ids(12)
        second.prefill(ids[:-1])
        first.decode(7)
        first.load(second.snapshot())
        assert_close(first.decode(ids[-1]), engine.session().logits(ids)[-1])

    def test_a_step_hands_over_none_of_it(self, interpreted, monkeypatch):
        executor, given = Executor(interpreted._open().decoder), []
        native = type(executor.decoder.graph.load([])._native)
        real = native.SetTensor
        monkeypatch.setattr(native, "SetTensor", lambda *all_: given.append(all_[2].nbytes) or real(*all_))
        executor.decode(7)
        first, given[:] = sum(given), []
        executor.decode(8)
        assert first - sum(given) == executor._state.cache.nbytes > 0


class TestFile:
    def test_it_is_mapped_made_once_and_listed(self, bundle, home):
        with edge.Engine(bundle, backend="tflite"):
            (entry,) = disk_cache.entries()
            assert sys.platform != "linux" or str(entry.path) in Path("/proc/self/maps").read_text()
        made = entry.path.stat().st_ino
        assert edge_command("run", bundle, "--backend", "tflite", "--prompt", "Who?", "--max-tokens", 2)[1] == ""
        assert entry.path.stat().st_ino == made
        assert [row["kind"] for row in edge_json("cache", "list")["entries"]] == ["extracted graph"]
        edge_command("cache", "remove", bundle)
        assert not list(home.iterdir())

    def test_it_follows_a_bundle_that_is_replaced_or_removed(self, bundle, tmp_path, home):
        path = tmp_path / "model.litertlm"
        for seed in (1, 2):
            converters.convert(save_llama(tmp_path / str(seed), seed=seed), path, quantize="none")
            assert_close(jobs.run("short", path, "tflite"), jobs.run("short", path, "cpu"))
        path.unlink()
        jobs.run("short", bundle, "tflite")
        assert [entry.source for entry in disk_cache.entries()] == [str(bundle.resolve())]

    def test_a_cache_that_cannot_be_written_costs_a_warning(self, bundle, engine, home, caplog):
        home.write_text("a file")
        with caplog.at_level(logging.WARNING, "edge"):
            assert_close(jobs.run("short", bundle, "tflite"), jobs.short(engine))
        assert "held in memory" in caplog.text


class TestRepair:
    def test_scales_then_bias_then_activation(self):
        repaired = b"".join(extraction.rewrite_graph(one_op(), legacy=True))
        found = Interpreter(model_content=repaired).get_signature_runner()(x=np.ones((1, 4), np.float32))["y"]
        assert_close(found, [[-26 * 0.5 + 30, 0, 6 * 2 + 2, 0]])

    @pytest.mark.parametrize(
        ("changes", "reason"),
        [
            ({"dtype": Type.INT4}, "int4 weights"),
            ({"dtype": Type.UINT8}, "not dense int8"),
            ({"zeros": (0, 3, 0, 0)}, "zero points"),
            ({"axis": 1}, "each column"),
            ({"code": Op.BATCH_MATMUL}, "a quantised BATCH_MATMUL"),
            ({"code": Op.STABLEHLO_COMPOSITE}, "STABLEHLO_COMPOSITE"),
            ({"code": Op.IF}, "mixture of experts"),
        ],
    )
    def test_what_it_cannot_make_right_is_refused(self, changes, reason):
        with pytest.raises(UnsupportedError, match=reason):
            extraction.rewrite_graph(one_op(**changes), legacy=True)


def test_each_machine_is_given_one_runtime():
    for machine in ("x86_64", "aarch64", "arm64", "AMD64", "armv7l", "armv8l"):
        (runtime,) = (line for line in requirements(machine) if line.startswith(("ai-edge-litert", "tflite-runtime")))
        assert runtime.startswith("tflite") == machine.startswith("armv")


def test_the_cpu_backend_imports_none_of_this(bundle):
    script = f"import sys, edge; edge.Engine({str(bundle)!r}); print([m for m in sys.modules if 'interpreter' in m])"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
