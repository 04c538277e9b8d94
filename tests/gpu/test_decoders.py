"""Decoders on the GPU delegate, against the CPU. That one loads at all shows that it is fully delegated."""

import functools
import json
import os
import threading

import numpy as np
import pytest

import edge
from converters.graph import DType, ops
from edge.bundle.gpu import Needs
from edge.executor import Executor
from tests.gpu.compare import IDS, batched_logits, last_logits
from tests.support.checkpoints import PROSE, assert_close, distance, save_llama
from tests.support.command import edge_command
from tests.support.families import save_published
from tests.support.forms import bundle_of
from tests.support.gpu import in_a_process
from tests.support.litert_lm import printable
from tests.support.lora import save_adapter
from tests.support.paths import FIXTURES

pytestmark = pytest.mark.gpu

FAMILIES = ["Llama 3.2", "Ministral", "Qwen2.5", "Qwen3", "Gemma 3, scaled", "Phi-4-mini", "SmolLM3", "Granite 4"]
FAMILIES += ["Gemma 4", "LFM2"]
# Only the first, which takes a prefill and a decode step: the later ones meet its data race.
OFFICIAL_FIRST_TOKENS = """
import litert_lm
from tests.support.litert_lm import bare_engine
path, questions = arguments
result = []
with bare_engine(path, backend=litert_lm.Backend.GPU(gpu_decode_steps_per_sync=1)) as engine:
    for question in questions:
        with engine.create_conversation(max_output_tokens=1) as chat:
            result.append(chat.send_message(question)["content"][0]["text"])
"""
RESIDENT_BYTES = """
import pathlib, resource
from edge.backends.gpu import GpuModel, delegate_options
from edge.bundle.container import Bundle, Kind
bundle = Bundle(pathlib.Path(arguments[0]))
options = delegate_options("fp32", share_constants=arguments[1])
model = GpuModel(bundle.view(bundle.require(Kind.GRAPH)), options, ["decode", "prefill_8", "prefill_32", "prefill_128"])
result = int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
"""


def source_of(family, folder):
    if family == "Gemma 4":
        return FIXTURES / "gemma4-ple/checkpoint"
    wider = {"head_dim": 16} if family == "Ministral" else {}  # the delegate refuses int4 rows of a single block
    return save_published(folder / "source", family, **wider)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_logits_of_the_cpu(family, tmp_path, convert, pair):
    source = source_of(family, tmp_path)
    pair = functools.partial(pair, context=256)  # Phi's would end at its rotary switch
    cpu, on_gpu = pair(convert(source))
    exact = last_logits(cpu)
    assert_close(last_logits(on_gpu), exact)
    assert_close(batched_logits(on_gpu), batched_logits(cpu))
    # The CPU also rounds each product's inputs to 8 bits. That parts the two by about as much as int8 weights do.
    cpu, on_gpu = pair(convert(source, quantize="int8"))
    rounding = distance(last_logits(cpu), exact)
    assert distance(last_logits(on_gpu), exact) < 1.5 * rounding
    cpu, on_gpu = pair(convert(source, quantize="int4"))
    coarse = last_logits(cpu)
    assert distance(last_logits(on_gpu), coarse) < min(2 * rounding, distance(coarse, exact) / 2)


def test_int4_fast_gives_the_logits_of_the_cpu(tmp_path, convert, pair):
    source = save_published(tmp_path / "source", "Mistral 0.1", num_hidden_layers=2)
    exact = last_logits(pair(convert(source))[0])
    cpu, on_gpu = pair(convert(source, quantize="int4-fast", calibration=True))
    coarse = last_logits(cpu)
    assert distance(last_logits(on_gpu), coarse) < distance(coarse, exact) / 2


@pytest.mark.usefixtures("without_the_extra")
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_our_bundles_need_only_ai_edge_litert(tmp_path, convert, pair, precision):
    cpu, on_gpu = pair(convert(save_published(tmp_path / "source", "Ministral"), activation_data_type=precision))
    assert distance(last_logits(on_gpu), last_logits(cpu)) < {"fp32": 1e-4, "fp16": 0.03}[precision]


@pytest.mark.parametrize("name", ["llama-static", "gemma4-ple"])
def test_googles_exports_give_the_ids_of_transformers(name, pair):
    _, engine = pair(FIXTURES / name / "model.litertlm", activation_data_type="fp32")
    for case in json.loads((FIXTURES / name / "expected.json").read_text())["cases"]:
        reply = engine.session().generate(case["prompt_ids"], max_tokens=len(case["greedy_ids"]), ignore_eos=True)
        assert reply.token_ids == case["greedy_ids"]


@pytest.mark.parametrize(("quantize", "precision"), [("none", "fp32"), ("int4", "fp32"), ("int8", "fp16")])
def test_litert_lm_compiles_every_signature_and_gives_the_same_tokens(tmp_path, convert, pair, quantize, precision):
    source = save_published(tmp_path / "source", "Mistral 0.1", num_hidden_layers=2)
    path = convert(source, quantize=quantize, activation_data_type=precision, lora_rank=2)
    engine, expected = pair(path)[1], {}
    for question in (" ".join(PROSE.split()[:count]) for count in range(3, 30, 2)):
        reply = engine.conversation().send(question, max_tokens=1, top_logprobs=2)
        if printable(reply.text) and (precision == "fp32" or np.ptp(list(reply.logprobs[0].top.values())) > 0.05):
            expected[question] = reply.text
    assert len(set(expected.values())) >= 3
    assert in_a_process(OFFICIAL_FIRST_TOKENS, path, list(expected)) == list(expected.values())


def test_an_adapter_acts_as_on_the_cpu(checkpoint, tmp_path, convert, pair):
    save_adapter(checkpoint, tmp_path / "adapter")
    cpu, on_gpu = pair(convert(checkpoint, lora_rank=8))
    adapted = last_logits(cpu, lora=tmp_path / "adapter")
    assert_close(last_logits(on_gpu, lora=tmp_path / "adapter"), adapted)
    assert distance(last_logits(on_gpu), adapted) > 0.1


class TestState:
    @pytest.fixture
    def engines(self, checkpoint, convert, pair):
        return pair(convert(checkpoint))

    @pytest.mark.parametrize("steps", [1, 2], ids=["second bank", "first bank"])
    def test_a_fork_and_a_rewind_go_on_as_a_fresh_prefill(self, engines, steps):
        expected, session = engines[0].session().logits(IDS[:30]), engines[1].session()
        session.logits(IDS[:steps])
        session.prefill(IDS[steps:20])
        assert_close(session.fork().logits(IDS[20:30]), expected[20:])
        session.rewind(11)
        assert_close(session.logits(IDS[11:14]), expected[11:14])

    def test_candidates_are_those_of_the_cpu(self, engines):
        options = {"max_tokens": 5, "temperature": 1, "seed": 3, "ignore_eos": True}
        cpu, on_gpu = ([reply.token_ids for reply in e.session().candidates(IDS[:9], 3, **options)] for e in engines)
        assert on_gpu == cpu

    def test_guidance_takes_one_call_for_both_sequences(self, engines):
        options = {"negative_prompt": "the", "guidance_scale": 2, "max_tokens": 8, "ignore_eos": True, "logprobs": True}
        sessions = [engine.session() for engine in engines]
        for prompt in (IDS[:20], IDS[20:23]):
            expected, reply = (session.generate(prompt, **options) for session in sessions)
            assert reply.token_ids == expected.token_ids
            assert_close(*([entry.logprob for entry in each.logprobs] for each in (reply, expected)))
        assert "batch" in engines[1]._model.decoder.graph.loaded

    def test_threads_do_not_disturb_each_other(self, engines):
        found = {}

        def work(start):
            found[start] = engines[1].session().logits(IDS[start : start + 12])

        threads = [threading.Thread(target=work, args=[start]) for start in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        for start in range(3):
            assert_close(found[start], engines[0].session().logits(IDS[start : start + 12]))


class TestOptions:
    """LiteRT ignores an option whose name it does not know."""

    def test_the_precision_is_the_bundles_unless_one_is_given(self, checkpoint, convert, pair):
        for asked, given, half in [("fp32", None, 0), ("fp16", None, 1), ("fp16", "fp32", 0), ("fp32", "fp16", 1)]:
            cpu, on_gpu = pair(convert(checkpoint, activation_data_type=asked), activation_data_type=given)
            logits = last_logits(on_gpu, IDS[:3], 2)
            assert np.array_equal(logits, logits.astype(np.float16)) == half
            assert distance(logits, last_logits(cpu, IDS[:3], 2)) < (0.03 if half else 1e-4)

    def test_the_cache_keeps_the_kernels_precision_in_two_banks(self, checkpoint, convert, pair):
        executor = Executor(pair(convert(checkpoint, activation_data_type="fp16"))[1]._model.decoder)
        executor.decode(9)
        entries = 2 * 2 * 2 * 256 * 16  # layers, keys and values, heads, positions, a head's size
        assert executor._state.cache.nbytes == entries * 2 * np.dtype(np.float16).itemsize

    @pytest.mark.skipif("VK_DRIVER_FILES" not in os.environ, reason="only software Vulkan's memory is the process's")
    def test_signatures_share_their_weights(self, tmp_path, convert):
        path = convert(save_llama(tmp_path / "source", hidden_size=512, intermediate_size=2048, num_hidden_layers=4))
        apart, shared = (in_a_process(RESIDENT_BYTES, path, share) for share in (False, True))
        assert apart - shared > 1.5 * path.stat().st_size  # of three copies saved, each lacks the last layer's MLP

    def test_fp16_on_a_bundle_that_asks_for_fp32_warns(self, checkpoint, convert, pair, caplog):
        pair(convert(checkpoint), activation_data_type="fp16")
        assert "does not ask for fp16, and may be wrong" in caplog.text


def test_a_graph_that_is_not_fully_delegated_is_refused_with_the_op(checkpoint, convert, monkeypatch):
    real = ops.running_sum
    monkeypatch.setattr(ops, "sigmoid", lambda x: ops.cast(real(ops.cast(x, DType.INT32), 2), DType.FLOAT32))
    with pytest.raises(edge.BackendError, match=r"^[^\n]*lacks one of its ops \(CUMSUM[^\n]*use --backend cpu$"):
        edge.Engine(convert(checkpoint), backend="gpu")


def test_the_command_shows_litert_lines_only_on_request(checkpoint, convert):
    arguments = "run", convert(checkpoint), "--prompt", "Who is there?", "--max-tokens", 4, "--json"
    expected = json.loads(edge_command(*arguments)[0])["token_ids"]
    output, errors = edge_command(*arguments, "--backend", "gpu")
    assert (json.loads(output)["token_ids"], errors) == (expected, "")
    output, errors = edge_command(*arguments, "--backend", "gpu", "--verbose")
    assert json.loads(output)["token_ids"] == expected
    assert "Selected adapter" in errors


def test_the_older_attention_composite_is_refused_with_grouped_heads_since_it_is_wrong(tmp_path, monkeypatch, pair):
    """Once its second half fails, the delegate has been mended and the refusal can go."""
    path, real = bundle_of("grouped-heads", tmp_path), Needs.of
    with pytest.raises(edge.BackendError, match="scaled_dot_product_attention errs on grouped heads"):
        edge.Engine(path, backend="gpu")
    monkeypatch.setattr(Needs, "of", lambda *graph: real(*graph)._replace(grouped_attention=None))
    assert distance(*(last_logits(engine, IDS[:20]) for engine in pair(path, activation_data_type="fp32"))) > 0.5
