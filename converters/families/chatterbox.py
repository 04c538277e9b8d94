"""Chatterbox's English model: T3, a Llama that writes speech tokens, and S3Gen, which makes sound of them.

It has no config.json. The sizes come from the weights, and the other settings from the makers' package.
"""

from converters import specs
from converters.families import llama, s3gen
from converters.families.filters import children
from converters.families.module import Module
from converters.sources.checkpoint import VOICE, Checkpoint
from converters.specs.sound import Sound
from converters.weights import Weight
from edge.bundle import media
from edge.bundle.voice import read_voice
from edge.errors import CheckpointError

_HEAD_SIZE = 64
_PERCEIVER_HEADS = 4
_EPSILON = 1e-5
_ENGLISH_TOKENS = 704
_TEXT_START = 255
_TEXT_END = 0
_SAMPLING = {"temperature": 0.8, "min_p": 0.05, "repetition_penalty": 1.2, "max_tokens": 1000}
_ROTARY = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def read(checkpoint: Checkpoint) -> specs.Model:
    if not checkpoint.path(VOICE).exists():
        raise CheckpointError(f"{checkpoint.name} has no {VOICE}, its voice: download it from ResembleAI/chatterbox")
    count = checkpoint.shape("text_emb.weight", 2)[0]
    if count != _ENGLISH_TOKENS:
        raise CheckpointError(f"{checkpoint.name} has {count:,} text tokens: edge-lm supports only the English model")
    speech = _table(checkpoint, "speech_emb")
    synthesis = _synthesis(checkpoint, speech, s3gen.read(checkpoint))
    synthesis_config = synthesis.settings
    backbone = Module(checkpoint, "tfmr")
    _assume_sizes(checkpoint, backbone, speech.shape[1])
    for unused in ("tfmr.embed_tokens.weight", "text_head.weight"):
        checkpoint.ignore_weights(unused)
    _, blocks = llama.read_blocks(checkpoint.config, backbone)
    context = synthesis_config.conditioning_rows + synthesis_config.text_positions + synthesis_config.speech_positions
    decoder = specs.Decoder(
        embedding=specs.Embedding(speech),
        blocks=blocks,
        norm=(backbone / "norm").rms_norm(speech.shape[1], _EPSILON),
        head=Module(checkpoint, "speech_head").weight(*speech.shape),
        trained_context=context,
    )
    return specs.Model(decoder, synthesis=synthesis)


def _table(checkpoint: Checkpoint, module: str, width: int | None = None) -> Weight:
    """An embedding table with as many rows as are stored. It must have `width` columns, if that is given."""
    rows, stored_width = checkpoint.shape(f"{module}.weight", 2)
    return Module(checkpoint, module).weight(rows, width or stored_width)


def _assume_sizes(checkpoint: Checkpoint, backbone: Module, width: int) -> None:
    """Fill the empty config with what a Llama's config.json would say of the backbone."""
    checkpoint.config.assume(
        hidden_size=width,
        intermediate_size=checkpoint.shape("tfmr.layers.0.mlp.up_proj.weight", 2)[0],
        num_hidden_layers=len(children(backbone / "layers")),
        num_attention_heads=max(1, width // _HEAD_SIZE),
        head_dim=_HEAD_SIZE,
        rms_norm_eps=_EPSILON,
        rope_theta=500_000.0,
        rope_scaling=_ROTARY,
    )


def _synthesis(checkpoint: Checkpoint, table: Weight, sound: Sound) -> specs.Synthesis:
    """What T3 reads before it writes speech (the voice, the emotion and the text), together with S3Gen."""
    tokens, width = table.shape
    if tokens < sound.codes + 2:
        raise CheckpointError(f"{checkpoint.name}'s two models differ in their speech tokens: download both again")
    encoder = Module(checkpoint, "cond_enc")
    speaker_width = checkpoint.shape("cond_enc.spkr_enc.weight", 2)[1]
    perceiver = _perceiver(encoder / "perceiver", width)
    text = _table(checkpoint, "text_pos_emb.emb", width)
    speech = _table(checkpoint, "speech_pos_emb.emb", width)
    synthesis_config = media.SynthesisConfig(
        text_start=_TEXT_START,
        text_end=_TEXT_END,
        text_tokens=_ENGLISH_TOKENS,
        text_positions=text.shape[0],
        codes=sound.codes,
        speech_positions=speech.shape[0],
        conditioning_rows=perceiver.queries.shape[1] + 2,
        speaker_width=speaker_width,
        flow_speaker_width=sound.speaker_width,
        mel_bins=sound.mel_bins,
    )
    return specs.Synthesis(
        settings=synthesis_config,
        sampling=_SAMPLING,
        text=_table(checkpoint, "text_emb", width),
        text_positions=text,
        speech_positions=speech,
        speaker=(encoder / "spkr_enc").linear(width, speaker_width, bias=True),
        perceiver=perceiver,
        emotion=(encoder / "emotion_adv_fc").linear(width, 1),
        sound=sound,
        voice=read_voice(checkpoint.path(VOICE), synthesis_config),
    )


def _perceiver(module: Module, width: int) -> specs.Perceiver:
    """The resampler, whose learned queries reduce the voice's speech tokens to a fixed number of rows."""
    count = module.shape(3, "pre_attention_query")[1]
    size = width // _PERCEIVER_HEADS
    parts = ("to_q", "to_k", "to_v", "proj_out")
    query, key, value, output = ((module / "attn" / name).linear(width, width, bias=True) for name in parts)
    return specs.Perceiver(
        queries=module.weight(1, count, width, name="pre_attention_query"),
        norm=(module / "attn.norm").layer_norm(width, _EPSILON),
        attention=specs.Attention(query, key, value, output, _PERCEIVER_HEADS, _PERCEIVER_HEADS, size, size**-0.5),
    )
