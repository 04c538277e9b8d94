"""Phi-3, 3.5, 4 and 4-mini: fused projections, and rotary positions that may cover a part of each head."""

from converters import specs
from converters.families.dense import Dense
from converters.families.module import Module
from converters.families.rotary import read_rotary
from converters.sources.checkpoint import Checkpoint


def read(checkpoint: Checkpoint) -> specs.Model:
    config = checkpoint.config
    config.assume(rms_norm_eps=1e-5, max_position_embeddings=4096, original_max_position_embeddings=4096)
    config.expect(attention_bias=False, mlp_bias=False, lm_head_bias=False, full_attn_mod=1, interpolate_factor=1)
    dense = Dense(config, Module(checkpoint, "model"))
    rotary = read_rotary(config, dense.head_size, partial=True, aliases={"su": "longrope", "yarn": "longrope"})
    window = config.optional_size("sliding_window")

    blocks = []
    for layer in dense.layers:
        gate, up = (layer / "mlp.gate_up_proj").fused_linears([dense.intermediate_size] * 2, dense.width)
        down = (layer / "mlp.down_proj").linear(dense.width, dense.intermediate_size)
        attention = dense.attention(layer, rotary=rotary, window=window)
        blocks.append(dense.block(layer, attention, specs.Mlp(gate, up, down, dense.activation)))
    tied = config.get("tie_word_embeddings", bool, False)
    return specs.Model(dense.decoder(blocks, tied))
