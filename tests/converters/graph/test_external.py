"""Writing weights to a section of their own. tests/integration/test_external_weights.py has more kinds of model."""

import dataclasses

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import converters
import edge
from edge.bundle import names
from edge.bundle.container import BLOCK, Bundle, Kind
from tests.support import jobs
from tests.support.checkpoints import LLAMA, save_llama
from tests.support.external import both_forms, matrices, weights_sections
from tests.support.foreign import without_checksums

OPTIONS = {"separate_embedder": True, "calibration": False, "context": 128}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.fixture(scope="module", params=["none", "int8", "int4"])
def forms(request, tied, tmp_path_factory):
    """The ordinary bundle and the external one, each with two models in the decoder's section and a guest."""
    return both_forms(tied, tmp_path_factory.mktemp("forms"), quantize=request.param, **OPTIONS)


@pytest.fixture(scope="module")
def external(tied, tmp_path_factory):
    return converters.convert(tied, tmp_path_factory.mktemp("int8") / "b.litertlm", external_weights=True, **OPTIONS)


@pytest.mark.parametrize("backend", ["cpu", "tflite"])
def test_the_logits_have_the_bits_of_the_ordinary_form(forms, backend):
    expected, found = (jobs.run("short", path, backend, threads=1) for path in forms)
    np.testing.assert_array_equal(found, expected)


def test_inspect_finds_the_same_weights(forms):
    ordinary, external = (edge.inspect(path, verify=True) for path in forms)
    differing = {name: getattr(ordinary, name) for name in ("path", "bytes", "sections", "source")}
    assert dataclasses.replace(external, **differing) == ordinary
    assert external.source.options == ordinary.source.options | {"external_weights": True}
    kinds = [
        {part.name: part.quantization for part in info.sections if part.signatures} for info in (ordinary, external)
    ]
    assert kinds[0] == kinds[1]


def test_each_matrix_moves_out_of_the_graph_and_is_stored_once(forms):
    ordinary, external = map(Bundle, forms)
    decoder = external.require(Kind.WEIGHTS, names.DECODER)
    model = schema.ModelT.InitFromPackedBuf(bytes(external.stored(external.require(Kind.GRAPH, names.DECODER))))
    found = [tensor for graph in model.subgraphs for tensor in matrices(model, graph)]
    assert {tensor.buffer for tensor in found} == {0}
    assert {tensor.externalBuffer for tensor in found} - {0} <= {entry.id for entry in model.externalBuffers}
    before, after = (path.read_bytes() for path in forms)
    for entry in model.externalBuffers:
        start = decoder.begin + entry.offset
        values = after[start : start + entry.length]
        is_one_row = entry.length <= LLAMA["hidden_size"]  # in either form, each prefill has the end token's row
        assert after.count(values) == (before.count(values) if is_one_row else 1)
    assert external.require(Kind.WEIGHTS, names.EMBEDDER).begin == decoder.begin
    assert external.size < ordinary.size + 2 * BLOCK


def test_the_ordinary_form_has_no_trace_of_it(bundle):
    assert not weights_sections(bundle)
    assert b"tflite_weights" not in bundle.read_bytes()


def test_dynamic_shapes_are_refused_with_it(checkpoint, tmp_path):
    with pytest.raises(edge.UsageError, match="dynamic decoder"):
        converters.convert(checkpoint, tmp_path / "b.litertlm", external_weights=True, dynamic=True)


def test_the_same_inputs_give_the_same_bytes_and_progress_reaches_its_end(tied, external, tmp_path):
    reports = []
    options = OPTIONS | {"external_weights": True, "progress": lambda *report: reports.append(report)}
    assert converters.convert(tied, tmp_path / "b.litertlm", **options).read_bytes() == external.read_bytes()
    done, total = reports[-1]
    assert done == total


def test_the_model_that_only_litert_lm_sees_cannot_name_another_file(external, tmp_path):
    bundle = Bundle(external)
    section = bundle.require(Kind.GRAPH, names.DECODER)
    group = schema.Model.GetRootAs(bundle.stored(section)).ExternalBufferGroups(0)._tab
    field = section.begin + group.Pos + group.Offset(4)
    data = bytearray(without_checksums(external))
    other_name = data.index(b"\x06\0\0\0decode\0", field)
    data[field : field + 4] = (other_name - field).to_bytes(4, "little")
    (path := tmp_path / "b.litertlm").write_bytes(data)
    edge.Engine(path, threads=1).close()  # edge-lm's own model is whole
    with pytest.raises(edge.BundleError, match="from outside the bundle"):
        edge.Engine(path, runtime="litert-lm")
