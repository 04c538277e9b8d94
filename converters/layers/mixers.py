"""The layer for each kind of mixer that has a state of fixed size."""

from collections.abc import Callable, Sequence
from typing import Any

from converters import specs
from converters.graph import Tensor
from converters.layers.gated_delta import gated_delta
from converters.layers.mamba import mamba2
from converters.layers.recurrent import Chunk
from converters.layers.short_conv import short_conv
from converters.quantize import ConstantPool

_Layer = Callable[[ConstantPool, Any, Tensor, Sequence[Tensor], Chunk], tuple[Tensor, Sequence[Tensor]]]

_LAYERS: dict[type[specs.RecurrentMixer], _Layer] = {
    specs.GatedDelta: gated_delta,
    specs.Mamba2: mamba2,
    specs.ShortConv: short_conv,
}


def recurrent_mixer(
    pool: ConstantPool, spec: specs.RecurrentMixer, x: Tensor, states: Sequence[Tensor], chunk: Chunk
) -> tuple[Tensor, Sequence[Tensor]]:
    """Apply the spec's layer to [1, T, D], and return its output and its new states."""
    return _LAYERS[type(spec)](pool, spec, x, states, chunk)
