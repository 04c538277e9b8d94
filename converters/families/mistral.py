"""Mistral and Ministral: Llama with a sliding window, in every layer or in those that `layer_types` names."""

from converters import specs
from converters.families.dense import Dense
from converters.families.module import Module
from converters.families.rotary import read_rotary
from converters.sources.checkpoint import Checkpoint


def read(checkpoint: Checkpoint) -> specs.Model:
    config = checkpoint.config
    config.assume(num_key_value_heads=8, sliding_window=4096, max_position_embeddings=131_072)
    config.expect(attention_bias=False, mlp_bias=False)
    dense = Dense(config, Module(checkpoint, "model"))
    rotary = read_rotary(config, dense.head_size)
    windows = dense.windows(config.optional_size("sliding_window"), slides=[True for _ in dense.layers])
    blocks = []
    for layer, window in zip(dense.layers, windows, strict=True):
        attention = dense.attention(layer, rotary=rotary, window=window)
        blocks.append(dense.block(layer, attention))
    tied = config.get("tie_word_embeddings", bool, False)
    return specs.Model(dense.decoder(blocks, tied))
