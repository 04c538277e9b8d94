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

_HEAD_SIZE, _PERCEIVER_HEADS, _EPSILON = 64, 4, 1e-5
_ENGLISH_TOKENS, _TEXT_START, _TEXT_END = 704, 255, 0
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
    if (count := checkpoint.shape("text_emb.weight", 2)[0]) != _ENGLISH_TOKENS:
        raise CheckpointError(f"{checkpoint.name} has {count:,} text tokens: edge-lm supports only the English model")
    speech = _table(checkpoint, "speech_emb")
    synthesis = _synthesis(checkpoint, speech, s3gen.read(checkpoint))
    settings, backbone = synthesis.settings, Module(checkpoint, "tfmr")
    _assume_sizes(checkpoint, backbone, speech.shape[1])
    for unused in ("tfmr.embed_tokens.weight", "text_head.weight", "*rotary_emb.inv_freq"):
        checkpoint.ignore_weights(unused)
    decoder = specs.Decoder(
        embedding=specs.Embedding(speech),
        blocks=llama.blocks(checkpoint.config, backbone)[1],
        norm=(backbone / "norm").rms_norm(speech.shape[1], _EPSILON),
        head=Module(checkpoint, "speech_head").weight(*speech.shape),
        trained_context=settings.conditioning_rows + settings.text_positions + settings.speech_positions,
    )
    return specs.Model(decoder, synthesis=synthesis)


def _table(checkpoint: Checkpoint, module: str, width: int | None = None) -> Weight:
    rows, own = checkpoint.shape(f"{module}.weight", 2)
    return Module(checkpoint, module).weight(rows, width or own)


def _assume_sizes(checkpoint: Checkpoint, backbone: Module, width: int) -> None:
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
    tokens, width = table.shape
    if tokens < sound.codes + 2:
        raise CheckpointError(f"{checkpoint.name}'s two models differ in their speech tokens: download both again")
    encoder, speaker_width = Module(checkpoint, "cond_enc"), checkpoint.shape("cond_enc.spkr_enc.weight", 2)[1]
    perceiver = _perceiver(encoder / "perceiver", width)
    text, speech = (_table(checkpoint, f"{kind}_pos_emb.emb", width) for kind in ("text", "speech"))
    settings = media.SynthesisConfig(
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
        settings=settings,
        sampling=_SAMPLING,
        text=_table(checkpoint, "text_emb", width),
        text_positions=text,
        speech_positions=speech,
        speaker=(encoder / "spkr_enc").linear(width, speaker_width, bias=True),
        perceiver=perceiver,
        emotion=(encoder / "emotion_adv_fc").linear(width, 1),
        sound=sound,
        voice=read_voice(checkpoint.path(VOICE), settings),
    )


def _perceiver(module: Module, width: int) -> specs.Perceiver:
    count, size = module.shape(3, "pre_attention_query")[1], width // _PERCEIVER_HEADS
    parts = ("to_q", "to_k", "to_v", "proj_out")
    query, key, value, output = ((module / "attn" / name).linear(width, width, bias=True) for name in parts)
    return specs.Perceiver(
        queries=module.weight(1, count, width, name="pre_attention_query"),
        norm=(module / "attn.norm").layer_norm(width, _EPSILON),
        attention=specs.Attention(query, key, value, output, _PERCEIVER_HEADS, _PERCEIVER_HEADS, size, size**-0.5),
    )
