"""Qwen3-MoE: Qwen3's attention, with a mixture of experts in the MLP's place."""

from converters import specs
from converters.families.dense import Dense
from converters.families.mixture import Mixture
from converters.families.module import Module
from converters.families.rotary import read_rotary
from converters.sources.checkpoint import Checkpoint


def read(checkpoint: Checkpoint) -> specs.Model:
    config = checkpoint.config
    config.assume(num_key_value_heads=4, sliding_window=4096, max_position_embeddings=32_768, num_experts_per_tok=8)
    config.ignore("max_window_layers")  # unlike in Qwen3, a window holds for every layer
    config.expect(shared_expert_intermediate_size=0, use_qk_norm=True)  # Qwen3-Coder states what holds for them all
    dense = Dense(config, Module(checkpoint, "model"))
    rotary = read_rotary(config, dense.head_size)
    bias = config.get("attention_bias", bool, False)
    window = config.optional_size("sliding_window") if config.get("use_sliding_window", bool, False) else None
    count = config.size("num_local_experts", config.size("num_experts", 128))  # transformers takes either name
    mixture = Mixture(config, count, config.size("moe_intermediate_size", 768), dense.width, dense.activation)
    normalizes = config.get("norm_topk_prob", bool, False)
    sparse_step = config.size("decoder_sparse_step", 1)
    dense_layers = config.get("mlp_only_layers", list, [])

    def feed_forward(index: int, layer: Module) -> specs.FeedForward:
        if index in dense_layers or (index + 1) % sparse_step:
            return dense.mlp(layer)
        router = mixture.router(layer / "mlp.gate", normalizes=normalizes)
        return specs.Experts(router, mixture.experts(layer / "mlp.experts"))

    blocks = []
    for index, layer in enumerate(dense.layers):
        norms = dense.head_norms(layer)
        attention = dense.attention(layer, bias=bias, output_bias=bias, rotary=rotary, window=window, **norms)
        blocks.append(dense.block(layer, attention, feed_forward(index, layer)))
    tied = config.get("tie_word_embeddings", bool, False)
    return specs.Model(dense.decoder(blocks, tied), kind="qwen3")
