"""Multi-token prediction with a Gemma 4 assistant, against transformers and LiteRT-LM."""

import dataclasses
import re

import litert_lm
import pytest

import converters
import edge
from converters.graph import DType, ops, placeholder
from converters.networks import model as networks
from edge.bundle import names
from edge.executor import Executor
from edge.speculative.mtp import MtpDrafter, MtpGraph, MtpStep
from tests.support import foreign
from tests.support.assistants import (
    FULL,
    IDS,
    assert_drafts_as_transformers,
    learning,
    save_assistant,
)
from tests.support.checkpoints import edit_json
from tests.support.command import edge_json
from tests.support.drafting import assert_same
from tests.support.litert_lm import bare_engine
from tests.support.multimodal import OMNI, picture, reference_inputs, save_gemma4

QUESTION, TURNS = "Who is there?", ([picture(), "What is it?"], "And now?")
OPTIONS = {"max_tokens": 21, "ignore_eos": True, "logprobs": True}
DRAFTS = {"speculate": "mtp", "draft_tokens": 4}


@pytest.fixture(scope="module")
def assistant(tmp_path_factory):
    return save_assistant(tmp_path_factory.mktemp("assistant"))


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """Bundles by their quantisation, whose assistant has learnt most of the replies to QUESTION and TURNS."""
    folder, replies = tmp_path_factory.mktemp("taught"), []
    for quantize in ("none", "int8"):
        with edge.Engine(converters.convert(OMNI, folder / "plain.litertlm", quantize=quantize), threads=1) as engine:
            chat = engine.conversation()
            found = [chat.send(turn, **OPTIONS) for turn in TURNS]
            inputs = reference_inputs(OMNI, chat.messages[:1])
            replies += [(each, {key: inputs[key] for key in ("pixel_values", "image_position_ids")}) for each in found]
            replies.append((engine.conversation().send(QUESTION, **OPTIONS), {}))
    assistant = save_assistant(folder / "assistant", train=learning(OMNI, replies))
    return {
        quantize: converters.convert(OMNI, folder / f"{quantize}.litertlm", quantize=quantize, drafter=assistant)
        for quantize in ("none", "int8")
    }


@pytest.mark.parametrize("options", [{}, {"activation_data_type": "fp16"}, {"dynamic": True}], ids=str)
def test_the_drafts_are_those_of_transformers(load, assistant, monkeypatch, options):
    assert_drafts_as_transformers(load(OMNI, drafter=assistant, **options), OMNI, assistant, monkeypatch)


def test_the_form_of_the_large_models_matches_too(tmp_path, load, monkeypatch):
    shared = {"attention_k_eq_v": True, "global_head_dim": 24, "num_global_key_value_heads": 1}
    own = {"per_layer_config": None, "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
    source = save_gemma4(tmp_path / "source", text=shared | own, vision=None, audio=None)
    text = shared | {"num_kv_shared_layers": 0}
    assistant = save_assistant(tmp_path / "assistant", text, use_ordered_embeddings=False, tie_word_embeddings=False)
    assert_drafts_as_transformers(load(source, drafter=assistant), source, assistant, monkeypatch)


def test_a_clustered_head_in_int8_gives_the_logits_of_a_whole_one(tmp_path, load):
    """With every cluster chosen they differ only in that the whole head rounds its input, by up to 0.4%."""
    found = []
    for index, changes in enumerate([{"centroid_intermediate_top_k": 32}, {"use_ordered_embeddings": False}]):
        engine = load(OMNI, quantize="int8", drafter=save_assistant(tmp_path / str(index), **changes))
        executor = Executor(engine._model.decoder)
        executor.decode(IDS[0])
        step = MtpStep(MtpGraph(executor.decoder), executor.cache)
        step.set_position(0)
        found.append(step.run(IDS[1], executor.activations[-1])[0])
    assert found[0] == pytest.approx(found[1], abs=0.01 * float(abs(found[1]).max()))


@pytest.mark.parametrize(("quantize", "backend"), [("none", "cpu"), ("int8", "cpu"), ("int8", "tflite")])
def test_drafts_are_accepted_and_change_nothing(taught, tmp_path, quantize, backend):
    def compare(chat, plain_chat, turn):
        reply, plain = chat.send(turn, **DRAFTS, **OPTIONS), plain_chat.send(turn, speculate="off", **OPTIONS)
        assert_same(reply, plain, chat, plain_chat)
        assert reply.stats.accepted_tokens >= 10

    with edge.Engine(taught[quantize], threads=1, backend=backend, prefix_cache_mb=0) as engine:
        chat, plain = engine.conversation(), engine.conversation()
        compare(chat, plain, TURNS[0])
        chat.save(tmp_path / "saved.chat")
        for other in (chat.fork(), engine.restore(tmp_path / "saved.chat"), chat):
            compare(other, plain.fork(), TURNS[1])
        chat.reset()
        compare(chat, engine.conversation(), QUESTION)


def test_wrong_drafts_change_nothing_up_to_the_end_of_the_context(load, assistant):
    engine = load(OMNI, drafter=assistant, quantize="int8", context=60)
    first, second = engine.session(), engine.session()
    options = OPTIONS | {"max_tokens": 100, "temperature": 1, "seed": 0}
    reply = second.generate(IDS[:20], **DRAFTS, **options)
    assert_same(reply, first.generate(IDS[:20], speculate="off", **options), second, first)
    assert reply.stats.drafted_tokens > 100


def test_auto_asks_the_assistant(taught, monkeypatch):
    asked, guesses = [], MtpDrafter.guesses
    monkeypatch.setattr(MtpDrafter, "guesses", lambda *arguments: asked.append(1) or guesses(*arguments))
    with edge.Engine(taught["int8"], threads=1) as engine:
        plain = engine.conversation().send(QUESTION, speculate="off", **OPTIONS)
        assert_same(engine.conversation().send(QUESTION, **OPTIONS), plain)
        assert asked
        assert engine.conversation().send(QUESTION, draft_tokens=4, **OPTIONS).stats.accepted_tokens >= 10


@pytest.mark.parametrize(("quantize", "context"), [("none", None), ("int8", 100)])
def test_litert_lm_accepts_as_many_drafts(taught, monkeypatch, capfd, quantize, context):
    """It logs their share as it closes. It always drafts four, and the assistant has not learnt the last tokens."""
    starts, verify, limit = [], Executor.verify, 32
    monkeypatch.setattr(Executor, "verify", lambda self, tree: starts.append(len(self.tokens)) or verify(self, tree))
    with edge.Engine(taught[quantize], threads=1) as engine:
        reply = engine.conversation().send(QUESTION, **DRAFTS, max_tokens=limit + 10)
        expected = engine.detokenize(reply.token_ids[:limit])
    calls = sum(start + 1 < len(reply.prompt_ids) + limit for start in starts)
    share = (starts[calls] - starts[0] - calls) / (4 * calls)

    with bare_engine(taught[quantize], enable_speculative_decoding=True, max_num_tokens=context) as official:
        with official.create_conversation(max_output_tokens=limit) as chat:
            [part] = chat.send_message(QUESTION)["content"]
        litert_lm.set_min_log_severity(litert_lm.LogSeverity.INFO)
    litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
    assert foreign.words(part["text"]).startswith(foreign.words(expected))
    [logged] = re.findall(r"MTP Drafter - Success rate: (\S+)", capfd.readouterr().err)
    assert 0.1 < float(logged) == pytest.approx(share, abs=1e-5)


def test_a_reply_whose_drafts_pass_the_limit_in_litert_lm_ends_for_its_length(taught):
    with edge.Engine(taught["none"], runtime="litert-lm", threads=1) as phone:
        replies = {n: phone.conversation().send(QUESTION, max_tokens=n, speculate="mtp") for n in range(2, 8)}
    assert any(reply.stats.decode_tokens > limit for limit, reply in replies.items())
    assert {reply.finish_reason for reply in replies.values()} == {"length"}


def with_bool_masks(signature):
    mask = placeholder(signature.inputs["mask"].shape, DType.BOOL)
    added = ops.mul(ops.sub(ops.cast(mask, DType.FLOAT32), 1), 1e4)
    return foreign.fed(signature, {"mask": mask}, {"mask": added})


def with_googles_inputs(signature):
    """Its position comes out right only if `param_tensor` is, and the local mask opens a window of 8."""
    local, parameters = placeholder(signature.inputs["mask"].shape, DType.BOOL), placeholder([1, 1, 1, 7], DType.INT32)
    start, end, again = ops.split(ops.narrow(ops.reshape(parameters, [-1]), 0, 0, 3), 0, [1, 1, 1])
    opened = ops.reshape(ops.greatest(ops.running_sum(ops.cast(local, DType.FLOAT32), 3)), [1])
    error = ops.add(ops.sub(ops.cast(opened, DType.INT32), ops.minimum(end, 8)), ops.sub(again, end))
    inputs = {"local_mask": local, "param_tensor": parameters, "positions": placeholder([1], DType.INT32)}
    return with_bool_masks(foreign.fed(signature, inputs, {"input_pos": ops.add(start, error)}))


@pytest.fixture
def exported(tmp_path, monkeypatch):
    """Makes a bundle of fixed sizes with no section of edge-lm's own, and with a drafter that `change` has altered."""

    def with_window(metadata):
        metadata.llm_executor_metadata.attention_mask_settings.sliding_window_size = 8

    def exported(assistant, change, decoder=with_bool_masks):
        build = networks.assistant_signature
        monkeypatch.setattr(networks, "assistant_signature", lambda *given, **more: change(build(*given, **more)))
        ours = foreign.converted(
            monkeypatch, OMNI, tmp_path / "ours.litertlm", decoder, drafter=assistant, sliding_cache="full"
        )
        return foreign.repacked(ours, tmp_path / "theirs.litertlm", executor=with_window)

    return exported


def test_a_drafter_in_googles_form_runs_at_a_smaller_context(exported, assistant, monkeypatch):
    with edge.Engine(exported(assistant, with_googles_inputs), threads=1, context=200) as engine:
        assert not engine._model.decoder.resizable
        plain = engine.session().generate(IDS, speculate="off", **OPTIONS)
        reply = engine.session().generate(IDS, **DRAFTS, **OPTIONS)
        assert (reply.token_ids, reply.stats.drafted_tokens > 40) == (plain.token_ids, True)
        assert_drafts_as_transformers(engine, OMNI, assistant, monkeypatch)


def without_output(name):
    return lambda own: dataclasses.replace(own, outputs={key: each for key, each in own.outputs.items() if key != name})


def with_input(name, *shape):
    return lambda own: dataclasses.replace(own, inputs={**own.inputs, name: placeholder(shape)})


def with_a_lookup_out_of_range(signature):
    logits = ops.gather(signature.outputs["logits"], ops.add(signature.inputs["input_pos"], 5))
    return dataclasses.replace(signature, outputs={**signature.outputs, "logits": logits})


@pytest.mark.parametrize(
    ("change", "decoder", "message"),
    [
        (without_output(names.PROJECTED), with_bool_masks, "lacks the tensor projected_activations"),
        (with_input("kv_cache_k_9", 1), with_bool_masks, "unsupported input kv_cache_k_9"),
        (with_input("kv_cache_k_0", 1, 3), with_bool_masks, r"takes kv_cache_k_0 as float32\[1, 3\]"),
        (with_bool_masks, without_output(names.ACTIVATIONS), "which decode does not give"),
        (with_a_lookup_out_of_range, with_bool_masks, "cannot run the tf_lite_mtp_drafter .*out of bounds"),
    ],
    ids=["output", "input", "shape", "decoder", "run"],
)
def test_a_drafter_that_cannot_run_fails_only_when_it_is_named(exported, assistant, caplog, change, decoder, message):
    with edge.Engine(exported(assistant, change, decoder), threads=1) as engine:
        chat = engine.conversation()
        with pytest.raises(edge.EdgeError, match=message):
            chat.send(QUESTION, speculate="mtp")
        assert chat.messages == []
        plain = engine.conversation().send(QUESTION, speculate="off", **OPTIONS)
        assert chat.send(QUESTION, **OPTIONS).token_ids == plain.token_ids
        assert engine.conversation().send(QUESTION, draft_tokens=3, **OPTIONS).token_ids == plain.token_ids
    assert caplog.text.count("without the mtp drafter") == 1


def test_the_placeholder_length_divides_no_dimension_of_the_drafter(tmp_path, load):
    engine = load(OMNI, drafter=save_assistant(tmp_path / "assistant", {"intermediate_size": 2 * 131}), context=128)
    assert engine._model.decoder.tensors.length == 137


def test_inspect_shows_the_drafter_and_no_op_that_a_gpu_rejects(taught):
    facts = edge_json("inspect", taught["int8"], "--json")
    [section] = [section for section in facts["sections"] if section["name"] == "tf_lite_mtp_drafter graph"]
    assert (section["quantization"], facts["gpu_rejected_ops"]) == ("int8", {})
    assert section["signatures"]["draft"]["outputs"].keys() == {names.LOGITS, names.PROJECTED}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"backbone_hidden_size": 32}, "hidden states of 32 entries, not 64"),
        ({"text": {"vocab_size": 256}}, "has 256 tokens, not 512"),
        ({"text": {"num_key_value_heads": 1}}, "keys of 1 x 16 entries from layer 2, not 2 x 16"),
        ({"text": {"global_head_dim": 16}}, "keys of 2 x 16 entries from layer 3, not 2 x 32"),
        ({"centroid_intermediate_top_k": 33}, "only 32 centroids"),
        ({"text": {"mystery": 1}}, "does not know: text_config.mystery"),
        ({"train": lambda model: model.masked_embedding.token_ordering.zero_()}, "does not list each token once"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_assistant_that_does_not_fit_is_refused(tmp_path, changes, message):
    with pytest.raises(edge.CheckpointError, match=message):
        converters.convert(OMNI, tmp_path / "out.litertlm", drafter=save_assistant(tmp_path / "assistant", **changes))
    assert not (tmp_path / "out.litertlm").exists()


def test_an_assistant_needs_its_model_and_all_its_weights_in_use(tmp_path, checkpoint, load, assistant):
    with pytest.raises(edge.CheckpointError, match="edge convert MODEL --drafter"):
        load(assistant)
    with pytest.raises(edge.CheckpointError, match="drafts only for Gemma 4"):
        load(checkpoint, drafter=assistant)
    text = {"layer_types": [FULL] * 6, "per_layer_config": None, "global_head_dim": 32}
    with pytest.raises(edge.CheckpointError, match="has no sliding_attention layer"):
        load(save_gemma4(tmp_path / "source", text=text, vision=None, audio=None), drafter=assistant)
    edit_json(save_assistant(tmp_path / "other") / "config.json", use_ordered_embeddings=False)
    with pytest.raises(edge.CheckpointError, match=r"does not account for: masked_embedding\.centroids"):
        load(OMNI, drafter=tmp_path / "other")
