"""The rules of LiteRT's C library: what it takes, and what it prints."""

import gc
import logging
import shutil

import numpy as np
import psutil
import pytest

import edge
from converters.graph import DType, Signature, TfliteModel, constant, ops, placeholder
from edge.backends import Backend, Graph, allocate, logs, native
from edge.bundle import names
from edge.bundle.container import Bundle, Kind, Part, write_bundle
from edge.bundle.tflite import schema
from edge.errors import StorageError

BACKENDS = pytest.mark.parametrize("backend", ["cpu", "tflite"])


def graph_of(folder, inputs, outputs, backend="cpu", change=None):
    """`change` is given the first subgraph, and returns a place in the file and the bytes for it."""
    write_bundle(
        path := folder / "g.litertlm", [Part(Kind.GRAPH, TfliteModel([Signature("f", inputs, outputs)]).write)]
    )
    bundle = Bundle(path)
    if change:
        section = bundle.require(Kind.GRAPH)
        bundle.patch(section, dict([change(schema.Model.GetRootAs(bundle.view(section)).Subgraphs(0))]))
    return Graph(bundle, names.DECODER, Backend(backend, 1))


def retyped(dtype):
    def change(graph):
        table = graph.Tensors(graph.Inputs(0))._tab
        return table.Pos + table.Offset(6), bytes([dtype])

    return change


@BACKENDS
def test_an_input_may_be_a_scalar(tmp_path, backend):
    x, gain = placeholder([3]), placeholder([])
    graph = graph_of(tmp_path, {"x": x, "gain": gain}, {"y": ops.mul(x, gain)}, backend)
    assert graph.run("f", {"x": np.arange(3.0), "gain": np.array(2.0)})["y"].tolist() == [0, 2, 4]


def test_an_input_may_have_any_numeric_type(tmp_path):
    x = placeholder([3], DType.INT32)
    graph = graph_of(tmp_path, {"x": x}, {"y": ops.cast(x, DType.FLOAT32)}, change=retyped(schema.TensorType.INT16))
    assert graph.run("f", {"x": np.array([-300, 0, 7])})["y"].tolist() == [-300, 0, 7]


def test_an_input_of_another_type_is_refused(tmp_path):
    x = placeholder([3], DType.INT32)
    graph = graph_of(tmp_path, {"x": x}, {"y": ops.cast(x, DType.FLOAT32)}, change=retyped(schema.TensorType.STRING))
    with pytest.raises(edge.BundleError, match="has x in f as string"):
        graph.run("f", {"x": np.arange(3)})


@BACKENDS
def test_a_failure_at_the_first_run_prints_nothing_and_says_why(tmp_path, capfd, caplog, backend):
    caplog.set_level(logging.DEBUG, "edge.litert")
    ids = placeholder([1], DType.INT32)
    graph = graph_of(tmp_path, {"ids": ids}, {"rows": ops.gather(constant(np.eye(4)), ids)}, backend)
    for _ in range(2):
        with pytest.raises(edge.BackendError, match=r"cannot run the .* of .*g\.litertlm: .*out of bounds"):
            graph.run("f", {"ids": np.array([9])})
    assert capfd.readouterr() == ("", "")
    assert "out of bounds" in caplog.text or backend == "tflite"  # whose error has all that it says
    assert graph.run("f", {"ids": np.array([1])})["rows"].tolist() == [[0, 1, 0, 0]]


def test_later_runs_redirect_nothing(tmp_path, monkeypatch):
    x, arrays = placeholder([3]), {name: allocate([3], "float32") for name in "xy"}
    graph = graph_of(tmp_path, {"x": x}, {"y": ops.add(x, 1)})
    graph.run("f", {"x": np.zeros(3)})
    monkeypatch.setattr(logs, "capture", None)
    graph.bind("f", {"x": arrays["x"]}, {"y": arrays["y"]})()
    assert arrays["y"].tolist() == [1, 1, 1]


def test_only_the_lines_of_native_code_are_held_back(capfd):
    lines = "ERROR: [a.cc:1]\r\n└ the cause\r\nours\nE0000 00:00:17.37   31 b.cc:5] from a GPU\n"

    def fail():
        with open(2, "wb", closefd=False) as stream:
            stream.write(lines.encode())
        raise edge.BackendError("status 3")

    with pytest.raises(edge.BackendError, match=r"^cannot try: \[a\.cc:1\] └ the cause$"), logs.capture("try"):
        fail()
    assert capfd.readouterr().err == "ours\n"


def test_a_path_goes_in_the_code_page_where_there_is_one(tmp_path, monkeypatch):
    monkeypatch.setattr(native, "_CODE_PAGE", "cp1252")
    assert native.encode_path(tmp_path / "José").endswith(b"Jos\xe9")
    with pytest.raises(StorageError, match="кэш"):
        native.encode_path(tmp_path / "кэш" / "weights")


@BACKENDS
def test_a_cache_that_litert_cannot_name_is_left_out(tmp_path, monkeypatch, caplog, backend):
    monkeypatch.setattr(native, "_CODE_PAGE", "cp1252")
    monkeypatch.setenv("EDGE_HOME", str(home := tmp_path / "кэш"))
    x = placeholder([3])
    assert graph_of(tmp_path, {"x": x}, {"y": ops.add(x, 1)}, backend).run("f", {"x": np.zeros(3)})["y"].all()
    assert "EDGE_HOME" in caplog.text
    assert [path.suffixes for path in home.iterdir()] == [[".verified", ".json"]]


def test_a_closed_engine_lets_go_of_its_files_at_once(bundle, tmp_path, home):
    """Windows removes no file that is open or mapped, and the converter runs bundles in temporary folders."""
    process = psutil.Process()

    def held():
        paths = [entry.path for entry in (*process.memory_maps(), *process.open_files())]
        return [path for path in paths if path.startswith((str(tmp_path), str(home)))]

    gc.disable()
    try:
        with edge.Engine(shutil.copy(bundle, tmp_path), threads=1, max_tokens=2) as engine:
            engine.session().candidates("Who", 2)
            assert held()
        assert not held()
    finally:
        gc.enable()


def test_f9_on_windows_a_library_that_does_not_load_names_the_runtime_that_it_needs(tmp_path, monkeypatch):
    (library := tmp_path / "LiteRt.dll").write_bytes(b"")
    monkeypatch.setattr("sys.platform", "win32")
    with pytest.raises(edge.BackendError, match=r"Visual C\+\+ Redistributable"):
        native.Library(library).function("CreateOptions")
