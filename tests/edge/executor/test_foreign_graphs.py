"""Decoders from other converters: their tensors, caches and lengths."""

import mmap
import sys
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import Builder, flexbuffers

import converters
import edge
from edge.backends import Graph
from edge.bundle.container import Bundle, Kind, Part
from edge.executor import Executor
from edge.executor.step import DecoderStep
from tests.support import foreign
from tests.support.checkpoints import assert_close, random_ids, reference_logits
from tests.support.command import edge_command, edge_json
from tests.support.exported import dynamic_llama_logits
from tests.support.foreign import assert_gives_recorded_logprobs, fixture, recorded, repacked, words
from tests.support.litert_lm import chat_in_litert_lm
from tests.support.paths import FIXTURES

IDS = [token + 10 for token in random_ids(200)]
CANNOT_REWIND = ["gemma3-ring", "lfm2-conv"]
FLOAT = ["llama-static", "llama-dynamic", "llama-magic", "gemma3-sliding", "gemma3-vision", *CANNOT_REWIND]
WITH_TEXT = ["llama-static", "llama-embedder", "llama-dynamic", "llama-magic", "gemma3-sliding", "gemma4-ple"]


def logits_after(engine, count):
    session = engine.session()
    session.prefill(IDS[:count])
    return session.logits(IDS[count : count + 5])


def cache_shapes(session):
    return {array.shape for array in session._core.executor._state.cache.arrays.values()}


def decoder_tables(bundle):
    return schema.ModelT.InitFromPackedBuf(bytes(bundle.view(bundle.require(Kind.GRAPH))))


@pytest.mark.parametrize("name", FLOAT)
def test_googles_exports_give_the_answers_of_transformers(name):
    assert_gives_recorded_logprobs(fixture(name), name)


def test_the_weights_read_from_the_dynamic_graph_give_the_answers_of_its_checkpoint():
    for case in recorded("llama-dynamic")["cases"]:
        logits = dynamic_llama_logits(case["prompt_ids"] + case["greedy_ids"][:-1])
        best = logits[len(case["prompt_ids"]) - 1 :].log_softmax(-1).max(-1)
        assert best.indices.tolist() == case["greedy_ids"]
        assert_close(best.values, case["greedy_logprobs"])


@pytest.mark.parametrize("name", ["llama-dynamic", "llama-magic", *CANNOT_REWIND])
def test_the_interpreter_runs_them_too_and_at_another_context(name):
    for context in (None, 200):
        assert_gives_recorded_logprobs(fixture(name), name, backend="tflite", context=context)


@pytest.mark.parametrize("name", WITH_TEXT)
def test_googles_exports_give_the_text_of_litert_lm(name):
    expected = recorded(name)
    with edge.Engine(fixture(name), threads=1, max_tokens=16) as engine:
        replies = [engine.session().generate(case["prompt"]) for case in expected["cases"]]
        replies.append(engine.conversation().send(expected["chat_case"]["messages"][0]["content"]))
    for reply, case in zip(replies, [*expected["cases"], expected["chat_case"]], strict=True):
        assert reply.prompt_ids == case["prompt_ids"]
        assert reply.text.removesuffix(";") == case["official_text"]  # LiteRT-LM drops what may begin a stop


@pytest.mark.parametrize("name", ["llama-static", "llama-dynamic", "llama-magic", "lfm2-conv"])
def test_the_cache_is_found_by_its_names_in_a_graph_with_no_model_type(tmp_path, name):
    path = repacked(fixture(name), tmp_path / "b.litertlm", without=[Kind.EXECUTOR_METADATA], items={})
    assert_gives_recorded_logprobs(path, name)
    assert edge_json("inspect", path)["memory"]["cache"] == edge_json("inspect", fixture(name))["memory"]["cache"]


@pytest.mark.parametrize(
    "change", [foreign.renamed, foreign.in_half("mask"), foreign.without_mask, foreign.with_more_tensors]
)
def test_other_names_and_types_give_the_logits_of_transformers(checkpoint, tmp_path, monkeypatch, change):
    own = foreign.converted(monkeypatch, checkpoint, tmp_path / "own", change)
    with edge.Engine(repacked(own, tmp_path / "b.litertlm", without=[Kind.EXECUTOR_METADATA]), threads=1) as engine:
        assert_close(logits_after(engine, 150), reference_logits(checkpoint, IDS[:155])[150:])


def test_float16_logits_are_the_float32_ones_rounded(checkpoint, bundle, tmp_path, monkeypatch):
    own = foreign.converted(monkeypatch, checkpoint, tmp_path / "own", foreign.in_half("logits"))
    paths = repacked(own, tmp_path / "half"), repacked(bundle, tmp_path / "full")
    with edge.Engine(paths[0], threads=1) as half, edge.Engine(paths[1], threads=1) as full:
        np.testing.assert_array_equal(logits_after(half, 40), logits_after(full, 40).astype(np.float16))


@pytest.mark.parametrize("name", ["gemma3-half", "gemma3-ring"])
def test_float16_tensors_and_rings_give_the_text_of_litert_lm(tmp_path, name):
    def with_parts(llm):  # LiteRT-LM cannot fill the exported template, which wants strings
        llm.jinja_prompt_template = llm.jinja_prompt_template.replace("['content']", "['content'][0]['text']")

    path = repacked(fixture(name), tmp_path / "b.litertlm", llm=with_parts)
    with edge.Engine(path, threads=1) as engine:
        text = words(engine.conversation().send("Who is there?", max_tokens=24).text)
    assert len(text) > 8
    assert text == words(*chat_in_litert_lm(path, ["Who is there?"], max_tokens=24))


@pytest.mark.parametrize("name", CANNOT_REWIND)
def test_a_state_that_cannot_go_back_is_computed_again_or_copied_whole(name):
    with edge.Engine(fixture(name), threads=1, prefix_cache_mb=0) as engine:
        expected = engine.session().logits(IDS[:100])
        session = engine.session()
        session.prefill(IDS[:70])
        fork = session.fork()
        assert_close(session.logits(IDS[70:90]), expected[70:90])
        assert_close(fork.logits(IDS[70:100]), expected[70:])
        for position in (45, 1, 0):
            session.rewind(position)
            assert_close(session.logits(IDS[position:50]), expected[position:50])

        executor = Executor(engine._open().decoder)
        executor.prefill(IDS[:60])
        assert (executor.reuse(IDS[:80]), executor.reuse(IDS[:59])) == (60, 48)  # where a chunk ended
        assert_close(executor.decode(IDS[48]), expected[48])


@pytest.mark.parametrize("name", CANNOT_REWIND)
def test_such_a_state_is_dropped_when_a_call_is_cut_short(name, monkeypatch):
    def interrupted(self, *arguments, real=DecoderStep.call):
        real(self, *arguments)
        raise KeyboardInterrupt

    with edge.Engine(fixture(name), threads=1, prefix_cache_mb=0) as engine:
        session = engine.session()
        session.prefill(IDS[:40])
        with monkeypatch.context() as patch:
            patch.setattr(DecoderStep, "call", interrupted)
            with pytest.raises(KeyboardInterrupt):
                session.prefill(IDS[100:116])
        assert_close(session.logits(IDS[40:45]), logits_after(engine, 40))


@pytest.mark.parametrize(
    ("context", "length", "width"), [(None, 256, 32), (100, 100, 32), (20, 20, 20), (257, 257, 32)]
)
def test_placeholders_become_the_context_and_the_file_stays_as_it_is(context, length, width):
    path = fixture("llama-magic")
    before = path.read_bytes()
    with edge.Engine(path, threads=1, context=context) as engine, edge.Engine(path, threads=1) as other:
        model = engine._open()
        model.bundle.evict()
        assert model.decoder.graph.signatures["prefill_37"].inputs["mask"].shape == (1, 1, width, length)
        assert_close(logits_after(engine, 14), other.session().logits(IDS[:19])[14:])
        options = [op.builtinOptions2 for graph in decoder_tables(model.bundle).subgraphs for op in graph.operators]
        updates = [option for option in options if getattr(option, "name", None) == b"odml.cache_update"]
        assert {flexbuffers.Loads(bytes(update.compositeAttributes))["cache_size"] for update in updates} == {length}
    assert path.read_bytes() == before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_patch_keeps_only_its_own_page_resident():
    bundle = Bundle(fixture("llama-magic"))
    section = bundle.require(Kind.GRAPH)
    bundle.patch(section, {200_000: b"edge"})
    view = bundle.view(section)
    bytes(view)
    bundle.evict()
    start = np.frombuffer(view, np.uint8).ctypes.data - section.begin
    entry = Path("/proc/self/smaps").read_text().partition(f"\n{start:x}-")[2]
    assert int(entry.partition("Rss:")[2].split()[0]) * 1024 == mmap.PAGESIZE
    assert bytes(view[200_000:200_004]) == b"edge"


@pytest.mark.parametrize(("context", "length"), [(None, 512), (160, 160), (80, 128)])
def test_our_graph_is_cut_to_the_context_where_it_cannot_be_resized(checkpoint, bundle, monkeypatch, context, length):
    def init(self, *arguments, real=Graph.__init__):
        real(self, *arguments)
        self.resizes = False

    monkeypatch.setattr(Graph, "__init__", init)
    with edge.Engine(bundle, threads=1, context=context) as engine:
        session = engine.session()
        session.prefill(IDS[:70])
        assert_close(session.logits(IDS[70:80]), reference_logits(checkpoint, IDS[:80])[70:])
        assert cache_shapes(session) == {(1, 2, length, 16), (1, 2, 16, length)}


@pytest.mark.parametrize(("chunk", "increment"), [(1, 1), (7, 5), (64, 1000)])
def test_a_dynamic_graph_takes_any_chunk_and_increment(chunk, increment, calls):
    options = {"prefill_chunk_size": chunk, "cache_increment": increment, "prefix_cache_mb": 0}
    assert_gives_recorded_logprobs(fixture("llama-dynamic"), "llama-dynamic", **options)
    assert chunk // 2 < max(calls) <= chunk


@pytest.mark.parametrize("ours", [False, True])
def test_the_cache_grows_by_the_increment(bundle, ours):
    with edge.Engine(bundle if ours else fixture("llama-dynamic"), threads=1, cache_increment=25) as engine:
        session = engine.session()
        for count, length in [(20, 25), (5, 25), (1, 50), (50, 100)]:
            session.logits(IDS[:count])
            assert {max(shape) for shape in cache_shapes(session)} == {length}


def test_googles_dynamic_graph_runs_past_the_context_of_its_export():
    with edge.Engine(fixture("llama-dynamic"), threads=1, context=400) as engine:
        whole, parts = engine.session(), engine.session()
        whole.prefill(IDS + IDS[:190])
        assert_close(whole.logits(IDS[190:]), parts.logits(IDS + IDS)[390:])


@pytest.mark.parametrize("name", ["gemma4-ple", "llama"])
def test_our_dynamic_bundle_runs_here_and_in_litert_lm(checkpoint, tmp_path, name):
    source, path = checkpoint if name == "llama" else FIXTURES / name / "checkpoint", tmp_path / "b.litertlm"
    edge_command("convert", source, "-o", path, "--quantize", "none", "--dynamic")
    for each in (path, repacked(path, tmp_path / "theirs")):
        with edge.Engine(each, threads=1) as engine:
            assert engine._open().decoder.tensors.dynamic
            assert_close(logits_after(engine, 150), reference_logits(source, IDS[:155])[150:])
            text = words(engine.conversation().send("Who is there?", max_tokens=40).text)
    assert len(text) > 8
    assert text == words(*chat_in_litert_lm(path, ["Who is there?"], max_tokens=40))


def test_a_dynamic_bundle_is_refused_where_nothing_can_be_resized(checkpoint, tmp_path, monkeypatch):
    path = converters.convert(checkpoint, tmp_path / "b.litertlm", dynamic=True)
    monkeypatch.setattr(Graph, "resizes", property(lambda _: False, lambda *_: None), raising=False)
    with pytest.raises(edge.BundleError, match="dynamic shapes"):
        edge.Engine(path)


def with_custom_op(name):
    model, builder = decoder_tables(Bundle(fixture("lfm2-conv"))), Builder()
    model.operatorCodes[0] = schema.OperatorCodeT(32, name, 1, schema.BuiltinOperator.CUSTOM)
    builder.Finish(model.Pack(builder), b"TFL3")
    return {"extra": [Part(Kind.GRAPH, bytes(builder.Output()))]}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (lambda: with_custom_op("gated_delta_update"), "custom op gated_delta_update"),
        (lambda: with_custom_op("DISPATCH_OP"), "compiled for an NPU"),
        (lambda: {"items": {"backend_constraint": "npu"}}, "only for the npu backend"),
        (lambda: {"extra": [Part(Kind.GRAPH, b"x", {"model_type": "tf_lite_aux"})]}, "built for an NPU"),
        (lambda: {"executor": lambda proto: proto.llm_executor_metadata.state_buffers.pop()}, "input kv_cache_c_2"),
    ],
)
def test_what_cannot_run_is_refused_with_the_reason(tmp_path, changes, reason):
    with pytest.raises(edge.BundleError, match=reason):
        edge.Engine(repacked(fixture("lfm2-conv"), tmp_path / "b.litertlm", **changes()))


@pytest.mark.parametrize("name", ["llama-dynamic", "llama-magic", "gemma3-vision", *CANNOT_REWIND])
def test_inspect_describes_each(name):
    assert "decode" in edge_command("inspect", fixture(name))[0]
