"""Quantised checkpoints from end to end: against transformers, in LiteRT-LM, with adapters and in `edge check`."""

import re

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

import converters
import edge
from converters.graph import ops
from converters.quantize import int8, on_its_grid
from converters.sources.opening import open_checkpoint
from edge.errors import UsageError
from tests.support.agreement import assert_same_chat
from tests.support.checkpoints import assert_close, distance, random_ids, reference_logits
from tests.support.lora import save_adapter
from tests.support.quantized import DOWN, recorded, save_changed

IDS = random_ids(40)


def logits(path):
    with edge.Engine(path, threads=1) as engine:
        return engine.session().logits(IDS)


def treatments(caplog):
    """The error in percent that the last conversion gave for each thing that it did to the weights."""
    found = re.findall(r"% are ([\w ]+), which adds an error of ([\d.]+)%", caplog.messages[-1])
    return {treatment: float(error) for treatment, error in found}


@pytest.fixture
def in_float(quantized_base, quantized, tmp_path):
    """The same model for transformers. That these are the tool's own weights is tested beside the formats."""

    def in_float(name):
        checkpoint = open_checkpoint(quantized(name))
        names = [f"{module}.weight" for module in recorded(name)[2]]
        weights = {key: torch.tensor(checkpoint.weight(key, *checkpoint.shape(key, 2)).read()) for key in names}
        return save_changed(quantized_base, tmp_path / "float", weights)

    return in_float


@pytest.mark.parametrize("name", ["gptq-sym", "awq", "auto-round-mixed"])
def test_4_bit_groups_are_carried_over_by_default(quantized, in_float, tmp_path, caplog, name):
    """Rounded activations put the logits about 0.04 away, and rounding the weights again would 0.3."""
    path = converters.convert(quantized(name), tmp_path / "model.litertlm")
    assert edge.inspect(path).quantization == "int4"
    assert treatments(caplog)["carried over"] < 0.3
    assert distance(logits(path), reference_logits(in_float(name), IDS)) < 0.1
    assert (b".offsets" in path.read_bytes()) == (name != "gptq-sym")
    if name == "gptq-sym":
        assert_same_chat(path, ["Who is in the café?", "And why?"])


def test_int8_with_a_scale_for_each_output_keeps_its_codes(quantized, tmp_path):
    source = quantized("ct-w8a8")
    tensors = recorded("ct-w8a8")[1]
    codes = tensors[f"{DOWN}.weight"].numpy().clip(-127)
    assert codes.tobytes() in converters.convert(source, tmp_path / "model.litertlm").read_bytes()
    (piece,) = int8(open_checkpoint(source).weight(f"{DOWN}.weight", 64, 128)).source.pieces()
    np.testing.assert_array_equal(piece.scales, tensors[f"{DOWN}.weight_scale"].ravel())


@pytest.mark.parametrize("name", ["fp8-block", "gptq-act-order"])
def test_other_forms_become_int8_and_the_error_is_shown(quantized, in_float, tmp_path, caplog, name):
    path = converters.convert(quantized(name), tmp_path / "model.litertlm")
    assert edge.inspect(path).quantization == "int8"
    assert "carried over" not in treatments(caplog)
    assert 1 / 3 < treatments(caplog)["rounded again to int8"] < 1
    assert distance(logits(path), reference_logits(in_float(name), IDS)) < 0.1


def test_an_adapter_is_merged_into_the_quantised_weights_and_kept_in_int8(quantized, in_float, tmp_path, load):
    adapter = tmp_path / "adapter"
    expected = save_adapter(in_float("awq"), adapter)(torch.tensor([IDS])).logits[0].numpy()
    source = quantized("awq")
    assert_close(load(source, lora=adapter).session().logits(IDS), expected)
    assert edge.inspect(converters.convert(source, tmp_path / "merged.litertlm", lora=adapter)).quantization == "int8"
    with edge.Engine(converters.convert(source, tmp_path / "open.litertlm", lora_rank=4), threads=1) as engine:
        assert distance(engine.session(lora=adapter).logits(IDS), expected) < 0.1


def test_a_folder_runs_by_its_name_and_is_checked_against_its_own_weights(quantized, home):
    source = quantized("ct-w4")
    with edge.Engine(source, threads=1) as engine:
        path = engine.path
    report = edge.check(path, str(source), threads=1)
    assert (report.passed, report.reference) == (True, "float graph")
    with pytest.raises(UsageError, match="no reference for a quantised checkpoint"):
        edge.check(path, str(source), reference="transformers")


def test_a_checkpoint_of_floats_keeps_the_grid_that_it_was_trained_for(quantized_base, tmp_path, load, caplog):
    q4_0 = gguf.GGMLQuantizationType.Q4_0
    weights = safetensors.torch.load_file(quantized_base / "model.safetensors")
    matrices = {key: weight.numpy() for key, weight in weights.items() if key.endswith("_proj.weight")}
    trained = {key: gguf.dequantize(gguf.quantize(matrix, q4_0), q4_0) for key, matrix in matrices.items()}
    stored = {key: torch.tensor(matrix).bfloat16() for key, matrix in trained.items()}
    source = save_changed(quantized_base, tmp_path / "trained", stored)
    expected = reference_logits(source, IDS)
    assert_close(load(source).session().logits(IDS), expected)

    path = converters.convert(source, tmp_path / "model.litertlm")
    assert edge.inspect(path).quantization == "int4"
    assert treatments(caplog)["carried over"] < 0.3
    assert distance(logits(path), expected) < 0.1


def test_no_op_can_leave_out_a_weights_offsets(quantized):
    weight = on_its_grid(open_checkpoint(quantized("awq")).weight(f"{DOWN}.weight", 64, 128))
    with pytest.raises(ValueError, match="would leave out the offsets"):
        ops.transpose(weight, [1, 0])
