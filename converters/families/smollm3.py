"""SmolLM3: Llama, with some layers that have no rotary positions."""

from converters import specs
from converters.families.dense import Dense
from converters.families.module import Module
from converters.families.rotary import read_rotary
from converters.sources.checkpoint import Checkpoint


def read(checkpoint: Checkpoint) -> specs.Model:
    config = checkpoint.config
    config.assume(num_key_value_heads=4, rope_theta=2e6, max_position_embeddings=32_768)
    config.ignore("max_window_layers", "pretraining_tp", "sliding_window")
    dense = Dense(config, Module(checkpoint, "model"))
    bias, mlp_bias = config.get("attention_bias", bool, False), config.get("mlp_bias", bool, False)
    rotary, count = read_rotary(config, dense.head_size), len(dense.layers)
    interval = config.size("no_rope_layer_interval", 4)
    rotates = config.numbers("no_rope_layers", count, [(index + 1) % interval for index in range(count)])  # 0 is none
    size = config.optional_size("sliding_window") if config.get("use_sliding_window", bool, False) else None
    windows = dense.windows(size, [not rotating for rotating in rotates])

    def block(layer: Module, rotating: float, window: int | None) -> specs.Block:
        attention = dense.attention(layer, bias, bias, rotary=rotary if rotating else None, window=window)
        return dense.block(layer, attention, dense.mlp(layer, mlp_bias))

    blocks = list(map(block, dense.layers, rotates, windows))
    return specs.Model(dense.decoder(blocks, config.get("tie_word_embeddings", bool, True)))
