"""GGUF files from end to end: against transformers, in LiteRT-LM, and wherever a model may be named."""

import json
import re

import gguf
import numpy as np
import pytest
import torch

import converters
import edge
from edge.errors import UsageError
from edge.resolve import resolve_model
from tests.support.agreement import assert_same_chat
from tests.support.checkpoints import assert_close, distance, random_ids, reference_logits
from tests.support.experts import MIXTURES, save_mixture
from tests.support.families import save_published
from tests.support.gguf_files import contents_of, recorded_tokenizer, write_gguf
from tests.support.hub import MODEL, NEW, OLD, serving
from tests.support.lora import save_adapter
from tests.support.paths import FIXTURES

IDS = [token + 10 for token in random_ids(60)]  # past each window and rotary switch, and with no picture's token
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
FAMILIES = {
    "Llama 3.2": {},
    "Qwen2.5, YaRN": {"rope_scaling": YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}},
    "Qwen3": {},
    "Gemma 3, scaled": {"query_pre_attn_scalar": 24, "layer_types": ["sliding_attention", "full_attention"]},
    "Gemma 3n": {"num_hidden_layers": 4, "vocab_size_per_layer_input": 448},
    "Phi-4-mini": {"sliding_window": 31},
    "SmolLM3": {"no_rope_layers": [0, 1], "layer_types": ["full_attention"] * 2},
    "Granite 3, biases": {},
}
HYBRIDS_AND_MIXTURES = {
    "LFM2": {"num_hidden_layers": 2, "full_attn_idxs": [1]},
    "LFM2-MoE": {"routed_scaling_factor": 1.0},
    "Qwen3-MoE": {"num_hidden_layers": 1},
    "Granite MoE, shared": {"num_hidden_layers": 1},
    "Granite 4 H": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "Granite 4 H MoE": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "Qwen3.5": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_value_heads": 6, "linear_value_head_dim": 32},
}


def logits(engine):
    return engine.session().logits(IDS)


@pytest.mark.parametrize("name", [*FAMILIES, "Gemma 4"])
def test_each_architecture_gives_the_logits_of_its_checkpoint(tmp_path, load, name, monkeypatch):
    monkeypatch.setattr("converters.weights._PIECE_ELEMENTS", 1400)  # so that pieces cut across heads
    if name == "Gemma 4":
        source = FIXTURES / "gemma4-ple/checkpoint"
    else:
        source = save_published(tmp_path / "source", name, **{"num_hidden_layers": 2} | FAMILIES[name])
    engine = load(write_gguf(tmp_path / "model.gguf", *contents_of(source)), context=128)
    assert_close(logits(engine), reference_logits(source, IDS))


def save_hybrid_or_mixture(folder, name):
    return (save_mixture if name in MIXTURES else save_published)(folder, name, **HYBRIDS_AND_MIXTURES[name])


@pytest.mark.parametrize("name", HYBRIDS_AND_MIXTURES)
def test_hybrids_and_mixtures_give_the_logits_of_their_checkpoints(tmp_path, load, name):
    source = save_hybrid_or_mixture(tmp_path / "source", name)
    engine = load(write_gguf(tmp_path / "model.gguf", *contents_of(source)), context=128)
    assert_close(logits(engine), reference_logits(source, IDS))


def test_qwen3_5_may_have_joined_projections_and_a_layer_that_drafts(tmp_path, load):
    source = save_hybrid_or_mixture(tmp_path / "source", "Qwen3.5")
    metadata, tensors = contents_of(source)
    for joined, parts in {
        "attn_qkv_gate": ["attn_qkv", "attn_gate"],
        "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
    }.items():
        tensors[f"blk.0.{joined}.weight"] = np.vstack([tensors.pop(f"blk.0.{part}.weight") for part in parts])
    tensors["blk.2.nextn.enorm.weight"] = tensors["output_norm.weight"]
    metadata |= {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}
    metadata["qwen35.attention.recurrent_layers"] += [False]
    engine = load(write_gguf(tmp_path / "model.gguf", metadata, tensors), context=128)
    assert_close(logits(engine), reference_logits(source, IDS))


@pytest.mark.parametrize("name", ["Qwen3-MoE", "Qwen3.5"])
def test_experts_and_reordered_heads_keep_their_blocks_and_offsets(tmp_path, load, caplog, name):
    """Q4_1 has large offsets. The median leaves out the few tokens that rounding sends to other experts."""
    metadata, tensors = contents_of(save_hybrid_or_mixture(tmp_path / "source", name))
    source = write_gguf(tmp_path / "model.gguf", metadata, tensors, kind="Q4_1")
    q4_1 = gguf.GGMLQuantizationType.Q4_1
    read_back = [each for each in gguf.GGUFReader(source).tensors if each.tensor_type == q4_1]
    values = {each.name: gguf.dequantize(each.data, q4_1) for each in read_back}
    expected = logits(load(write_gguf(tmp_path / "float.gguf", metadata, tensors | values), context=128))
    found = logits(load(source, quantize="int4", context=128))
    assert np.median([distance(*rows) for rows in zip(found, expected, strict=True)]) < 0.08
    share = sum(each.size for each in values.values()) / sum(each.size for each in tensors.values())
    assert int(re.search(r"(\d+)% are carried over", caplog.text)[1]) == pytest.approx(100 * share, abs=2)


def test_q4_0_is_carried_over_by_default(save_gguf, gguf_contents, tmp_path, load, caplog):
    """The reference has the file's values in float. One rounding to 4 bits loses several times as much."""
    q4_0 = gguf.GGMLQuantizationType.Q4_0
    matrices = {name: tensor for name, tensor in gguf_contents[1].items() if "blk." in name and tensor.ndim == 2}
    values = {name: gguf.dequantize(gguf.quantize(matrix, q4_0), q4_0) for name, matrix in matrices.items()}
    expected = logits(load(save_gguf("float.gguf", tensors=values)))
    one_rounding = distance(logits(load(save_gguf("plain.gguf"))), expected)
    assert not caplog.records

    tokens = [text.replace("<eos>", "<x>") for text in gguf_contents[0]["tokenizer.ggml.tokens"]]  # so one ends a reply
    source = save_gguf(kind="Q4_0", metadata={"tokenizer.ggml.tokens": tokens})
    path = converters.convert(source, tmp_path / "carried.litertlm")
    assert edge.inspect(path).source.options["calibration"] is False
    assert edge.inspect(path).quantization == "int4"
    with edge.Engine(path, threads=1) as engine:
        assert distance(logits(engine), expected) < one_rounding / 5
    carried, tables = re.findall(r"(\d+)% are ([\w ]+), which adds an error of ([\d.]+)%", caplog.text)
    assert (carried[:2], tables[:2]) == (("60", "carried over"), ("40", "rounded again to int8"))
    assert 0.1 < float(carried[2]) < 0.3 < float(tables[2]) < 1
    assert_same_chat(path, ["Who is in the café?", "And why?"])


def test_other_types_are_rounded_again_and_the_error_is_shown(save_gguf, tmp_path, caplog):
    source = save_gguf(kind="Q8_0")
    assert edge.inspect(converters.convert(source, tmp_path / "a.litertlm")).quantization == "int8"
    assert re.search(r"100% are rounded again to int8, which adds an error of 0\.[4-7]\d%", caplog.text)
    converters.convert(source, tmp_path / "b.litertlm", quantize="int4", calibration=False)
    assert re.search(r"60% are rounded again to int4, which adds an error of [78]\.\d\d%", caplog.text)


def test_carried_blocks_take_no_calibration_text(save_gguf, tmp_path):
    with pytest.raises(UsageError, match="nothing is calibrated"):
        converters.convert(save_gguf(kind="Q4_0"), tmp_path / "a.litertlm", quantize="int4", calibration=__file__)


def test_an_adapter_is_merged_into_the_rows_that_it_was_trained_on(checkpoint, save_gguf, tmp_path, load):
    adapted = save_adapter(checkpoint, tmp_path / "adapter")
    engine = load(save_gguf(), lora=tmp_path / "adapter")
    assert_close(logits(engine), adapted(torch.tensor([IDS])).logits[0].numpy())


@pytest.mark.parametrize("name", ["Llama 2", "Gemma 4"])
def test_sentencepiece_vocabularies_chat_alike_in_litert_lm(save_gguf, tmp_path, name):
    template = "{% for m in messages %}{{ m.role + ':\n' + m.content + '<|end|>' }}{% endfor %}"
    template += "{% if add_generation_prompt %}{{ 'assistant:\n' }}{% endif %}"
    metadata = recorded_tokenizer(name) | {"tokenizer.chat_template": template}
    table = np.random.default_rng(0).normal(0, 0.2, (len(metadata["tokenizer.ggml.tokens"]), 64)).astype(np.float32)
    source = save_gguf(metadata=metadata, tensors={"token_embd.weight": table, "output.weight": table[::-1].copy()})
    path = converters.convert(source, tmp_path / "model.litertlm", quantize="none")
    assert_same_chat(path, ["Who is in the café?", "And why?"], alphabet="58")


def test_a_file_runs_by_its_name_and_is_converted_again_when_a_part_changes(save_gguf, tmp_path, home):
    def is_converted(model):
        reports = []
        resolve_model(model, lambda *report: reports.append(report))
        return bool(reports)

    whole = save_gguf("blobs/sha256-0")
    save_gguf(tensors_in_a_part=11)
    first, second = sorted(tmp_path.glob("*.gguf"))
    assert [is_converted(first), is_converted(first)] == [True, False]
    assert resolve_model(first).read_bytes() == resolve_model(whole).read_bytes()
    second.write_bytes(second.read_bytes())
    assert is_converted(first)


def test_a_model_on_the_hub_records_its_commit_and_is_checked_against_that(save_gguf, tmp_path, home, monkeypatch):
    monkeypatch.setattr("edge.resolve.hub.BRIEF_S", 60)
    save_gguf("old/m-Q8_0.gguf", kind="Q8_0", metadata={"general.license": "mit"})
    save_gguf("new/m-Q8_0.gguf", kind="Q8_0", tensors={"output_norm.weight": np.full(64, -1, np.float32)})
    name = f"{MODEL}:Q8_0"
    with serving(tmp_path / "old", tmp_path / "hub", monkeypatch) as hub:
        assert edge.inspect(name).source.revision == OLD
        hub.push(tmp_path / "new")
        assert edge.inspect(name).source.revision == NEW
        path = converters.convert(name, tmp_path / "old.litertlm", revision=OLD, context=128)
        source = edge.inspect(path).source
        assert (source.id, source.revision, source.license) == (MODEL, OLD, "mit")
        assert source.options["file"] == "m-Q8_0.gguf"
        assert edge.check(path, name, threads=1).passed
        with pytest.raises(UsageError, match="original checkpoint"):
            edge.check(path, name, reference="transformers")


def test_eval_scores_a_file_as_it_does_the_same_model_in_float(bundle, save_gguf, tmp_path):
    data = tmp_path / "examples.jsonl"
    turns = [{"role": "user", "content": "Who"}, {"role": "assistant", "content": "Alice"}]
    data.write_text(json.dumps({"messages": turns}))
    expected, found = edge.evaluate([bundle, save_gguf()], data, threads=1, max_tokens=2).results
    assert found.loss == pytest.approx(expected.loss, abs=1e-3)
