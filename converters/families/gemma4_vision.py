"""Gemma 4's vision tower."""

from converters import specs
from converters.families.module import Module
from converters.families.rotary import frequencies
from converters.families.siglip import resampling
from converters.sources.config import Config
from converters.weights import Weight
from edge.bundle import media

_MOST_TOKENS = 1120  # the largest budget that the model was trained on


def read(config: Config, model: Module, text_width: int) -> specs.PatchVision:
    config.expect(attention_bias=False)
    config.ignore("default_output_length", "global_head_dim", "max_position_embeddings")
    tower, width = model / "vision_tower", config.size("hidden_size", 768)
    epsilon, places = config.positive("rms_norm_eps", 1e-6), config.size("position_embedding_size", 10_240)
    settings = _settings(config, model, places)
    tables = (tower / "patch_embedder").weight(2, places, width, name="position_embedding_table")
    standardize = None
    if config.get("standardize", bool, False):
        standardize = tower.weight(width, name="std_bias"), tower.weight(width, name="std_scale")
    layers = (tower / "encoder.layers" / index for index in range(config.size("num_hidden_layers", 16)))
    return specs.PatchVision(
        settings=settings,
        patch=(tower / "patch_embedder.input_proj").linear(width, 3 * config.size("patch_size", 16) ** 2),
        positions=(_entry(tables, 0), _entry(tables, 1)),
        blocks=[_block(config, layer, width, epsilon) for layer in layers],
        standardize=standardize,
        adapter=specs.Projector(
            specs.Norm(None, epsilon), (model / "embed_vision.embedding_projection").linear(text_width, width)
        ),
        end_token=model.checkpoint.config.get("eoi_token_id", int, 258_882),
    )


def _entry(weight: Weight, index: int) -> Weight:
    return Weight.computed(f"{weight.name}.{index}", weight.shape[1:], lambda: weight.rows(index, index + 1))


def _settings(config: Config, model: Module, places: int) -> media.Vision:
    checkpoint, size, pooling = model.checkpoint, config.size("patch_size", 16), config.size("pooling_kernel_size", 3)
    processor = checkpoint.processor("image_processor")
    processor.expect(patch_size=size, pooling_kernel_size=pooling, do_normalize=False)
    tokens, token = processor.size("max_soft_tokens", 280), checkpoint.token("image_token_id", 258_880)
    start, end = checkpoint.token("boi_token_id", 255_999), checkpoint.token("eoi_token_id", 258_882)
    if tokens * pooling > places:
        raise processor.refuse("max_soft_tokens", f"the tower has positions for only {places} patches in a row")
    patches = media.Patches(size, pooling, tokens, max(tokens, min(_MOST_TOKENS, places // pooling)))
    return media.Vision(media.Markers(token, token, start, end), None, resampling(processor, "bicubic"), None, patches)


def _block(config: Config, layer: Module, width: int, epsilon: float) -> specs.Block:
    heads, size = config.size("num_attention_heads", 12), config.size("head_dim", 64)
    kv_heads, inner = config.divisor("num_key_value_heads", heads, 12), config.size("intermediate_size", 3072)
    if size % 4:
        raise config.refuse("head_dim", "positions on two axes need a multiple of 4")
    rope, clipped = config.child("rope_parameters"), config.get("use_clipped_linears", bool, False)
    rope.choice("rope_type", ["axial", "default"], "axial")  # the released files say "default" for the same thing

    def linear(name: str, outputs: int, inputs: int) -> specs.Linear:
        return (layer / name).wrapped_linear(outputs, inputs, clipped)

    attention = specs.Attention(
        query=linear("self_attn.q_proj", heads * size, width),
        key=linear("self_attn.k_proj", kv_heads * size, width),
        value=linear("self_attn.v_proj", kv_heads * size, width),
        output=linear("self_attn.o_proj", width, heads * size),
        heads=heads,
        kv_heads=kv_heads,
        head_size=size,
        scale=1.0,
        rotary=specs.Rotary(tuple(frequencies(rope.positive("rope_theta", 100.0), size // 2).tolist()), axes=2),
        query_norm=(layer / "self_attn.q_norm").rms_norm(size, epsilon),
        key_norm=(layer / "self_attn.k_norm").rms_norm(size, epsilon),
        value_norm=specs.Norm(None, epsilon),
    )
    mlp = specs.Mlp(
        gate=linear("mlp.gate_proj", inner, width),
        up=linear("mlp.up_proj", inner, width),
        down=linear("mlp.down_proj", width, inner),
        activation=config.choice("hidden_activation", specs.ACTIVATIONS, "gelu_pytorch_tanh"),
    )
    return layer.sandwich_block(attention, mlp, width, epsilon)
