"""The 4-bit types' blocks, and what becomes of them in a graph."""

import gguf
import ml_dtypes
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from converters.graph import DType, Signature, TfliteModel, ops, placeholder
from converters.quantize import on_its_grid
from converters.sources.gguf.header import read_header
from converters.weights import stack
from tests.support.gguf_files import write_gguf

ROWS, INPUTS = 16, 256
each_type = pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "Q4_K"])


def random_blocks(kind):
    """Random levels and sub-scales. The float16 scales have both signs, and some are 0 or subnormal."""
    generator = np.random.default_rng(0)
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = generator.integers(0, 256, (ROWS * INPUTS // block, size), np.uint8)
    count = 1 if kind == "Q4_0" else 2
    scales = generator.uniform(-0.02, 0.02, (len(blocks), count)) / (32 if kind == "Q4_K" else 1)
    scales[:3] = [[0], [-3e-6], [3e-6]]
    blocks[:, : 2 * count] = scales.astype("<f2").view(np.uint8)
    return blocks.reshape(ROWS, -1)


def read_back(tmp_path, kind):
    """The weight, and its values as the gguf package reads them."""
    blocks = random_blocks(kind)
    path = write_gguf(tmp_path / "one.gguf", {"general.architecture": "llama"}, {"matrix": (blocks, kind)})
    (tensor,) = read_header(path).tensors
    return tensor.weight(), gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])


@each_type
def test_a_grid_has_the_values_that_the_gguf_package_reads(tmp_path, kind):
    weight, expected = read_back(tmp_path, kind)
    np.testing.assert_allclose(weight.grid.blocks(3, 9).values(), expected[3:9], atol=1e-7, rtol=0)


def test_a_grid_outlasts_scaling_cutting_and_stacking_and_nothing_else(tmp_path):
    weight, values = read_back(tmp_path, "Q4_1")
    changed = stack("both", [weight.part(4, 10).scaled(0.25), weight])
    expected = np.concatenate([values[4:10] / 4, values])
    np.testing.assert_allclose(changed.grid.blocks(2, 11).values(), expected[2:11], atol=1e-7, rtol=0)
    assert weight.shifted(1).grid is None
    assert weight.with_scaled_rows(lambda: np.ones(ROWS, np.float32)).grid is None
    assert stack("mixed", [weight, weight.shifted(1)]).grid is None


@each_type
def test_xnnpack_computes_with_the_levels_of_the_file(tmp_path, kind):
    """It rounds each scale to bfloat16, and the offsets are in int8. One wrong level would be far outside that."""
    weight, expected = read_back(tmp_path, kind)
    x = placeholder([1, INPUTS, INPUTS], DType.FLOAT32)
    with (tmp_path / "one.tflite").open("wb") as file:
        TfliteModel([Signature("run", {"x": x}, {"y": ops.fully_connected(x, on_its_grid(weight))})]).write(file)
    run = Interpreter(str(tmp_path / "one.tflite")).get_signature_runner("run")
    found = run(x=np.eye(INPUTS, dtype=np.float32)[None])["y"][0].T

    blocks = weight.grid.blocks(0, ROWS)
    steps = np.abs(blocks.scales)
    from_scales = 8 * steps * float(ml_dtypes.finfo(ml_dtypes.bfloat16).eps) * 0.6
    from_offsets = (np.abs(blocks.offsets) + steps).max(axis=1, keepdims=True) / 254
    errors = np.abs(found - expected).reshape(ROWS, -1, 32).max(axis=2)
    assert (errors <= from_scales + from_offsets + 1e-6).all()
    assert np.median((from_scales + from_offsets) / (steps + 1e-9)) < 0.2
