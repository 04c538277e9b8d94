"""Idefics3 and SmolVLM: a SigLIP tower over tiles, and a Llama decoder."""

from converters import specs
from converters.families import llama, siglip
from converters.families.module import Module
from converters.sources.checkpoint import Checkpoint
from converters.sources.config import Config
from edge.bundle import media

_AROUND = "<fake_token_around_image>"
_LONGEST_EDGE = 4096  # the processor's own ceiling


def read(checkpoint: Checkpoint) -> specs.Model:
    config, model = checkpoint.config, Module(checkpoint, "model")
    text, vision = config.child("text_config"), config.child("vision_config")
    text.expect(model_type="llama", qk_layer_norms=False, use_resampler=False)
    text.ignore("neftune_noise_alpha", "perceiver_config", "pixel_shuffle_factor", "tie_word_embeddings")
    vision.ignore("max_image_size", "size", "tie_word_embeddings", "use_base_siglip")
    config.ignore("use_reentrant_checkpointing", "vocab_size")
    decoder = llama.decoder(text, model / "text_model", config.get("tie_word_embeddings", bool, False))

    merge, processor = config.size("scale_factor", 2), checkpoint.processor("image_processor")
    token = checkpoint.token("image_token_id", 128_257)
    markers = media.Markers(token, token, prefix=f"{_AROUND}<global-img>", suffix=_AROUND)
    side = vision.size("image_size", 224)
    settings = media.Vision(markers, (side, side), siglip.resampling(processor, "lanczos"), _tiling(processor, side))
    shape = text.size("hidden_size"), vision.size("hidden_size", 1152) * merge**2
    adapter = specs.Projector(None, (model / "connector.modality_projection.proj").linear(*shape))
    return specs.Model(decoder, siglip.tower(vision, model / "vision_model", processor, settings, merge, adapter))


def _tiling(processor: Config, side: int) -> media.Tiling:
    if processor.child("max_image_size").size("longest_edge", 364) != side:
        raise processor.refuse("max_image_size", f"the vision tower takes {side} pixels")
    edge = min(processor.child("size").size("longest_edge", 4 * 364), _LONGEST_EDGE)
    split = processor.get("do_image_splitting", bool, True)
    return media.Tiling(edge, split, _AROUND + "<row_{row}_col_{column}>", row_suffix="\n", grid_suffix="\n")
