"""FP8: a `weight` of 8-bit floats, with a scale for each block, for each output or for the whole matrix."""

import functools

from converters.sources.config import Config
from converters.sources.quantized.matrix import Matrix, Rows
from converters.sources.quantized.parts import Format, Parts
from converters.sources.quantized.tiles import TiledScales
from converters.sources.repository import StoredTensor

TYPES = ("F8_E4M3", "F8_E5M2")


def read(config: Config) -> Format:
    # These say how activations are rounded, and what the tensors' own types show.
    config.ignore("activation_scale_ub", "activation_scheme", "kv_cache_scheme", "dequantize", "fmt", "scale_fmt")
    config.ignore("ignored_layers", "modules_to_convert", "modules_to_not_convert", "weight_per_tensor")
    height, width = config.numbers("weight_block_size", 2, [128, 128])
    return Format(is_codes, functools.partial(_matrix, int(height), int(width)))


def is_codes(stored: StoredTensor) -> bool:
    return stored.name.endswith(".weight") and stored.dtype in TYPES


def codes_of(stored: StoredTensor) -> Rows:
    return lambda start, stop: stored.finite(stored.values(start, stop))


def _matrix(height: int, width: int, parts: Parts) -> Matrix:
    """Despite its name, `weight_scale_inv` multiplies the codes too."""
    codes = parts.take("weight", TYPES, (None, None))
    outputs, inputs = codes.shape
    name = "weight_scale_inv" if parts.find("weight_scale_inv") else "weight_scale"
    tiles = TiledScales.read(parts, name, (outputs, inputs), [height], [width])
    return Matrix(
        shape=(outputs, inputs),
        bits=8,
        codes=codes_of(codes),
        scales=tiles.for_each_output(tiles.scales),
        zero_points=None,
        group_size=tiles.width,
        is_float=True,
    )
