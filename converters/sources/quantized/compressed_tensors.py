"""compressed-tensors, which llm-compressor writes: integers in words or in bytes, or 8-bit floats.

A module's tensors show which of the config's schemes it has, so the patterns that name the modules are not read.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from converters.sources.config import Config
from converters.sources.quantized import fp8
from converters.sources.quantized.matrix import Matrix, Rows
from converters.sources.quantized.packing import BITS, codes_in_a_word, unpack, words_for
from converters.sources.quantized.parts import Format, Parts
from converters.sources.quantized.tiles import TiledScales
from converters.sources.repository import StoredTensor

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_BYTE_TYPES = ("I8", *fp8.TYPES)


@dataclass(frozen=True)
class _Scheme:
    """How the weights of one of the `config_groups` are quantised. A tile's size is 1 where none is declared."""

    bits: int
    is_float: bool
    is_symmetric: bool
    tile_height: int
    tile_width: int


def read(config: Config) -> Format:
    config.choice("format", [*_FORMATS, "mixed-precision"])
    config.ignore("global_compression_ratio", "ignore", "kv_cache_scheme", "quantization_status")
    if config.get("transform_config", dict, {}):
        raise config.refuse("transform_config", "edge-lm applies no transforms: use the original checkpoint")
    if config.get("sparsity_config", dict, {}).get("format", "dense") != "dense":
        raise config.refuse("sparsity_config", "edge-lm reads no sparse format: use the original checkpoint")
    groups = [config.child("config_groups").child(name) for name in config.get("config_groups", dict)]
    for group in groups:
        group.ignore("targets", "input_activations", "output_activations")
        group.choice("format", [*_FORMATS, "dense"], "dense")
    schemes = [_scheme(group.child("weights")) for group in groups if "weights" in group]
    return Format(_is_codes, functools.partial(_matrix, schemes))


def _scheme(config: Config) -> _Scheme:
    config.ignore("actorder", "observer", "observer_kwargs")
    config.choice("strategy", ["tensor", "channel", "group", "block"], "tensor")
    is_float = config.choice("type", ["int", "float"], "int") == "float"
    bits = config.get("num_bits", int, 8)
    if bits not in BITS or (is_float and bits != 8):
        cure = "use the original checkpoint"
        raise config.refuse("num_bits", f"edge-lm reads only integers of 4 or 8 bits, and floats of 8: {cure}")
    height, width = config.numbers("block_structure", 2, [1, config.get("group_size", int, 1)])
    return _Scheme(bits, is_float, config.get("symmetric", bool, True), int(height), int(width))


def _is_codes(stored: StoredTensor) -> bool:
    return stored.name.endswith(".weight_packed") or (stored.name.endswith(".weight") and stored.dtype in _BYTE_TYPES)


def _matrix(all_schemes: Sequence[_Scheme], parts: Parts) -> Matrix:
    read_codes = _packed_codes if parts.find("weight_packed") else _byte_codes
    shape, codes, schemes = read_codes(parts, all_schemes)
    heights = [scheme.tile_height for scheme in schemes]
    widths = [scheme.tile_width for scheme in schemes]
    tiles = TiledScales.read(parts, "weight_scale", shape, heights, widths)
    bits = max(scheme.bits for scheme in schemes)
    has_zero_points = parts.find("weight_zero_point") or not any(scheme.is_symmetric for scheme in schemes)
    return Matrix(
        shape=shape,
        bits=bits,
        codes=codes,
        scales=tiles.for_each_output(tiles.scales),
        zero_points=_zero_points(parts, tiles, bits) if has_zero_points else None,
        group_size=tiles.width,
        input_groups=parts.input_groups("weight_g_idx", shape[1], tiles.width),
        is_float=schemes[0].is_float,
    )


def _packed_codes(parts: Parts, schemes: Sequence[_Scheme]) -> tuple[tuple[int, int], Rows, list[_Scheme]]:
    """The matrix's shape, its codes, and the schemes that it may have."""
    outputs, inputs = map(int, parts.take("weight_shape", ["I32", "I64"], (2,)).integers())
    words = parts.take("weight_packed", ["I32"], (outputs, None))
    fitting = [each for each in schemes if not each.is_float and words_for(inputs, each.bits) == words.shape[1]]
    if len({scheme.bits for scheme in fitting}) != 1:
        raise parts.refuse(f"it has {words.shape[1]} words for {inputs} weights")

    def codes(start: int, stop: int) -> NDArray[np.int8]:
        return unpack(words.entries(start, stop), fitting[0].bits)[:, :inputs]

    return (outputs, inputs), codes, fitting


def _byte_codes(parts: Parts, schemes: Sequence[_Scheme]) -> tuple[tuple[int, int], Rows, list[_Scheme]]:
    """As `_packed_codes`, where each code has a byte to itself, even if it has 4 bits."""
    stored = parts.take("weight", _BYTE_TYPES, (None, None))
    outputs, inputs = stored.shape
    is_float = stored.dtype in fp8.TYPES
    fitting = [scheme for scheme in schemes if scheme.is_float == is_float]
    if not fitting:
        raise parts.refuse(f"its weight is stored as {stored.dtype}")
    bits = max(scheme.bits for scheme in fitting)

    def integers(start: int, stop: int) -> NDArray[np.int8]:
        codes = stored.entries(start, stop)
        if bits == 4 and (codes.min() < -8 or codes.max() > 7):
            raise parts.refuse("its weight has more than 4 bits")
        return codes

    return (outputs, inputs), fp8.codes_of(stored) if is_float else integers, fitting


def _zero_points(parts: Parts, tiles: TiledScales, bits: int) -> Rows:
    """If they are packed, a word holds those of neighbouring outputs."""
    stored = parts.take("weight_zero_point", ["I32", *_BYTE_TYPES])
    rows, groups = tiles.scales.shape
    if stored.dtype != "I32" and math.prod(stored.shape) == rows * groups:
        return tiles.for_each_output(stored)
    if stored.dtype != "I32" or tiles.height != 1 or stored.shape != (words_for(rows, bits), groups):
        raise parts.refuse(f"its weight_zero_point has the shape {list(stored.shape)}")
    count = codes_in_a_word(bits)

    def zero_points(start: int, stop: int) -> NDArray[np.int8]:
        first = start // count
        codes = unpack(stored.entries(first, words_for(stop, bits)).T, bits)
        return codes.T[start - first * count : stop - first * count]

    return zero_points
