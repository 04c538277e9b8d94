"""Granite 3, and the Granite 4 models that have neither experts nor Mamba layers: Llama with four multipliers."""

from collections.abc import Callable
from dataclasses import replace

from converters import specs
from converters.families.dense import Dense
from converters.families.module import Module
from converters.families.rotary import read_rotary
from converters.sources.checkpoint import Checkpoint
from converters.sources.config import Config

_UNUSED_WITHOUT_MAMBA = "chunk_size conv_bias d_conv d_head d_state expand n_groups n_heads proj_bias"


def read(checkpoint: Checkpoint) -> specs.Model:
    config = checkpoint.config
    dense, bias = Dense(config, Module(checkpoint, "model")), config.get("mlp_bias", bool, False)
    return _model(config, dense, read_rotary(config, dense.head_size), lambda layer: dense.mlp(layer, bias))


def read_hybrid(checkpoint: Checkpoint) -> specs.Model:
    config = checkpoint.config
    config.assume(num_local_experts=8)
    config.expect(num_local_experts=0, normalization_function="rmsnorm")
    config.ignore("num_experts_per_tok", "output_router_logits", "router_aux_loss_coef")
    config.ignore("time_step_limit", *(f"mamba_{name}" for name in _UNUSED_WITHOUT_MAMBA.split()))
    dense, inner = Dense(config, Module(checkpoint, "model")), config.size("shared_intermediate_size", 1024)
    config.choices("layer_types", ["attention", "full_attention"], ["mamba" for _ in dense.layers])
    rotary = read_rotary(config, dense.head_size)
    rotates = config.choice("position_embedding_type", ["rope", "nope"], "nope") == "rope"

    def mlp(layer: Module) -> specs.Mlp:
        gate, up = (layer / "shared_mlp.input_linear").fused_linears([inner] * 2, dense.width)
        return specs.Mlp(gate, up, (layer / "shared_mlp.output_linear").linear(dense.width, inner), dense.activation)

    return _model(config, dense, rotary if rotates else None, mlp)


def _model(
    config: Config, dense: Dense, rotary: specs.Rotary | None, read_mlp: Callable[[Module], specs.Mlp]
) -> specs.Model:
    config.ignore("init_method")
    bias, scale = config.get("attention_bias", bool, False), config.positive("attention_multiplier", 1.0)
    residual = config.positive("residual_multiplier", 1.0)

    def block(layer: Module) -> specs.Block:
        attention, mlp = dense.attention(layer, bias, bias, rotary=rotary, scale=scale), read_mlp(layer)
        attention = replace(attention, output=attention.output.scaled(residual))
        return dense.block(layer, attention, replace(mlp, down=mlp.down.scaled(residual)))

    tied = config.get("tie_word_embeddings", bool, False)
    decoder = dense.decoder(list(map(block, dense.layers)), tied, config.positive("embedding_multiplier", 1.0))
    factor = 1 / config.positive("logits_scaling", 1.0)
    return specs.Model(replace(decoder, norm=decoder.norm.scaled(factor), norm_scale=factor))
