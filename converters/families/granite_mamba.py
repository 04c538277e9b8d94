"""The Mamba-2 layers of Granite 4.0 H."""

import math

from converters import specs
from converters.families.dense import Dense
from converters.families.module import Module
from converters.sources.config import Config

_MAMBA_SETTINGS = "chunk_size conv_bias d_conv d_head d_state expand n_groups n_heads proj_bias"
_STEP_RANGE = ("time_step_min", "time_step_max")  # some versions of transformers save these, but apply neither
SETTINGS = ("time_step_limit", *_STEP_RANGE, *(f"mamba_{name}" for name in _MAMBA_SETTINGS.split()))

_NO_LIMIT = ([0, math.inf], [0, {"__float__": "Infinity"}])  # as older and newer versions of transformers write it


def read_layer(config: Config, dense: Dense, mamba: Module) -> specs.Mamba2:
    """One layer's `mamba`, whose `in_proj` gives the gate, the convolution's input and the time step."""
    if config.get("time_step_limit", list, _NO_LIMIT[0]) not in _NO_LIMIT:
        raise config.refuse("time_step_limit", "edge-lm supports only time steps without a limit")
    inner_width = config.size("mamba_expand", 2) * dense.width
    heads = config.divisor("mamba_n_heads", inner_width, 128)  # `mamba_d_head` can only repeat what follows from this
    state_size = config.size("mamba_d_state", 256)
    groups = config.divisor("mamba_n_groups", heads, 1)
    channels = inner_width + 2 * groups * state_size
    bias = config.get("mamba_proj_bias", bool, False)
    convolution_bias = config.get("mamba_conv_bias", bool, True)
    return specs.Mamba2(
        inputs=tuple((mamba / "in_proj").fused_linears([inner_width, channels, heads], dense.width, bias)),
        output=(mamba / "out_proj").linear(dense.width, inner_width, bias),
        convolution=(mamba / "conv1d").causal_convolution(channels, dense.taps("mamba_d_conv"), convolution_bias),
        activation=dense.activation,
        step_bias=mamba.weight(heads, name="dt_bias"),
        decay_rate=mamba.decay_rate(heads),
        norm=(mamba / "norm").rms_norm(inner_width, dense.epsilon),
        heads=heads,
        head_size=inner_width // heads,
        state_size=state_size,
        skip=mamba.weight(heads, name="D").reshaped(1, heads, 1, 1),
        groups=groups,
    )
