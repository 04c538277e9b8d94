"""Gemma 3: norms on both sides of each part, sliding and full layers, and for pictures a SigLIP tower."""

import math
from dataclasses import replace

from converters import specs
from converters.families import siglip
from converters.families.dense import FULL, SLIDING, Dense
from converters.families.module import Module
from converters.families.rotary import rotary_from
from converters.sources.checkpoint import Checkpoint
from converters.sources.config import Config
from edge.bundle import media


def read_text(checkpoint: Checkpoint) -> specs.Model:
    tied = checkpoint.config.get("tie_word_embeddings", bool, True)
    return specs.Model(_decoder(checkpoint.config, Module(checkpoint, "model"), tied, "lm_head"))


def read(checkpoint: Checkpoint) -> specs.Model:
    config, text = checkpoint.config, checkpoint.config.child("text_config")
    text.ignore("tie_word_embeddings")
    model = Module.first_of(checkpoint, "language_model.model", "model.language_model")
    head = Module.first_of(checkpoint, "language_model.lm_head", "lm_head").path
    decoder = _decoder(text, model, config.get("tie_word_embeddings", bool, True), head)
    vision = _vision(checkpoint, config.child("vision_config"), text.size("hidden_size"))
    return specs.Model(replace(decoder, bidirectional_images="all"), vision)


def _decoder(config: Config, model: Module, tied: bool, head: str) -> specs.Decoder:
    config.assume(vocab_size=262_208, hidden_size=2304, intermediate_size=9216, num_hidden_layers=26, head_dim=256)
    config.assume(num_attention_heads=8, num_key_value_heads=4, hidden_activation="gelu_pytorch_tanh")
    config.assume(max_position_embeddings=131_072, sliding_window=4096)
    config.expect(attn_logit_softcapping=None, use_bidirectional_attention=False)
    config.ignore("cache_implementation")
    dense = Dense(config, replace(model, norm_offset=1.0), "hidden_activation")
    bias, scale = config.get("attention_bias", bool, False), config.positive("query_pre_attn_scalar", 256) ** -0.5
    period = config.size("sliding_window_pattern", 6)
    slides = [(index + 1) % period > 0 for index in range(len(dense.layers))]
    ropes = config.child("rope_parameters")
    full = config.child("rope_scaling") if config.get("rope_scaling", dict, {}) else ropes.child(FULL)
    near = rotary_from(ropes.child(SLIDING), dense.head_size, config.positive("rope_local_base_freq", 1e4))
    far = rotary_from(
        full, dense.head_size, ropes.child(FULL).positive("rope_theta", config.positive("rope_theta", 1e6))
    )

    def block(layer: Module, window: int | None) -> specs.Block:
        changes = {"rotary": near if window else far, "window": window, "scale": scale, **dense.head_norms(layer)}
        attention = dense.attention(layer, bias, bias, **changes)
        return layer.sandwich_block(attention, dense.mlp(layer), dense.width, dense.epsilon)

    blocks = list(map(block, dense.layers, dense.windows(config.optional_size("sliding_window"), slides)))
    cap = config.positive("final_logit_softcapping") if "final_logit_softcapping" in config else None
    return replace(dense.decoder(blocks, tied, dense.width**0.5, head), logit_cap=cap)


def _vision(checkpoint: Checkpoint, config: Config, text_width: int) -> specs.GridVision:
    config.assume(hidden_size=768, num_attention_heads=12, patch_size=16)
    config.ignore("vision_use_head")
    towers = (f"{root}vision_tower{inner}" for root in ("", "model.") for inner in (".vision_model", ""))
    model = Module.first_of(checkpoint, *towers)
    checkpoint.ignore_weights(f"{model.path}.head.*")  # pools the picture for SigLIP's own training
    processor, side = checkpoint.processor("image_processor"), config.size("image_size", 224)
    processor.expect(do_pan_and_scan=False, size={"height": side, "width": side})

    rows, patches = checkpoint.config.size("mm_tokens_per_image", 256), side // config.size("patch_size")
    if math.isqrt(rows) ** 2 != rows or patches % math.isqrt(rows):
        raise checkpoint.config.refuse("mm_tokens_per_image", f"{patches} patches a side do not pool to that many")
    start, token, end = (
        checkpoint.token(f"{name}_token_index", default)
        for name, default in (("boi", 255_999), ("image", 262_144), ("eoi", 256_000))
    )
    markers = media.Markers(start, token, prefix=f"\n\n{start}", suffix=f"{end}\n\n")
    settings = media.Vision(markers, (side, side), siglip.resampling(processor, "bilinear"))

    projector = Module.first_of(checkpoint, "multi_modal_projector", "model.multi_modal_projector")
    width, epsilon = config.size("hidden_size"), config.positive("layer_norm_eps", 1e-6)
    norm = (replace(projector, norm_offset=1.0) / "mm_soft_emb_norm").rms_norm(width, epsilon)
    projection = projector.weight(width, text_width, name="mm_input_projection_weight").transposed(1, 0)
    adapter = specs.Projector(norm, specs.Linear(projection))
    tower = siglip.tower(config, model, processor, settings, patches // math.isqrt(rows), adapter)
    return replace(tower, averages=True)
