"""Chatterbox's S3Gen: a flow-matching model from speech tokens to a mel spectrogram, and its vocoder."""

import dataclasses

import numpy as np

from converters import specs
from converters.families import hift
from converters.families.filters import causal_filter, children, read_filter, sized_linear
from converters.families.module import Module
from converters.sources.checkpoint import Checkpoint
from converters.specs import sound
from converters.weights import Weight

_EPSILON = 1e-5
_ENCODER_EPSILON = 1e-12
_PERIOD = 10_000.0  # the base of the sinusoids: about their longest wavelength, over two pi
_TIME_SCALE = 1000
_HEAD_SIZE = 64  # in the estimator, whose weights do not tell it
_LOOKAHEAD = 3


def read(checkpoint: Checkpoint) -> sound.Sound:
    for unused in ("tokenizer.*", "speaker_encoder.*", "*.pos_enc.pe", "*.rand_noise", "*.stft_window", "trim_fade"):
        checkpoint.ignore_weights(unused)
    flow = Module(checkpoint, "flow")
    encoder = _encoder(flow)
    bins = encoder.output.weight.shape[0]
    return sound.Sound(encoder, _estimator(flow, bins), hift.read(Module(checkpoint, "mel2wav"), bins))


def _encoder(flow: Module) -> sound.FlowEncoder:
    """The encoder: layers over the tokens, a doubling of their rate, and layers over the frames."""
    codes, width = (flow / "input_embedding").shape(2)
    model = flow / "encoder"
    lookahead = model / "pre_lookahead_layer"

    def stage(entry: Module, layers: Module) -> sound.EncoderStage:
        norm = (entry / "out.1").layer_norm(width, _EPSILON).scaled(width**0.5)
        blocks = [_relative_block(layer, width) for layer in children(layers)]
        return sound.EncoderStage((entry / "out.0").linear(width, width, bias=True), norm, blocks)

    return sound.FlowEncoder(
        embedding=(flow / "input_embedding").weight(codes, width),
        sinusoids=specs.Rotary(tuple(_PERIOD ** (-np.arange(0, width, 2) / width))),
        tokens=stage(model / "embed", model / "encoders"),
        lookahead=(
            read_filter(lookahead / "conv1", width, width, _LOOKAHEAD + 1, (0, _LOOKAHEAD)),
            causal_filter(lookahead / "conv2", width, width, 3),
        ),
        doubling=causal_filter(model / "up_layer.conv", width, width, 5),
        frames=stage(model / "up_embed", model / "up_encoders"),
        norm=(model / "after_norm").layer_norm(width, _EPSILON),
        output=sized_linear(flow / "encoder_proj", width),
    )


def _relative_block(layer: Module, width: int) -> sound.RelativeBlock:
    """A layer with Transformer-XL's relative attention, whose scores have a content term and a distance term."""
    self_attn = layer / "self_attn"
    heads = self_attn.shape(2, "pos_bias_u")[0]
    size = width // heads
    query = (self_attn / "linear_q").linear(width, width, bias=True)
    key = (self_attn / "linear_k").linear(width, width, bias=True)
    value = (self_attn / "linear_v").linear(width, width, bias=True)
    output = (self_attn / "linear_out").linear(width, width, bias=True)
    content = self_attn.weight(heads, size, name="pos_bias_u")
    distance = self_attn.weight(heads, size, name="pos_bias_v")
    bias = query.bias
    assert bias
    # Each term adds a bias to the queries. The content's is folded into the query bias, so the distance's must undo it.
    joined = Weight.computed(bias.name, bias.shape, lambda: bias.read() + content.read().ravel())
    distance_bias = Weight.computed(distance.name, distance.shape, lambda: distance.read() - content.read())
    query = dataclasses.replace(query, bias=joined)
    block = specs.Block(
        (layer / "norm_mha").layer_norm(width, _ENCODER_EPSILON),
        specs.Attention(query, key, value, output, heads, heads, size, size**-0.5),
        (layer / "norm_ff").layer_norm(width, _ENCODER_EPSILON),
        _mlp(layer / "feed_forward.w_1", layer / "feed_forward.w_2", width, "silu"),
    )
    return sound.RelativeBlock(block, (self_attn / "linear_pos").weight(width, width), distance_bias)


def _mlp(first: Module, second: Module, width: int, activation: str) -> specs.Mlp:
    up = sized_linear(first, width)
    return specs.Mlp(None, up, second.linear(width, up.weight.shape[0], bias=True), activation)


def _estimator(flow: Module, bins: int) -> sound.Estimator:
    """The U-Net that predicts the flow's velocity at each step."""
    model = flow / "decoder.estimator"
    inputs = 4 * bins
    width = (model / "final_proj").shape(3)[1]
    speaker_width = (flow / "spk_embed_affine_layer").shape(2)[1]
    time = sized_linear(model / "time_mlp.linear_1", inputs)
    time_width = time.weight.shape[0]

    def normed(layer: Module, inputs: int) -> sound.NormedFilter:
        norm = (layer / "block.2").layer_norm(width, _EPSILON)
        return sound.NormedFilter(causal_filter(layer / "block.0", width, inputs, 3), norm)

    def stage(layer: Module, inputs: int) -> sound.EstimatorStage:
        return sound.EstimatorStage(
            first=normed(layer / "0.block1", inputs),
            time=(layer / "0.mlp.1").linear(width, time_width, bias=True),
            second=normed(layer / "0.block2", width),
            shortcut=causal_filter(layer / "0.res_conv", width, inputs, 1),
            blocks=[_block(block, width) for block in children(layer / 1)],
        )

    return sound.Estimator(
        speaker=(flow / "spk_embed_affine_layer").linear(bins, speaker_width, bias=True),
        frequencies=tuple(_TIME_SCALE * _PERIOD ** -np.linspace(0, 1, inputs // 2)),
        time=specs.Mlp(None, time, (model / "time_mlp.linear_2").linear(time_width, time_width, bias=True), "silu"),
        down=stage(model / "down_blocks.0", inputs),
        after_down=causal_filter(model / "down_blocks.0.2", width, width, 3),
        middle=[stage(layer, width) for layer in children(model / "mid_blocks")],
        up=stage(model / "up_blocks.0", 2 * width),
        after_up=causal_filter(model / "up_blocks.0.2", width, width, 3),
        final=normed(model / "final_block", width),
        output=causal_filter(model / "final_proj", bins, width, 1),
    )


def _block(layer: Module, width: int) -> specs.Block:
    self_attn = layer / "attn1"
    heads = max((self_attn / "to_q").shape(2)[0] // _HEAD_SIZE, 1)
    query, key, value = ((self_attn / f"to_{name}").linear(heads * _HEAD_SIZE, width) for name in "qkv")
    output = (self_attn / "to_out.0").linear(width, heads * _HEAD_SIZE, bias=True)
    return specs.Block(
        (layer / "norm1").layer_norm(width, _EPSILON),
        specs.Attention(query, key, value, output, heads, heads, _HEAD_SIZE, _HEAD_SIZE**-0.5),
        (layer / "norm3").layer_norm(width, _EPSILON),
        _mlp(layer / "ff.net.0.proj", layer / "ff.net.2", width, "gelu"),
    )
