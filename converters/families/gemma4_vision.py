"""Gemma 4's vision tower: Gemma's layers over patches, with learned and rotary positions on two axes."""

from converters import specs
from converters.families.image_processor import read_resampling
from converters.families.module import Module
from converters.families.rotary import read_axial_rotary
from converters.sources.config import Config
from converters.weights import Weight
from edge.bundle import media

USUAL_TOKENS = 280
_MOST_TOKENS = 1120  # the largest budget that the model was trained on


def read(config: Config, model: Module, text_width: int) -> specs.PatchVision:
    config.expect(attention_bias=False)
    config.ignore("default_output_length", "global_head_dim", "max_position_embeddings")
    tower = model / "vision_tower"
    width = config.size("hidden_size", 768)
    epsilon = config.positive("rms_norm_eps", 1e-6)
    positions = config.size("position_embedding_size", 10_240)
    preprocessing = _preprocessing(config, model, positions)
    tables = (tower / "patch_embedder").weight(2, positions, width, name="position_embedding_table")
    standardize = None
    if config.get("standardize", bool, False):
        standardize = (tower.weight(width, name="std_bias"), tower.weight(width, name="std_scale"))
    layers = (tower / "encoder.layers" / index for index in range(config.size("num_hidden_layers", 16)))
    return specs.PatchVision(
        settings=preprocessing,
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
    """`weight[index]`, as a weight of its own."""
    return Weight.computed(f"{weight.name}.{index}", weight.shape[1:], lambda: weight.rows(index, index + 1))


def _preprocessing(config: Config, model: Module, positions: int) -> media.Vision:
    """How a picture becomes patches and tokens. `positions` is the length of each axis's position table."""
    checkpoint = model.checkpoint
    size = config.size("patch_size", 16)
    pooling = config.size("pooling_kernel_size", 3)
    processor = checkpoint.processor("image_processor")
    processor.expect(patch_size=size, pooling_kernel_size=pooling, do_normalize=False)
    tokens = processor.size("max_soft_tokens", USUAL_TOKENS)
    token = checkpoint.token("image_token_id", 258_880)
    start = checkpoint.token("boi_token_id", 255_999)
    end = checkpoint.token("eoi_token_id", 258_882)
    if tokens * pooling > positions:
        raise processor.refuse("max_soft_tokens", f"the tower has positions for only {positions} patches in a row")
    most_tokens = max(tokens, min(_MOST_TOKENS, positions // pooling))
    patches = media.Patches(size, pooling, tokens, most_tokens)
    markers = media.Markers(token, token, start, end)
    return media.Vision(markers, None, read_resampling(processor, "bicubic"), None, patches)


def _block(config: Config, layer: Module, width: int, epsilon: float) -> specs.Block:
    heads = config.size("num_attention_heads", 12)
    size = config.size("head_dim", 64)
    kv_heads = config.divisor("num_key_value_heads", heads, 12)
    intermediate_size = config.size("intermediate_size", 3072)
    if size % 4:
        raise config.refuse("head_dim", "positions on two axes need a multiple of 4")
    clipped = config.get("use_clipped_linears", bool, False)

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
        rotary=read_axial_rotary(config, size, usual_theta=100.0),
        query_norm=(layer / "self_attn.q_norm").rms_norm(size, epsilon),
        key_norm=(layer / "self_attn.k_norm").rms_norm(size, epsilon),
        value_norm=specs.Norm(None, epsilon),
    )
    mlp = specs.Mlp(
        gate=linear("mlp.gate_proj", intermediate_size, width),
        up=linear("mlp.up_proj", intermediate_size, width),
        down=linear("mlp.down_proj", width, intermediate_size),
        activation=config.choice("hidden_activation", specs.ACTIVATIONS, "gelu_pytorch_tanh"),
    )
    return layer.sandwich_block(attention, mlp, width, epsilon)
