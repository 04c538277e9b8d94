"""What `edge inspect` works out from a bundle's tables."""

import dataclasses
import json

import flatbuffers
import pytest
from ai_edge_litert import schema_py_generated as schema

import converters
import edge
from edge.bundle import names
from edge.bundle.container import Bundle, Kind, Part, write_bundle
from tests.support.checkpoints import LLAMA, save_llama
from tests.support.command import edge_command
from tests.support.multimodal import OMNI, save_gemma3, save_idefics3
from tests.support.paths import FIXTURES
from tests.support.whisper import save_whisper

WIDTH, LAYERS = LLAMA["hidden_size"], LLAMA["num_hidden_layers"]
KV_WIDTH = WIDTH // LLAMA["num_attention_heads"] * LLAMA["num_key_value_heads"]
TABLE = LLAMA["vocab_size"] * WIDTH
LINEAR = LAYERS * WIDTH * (2 * WIDTH + 2 * KV_WIDTH + 3 * LLAMA["intermediate_size"])


def facts(path):
    return dataclasses.asdict(edge.inspect(path))


def edited(path, output, section, change=lambda model: None, **items):
    """A copy of one of Google's bundles, whose weights lie inside the flatbuffer, with one graph changed."""
    bundle, parts = Bundle(path), []
    for old in bundle.sections:
        part = Part(Kind(old.kind), bytes(bundle.view(old)), old.items)
        if old.name == section:
            model, builder = schema.ModelT.InitFromPackedBuf(part.content), flatbuffers.Builder()
            change(model)
            builder.Finish(model.Pack(builder), b"TFL3")
            part = dataclasses.replace(part, content=bytes(builder.Output()), items={**old.items, **items})
        parts.append(part)
    write_bundle(output, parts)
    return output


def swapping(old, new):
    def change(model):
        (code,) = (code for code in model.operatorCodes if code.builtinCode == getattr(schema.BuiltinOperator, old))
        code.builtinCode = getattr(schema.BuiltinOperator, new)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)

    return change


@pytest.mark.parametrize(
    ("fixture", "modalities", "quantization"),
    [("llama-static", ["text"], "none"), ("llama-embedder", ["text"], "int8"), ("gemma4-omni", None, "none")],
)
def test_googles_bundles_are_described_by_their_tensors(fixture, modalities, quantization):
    found = facts(FIXTURES / fixture / "model.litertlm")
    assert found["modalities"] == (modalities or ["text", "image", "audio"])
    assert (found["quantization"], found["gpu_rejected_ops"]) == (quantization, {})
    assert found["memory"]["cache"] == 256 * found["memory"]["cache_per_token"] > 0


def rotary_tables(context, head_size):
    """Cosines and sines in float32, of 64 fine steps and of the coarse ones with 4 to spare."""
    return 2 * 4 * head_size * (64 + context // 64 + 4)


def test_memory_follows_from_the_config(checkpoint, tmp_path):
    memory = facts(converters.convert(checkpoint, tmp_path / "b", quantize="none", context=100))["memory"]
    weights, per_token = 4 * (LINEAR + TABLE), 4 * 2 * LAYERS * KV_WIDTH
    assert min(memory.pop("peak").values()) > memory["total"]
    assert memory == {
        "weights": weights,
        "encoders": 0,
        "on_disk": 4 * TABLE + rotary_tables(100, 16),
        "cache_per_token": per_token,
        "cache": 100 * per_token,
        "total": weights + 100 * per_token,
    }


def test_a_tied_table_counts_once_and_int4_counts_its_scales(tmp_path):
    source = save_llama(tmp_path / "tied", tie_word_embeddings=True)
    memory = facts(converters.convert(source, tmp_path / "b", quantize="int4", calibration=False))["memory"]
    assert memory["weights"] == LINEAR // 2 + 2 * LINEAR // 32 + TABLE + 4 * LLAMA["vocab_size"]
    assert memory["on_disk"] == rotary_tables(512, 16)


def test_embedders_stay_on_disk_and_each_graph_has_its_own_quantisation(tmp_path):
    found = facts(converters.convert(OMNI, tmp_path / "b", quantize="int4", context=256))
    graphs = {section["name"].removesuffix(" graph"): section for section in found["sections"]}
    text = json.loads((OMNI / "config.json").read_text())["text_config"]
    row_bytes = text["hidden_size"] + 12  # with its scale and its zero point
    tables = text["vocab_size"] * row_bytes + graphs[names.PER_LAYER_EMBEDDER]["bytes"]
    looked_up = found["memory"]["on_disk"] - rotary_tables(256, 16) - rotary_tables(256, 32)
    assert 0.8 * tables < looked_up < 1.2 * tables
    assert 0 < found["memory"]["encoders"] < found["memory"]["total"]
    assert [graphs[name]["quantization"] for name in (names.DECODER, names.VISION_ENCODER)] == ["int4", "int8"]


@pytest.mark.parametrize(
    ("save", "modalities"),
    [
        (lambda _: OMNI, ["text", "image", "audio"]),
        (save_gemma3, ["text", "image"]),
        (save_idefics3, ["text", "image"]),
        (save_whisper, ["audio"]),
    ],
    ids=["gemma4", "gemma3", "idefics3", "whisper"],
)
def test_our_graphs_have_no_op_that_a_gpu_rejects(tmp_path, save, modalities):
    found = facts(converters.convert(save(tmp_path / "source"), tmp_path / "b"))
    assert (found["modalities"], found["gpu_rejected_ops"]) == (modalities, {})


def test_a_rejected_op_counts_only_where_it_would_reach_a_gpu(tmp_path):
    def rejected(section, old, **items):
        path = FIXTURES / "gemma4-omni/model.litertlm"
        return facts(edited(path, tmp_path / "b", section, swapping(old, "GATHER_ND"), **items))["gpu_rejected_ops"]

    assert rejected(names.VISION_ENCODER, "RESHAPE") == {names.VISION_ENCODER: ["GATHER_ND"]}
    assert rejected(names.VISION_ENCODER, "RESHAPE", backend_constraint="cpu") == {}
    assert rejected(names.EMBEDDER, "RESHAPE") == {}
    assert rejected(names.VISION_ADAPTER, "FULLY_CONNECTED") == {}
    assert rejected(names.DECODER, "RSQRT") == {}  # only in the fallback of a norm that has its own kernel


def test_the_command_warns_and_loads_no_graph(tmp_path, home):
    static = FIXTURES / "llama-static/model.litertlm"
    output, errors = edge_command("inspect", edited(static, tmp_path / "b", names.DECODER, swapping("COS", "FILL")))
    assert all(text in output for text in ("Modalities", "KV cache for each token", "weights"))
    assert (errors.count("\n"), "FILL" in errors, names.DECODER in errors) == (1, True, True)
    assert edge_command("inspect", static)[1] == ""
    assert not home.exists()


def test_an_op_without_a_code_is_damage(tmp_path):
    path = FIXTURES / "llama-static/model.litertlm"
    with pytest.raises(edge.BundleError, match="damaged"):
        facts(edited(path, tmp_path / "b", names.DECODER, lambda model: model.operatorCodes.pop(0)))
