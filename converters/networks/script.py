"""The rows that a decoder of speech tokens is given: a voice's conditioning, text and speech."""

from converters import layers, specs
from converters.graph import DType, Signature, Tensor, ops, placeholder
from converters.networks.embedder import embed
from converters.quantize import ConstantPool
from converters.weights import Weight
from edge.bundle import names

_TOKENS = 2  # any length will do, as the runtime resizes these


def script_signatures(store: ConstantPool, spec: specs.Synthesis, speech: specs.Embedding) -> list[Signature]:
    """They join the embedder, whose table they share."""
    tokens, positions = placeholder([1, _TOKENS], DType.INT32), placeholder([1, _TOKENS], DType.INT32)
    placed, gain = {names.TOKENS: tokens, names.POSITIONS: positions}, placeholder([1])

    def at(table: Weight) -> Tensor:
        return embed(store, specs.Embedding(table), positions)

    spoken = ops.add(embed(store, speech, tokens), at(spec.speech_positions))
    text = ops.add(ops.mul(embed(store, specs.Embedding(spec.text), tokens), gain), at(spec.text_positions))
    speaker, emotion = placeholder([1, 1, spec.settings.speaker_width]), placeholder([1, 1, 1])
    return [
        Signature(names.SPEECH_ROWS, placed, {names.EMBEDDINGS: spoken}),
        Signature(names.TEXT_ROWS, {**placed, names.GAIN: gain}, {names.EMBEDDINGS: text}),
        Signature(
            names.CONDITIONING,
            {**placed, names.SPEAKER: speaker, names.EMOTION: emotion},
            {names.EMBEDDINGS: _conditioning(spec, speaker, spoken, emotion)},
        ),
    ]


def _conditioning(spec: specs.Synthesis, speaker: Tensor, prompt: Tensor, emotion: Tensor) -> Tensor:
    """In float: it runs once for a voice, and every token attends to it."""
    store, perceiver = ConstantPool.in_float(), spec.perceiver
    if spec.basis:
        prompt = ops.fully_connected(prompt, store.exact(spec.basis.transposed(1, 0)))
    gathered = _attend(store, perceiver, store.exact(perceiver.queries), prompt)
    ends = layers.linear(store, spec.speaker, speaker), layers.linear(store, spec.emotion, emotion)
    rows = ops.concat([ends[0], _attend(store, perceiver, gathered, gathered), ends[1]], 1)
    return ops.fully_connected(rows, store.exact(spec.basis)) if spec.basis else rows


def _attend(store: ConstantPool, spec: specs.Perceiver, x: Tensor, seen: Tensor) -> Tensor:
    queries = layers.project_queries(store, spec.attention, layers.norm(store, spec.norm, x), None)
    memory = layers.project_memory(store, spec.attention, layers.norm(store, spec.norm, seen))
    return ops.add(x, layers.attend(store, spec.attention, queries, memory, None))
