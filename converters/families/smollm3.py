"""SmolLM3: Llama, with some layers that have no rotary positions."""

from converters import specs
from converters.families.dense import Dense
from converters.families.module import Module
from converters.families.rotary import read_rotary
from converters.sources.checkpoint import Checkpoint


def read(checkpoint: Checkpoint) -> specs.Model:
    config = checkpoint.config
    config.assume(num_key_value_heads=4, rope_theta=2e6, max_position_embeddings=32_768)
    config.ignore("max_window_layers", "sliding_window")
    dense = Dense(config, Module(checkpoint, "model"))
    bias = config.get("attention_bias", bool, False)
    mlp_bias = config.get("mlp_bias", bool, False)
    rotary = read_rotary(config, dense.head_size)
    layer_count = len(dense.layers)
    interval = config.size("no_rope_layer_interval", 4)
    # Despite its name, `no_rope_layers` has a 0 for each layer without rotary positions.
    rotates = config.numbers("no_rope_layers", layer_count, [(index + 1) % interval for index in range(layer_count)])
    window_size = config.optional_size("sliding_window") if config.get("use_sliding_window", bool, False) else None
    windows = dense.windows(window_size, slides=[not uses_rope for uses_rope in rotates])

    blocks = []
    for layer, uses_rope, window in zip(dense.layers, rotates, windows, strict=True):
        layer_rotary = rotary if uses_rope else None
        attention = dense.attention(layer, bias=bias, output_bias=bias, rotary=layer_rotary, window=window)
        blocks.append(dense.block(layer, attention, dense.mlp(layer, mlp_bias)))
    tied = config.get("tie_word_embeddings", bool, True)
    return specs.Model(dense.decoder(blocks, tied))
