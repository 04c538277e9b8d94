"""Idefics3 and SmolVLM: a SigLIP tower over tiles, and a Llama decoder."""

from converters import specs
from converters.families import llama, siglip
from converters.families.image_processor import read_resampling
from converters.families.module import Module
from converters.sources.checkpoint import Checkpoint
from converters.sources.config import Config
from edge.bundle import media

_IMAGE_BOUNDARY = "<fake_token_around_image>"
_LONGEST_EDGE = 4096  # the processor's own ceiling


def read(checkpoint: Checkpoint) -> specs.Model:
    config = checkpoint.config
    model = Module(checkpoint, "model")
    text = config.child("text_config")
    vision = config.child("vision_config")
    text.expect(model_type="llama", qk_layer_norms=False, use_resampler=False)
    text.ignore("perceiver_config", "pixel_shuffle_factor", "tie_word_embeddings")
    vision.ignore("max_image_size", "size", "tie_word_embeddings", "use_base_siglip")
    decoder = llama.read_decoder(text, model / "text_model", config.get("tie_word_embeddings", bool, False))

    merge = config.size("scale_factor", 2)
    processor = checkpoint.processor("image_processor")
    token = checkpoint.token("image_token_id", 128_257)
    markers = media.Markers(token, token, prefix=f"{_IMAGE_BOUNDARY}<global-img>", suffix=_IMAGE_BOUNDARY)
    side = vision.size("image_size", 224)
    preprocessing = media.Vision(markers, (side, side), read_resampling(processor, "lanczos"), _tiling(processor, side))
    text_width = text.size("hidden_size")
    merged_width = vision.size("hidden_size", 1152) * merge**2  # pixel shuffle puts a square of patches in one row
    adapter = specs.Projector(None, (model / "connector.modality_projection.proj").linear(text_width, merged_width))
    tower = siglip.read_tower(vision, model / "vision_model", processor, preprocessing, merge, adapter)
    return specs.Model(decoder, vision=tower)


def _tiling(processor: Config, side: int) -> media.Tiling:
    """How the processor cuts a picture into tiles, and the text that it puts around them."""
    if processor.child("max_image_size").size("longest_edge", 364) != side:
        raise processor.refuse("max_image_size", f"the vision tower takes {side} pixels")
    longest_edge = min(processor.child("size").size("longest_edge", 4 * 364), _LONGEST_EDGE)
    split = processor.get("do_image_splitting", bool, True)
    return media.Tiling(
        longest_edge, split, _IMAGE_BOUNDARY + "<row_{row}_col_{column}>", row_suffix="\n", grid_suffix="\n"
    )
