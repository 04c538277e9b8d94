"""A speech encoder, from a spectrogram to the keys and values that its decoder attends to."""

from converters import specs
from converters.graph import Signature, Tensor, TfliteModel, ops, placeholder
from converters.layers.attention import project_memory
from converters.layers.block import encoder_blocks
from converters.layers.convolution import conv2d
from converters.layers.norm import normalize
from converters.quantize import ConstantPool
from edge.bundle import names


def speech_encoder_graphs(
    pool: ConstantPool, spec: specs.SpeechEncoder, decoder: specs.Decoder
) -> dict[str, TfliteModel]:
    mel = placeholder([1, spec.frames, spec.settings.mel.bins])
    x = ops.reshape(mel, [1, spec.frames, 1, -1])
    for convolution in spec.stem:
        x = ops.gelu(conv2d(pool, convolution, x))
    x = ops.add(ops.reshape(x, [1, *spec.positions.shape]), pool.exact(spec.positions))
    x = normalize(pool, spec.norm, encoder_blocks(pool, spec.blocks, x))
    outputs: dict[str, Tensor] = {}
    for index, block in enumerate(decoder.blocks):
        if block.cross:
            _, cross_attention = block.cross
            kv = project_memory(pool, cross_attention, x)
            outputs.update(zip(names.cross_pair(index), kv, strict=True))
    return {names.AUDIO_ENCODER: TfliteModel([Signature("encode", {names.MEL: mel}, outputs)])}
