"""The real tflite-runtime 2.14, with a 32-bit board's packages, against the CPU backend. `make test-tflite` runs it."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import converters
from edge.backends.tflite.extraction import rewrite_graph
from edge.backends.tflite.legacy import UnsupportedError
from tests.support import jobs
from tests.support.cases import CASES, converted
from tests.support.checkpoints import assert_close, mean_kl
from tests.support.command import edge_json
from tests.support.external import both_forms
from tests.support.multimodal import FIXTURES
from tests.tflite.cases import Type, one_op

BIN = Path(__file__).parents[2] / "build/tflite/bin"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def board(program, *arguments, status=0):
    done = subprocess.run([BIN / program, *map(str, arguments)], capture_output=True, text=True, timeout=200)
    assert done.returncode == status, done.stderr
    return done.stdout, done.stderr


def on_board(job, bundle, folder, before=""):
    """`before` is Python to run first."""
    script = f"{before}\nimport runpy\nrunpy.run_path({jobs.__file__!r}, run_name='__main__')"
    board("python", "-c", script, job, bundle, folder / "result.npy")
    return np.load(folder / "result.npy")


def refusal(*arguments):
    output, message = board("edge", *arguments, status=2)
    assert (output, message.count("\n")) == ("", 1)
    return message


def test_the_environment_has_only_the_old_runtime():
    installed = {entry["name"]: entry["version"] for entry in json.loads(board("pip", "list", "--format=json")[0])}
    assert installed["tflite-runtime"] == "2.14.0"
    assert installed["numpy"].startswith("1.")
    assert not installed.keys() & {"ai-edge-litert", "torch", "tensorflow"}


@pytest.mark.parametrize("case", [case for case in CASES if case != "int8 cache"])
def test_float_is_exact_and_int8_is_as_near_to_it_as_on_the_cpu(case, tmp_path):
    """The two runtimes round activations differently, so their int8 errors are alike in size but not equal."""
    work, (exact, rounded) = converted(case, tmp_path, "none", "int8")
    for job in work:
        expected = jobs.run(job, exact, "cpu")
        assert_close(on_board(job, exact, tmp_path), expected)
        allowed = 1.5 * np.std(jobs.run(job, rounded, "cpu") - expected)
        assert np.std(on_board(job, rounded, tmp_path) - expected) < allowed < np.std(expected) / 2


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_external_weights_give_the_same_bits_though_the_older_schema_lacks_them(checkpoint, tmp_path, quantize):
    paths = both_forms(checkpoint, tmp_path, quantize=quantize, separate_embedder=True)
    expected, found = (on_board("text", path, tmp_path) for path in paths)
    np.testing.assert_array_equal(found, expected)


def test_a_chat_in_text_needs_none_of_the_harder_builds(bundle):
    absent = ["PIL", "cffi", "llguidance", "ml_dtypes", "regex", "sentencepiece", "soundfile", "soxr"]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); from edge.cli import main; main()"
    question = ["run", bundle, "--backend", "tflite", "--prompt", "Who?", "--max-tokens", 5]
    assert board("python", "-c", script, *question) == board("edge", *question)


def test_a_bundle_from_googles_converter_is_refused_for_its_composite_ops():
    message = refusal("run", FIXTURES / "llama-static/model.litertlm", "--backend", "tflite", "--prompt", "Who?")
    assert "STABLEHLO_COMPOSITE" in message
    assert "edge convert" in message


def test_smollm2_is_as_near_to_float_as_on_the_cpu_and_answers(tmp_path):
    exact, rounded = (converters.convert(SMOL, tmp_path / f"{q}.litertlm", quantize=q) for q in ("none", "int8"))
    expected = jobs.run("prose", exact, "cpu")
    assert mean_kl(expected, on_board("prose", exact, tmp_path)) < 1e-6
    allowed = 1.5 * mean_kl(expected, jobs.run("prose", rounded, "cpu"))
    assert mean_kl(expected, on_board("prose", rounded, tmp_path)) < allowed
    question = ["--prompt", "What is the capital of France?", "--temperature", 0, "--max-tokens", 12]
    reply, remarks = board("edge", "run", rounded, "--backend", "tflite", *question)
    assert "Paris" in reply
    assert remarks == ""


def test_without_the_repair_int8_gives_zeros_and_no_error(checkpoint, tmp_path):
    bundle = converters.convert(checkpoint, tmp_path / "model.litertlm")
    unrepaired = "from edge.backends.tflite import legacy; legacy._has_row_scales = lambda weight: False"
    assert np.std(jobs.run("text", bundle, "cpu")) > 0.5
    assert not on_board("text", bundle, tmp_path, before=unrepaired).any()


@pytest.mark.parametrize("changes", [{"axis": 1}, {"zeros": (0, 3, 0, 0)}, {"dtype": Type.INT4}], ids=str)
def test_what_is_refused_would_lose_its_weights_with_no_error(changes, tmp_path):
    graph = one_op(**changes, version=9)
    with pytest.raises(UnsupportedError):
        rewrite_graph(graph, legacy=True)
    (tmp_path / "graph").write_bytes(graph)
    script = (
        "import sys, numpy; from tflite_runtime.interpreter import Interpreter; "
        "print(Interpreter(sys.argv[1]).get_signature_runner()(x=numpy.ones((1, 4), 'float32'))['y'].tolist())"
    )
    assert json.loads(board("python", "-c", script, tmp_path / "graph")[0]) == [[30, 0, 2, 0]]  # relu(bias) alone


@pytest.mark.parametrize(
    ("options", "cause"), [({"quantize": "int4"}, "int4"), ({"kv_cache_type": "int8"}, "QUANTIZE")]
)
def test_int4_and_an_int8_cache_are_refused_with_the_cure(checkpoint, tmp_path, options, cause):
    bundle = converters.convert(checkpoint, tmp_path / "model.litertlm", **options)
    message = refusal("run", bundle, "--backend", "tflite", "--prompt", "Who?")
    assert cause in message
    assert "--quantize int8` and a float KV cache" in message


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_the_other_backends_point_to_this_one(bundle, backend):
    assert "--backend tflite" in refusal("run", bundle, "--backend", backend, "--prompt", "Who?")


def test_converting_says_where_to_do_it(checkpoint, bundle, tmp_path):
    assert "64-bit machine" in refusal("convert", checkpoint, "-o", tmp_path / "model.litertlm")
    assert "64-bit machine" in refusal("run", checkpoint, "--backend", "tflite", "--prompt", "Who?")
    assert "64-bit machine" in refusal("check", bundle, "--against", checkpoint)


def test_inspect_reads_blockwise_weights_with_the_older_schema(checkpoint, tmp_path):
    bundle = converters.convert(checkpoint, tmp_path / "model.litertlm", quantize="int4")
    assert json.loads(board("edge", "inspect", bundle, "--json")[0]) == edge_json("inspect", bundle)
