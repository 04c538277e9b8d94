"""Granite 3, its mixtures of experts, and Granite 4 without Mamba layers: Llama with four multipliers."""

from collections.abc import Callable
from dataclasses import replace

from converters import specs
from converters.families.dense import Dense
from converters.families.mixture import fused_experts, read_experts, read_router
from converters.families.module import Module
from converters.families.rotary import read_rotary
from converters.sources.checkpoint import Checkpoint
from converters.sources.config import Config

_UNUSED_WITHOUT_MAMBA = "chunk_size conv_bias d_conv d_head d_state expand n_groups n_heads proj_bias"


def read(checkpoint: Checkpoint) -> specs.Model:
    config = checkpoint.config
    dense = Dense(config, Module(checkpoint, "model"))
    bias = config.get("mlp_bias", bool, False)
    rotary = read_rotary(config, dense.head_size)
    return _model(config, dense, rotary, lambda layer: dense.mlp(layer, bias))


def read_moe(checkpoint: Checkpoint, shared_size: int = 0) -> specs.Model:
    config = checkpoint.config
    dense = Dense(config, Module(checkpoint, "model"))
    rotary = read_rotary(config, dense.head_size)
    return _model(config, dense, rotary, lambda layer: _experts(config, dense, layer, shared_size))


def read_moe_shared(checkpoint: Checkpoint) -> specs.Model:
    return read_moe(checkpoint, checkpoint.config.get("shared_intermediate_size", int, 0))


def read_hybrid(checkpoint: Checkpoint) -> specs.Model:
    """Granite 4's `granitemoehybrid`, if every layer is attention and the MLP is only the shared one."""
    config = checkpoint.config
    config.assume(num_local_experts=8)
    config.expect(num_local_experts=0, normalization_function="rmsnorm")
    config.ignore("num_experts_per_tok", "output_router_logits", "router_aux_loss_coef")
    config.ignore("time_step_limit", *(f"mamba_{name}" for name in _UNUSED_WITHOUT_MAMBA.split()))
    dense = Dense(config, Module(checkpoint, "model"))
    intermediate_size = config.size("shared_intermediate_size", 1024)
    config.choices("layer_types", ["attention", "full_attention"], ["mamba" for _ in dense.layers])
    rotary = read_rotary(config, dense.head_size)
    rotates = config.choice("position_embedding_type", ["rope", "nope"], "nope") == "rope"

    def mlp(layer: Module) -> specs.Mlp:
        return _shared_mlp(dense, layer, intermediate_size)

    return _model(config, dense, rotary if rotates else None, mlp)


def _shared_mlp(dense: Dense, layer: Module, size: int) -> specs.Mlp:
    gate, up = (layer / "shared_mlp.input_linear").fused_linears([size] * 2, dense.width)
    down = (layer / "shared_mlp.output_linear").linear(dense.width, size)
    return specs.Mlp(gate, up, down, dense.activation)


def _experts(config: Config, dense: Dense, layer: Module, shared_size: int) -> specs.Experts:
    """A layer's experts, under the names of the released checkpoints or those of transformers' own modules."""
    config.assume(num_experts_per_tok=2)
    count = config.size("num_local_experts", 8)
    size = dense.intermediate_size
    module = layer / "block_sparse_moe"
    if (module / "experts").exists():
        router_module = module / "router"
        experts = read_experts(dense, module / "experts", count, size)
    else:
        router_module = module / "router.layer"
        experts = fused_experts(dense, module, count, size, "input_linear.weight", "output_linear.weight")
    router = read_router(config, router_module, count, dense.width, normalizes=True)
    return specs.Experts(router, experts, _shared_mlp(dense, layer, shared_size) if shared_size else None)


def _model(
    config: Config, dense: Dense, rotary: specs.Rotary | None, read_mlp: Callable[[Module], specs.FeedForward]
) -> specs.Model:
    """Apply the multipliers. Those of the residuals and the logits are folded into weights, and need no ops."""
    config.ignore("init_method")
    bias = config.get("attention_bias", bool, False)
    scale = config.positive("attention_multiplier", 1.0)
    residual_multiplier = config.positive("residual_multiplier", 1.0)

    def block(layer: Module) -> specs.Block:
        attention = dense.attention(layer, bias=bias, output_bias=bias, rotary=rotary, scale=scale)
        mlp = read_mlp(layer)
        attention = replace(attention, output=attention.output.scaled(residual_multiplier))
        mlp = mlp.map_mlps(lambda each: replace(each, down=each.down.scaled(residual_multiplier)))
        return dense.block(layer, attention, mlp)

    tied = config.get("tie_word_embeddings", bool, False)
    blocks = [block(layer) for layer in dense.layers]
    decoder = dense.decoder(blocks, tied, embedding_scale=config.positive("embedding_multiplier", 1.0))
    logit_scale = 1 / config.positive("logits_scaling", 1.0)
    return specs.Model(replace(decoder, norm=decoder.norm.scaled(logit_scale), norm_scale=logit_scale))
