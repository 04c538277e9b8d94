"""A speech encoder, from a spectrogram to the keys and values that its decoder attends to."""

from converters import layers, specs
from converters.graph import Signature, Tensor, TfliteModel, ops, placeholder
from converters.quantize import ConstantPool
from edge.bundle import names


def speech_graphs(store: ConstantPool, spec: specs.SpeechEncoder, decoder: specs.Decoder) -> dict[str, TfliteModel]:
    mel = placeholder([1, spec.frames, spec.settings.mel.bins])
    x = ops.reshape(mel, [1, spec.frames, 1, -1])
    for convolution in spec.stem:
        x = ops.gelu(layers.convolution(store, convolution, x))
    x = ops.add(ops.reshape(x, [1, *spec.positions.shape]), store.exact(spec.positions))
    x = layers.norm(store, spec.norm, layers.encoder(store, spec.blocks, x))
    outputs: dict[str, Tensor] = {}
    for index, block in enumerate(decoder.blocks):
        if block.cross:
            outputs.update(zip(names.cross_pair(index), layers.project_memory(store, block.cross[1], x), strict=True))
    return {names.AUDIO_ENCODER: TfliteModel([Signature("encode", {names.MEL: mel}, outputs)])}
