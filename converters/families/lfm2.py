"""LFM2, LFM2.5 and their mixtures of experts, most of whose layers have a short convolution in attention's place."""

from collections.abc import Callable
from dataclasses import replace

from converters import specs
from converters.families.dense import FULL
from converters.families.mixture import Mixture
from converters.families.module import Module
from converters.families.rotary import read_rotary
from converters.sources.checkpoint import Checkpoint
from converters.sources.config import Config

_CONV = "conv"
_MLP_NAMES = ("w1", "w3", "w2")  # the gate, the up and the down
# The released files repeat some settings under other names, and say how the model was trained. transformers reads none.
_REPEATED = ("block_dim", "block_norm_eps", "conv_dim", "conv_dim_out", "num_heads", "theta")
_TRAINING = (
    "block__name_mlp",
    "block_ffn_te_autocast",
    "block_mlp_init_scale",
    "block_out_init_scale",
    "block_sequence_parallel_norm_across_tp",
    "block_use_xavier_init",
    "conv_use_xavier_init",
    "ffn_te_autocast",
    "sequence_parallel_norm_across_tp",
)


def read(checkpoint: Checkpoint) -> specs.Model:
    return specs.Model(read_decoder(checkpoint.config, Module(checkpoint, "model"), is_tied(checkpoint.config)))


def read_decoder(config: Config, model: Module, tied: bool) -> specs.Decoder:
    width = config.size("hidden_size")
    intermediate_size = _intermediate_size(config)
    return _decoder(config, model, tied, lambda _, module: _mlp(module, width, intermediate_size))


def is_tied(config: Config) -> bool:
    return config.get("tie_embedding", bool, config.get("tie_word_embeddings", bool, True))


def read_moe(checkpoint: Checkpoint) -> specs.Model:
    """LFM2-MoE has experts in all but its first layers."""
    config = checkpoint.config
    config.assume(num_experts_per_tok=4)
    width = config.size("hidden_size")
    intermediate_size = config.size("intermediate_size", 7168)
    dense_layers = config.get("num_dense_layers", int, 2)
    mixture = Mixture(config, config.size("num_experts", 32), config.size("moe_intermediate_size", 1792), width, "silu")
    normalizes = config.get("norm_topk_prob", bool, True)
    has_bias = config.get("use_expert_bias", bool, True)
    scale = config.positive("routed_scaling_factor", 1.0)

    def feed_forward(index: int, module: Module) -> specs.FeedForward:
        if index < dense_layers:
            return _mlp(module, width, intermediate_size)
        bias = module.weight(mixture.count, name="expert_bias") if has_bias else None
        router = mixture.router(module / "gate", normalizes=normalizes)
        router = replace(router, scoring="sigmoid", bias=bias, epsilon=1e-6)
        experts = mixture.experts(module / "experts", names=_MLP_NAMES)
        return specs.Experts(router, [replace(expert, down=expert.down.scaled(scale)) for expert in experts])

    return specs.Model(_decoder(config, Module(checkpoint, "model"), is_tied(config), feed_forward))


def _decoder(
    config: Config, model: Module, tied: bool, read_feed_forward: Callable[[int, Module], specs.FeedForward]
) -> specs.Decoder:
    config.assume(rope_theta=1e6)
    config.expect(block_use_swiglu=True, use_pos_enc=True, output_softcap=0)
    config.ignore(*_REPEATED, *_TRAINING)
    width = config.size("hidden_size")
    epsilon = config.positive("norm_eps", 1e-5)

    blocks = []
    for index, kind in enumerate(_layer_types(config)):
        layer = model / "layers" / index
        mixer: specs.Mixer
        if kind == _CONV:
            mixer = _short_conv(config, layer / "conv", width)
        else:
            mixer = _attention(config, layer / "self_attn", width, epsilon)
        mixer_norm = (layer / "operator_norm").rms_norm(width, epsilon)
        mlp_norm = (layer / "ffn_norm").rms_norm(width, epsilon)
        blocks.append(specs.Block(mixer_norm, mixer, mlp_norm, read_feed_forward(index, layer / "feed_forward")))

    table, head = model.tables(config.size("vocab_size"), width, tied)
    norm = (model / "embedding_norm").rms_norm(width, epsilon)
    trained_context = config.size("max_position_embeddings", 128_000)
    return specs.Decoder(specs.Embedding(table), blocks, norm, head, trained_context)


def _layer_types(config: Config) -> list[str]:
    """The first releases list the layers that attend, and later ones give each layer's type."""
    layers = range(config.size("num_hidden_layers"))
    attending = config.get("full_attn_idxs", list, list(layers))
    kinds = config.choices("layer_types", (_CONV, FULL), [FULL if index in attending else _CONV for index in layers])
    if FULL not in kinds:
        key = "layer_types" if "layer_types" in config else "full_attn_idxs"
        raise config.refuse(key, "a bundle needs a layer that attends, whose cache tells the context's length")
    return kinds


def _intermediate_size(config: Config) -> int:
    """As in Llama's first code, the config's size may be that of an MLP with no gate and as many weights."""
    size = config.size("block_ff_dim", config.size("intermediate_size", 12_288))
    config.assume(block_ffn_dim_multiplier=1.0)
    multiple = config.size("block_multiple_of", 256)
    if not config.get("block_auto_adjust_ff_dim", bool, True):
        return size
    size = 2 * size // 3
    if "block_ffn_dim_multiplier" not in config:
        return size
    size = int(config.positive("block_ffn_dim_multiplier") * size)
    return -(-size // multiple) * multiple


def _short_conv(config: Config, conv: Module, width: int) -> specs.ShortConv:
    bias = config.get("conv_bias", bool, False)
    taps = config.size("conv_L_cache", 3)
    if taps < 2:
        raise config.refuse("conv_L_cache", "it should be above 1")
    return specs.ShortConv(
        inputs=((conv / "in_proj").linear(3 * width, width, bias),),
        output=(conv / "out_proj").linear(width, width, bias),
        convolution=(conv / "conv").causal_convolution(width, taps, bias),
    )


def _attention(config: Config, self_attn: Module, width: int, epsilon: float) -> specs.Attention:
    heads = config.size("num_attention_heads")
    kv_heads = config.divisor("num_key_value_heads", heads, 8)
    head_size = config.size("head_dim", width // heads)
    return specs.Attention(
        query=(self_attn / "q_proj").linear(heads * head_size, width),
        key=(self_attn / "k_proj").linear(kv_heads * head_size, width),
        value=(self_attn / "v_proj").linear(kv_heads * head_size, width),
        output=(self_attn / "out_proj").linear(width, heads * head_size),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        scale=head_size**-0.5,
        rotary=read_rotary(config, head_size),
        query_norm=(self_attn / "q_layernorm").rms_norm(head_size, epsilon),
        key_norm=(self_attn / "k_layernorm").rms_norm(head_size, epsilon),
    )


def _mlp(feed_forward: Module, width: int, intermediate_size: int) -> specs.Mlp:
    return feed_forward.gated_mlp(width, intermediate_size, "silu", names=_MLP_NAMES)
