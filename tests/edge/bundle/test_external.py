"""Reading graphs whose weights lie in a section of their own, from bundles that edge-lm's writer did not make."""

import mmap
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import edge
from edge import disk_cache
from edge.backends import Graph
from edge.backends.choice import Backend
from edge.bundle import mapping, names
from edge.bundle.container import Bundle, Kind, Part, write_bundle
from edge.bundle.litert_lm import litert_lm_support
from edge.bundle.metadata import read_metadata
from tests.support.checkpoints import assert_close
from tests.support.external import every_constant, externalise, externalised, weights_sections
from tests.support.foreign import assert_gives_recorded_logprobs, fixture, repacked
from tests.tflite.cases import one_op

ONE_OP_RESULT = [[-26 * 0.5 + 30, 0, 6 * 2 + 2, 0]]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Google's export with placeholder lengths. Its weights come first, and other sections lie before its graph."""
    return externalised(fixture("llama-magic"), tmp_path_factory.mktemp("external") / "b.litertlm", weights_first=True)


def one_op_bundle(folder, change=lambda model: None, *, weights_name=names.DECODER, padding=b""):
    graph, weights = externalise(one_op(), change=change)
    parts = [Part(Kind.GRAPH, graph), Part(Kind.DATA, b"between")]
    parts.append(Part(Kind.WEIGHTS, weights + padding, {"model_type": weights_name}))
    write_bundle(folder / "one.litertlm", parts)
    return Bundle(folder / "one.litertlm")


def run_one_op(bundle):
    return Graph(bundle, names.DECODER, Backend("cpu", 1)).run("main", {"x": np.ones((1, 4), np.float32)})["y"]


def weight(model):
    return model.subgraphs[0].tensors[1]


def setting(part, **fields):
    """Gives a change to the table that `part` picks from a model."""
    return lambda model: vars(part(model)).update(fields)


def entry(**fields):
    return setting(lambda model: model.externalBuffers[0], **fields)


def group_named(name):
    return setting(lambda model: model.externalBufferGroups[0], name=name)


@pytest.mark.parametrize(("backend", "context"), [("cpu", None), ("cpu", 200), ("tflite", 200)])
def test_googles_export_gives_the_answers_of_transformers(exported, backend, context):
    assert_gives_recorded_logprobs(exported, "llama-magic", backend=backend, context=context)


def test_placeholders_are_filled_in_where_the_constants_that_spell_shapes_are_external_too(tmp_path):
    path = externalised(fixture("llama-magic"), tmp_path / "b.litertlm", choose=every_constant)
    before = path.read_bytes()
    assert_gives_recorded_logprobs(path, "llama-magic", context=200)
    assert path.read_bytes() == before


def test_a_weight_with_an_id_in_each_signature_is_counted_and_packed_once(exported, home):
    paths = exported, fixture("llama-magic")
    external, ordinary = (edge.inspect(path) for path in paths)
    assert external.memory == ordinary.memory
    for path in paths:
        edge.Engine(path, threads=1).close()
    first, second = (each.path.stat().st_size for each in disk_cache.entries())
    assert first == second


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_weights_are_pages_of_the_file_and_only_the_head_stays_resident(exported):
    bundle = Bundle(exported)
    view = bundle.view(bundle.require(Kind.GRAPH))
    before = bytes(view)
    bundle.evict()
    section = bundle.require(Kind.WEIGHTS)
    address = np.frombuffer(view, np.uint8).ctypes.data + before.index(bundle.stored(section))
    heading, *rest = Path("/proc/self/smaps").read_text().partition(f"\n{address:x}-")[2].splitlines()
    assert heading.endswith(str(exported))
    assert int(heading.split()[2], 16) == section.begin
    assert next(line for line in rest if line.startswith("Rss:")).split()[1] == "0"
    assert bytes(view) == before


def test_where_a_file_cannot_be_mapped_at_an_address_it_is_copied(tmp_path, monkeypatch):
    monkeypatch.setattr(mapping, "_CAN_PLACE", False)
    monkeypatch.setattr(mapping, "evict", lambda *_, **__: None)  # as on Windows
    monkeypatch.delattr(mapping, "_map_over")
    assert_close(run_one_op(one_op_bundle(tmp_path)), ONE_OP_RESULT)


def test_a_kernel_may_read_past_weights_that_end_with_the_files_last_page(tmp_path):
    bundle = one_op_bundle(tmp_path, padding=bytes(mmap.PAGESIZE - 16))
    assert bundle.size % mmap.PAGESIZE == 0
    assert bytes(bundle.view(bundle.require(Kind.GRAPH))[-64:]) == bytes(64)


@pytest.mark.parametrize(
    "change",
    [
        entry(length=64),
        entry(packing=None),
        lambda model: model.externalBufferGroups.append(schema.ExternalBufferGroupT("")),
        lambda model: [entry(id=1)(model), setting(weight, externalBuffer=1)(model)],
    ],
    ids=["a padded length", "no packing", "an unused group with no name", "an id that is also a buffer's index"],
)
def test_what_the_format_leaves_open_is_taken(tmp_path, change):
    assert_close(run_one_op(one_op_bundle(tmp_path, change, padding=bytes(48))), ONE_OP_RESULT)


def test_a_new_time_alone_is_no_change_to_the_file(tmp_path):
    bundle = one_op_bundle(tmp_path)
    run_one_op(bundle)
    os.utime(bundle.path, (1, 1))
    assert_close(run_one_op(bundle), ONE_OP_RESULT)


def test_damage_to_the_weights_fails_their_checksum(tmp_path):
    path = one_op_bundle(tmp_path).path
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    with pytest.raises(edge.BundleError, match=r"damaged tf_lite_prefill_decode weights section \(its checksum"):
        run_one_op(Bundle(path))


FLAWS = {
    "past the end": (entry(offset=64, length=65), "runs past its weights section"),
    "offset that wraps": (entry(offset=2**64 - 64), "runs past its weights section"),
    "sum that wraps": (entry(offset=2**63 - 64, length=2**63 - 1), "runs past its weights section"),
    "misaligned": (entry(offset=16), "not aligned to 64 bytes"),
    "short": (entry(length=15), "fewer bytes than its shape needs"),
    "empty": (entry(length=0), "fewer bytes than its shape needs"),
    "packed": (entry(packing="zstd"), "packed in an unknown way"),
    "no such group": (entry(group=1), "group does not exist"),
    "id 0": (entry(id=0), "no id of its own"),
    "id twice": (lambda model: model.externalBuffers.append(model.externalBuffers[0]), "no id of its own"),
    "no such id": (setting(weight, externalBuffer=7), "external buffer does not exist"),
    "stored too": (setting(weight, buffer=2), "both in the graph and external"),
    "variable": (setting(weight, isVariable=True), "marked as a variable"),
    "negative shape": (setting(weight, shape=[-4, 4]), "impossible shape"),
    "another file": (group_named("weights.bin"), "from outside the bundle"),
    "blank name": (group_named(""), "from outside the bundle"),
    "large options": (
        setting(lambda model: model.subgraphs[0].operators[0], largeCustomOptionsOffset=64),
        "options outside its tables",
    ),
}


@pytest.mark.parametrize("flaw", FLAWS)
def test_an_inconsistent_graph_is_refused_in_one_line_for_either_runtime(exported, tmp_path, flaw):
    change, reason = FLAWS[flaw]
    metadata = read_metadata(Bundle(exported))
    bundle = one_op_bundle(tmp_path, change, padding=bytes(112))
    for use in (run_one_op, lambda bundle: litert_lm_support(bundle, metadata)):
        with pytest.raises(edge.BundleError, match=f"damaged tf_lite_prefill_decode graph section .*{reason}") as error:
            use(bundle)
        assert "\n" not in str(error.value)


def test_an_id_in_a_graph_that_lists_no_external_buffers_is_refused(tmp_path):
    change = setting(lambda model: model, externalBuffers=None, externalBufferGroups=None)
    with pytest.raises(edge.BundleError, match="external buffer does not exist"):
        run_one_op(one_op_bundle(tmp_path, change))


def test_another_graphs_weights_do_not_serve(tmp_path):
    with pytest.raises(edge.BundleError, match="no weights section for it"):
        run_one_op(one_op_bundle(tmp_path, weights_name=names.EMBEDDER))


@pytest.mark.parametrize("settings", [{}, {"backend": "tflite"}, {"backend": "gpu"}, {"runtime": "litert-lm"}], ids=str)
def test_a_file_that_has_the_groups_name_is_never_read(exported, tmp_path, monkeypatch, settings):
    """LiteRT would find the right weights in it, and run."""
    source = Bundle(exported)
    parts = [Part(each.kind, bytes(source.stored(each)), each.items) for each in source.sections]
    write_bundle(tmp_path / "b.litertlm", [part for part in parts if part.kind != Kind.WEIGHTS])
    (tmp_path / "tflite_weights").write_bytes(source.stored(weights_sections(exported)[names.DECODER]))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(edge.BundleError, match="no weights section for it"):
        edge.Engine(tmp_path / "b.litertlm", **settings)


def test_litert_lm_is_not_given_a_graph_whose_weights_section_it_would_pass_over(tmp_path):
    graph, weights = externalise(one_op())
    items = {"model_type": names.END_OF_VISION}
    extra = [Part(Kind.GRAPH, graph, items), Part(Kind.WEIGHTS, weights, items)]
    path = repacked(fixture("llama-static"), tmp_path / "b.litertlm", extra=extra)
    assert not litert_lm_support(Bundle(path), read_metadata(Bundle(path))).runs
    with pytest.raises(edge.BundleError, match="end_of_vision graph has external weights"):
        edge.Engine(path, runtime="litert-lm")


def test_nor_is_it_given_a_dynamic_decoder_with_external_weights(exported, tmp_path):
    metadata = read_metadata(Bundle(exported))
    change = setting(lambda model: model.subgraphs[0].tensors[0], shapeSignature=[-1, 4])
    assert "dynamic shapes" in litert_lm_support(one_op_bundle(tmp_path, change), metadata).problem
    assert litert_lm_support(Bundle(exported), metadata).runs


def test_a_weights_section_that_no_tensor_names_is_passed_over(tmp_path):
    path = repacked(fixture("llama-static"), tmp_path / "b.litertlm", extra=[Part(Kind.WEIGHTS, b"x")])
    assert_gives_recorded_logprobs(path, "llama-static")
