"""The SigLIP vision tower."""

import math

from converters import specs
from converters.families.image_processor import read_normalisation
from converters.families.module import Module
from converters.sources.config import Config
from edge.bundle import media


def read_tower(
    config: Config, model: Module, processor: Config, preprocessing: media.Vision, merge: int, adapter: specs.Projector
) -> specs.GridVision:
    """Read the tower. Squares of `merge` by `merge` patches become one row, which `adapter` then projects."""
    config.expect(num_channels=3)
    width = config.size("hidden_size", 1152)
    patch_size = config.size("patch_size", 32)
    side = config.size("image_size", 224)
    if side // patch_size % merge:
        raise config.refuse("image_size", f"its patches should merge in squares of {merge}")
    blocks, norm = read_encoder(config, model)
    stem = model / "embeddings.patch_embedding"
    kernel = stem.weight(width, 3, patch_size, patch_size).transposed(0, 2, 3, 1)
    mean, deviation = read_normalisation(processor)
    return specs.GridVision(
        settings=preprocessing,
        side=side,
        mean=mean,
        deviation=deviation,
        patch=specs.Convolution(kernel, stem.weight(width, name="bias"), stride=(patch_size, patch_size)),
        positions=(model / "embeddings.position_embedding").weight((side // patch_size) ** 2, width),
        blocks=blocks,
        norm=norm,
        merge=merge,
        adapter=adapter,
    )


def read_encoder(config: Config, model: Module) -> tuple[list[specs.Block], specs.Norm]:
    """The tower's blocks, and the norm after them."""
    width = config.size("hidden_size", 1152)
    intermediate_size = config.size("intermediate_size", 3072)
    heads = config.divisor("num_attention_heads", width, 16)
    epsilon = config.positive("layer_norm_eps", 1e-6)
    activation = config.choice("hidden_act", specs.ACTIVATIONS, "gelu_pytorch_tanh")

    def block(layer: Module) -> specs.Block:
        return specs.Block(
            attention_norm=(layer / "layer_norm1").layer_norm(width, epsilon),
            mixer=(layer / "self_attn").plain_attention(width, heads),
            mlp_norm=(layer / "layer_norm2").layer_norm(width, epsilon),
            mlp=(layer / "mlp").plain_mlp(width, intermediate_size, activation),
        )

    blocks = [block(model / "encoder.layers" / index) for index in range(config.size("num_hidden_layers", 12))]
    return blocks, (model / "post_layernorm").layer_norm(width, epsilon)


def read_position_table(config: Config, key: str, default: int, embedding: Module) -> specs.PositionTable:
    """A table that is stretched over each view. The setting `key` counts its entries."""
    count = config.size(key, default)
    side = math.isqrt(count)
    if side**2 != count:
        raise config.refuse(key, "it should be a square number")
    return specs.PositionTable(embedding.weight(count, config.size("hidden_size")).transposed(1, 0), side)
