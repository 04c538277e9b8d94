"""Granite 3 and 4: Llama with four multipliers. Some have experts, and the H models have Mamba-2 layers."""

from collections.abc import Callable, Collection
from dataclasses import replace

from converters import specs
from converters.families import granite_mamba
from converters.families.dense import LINEAR, Dense
from converters.families.mixture import Mixture
from converters.families.module import Module
from converters.families.rotary import read_rotary
from converters.sources.checkpoint import Checkpoint
from converters.sources.config import Config


def read(checkpoint: Checkpoint) -> specs.Model:
    config = checkpoint.config
    dense = Dense(config, Module(checkpoint, "model"))
    bias = config.get("mlp_bias", bool, False)
    rotary = read_rotary(config, dense.head_size)
    return _model(config, dense, rotary, lambda layer: dense.mlp(layer, bias))


def read_moe(checkpoint: Checkpoint, shared_size: int = 0) -> specs.Model:
    config = checkpoint.config
    config.expect(position_embedding_type="rope")  # older versions of transformers save this
    dense = Dense(config, Module(checkpoint, "model"))
    rotary = read_rotary(config, dense.head_size)
    return _model(config, dense, rotary, lambda layer: _experts(config, dense, layer, shared_size))


def read_moe_shared(checkpoint: Checkpoint) -> specs.Model:
    return read_moe(checkpoint, checkpoint.config.get("shared_intermediate_size", int, 0))


def read_hybrid(checkpoint: Checkpoint) -> specs.Model:
    """Granite 4's `granitemoehybrid`, whose shared MLP stands alone or beside experts."""
    config = checkpoint.config
    has_experts = config.get("num_local_experts", int, 8) != 0
    config.expect(normalization_function="rmsnorm")
    config.ignore("num_experts_per_tok", "output_router_logits", "router_aux_loss_coef")
    config.ignore(*granite_mamba.SETTINGS)  # a model that only attends has them too
    dense = Dense(config, Module(checkpoint, "model"))
    intermediate_size = config.size("shared_intermediate_size", 1024)
    rotary = read_rotary(config, dense.head_size)
    rotates = config.choice("position_embedding_type", ["rope", "nope"], "nope") == "rope"

    def mlp(layer: Module) -> specs.FeedForward:
        if has_experts:
            return _experts(config, dense, layer, intermediate_size)
        return _shared_mlp(dense, layer, intermediate_size)

    attending = dense.attending([LINEAR for _ in dense.layers], older_names=("mamba", "attention"))
    mamba_layers = [layer for layer, attends in zip(dense.layers, attending, strict=True) if not attends]
    return _model(config, dense, rotary if rotates else None, mlp, mamba_layers)


def _shared_mlp(dense: Dense, layer: Module, size: int) -> specs.Mlp:
    gate, up = (layer / "shared_mlp.input_linear").fused_linears([size] * 2, dense.width)
    down = (layer / "shared_mlp.output_linear").linear(dense.width, size)
    return specs.Mlp(gate, up, down, dense.activation)


def _experts(config: Config, dense: Dense, layer: Module, shared_size: int) -> specs.Experts:
    """A layer's experts, under the names of the released checkpoints or those of transformers' own modules."""
    config.assume(num_experts_per_tok=2)
    count = config.size("num_local_experts", 8)
    mixture = Mixture(config, count, dense.intermediate_size, dense.width, dense.activation)
    module = layer / "block_sparse_moe"
    if (module / "experts").exists():
        router_module = module / "router"
        experts = mixture.experts(module / "experts")
    else:
        router_module = module / "router.layer"
        experts = mixture.fused_experts(module, "input_linear.weight", "output_linear.weight")
    router = mixture.router(router_module, normalizes=True)
    return specs.Experts(router, experts, _shared_mlp(dense, layer, shared_size) if shared_size else None)


def _model(
    config: Config,
    dense: Dense,
    rotary: specs.Rotary | None,
    read_mlp: Callable[[Module], specs.FeedForward],
    mamba_layers: Collection[Module] = (),
) -> specs.Model:
    """Apply the multipliers. Those of the residuals and the logits are folded into weights, and need no ops."""
    config.ignore("init_method")
    bias = config.get("attention_bias", bool, False)
    scale = config.positive("attention_multiplier", 1.0)
    residual_multiplier = config.positive("residual_multiplier", 1.0)

    def block(layer: Module) -> specs.Block:
        mixer: specs.Mixer
        if layer in mamba_layers:
            mixer = granite_mamba.read_layer(config, dense, layer / "mamba")
        else:
            mixer = dense.attention(layer, bias=bias, output_bias=bias, rotary=rotary, scale=scale)
        mlp = read_mlp(layer)
        mixer = replace(mixer, output=mixer.output.scaled(residual_multiplier))
        mlp = mlp.map_mlps(lambda each: replace(each, down=each.down.scaled(residual_multiplier)))
        return dense.block(layer, mixer, mlp)

    tied = config.get("tie_word_embeddings", bool, False)
    blocks = [block(layer) for layer in dense.layers]
    decoder = dense.decoder(blocks, tied, embedding_scale=config.positive("embedding_multiplier", 1.0))
    logit_scale = 1 / config.positive("logits_scaling", 1.0)
    return specs.Model(replace(decoder, norm=decoder.norm.scaled(logit_scale), norm_scale=logit_scale))
