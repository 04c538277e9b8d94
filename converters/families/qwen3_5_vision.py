"""Qwen3.5's vision tower: a transformer over a picture at its own size, with learned and rotary positions."""

from dataclasses import replace

from converters import specs
from converters.families import siglip
from converters.families.image_processor import read_normalisation, read_resampling, require_size
from converters.families.module import Module
from converters.families.rotary import read_axial_rotary
from converters.sources.checkpoint import Checkpoint
from converters.sources.config import Config
from converters.weights import Weight, stack
from edge.bundle import media

# A picture's budget, unless the processor's is lower. The released one allows 16,384 tokens, so a phone's photo would
# fill any context, and LiteRT-LM computes the whole budget for every picture.
_USUAL_TOKENS = 1024
_EPSILON = 1e-6
_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_DEVIATION = (0.26862954, 0.26130258, 0.27577711)


def read(config: Config, visual: Module, text_width: int) -> specs.MergingVision:
    checkpoint = visual.checkpoint
    config.assume(hidden_size=1152)
    config.expect(in_channels=3, out_hidden_size=text_width)
    width = config.size("hidden_size")
    size = config.size("patch_size", 16)
    frames = config.size("temporal_patch_size", 2)
    merge = config.size("spatial_merge_size", 2)
    processor = checkpoint.processor("image_processor")
    require_size(processor, "patch_size", size, default=14)
    require_size(processor, "temporal_patch_size", frames, default=2)
    require_size(processor, "merge_size", merge, default=2)
    mean, deviation = read_normalisation(processor, _CLIP_MEAN, _CLIP_DEVIATION)
    table = siglip.read_position_table(config, "num_position_embeddings", 2304, visual / "pos_embed")
    merger = visual / "merger"
    merged_width = width * merge**2
    return specs.MergingVision(
        settings=_preprocessing(checkpoint, processor, size, merge),
        mean=mean,
        deviation=deviation,
        patch=_patch_embedding(visual / "patch_embed.proj", width, frames, size),
        positions=replace(table, aligns_corners=True),
        blocks=[_block(config, visual / "blocks" / index, width) for index in range(config.size("depth", 27))],
        norm=(merger / "norm").layer_norm(width, _EPSILON),
        adapter=specs.Projector(
            norm=None,
            hidden=(merger / "linear_fc1").linear(merged_width, merged_width, bias=True),
            projection=(merger / "linear_fc2").linear(text_width, merged_width, bias=True),
        ),
        end_token=checkpoint.config.get("vision_end_token_id", int, 248_054),
        has_places=True,
    )


def _preprocessing(checkpoint: Checkpoint, processor: Config, size: int, merge: int) -> media.Vision:
    areas = processor.child("size")  # despite their names, its two entries count pixels
    least = processor.size("min_pixels", areas.size("shortest_edge", 56 * 56))
    most = processor.size("max_pixels", areas.size("longest_edge", 28 * 28 * 1280))
    most_tokens = min(most // (size * merge) ** 2, media.MOST_TOKENS)
    if not most_tokens:
        raise processor.refuse("max_pixels" if "max_pixels" in processor else "size", "no token has so few pixels")
    tokens = min(most_tokens, _USUAL_TOKENS)
    patches = media.Patches(size, merge, tokens, most_tokens, own_size=media.OwnSize(least, most))
    token = checkpoint.token("image_token_id", 248_056)
    start = checkpoint.token("vision_start_token_id", 248_053)
    end = checkpoint.token("vision_end_token_id", 248_054)
    markers = media.Markers(start + token + end, token, start, end)
    return media.Vision(markers, None, read_resampling(processor, "bicubic"), patches=patches)


def _patch_embedding(proj: Module, width: int, frames: int, size: int) -> specs.Linear:
    """The layer reads several frames of a video. A picture is each of them, so their weights add up."""
    stored = proj.weight(width, 3, frames, size, size)
    shape = (width, 3 * size**2)
    weight = Weight.computed(stored.name, shape, lambda: stored.read().sum(2).transpose(0, 2, 3, 1).reshape(shape))
    return specs.Linear(weight, proj.weight(width, name="bias"))


def _block(config: Config, layer: Module, width: int) -> specs.Block:
    intermediate_size = config.size("intermediate_size", 4304)
    mlp = specs.Mlp(
        gate=None,
        up=(layer / "mlp.linear_fc1").linear(intermediate_size, width, bias=True),
        down=(layer / "mlp.linear_fc2").linear(width, intermediate_size, bias=True),
        activation=config.choice("hidden_act", specs.ACTIVATIONS, "gelu_pytorch_tanh"),
    )
    attention = _attention(config, layer / "attn", width)
    attention_norm, mlp_norm = ((layer / name).layer_norm(width, _EPSILON) for name in ("norm1", "norm2"))
    return specs.Block(attention_norm, attention, mlp_norm, mlp)


def _attention(config: Config, attn: Module, width: int) -> specs.Attention:
    heads = config.divisor("num_heads", width, 16)
    size = width // heads
    if size % 4:
        raise config.refuse("num_heads", "positions on two axes need heads whose size is a multiple of 4")
    quarter = size // 4

    def by_axis(weight: Weight) -> Weight:
        """A head's quarters turn with the row, the column, the row and the column. Put the column's two first."""
        starts = [head + index * quarter for head in range(0, width, size) for index in (1, 3, 0, 2)]
        return stack(weight.name, [weight.part(start, start + quarter) for start in starts])

    query, key, value = (attn / "qkv").fused_linears([width] * 3, width, bias=True)
    query, key = (specs.Linear(by_axis(each.weight), each.bias and by_axis(each.bias)) for each in (query, key))
    return specs.Attention(
        query=query,
        key=key,
        value=value,
        output=(attn / "proj").linear(width, width, bias=True),
        heads=heads,
        kv_heads=heads,
        head_size=size,
        scale=size**-0.5,
        rotary=read_axial_rotary(config, size, usual_theta=10_000.0),
    )
