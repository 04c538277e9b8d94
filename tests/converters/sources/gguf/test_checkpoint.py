"""What a GGUF file must be to convert, and how it is found."""

import re
import struct
import sys

import numpy as np
import pytest

import converters
import edge
from converters.sources.opening import open_checkpoint
from converters.sources.precision import Precision
from edge.errors import CheckpointError, UsageError
from tests.support.hub import MODEL, serving

ONES = np.ones(64, np.float32)


@pytest.fixture
def refusal(tmp_path):
    def refusal(source, error=CheckpointError, **options):
        with pytest.raises(error) as caught:
            converters.convert(source, tmp_path / "out.litertlm", **options)
        assert not (tmp_path / "out.litertlm").exists()
        return str(caught.value)

    return refusal


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "rwkv7"}, 'architecture = "rwkv7".*convert the original checkpoint'),
        ({"general.architecture": "clip"}, "is an mmproj file.*the model's own GGUF file"),
        ({"general.type": "adapter"}, "is an adapter"),
        ({"llama.expert_count": 8}, "llama.expert_count = 8"),
        ({"llama.attention.causal": False}, "llama.attention.causal = false"),
        ({"llama.rope.dimension_count": 8}, "llama.rope.dimension_count = 8"),
        ({"llama.rope.scaling.type": "longrope"}, "llama.rope.scaling.type"),
        ({"llama.attention.head_count_kv": [2, 1]}, "one value for all layers"),
        ({"llama.attention.head_count_kv": 3}, "num_key_value_heads = 3"),
        ({"llama.block_count": 2**31}, "llama.block_count"),
        ({"llama.embedding_length": None}, "lacks llama.embedding_length"),
        ({"llama.attention.clamp_kqv": 8.0}, "does not know: llama.attention.clamp_kqv"),
        ({"other.rotated_weights": False}, "does not know: other.rotated_weights"),
        ({"general.sampling.mirostat": 2}, "does not know: general.sampling.mirostat"),
        ({"tokenizer.ggml.pre": "falcon"}, 'pre = "falcon".*convert the original checkpoint'),
        ({"tokenizer.ggml.pre": None}, "lacks tokenizer.ggml.pre"),
        ({"tokenizer.ggml.model": "bert"}, 'model = "bert"'),
        ({"tokenizer.ggml.token_type": [1]}, "a number for each token"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_metadata_that_could_change_the_model_is_refused(save_gguf, refusal, metadata, message):
    assert re.search(message, refusal(save_gguf(metadata=metadata)))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"blk.0.attn_sinks.weight": ONES}, "does not account for: blk.0.attn_sinks.weight"),
        ({"blk.1.attn_q_norm.weight": ONES}, "does not account for: model.layers.1.self_attn.q_norm.weight"),
        ({"blk.1.ffn_up.weight": None}, "lacks the weight model.layers.1.mlp.up_proj.weight"),
        ({"output_norm.weight": ONES * np.nan}, "NaN or infinity"),
        ({"blk.0.attn_output.weight": (np.full((64, 36), 255, np.uint8), "Q4_0")}, "NaN or infinity"),
        ({"blk.0.attn_output.weight": (np.zeros((64, 64), np.int8), "I8")}, "stored as I8"),
    ],
    ids=["unknown", "unread", "missing", "NaN", "NaN scale", "integers"],
)
def test_wrong_tensors_are_refused(save_gguf, refusal, tensors, message):
    assert message in refusal(save_gguf(tensors=tensors))


def test_an_unknown_key_can_be_ignored_and_notes_need_not_be(save_gguf):
    notes = {"general.quantized_by": "someone", "quantize.imatrix.file": "a", "tokenizer.ggml.fim_pre_token_id": 3}
    checkpoint = open_checkpoint(save_gguf(metadata=notes | {"llama.novelty": 1}))
    converters.families.FAMILIES["llama"](checkpoint)
    checkpoint.require_all_read(["llama.novelty"])
    with pytest.raises(CheckpointError, match=r"know: llama\.novelty\. .*--ignore-setting llama\.novelty"):
        checkpoint.require_all_read([])


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ({"temp": 0.6, "top_k": 20}, {"do_sample": True, "temperature": 0.6, "top_k": 20}),
        ({"top_k": 64, "top_p": 0.95}, {"do_sample": True, "top_k": 64, "top_p": 0.95}),
        ({"temp": 0.0, "top_k": 20}, {"do_sample": False, "temperature": 0, "top_k": 20}),
        ({"penalty_repeat": 1.1}, {"do_sample": False, "repetition_penalty": 1.1}),
        ({"penalty_repeat": 1.1, "penalty_last_n": 0, "mirostat": 0, "mirostat_tau": 5.0}, {"do_sample": False}),
    ],
)
def test_sampling_settings_become_the_generation_config(save_gguf, sampling, expected):
    metadata = {f"general.sampling.{key}": value for key, value in sampling.items()}
    checkpoint = open_checkpoint(save_gguf(metadata=metadata | {"tokenizer.ggml.suppress_tokens": [7, 9]}))
    assert checkpoint.json("generation_config.json") == expected | {"suppress_tokens": [7, 9]}
    converters.families.FAMILIES["llama"](checkpoint)
    checkpoint.require_all_read([])


def test_a_file_that_is_cut_anywhere_is_refused(save_gguf, refusal):
    path = save_gguf()
    data = path.read_bytes()
    for length in (0, 3, 6, 20, 100, 5000, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:length])
        assert "download it again" in refusal(path)


@pytest.mark.parametrize(
    ("after", "damage", "message"),
    [
        (b"GGUF", struct.pack(">I", 3), "little-endian"),
        (b"GGUF\3\0\0\0", struct.pack("<Q", 2**60), "where the limit is 4,194,304"),
        (b"tokenizer.ggml.tokens\x09\0\0\0\x08\0\0\0", struct.pack("<Q", 2**21), "damaged"),
        (b"output_norm.weight", struct.pack("<IQ", 1, 128), "damaged"),
        (b"output_norm.weight", struct.pack("<IQI", 1, 64, 999), "unknown type 999"),
    ],
    ids=["version", "tensors", "tokens", "shape", "type"],
)
def test_a_damaged_header_is_refused(save_gguf, refusal, after, damage, message):
    path = save_gguf()
    data = path.read_bytes()
    at = data.index(after) + len(after)
    path.write_bytes(data[:at] + damage + data[at + len(damage) :])
    assert message in refusal(path)


def test_mistaken_sources_get_a_cure(save_gguf, refusal, tmp_path):
    path = save_gguf("folder/model.gguf")
    assert f"such as {path}" in refusal(path.parent)
    assert "does not exist" in refusal(tmp_path / "typo.gguf")
    assert "leave out --revision" in refusal(path, UsageError, revision="main")
    path.write_text("version https://git-lfs.github.com/spec/v1")
    assert "git lfs pull" in refusal(path)


def test_without_the_package_the_error_names_the_extra(save_gguf, refusal, monkeypatch):
    path = save_gguf()
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert "pip install 'edge-lm[gguf]'" in refusal(path)
    with pytest.raises(CheckpointError, match="gguf package"):
        edge.Engine(path)


def test_a_split_model_needs_all_its_parts_under_their_names(save_gguf, refusal, tmp_path):
    save_gguf(tensors_in_a_part=8)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    assert len(open_checkpoint(second).names()) == 21
    second.unlink()
    assert f"lacks its part {second.name}" in refusal(first)
    second.write_bytes(third.read_bytes())
    assert "not part 2 of 3" in refusal(first)
    assert "keep the names" in refusal(first.rename(tmp_path / "model.gguf"))


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q5_0", "Q4_1", "MXFP4"])
def test_the_type_of_most_layers_decides_the_quantisation(save_gguf, kind):
    assert open_checkpoint(save_gguf(kind=kind)).precision == Precision(kind != "F16", 4 if kind == "Q4_1" else None)


def test_a_tag_passes_over_drafters_and_may_stand_inside_a_name(save_gguf, refusal, tmp_path, monkeypatch):
    for name in ("m-Q8_0", "mtp-m-Q8_0", "eagle3-m-F16", "m-Q4_0-imat", "v1/m-Q5_0", "v2/m-Q5_0"):
        save_gguf(f"repository/{name}.gguf")
    with serving(tmp_path / "repository", tmp_path / "hub", monkeypatch):
        assert open_checkpoint(f"{MODEL}:Q8_0").file_name == "m-Q8_0.gguf"
        assert open_checkpoint(f"{MODEL}:q4_0").file_name == "m-Q4_0-imat.gguf"
        assert "has no GGUF file for F16" in refusal(f"{MODEL}:F16")
        assert "one of v1/m-Q5_0.gguf, v2/m-Q5_0.gguf" in refusal(f"{MODEL}:Q5_0")


def test_a_tag_chooses_one_model_on_the_hub_and_only_that_is_downloaded(save_gguf, refusal, tmp_path, monkeypatch):
    for name in ("m-BF16", "m.f16", "mmproj-m-F16", "m-Q4_0", "m-UD-Q4_0", "m-Q5_0", "n-Q5_0"):
        save_gguf(f"repository/{name}.gguf")
    save_gguf("repository/Q8_0/m-Q8_0.gguf", tensors_in_a_part=11)
    with serving(tmp_path / "repository", tmp_path / "hub", monkeypatch) as hub:
        assert open_checkpoint(f"{MODEL}:F16").file_name == "m.f16.gguf"
        assert open_checkpoint(f"{MODEL}:q4_0").file_name == "m-Q4_0.gguf"
        assert open_checkpoint(f"{MODEL}:n-Q5_0.gguf").file_name == "n-Q5_0.gguf"
        assert open_checkpoint(f"{MODEL}:Q8_0").file_name == "Q8_0/m-Q8_0-00001-of-00002.gguf"
        assert "one of m-Q5_0.gguf, n-Q5_0.gguf" in refusal(f"{MODEL}:Q5_0")
        for source in (MODEL, f"{MODEL}:Q2_K"):
            assert f"give {MODEL}:TYPE, where TYPE is one of Q8_0, BF16, Q4_0, Q5_0, UD-Q4_0, F16" in refusal(source)
        assert len(hub.served) == 5
        hub.set_offline()
        assert open_checkpoint(f"{MODEL}:F16").file_name == "m.f16.gguf"
