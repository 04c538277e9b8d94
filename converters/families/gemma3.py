"""Gemma 3: norms before and after the attention and the MLP, sliding and full layers, and a SigLIP vision tower."""

import math
from dataclasses import replace

from converters import specs
from converters.families import siglip
from converters.families.dense import FULL, SLIDING, Dense
from converters.families.image_processor import read_resampling
from converters.families.module import Module
from converters.families.rotary import rotary_from
from converters.sources.checkpoint import Checkpoint
from converters.sources.config import Config
from edge.bundle import media


def read_text(checkpoint: Checkpoint) -> specs.Model:
    """The text-only checkpoints, of type `gemma3_text`."""
    tied = checkpoint.config.get("tie_word_embeddings", bool, True)
    return specs.Model(_decoder(checkpoint.config, Module(checkpoint, "model"), tied))


def read(checkpoint: Checkpoint) -> specs.Model:
    """The checkpoints with a vision tower."""
    config = checkpoint.config
    text = checkpoint.config.child("text_config")
    text.ignore("tie_word_embeddings")
    model = Module(checkpoint, "model.language_model")
    decoder = _decoder(text, model, config.get("tie_word_embeddings", bool, True))
    vision = _vision(checkpoint, config.child("vision_config"), text.size("hidden_size"))
    return specs.Model(replace(decoder, bidirectional_images="all"), vision)


def _decoder(config: Config, model: Module, tied: bool) -> specs.Decoder:
    config.assume(vocab_size=262_208, hidden_size=2304, intermediate_size=9216, num_hidden_layers=26, head_dim=256)
    config.assume(num_attention_heads=8, num_key_value_heads=4, hidden_activation="gelu_pytorch_tanh")
    config.assume(max_position_embeddings=131_072, sliding_window=4096)
    config.expect(attn_logit_softcapping=None, use_bidirectional_attention=False)
    dense = Dense(config, replace(model, norm_offset=1.0), "hidden_activation")  # its norms multiply by 1 + weight
    bias = config.get("attention_bias", bool, False)
    scale = config.positive("query_pre_attn_scalar", 256) ** -0.5
    period = config.size("sliding_window_pattern", 6)  # the last layer of each period has full attention
    slides = [(index + 1) % period > 0 for index in range(len(dense.layers))]
    local_rotary, global_rotary = read_rotaries(config, dense.head_size)
    windows = dense.windows(config.optional_size("sliding_window"), slides)

    blocks = []
    for layer, window in zip(dense.layers, windows, strict=True):
        attention = dense.attention(
            layer,
            bias=bias,
            output_bias=bias,
            rotary=local_rotary if window else global_rotary,
            window=window,
            scale=scale,
            **dense.head_norms(layer),
        )
        blocks.append(layer.sandwich_block(attention, dense.mlp(layer), dense.width, dense.epsilon))
    cap = config.positive("final_logit_softcapping") if "final_logit_softcapping" in config else None
    decoder = dense.decoder(blocks, tied, embedding_scale=dense.width**0.5)
    return replace(decoder, logit_cap=cap)


def read_rotaries(config: Config, head_size: int) -> tuple[specs.Rotary, specs.Rotary]:
    """The rotary positions of the sliding layers and of the full ones, from the newer keys or the older."""
    ropes = config.child("rope_parameters")
    full = config.child("rope_scaling") if config.get("rope_scaling", dict, {}) else ropes.child(FULL)
    local_rotary = rotary_from(ropes.child(SLIDING), head_size, config.positive("rope_local_base_freq", 1e4))
    global_theta = ropes.child(FULL).positive("rope_theta", config.positive("rope_theta", 1e6))
    return local_rotary, rotary_from(full, head_size, global_theta)


def _vision(checkpoint: Checkpoint, config: Config, text_width: int) -> specs.GridVision:
    """The SigLIP tower, whose patches are average-pooled to `mm_tokens_per_image` rows and then projected."""
    config.assume(hidden_size=768, num_attention_heads=12, patch_size=16)
    config.ignore("vision_use_head")
    model = Module(checkpoint, "model.vision_tower")
    checkpoint.ignore_weights(f"{model.path}.head.*")  # pools the picture for SigLIP's own training
    processor = checkpoint.processor("image_processor")
    side = config.size("image_size", 224)
    processor.expect(do_pan_and_scan=False, size={"height": side, "width": side})

    rows = checkpoint.config.size("mm_tokens_per_image", 256)
    patches = side // config.size("patch_size")
    pooled_side = math.isqrt(rows)
    if pooled_side**2 != rows or patches % pooled_side:
        raise checkpoint.config.refuse("mm_tokens_per_image", f"{patches} patches a side do not pool to that many")
    start = checkpoint.token("boi_token_index", 255_999)
    token = checkpoint.token("image_token_index", 262_144)
    end = checkpoint.token("eoi_token_index", 256_000)
    markers = media.Markers(start, token, prefix=f"\n\n{start}", suffix=f"{end}\n\n")
    preprocessing = media.Vision(markers, (side, side), read_resampling(processor, "bilinear"))

    projector = Module(checkpoint, "model.multi_modal_projector")
    width = config.size("hidden_size")
    epsilon = config.positive("layer_norm_eps", 1e-6)
    norm = (replace(projector, norm_offset=1.0) / "mm_soft_emb_norm").rms_norm(width, epsilon)
    projection = projector.weight(width, text_width, name="mm_input_projection_weight").transposed(1, 0)
    adapter = specs.Projector(norm, specs.Linear(projection))
    tower = siglip.read_tower(config, model, processor, preprocessing, patches // pooled_side, adapter)
    return replace(tower, averages=True)
