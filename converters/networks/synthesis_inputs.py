"""The rows that a decoder of speech tokens is given: a voice's conditioning, text and speech."""

from converters import specs
from converters.graph import DType, Signature, Tensor, ops, placeholder
from converters.layers.attention import attend, project_memory, project_queries
from converters.layers.linear import linear
from converters.layers.norm import normalize
from converters.networks.embedder import embed
from converters.quantize import ConstantPool
from edge.bundle import names

_TOKENS = 2  # any length will do, as the runtime resizes these


def synthesis_signatures(pool: ConstantPool, spec: specs.Synthesis, speech: specs.Embedding) -> list[Signature]:
    """Build the signatures that make those rows. They join the embedder's file, whose table they share."""
    tokens = placeholder([1, _TOKENS], DType.INT32)
    positions = placeholder([1, _TOKENS], DType.INT32)
    gain = placeholder([1])
    speaker = placeholder([1, 1, spec.settings.speaker_width])
    emotion = placeholder([1, 1, 1])

    speech_rows = embed(pool, speech, tokens)
    speech_rows = ops.add(speech_rows, embed(pool, specs.Embedding(spec.speech_positions), positions))
    text_rows = ops.mul(embed(pool, specs.Embedding(spec.text), tokens), gain)
    text_rows = ops.add(text_rows, embed(pool, specs.Embedding(spec.text_positions), positions))
    conditioning = _conditioning(spec, speaker, speech_rows, emotion)

    inputs = {names.TOKENS: tokens, names.POSITIONS: positions}
    voice_inputs = {**inputs, names.SPEAKER: speaker, names.EMOTION: emotion}
    return [
        Signature(names.SPEECH_ROWS, inputs, {names.EMBEDDINGS: speech_rows}),
        Signature(names.TEXT_ROWS, {**inputs, names.GAIN: gain}, {names.EMBEDDINGS: text_rows}),
        Signature(names.CONDITIONING, voice_inputs, {names.EMBEDDINGS: conditioning}),
    ]


def _conditioning(spec: specs.Synthesis, speaker: Tensor, prompt: Tensor, emotion: Tensor) -> Tensor:
    """Make a voice's rows. This stays in float: it runs once for a voice, and every token attends to it."""
    pool = ConstantPool.in_float()
    perceiver = spec.perceiver
    if spec.basis:
        prompt = ops.fully_connected(prompt, pool.exact(spec.basis.transposed(1, 0)))
    summary = _perceive(pool, perceiver, pool.exact(perceiver.queries), prompt)
    speaker_row = linear(pool, spec.speaker, speaker)
    emotion_row = linear(pool, spec.emotion, emotion)
    summary = _perceive(pool, perceiver, summary, summary)
    rows = ops.concat([speaker_row, summary, emotion_row], 1)
    return ops.fully_connected(rows, pool.exact(spec.basis)) if spec.basis else rows


def _perceive(pool: ConstantPool, spec: specs.Perceiver, x: Tensor, memory: Tensor) -> Tensor:
    """Add to `x` its attention to `memory`."""
    queries = project_queries(pool, spec.attention, normalize(pool, spec.norm, x), None)
    kv = project_memory(pool, spec.attention, normalize(pool, spec.norm, memory))
    return ops.add(x, attend(pool, spec.attention, queries, kv, None))
