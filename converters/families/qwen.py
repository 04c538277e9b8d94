"""Qwen2 and 2.5, whose queries, keys and values have biases, and Qwen3, whose queries and keys have norms."""

from collections.abc import Callable

from converters import specs
from converters.families.dense import Dense
from converters.families.module import Module
from converters.families.rotary import read_rotary
from converters.sources.checkpoint import Checkpoint

AttentionReader = Callable[[Dense, Module, specs.Rotary, int | None], specs.Attention]


def read_qwen2(checkpoint: Checkpoint) -> specs.Model:
    checkpoint.config.expect(use_mrope=False)

    def attention(dense: Dense, layer: Module, rotary: specs.Rotary, window: int | None) -> specs.Attention:
        return dense.attention(layer, bias=True, rotary=rotary, window=window)

    return specs.Model(_decoder(checkpoint, attention), kind="qwen2p5")


def read_qwen3(checkpoint: Checkpoint) -> specs.Model:
    checkpoint.config.assume(head_dim=128)
    bias = checkpoint.config.get("attention_bias", bool, False)

    def attention(dense: Dense, layer: Module, rotary: specs.Rotary, window: int | None) -> specs.Attention:
        norms = dense.head_norms(layer)
        return dense.attention(layer, bias=bias, output_bias=bias, rotary=rotary, window=window, **norms)

    return specs.Model(_decoder(checkpoint, attention), kind="qwen3")


def _decoder(checkpoint: Checkpoint, read_attention: AttentionReader) -> specs.Decoder:
    """The decoder that both generations share. With `use_sliding_window`, the later layers have a window."""
    config = checkpoint.config
    config.assume(num_key_value_heads=32, sliding_window=4096, max_position_embeddings=32_768)
    dense = Dense(config, Module(checkpoint, "model"))
    rotary = read_rotary(config, dense.head_size)
    first_sliding = config.get("max_window_layers", int, 28)
    window_size = config.optional_size("sliding_window") if config.get("use_sliding_window", bool, False) else None
    windows = dense.windows(window_size, slides=[index >= first_sliding for index in range(len(dense.layers))])
    blocks = []
    for layer, window in zip(dense.layers, windows, strict=True):
        attention = read_attention(dense, layer, rotary, window)
        blocks.append(dense.block(layer, attention))
    tied = config.get("tie_word_embeddings", bool, False)
    return dense.decoder(blocks, tied)
