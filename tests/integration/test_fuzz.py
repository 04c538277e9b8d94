"""A few seeds of each fuzzer, and the flaws in a graph that native code must never see."""

import contextlib
import importlib
import random
import subprocess
import sys

import pytest

import converters
import edge
from edge.backends import native
from edge.bundle import names
from edge.bundle.container import OWN_MODEL_AT, Bundle, Kind
from edge.bundle.tflite import schema
from tests.support.foreign import without_checksums


@pytest.mark.parametrize(("target", "count"), [("bundles", 30), ("server", 50)])
def test_damage_gives_a_result_or_a_clear_error(target, count):
    command = [sys.executable, "-m", "tests.fuzz", target, "--count", str(count)]
    assert subprocess.run(command, capture_output=True, text=True).stdout == f"{count:,} seeds, 0 faults\n"


def test_a_signature_whose_tensors_litert_names_otherwise_is_refused(bundle):
    with edge.Engine(bundle, threads=1) as engine:
        graph = engine._open().decoder.graph
        signature = graph.signatures[names.BATCH]
        renamed = ["other", *list(signature.outputs)[1:]]
        with pytest.raises(edge.BackendError, match="the graph is damaged"):
            graph.load([names.BATCH])._compilation.names(signature.index, "Output", renamed)


SEEDS = {"adapters": 10, "chats": 200, "checkpoints": 20, "examples": 100, "gguf_files": 30, "media": 100}
SEEDS |= {"replies": 200, "schemas": 30, "templates": 20, "texts": 200, "voices": 500}


@pytest.mark.parametrize("target", SEEDS)
def test_the_same_for_targets_that_need_no_process_of_their_own(target, tmp_path):
    attempt = importlib.import_module(f"tests.fuzz.{target}").prepare(tmp_path)
    for seed in range(SEEDS[target]):
        with contextlib.suppress(edge.EdgeError):
            attempt(random.Random(seed))


def field(table, number):
    return table._tab.Pos + table._tab.Offset(4 + 2 * number)


def entry(table, number):
    """The first of a vector."""
    return table._tab.Vector(table._tab.Offset(4 + 2 * number))


def weight(model, dtype):
    graph = model.Subgraphs(0)
    tensors = map(graph.Tensors, range(graph.TensorsLength()))
    return next(each for each in tensors if each.Type() == dtype and each.Quantization())


def blocks(model):
    details = schema.BlockwiseQuantization()
    table = weight(model, schema.TensorType.INT4).Quantization().Details()
    details.Init(table.Bytes, table.Pos)
    return details


INT8 = schema.TensorType.INT8
FLAWS = {
    "an offset points outside": (lambda model: entry(model.Subgraphs(0), 3), 1 << 30),
    "a list runs past": (lambda model: entry(model.Subgraphs(0), 3) - 4, 1 << 30),
    "a tensor that does not exist": (lambda model: entry(model.Subgraphs(0).Operators(0), 1), 1 << 20),
    "too few operands": (lambda model: entry(model.Subgraphs(0).Operators(0), 1) - 4, 0),
    "not optional": (lambda model: entry(model.Subgraphs(0).Operators(0), 1), (1 << 32) - 1),
    "code does not exist": (lambda model: field(model.Subgraphs(0).Operators(5), 0), 999),
    "buffer does not exist": (lambda model: field(weight(model, INT8), 2), 1 << 20),
    "fewer bytes than its shape": (lambda model: entry(weight(model, INT8), 0) + 4, 1 << 20),
    "too few or many scales": (lambda model: entry(weight(model, INT8).Quantization(), 2) - 4, 2),
    "block scales do not exist": (lambda model: field(blocks(model), 0), 1 << 20),
    "has too few scales": (lambda model: field(blocks(model), 2), 8),
}


@pytest.fixture(scope="module")
def mixed(checkpoint, tmp_path_factory):
    path = tmp_path_factory.mktemp("mixed") / "int4.litertlm"
    return converters.convert(checkpoint, path, quantize="int4", calibration=False)


@pytest.mark.parametrize("backend", ["cpu", "tflite"])
@pytest.mark.parametrize("flaw", FLAWS)
def test_a_graphs_flaw_is_found_before_native_code_sees_it(mixed, tmp_path, monkeypatch, flaw, backend):
    bundle, data, (place, value) = Bundle(mixed), bytearray(without_checksums(mixed)), FLAWS[flaw]
    section = bundle.require(Kind.GRAPH)
    at = section.begin + OWN_MODEL_AT + place(schema.Model.GetRootAs(bundle.view(section)))
    data[at : at + 4] = value.to_bytes(4, "little")
    (tmp_path / "bad.litertlm").write_bytes(data)
    monkeypatch.setattr(native, "_function", lambda *_: pytest.fail("native code saw the file"))
    with pytest.raises(edge.BundleError, match=flaw):
        edge.Engine(tmp_path / "bad.litertlm", backend=backend)


def test_an_embedder_with_no_input_is_refused(checkpoint, tmp_path):
    path = converters.convert(checkpoint, tmp_path / "whole.litertlm", separate_embedder=True)
    bundle, data = Bundle(path), bytearray(without_checksums(path))
    section = bundle.require(Kind.GRAPH, names.EMBEDDER)
    at = section.end - len(view := bundle.view(section)) + entry(schema.Model.GetRootAs(view).SignatureDefs(0), 0)
    data[at - 4 : at] = bytes(4)
    (tmp_path / "bad.litertlm").write_bytes(data)
    with pytest.raises(edge.BundleError, match="takes no token ids"):
        edge.Engine(tmp_path / "bad.litertlm").session().generate([5], max_tokens=1)
