"""LFM2-VL and LFM2.5-VL: a SigLIP2 tower over pictures at their own size or in tiles, and an LFM2 decoder."""

import math
from dataclasses import replace

from converters import specs
from converters.families import lfm2, siglip
from converters.families.image_processor import read_normalisation, read_resampling, require_size
from converters.families.module import Module
from converters.sources.checkpoint import Checkpoint
from converters.sources.config import Config
from edge.bundle import media
from edge.bundle.patching import tile_grids, tile_prefixes, tile_tokens
from edge.errors import CheckpointError

_START = "<|image_start|>"
_END = "<|image_end|>"
_THUMBNAIL = "<|img_thumbnail|>"
_TILE = "<|img_row_{row}_col_{column}|>"
# The released config.json repeats the processor's settings, and keeps some of the makers' own code. transformers reads
# none of them there.
_REPEATED = (
    "do_image_splitting",
    "do_resize",
    "encoder_patch_size",
    "image_token_index",
    "max_image_tokens",
    "max_num_patches",
    "max_pixels_tolerance",
    "max_tiles",
    "min_image_tokens",
    "min_tiles",
    "tile_size",
    "use_image_special_tokens",
    "use_thumbnail",
    "vision_feature_layer",
)


def read(checkpoint: Checkpoint) -> specs.Model:
    config = checkpoint.config
    config.ignore(*_REPEATED)
    model = Module(checkpoint, "model")
    text = config.child("text_config")
    text.expect(model_type="lfm2")
    text.ignore("tie_embedding", "tie_word_embeddings")
    decoder = lfm2.read_decoder(text, model / "language_model", lfm2.is_tied(config))
    return specs.Model(decoder, vision=_tower(config, model, text.size("hidden_size")), kind="gemma4")


def _tower(config: Config, model: Module, text_width: int) -> specs.MergingVision:
    checkpoint = model.checkpoint
    vision = config.child("vision_config")
    vision.expect(model_type="siglip2_vision_model", num_channels=3)
    vision.assume(hidden_size=768, num_attention_heads=12)
    vision.ignore("vision_use_head")  # the head pools a picture for retrieval, and the decoder never sees its result
    tower = model / "vision_tower"
    checkpoint.ignore_weights(f"{tower.path}.head.*")
    width = vision.size("hidden_size")
    patch_size = vision.size("patch_size", 16)
    merge = config.size("downsample_factor", 2)

    processor = checkpoint.processor("image_processor")
    patches = _patches(processor, patch_size, merge)
    token = checkpoint.token("image_token_id", 396)
    markers = media.Markers(token, token, _START, _END)
    marker_ids = _marker_ids(checkpoint, patches)
    mean, deviation = read_normalisation(processor)
    blocks, norm = siglip.read_encoder(vision, tower)
    return specs.MergingVision(
        settings=media.Vision(markers, None, read_resampling(processor, "bilinear"), patches=patches),
        mean=mean,
        deviation=deviation,
        patch=(tower / "embeddings.patch_embedding").linear(width, 3 * patch_size**2, bias=True),
        positions=siglip.read_position_table(vision, "num_patches", 256, tower / "embeddings.position_embedding"),
        blocks=blocks,
        norm=norm,
        adapter=_projector(config, model / "multi_modal_projector", width * merge**2, text_width),
        end_token=marker_ids[_END],
        marker_ids=marker_ids,
    )


def _projector(config: Config, module: Module, width: int, text_width: int) -> specs.Projector:
    hidden_size = config.size("projector_hidden_size", 2560)
    bias = config.get("projector_bias", bool, True)
    has_norm = config.get("projector_use_layernorm", bool, True)
    return specs.Projector(
        norm=(module / "layer_norm").layer_norm(width, 1e-5) if has_norm else None,
        hidden=(module / "linear_1").linear(hidden_size, width, bias),
        activation=config.choice("projector_hidden_act", specs.ACTIVATIONS, "gelu"),
        projection=(module / "linear_2").linear(text_width, hidden_size, bias),
    )


def _patches(processor: Config, size: int, merge: int) -> media.Patches:
    """How the processor resizes and splits a picture."""
    require_size(processor, "encoder_patch_size", size, default=16)
    require_size(processor, "downsample_factor", merge, default=2)
    square = (size * merge) ** 2
    tokens = processor.size("max_image_tokens", 256)
    own_size = media.OwnSize(processor.size("min_image_tokens", 64) * square, tokens * square, least_squares=1)
    patches = media.Patches(size, merge, tokens, tokens, own_size=own_size)
    least_tiles = processor.size("min_tiles", 2)
    most_tiles = processor.size("max_tiles", 10)
    if not processor.get("do_image_splitting", bool, True) or least_tiles == most_tiles == 1:
        return patches
    if not 2 <= least_tiles <= most_tiles:
        raise processor.refuse("min_tiles", "it should be from 2 to max_tiles")
    side = processor.size("tile_size", 512)
    if side % (size * merge):
        raise processor.refuse("tile_size", f"it should be a multiple of {size * merge}")
    has_thumbnail = processor.get("use_thumbnail", bool, True)
    above_pixels = math.floor(own_size.most_pixels * processor.positive("max_pixels_tolerance", 2.0))
    splitting = media.Splitting(
        side, least_tiles, most_tiles, above_pixels, _TILE, _THUMBNAIL if has_thumbnail else None
    )
    patches = replace(patches, splitting=splitting)
    total = max(tokens, most_tiles * tile_tokens(patches) + has_thumbnail * tokens)
    return replace(patches, tokens=total, most_tokens=total)


def _marker_ids(checkpoint: Checkpoint, patches: media.Patches) -> dict[str, int]:
    """The id of each token that can mark a picture or a part of one."""
    settings = Config(checkpoint.json("processor_config.json"), f"{checkpoint.name}/processor_config.json")
    settings.expect(use_image_special_tokens=True)
    spellings = Config(checkpoint.json("tokenizer_config.json"), f"{checkpoint.name}/tokenizer_config.json")
    spellings.expect(image_start_token=_START, image_end_token=_END, image_thumbnail_token=_THUMBNAIL)
    markers = {_START, _END}
    if splitting := patches.splitting:
        markers |= {text for grid in tile_grids(patches, patches.tokens) for text in tile_prefixes(splitting, grid)}
        markers |= {splitting.whole_prefix} if splitting.whole_prefix else set()
    added = {token["content"]: token["id"] for token in checkpoint.json("tokenizer.json").get("added_tokens", ())}
    if missing := sorted(markers - added.keys()):
        cure = "save the model's own tokenizer beside it"
        raise CheckpointError(f"{checkpoint.name}/tokenizer.json lacks {missing[0]}, which marks a picture: {cure}")
    return {marker: added[marker] for marker in markers}
