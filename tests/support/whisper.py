"""Tiny random Whisper checkpoints, whose window is two seconds long, and sounds for them."""

import numpy as np
import torch
import transformers

import edge
from tests.support.checkpoints import byte_level_tokenizer, randomize

RATE, WINDOW_S, TICKS, CONTEXT = 16_000, 2, 100, 96
CONTROLS = ["endoftext", "startoftranscript", "en", "de", "fr", "translate", "transcribe", "nospeech", "notimestamps"]
TOKENIZER = byte_level_tokenizer()
END, START, EN, DE, FR, TRANSLATE, TRANSCRIBE, NO_SPEECH, NO_TIMESTAMPS, ZERO = (
    TOKENIZER.get_vocab_size() + index for index in range(len(CONTROLS) + 1)
)
TOKENIZER.add_special_tokens([f"<|{name}|>" for name in CONTROLS])
TOKENIZER.add_tokens([f"<|{tick / 50:.2f}|>" for tick in range(TICKS + 1)])
VOCABULARY = TOKENIZER.get_vocab_size()


def save_whisper(folder, multilingual=True, **settings):
    ids = {"decoder_start_token_id": START, "eos_token_id": END, "bos_token_id": END, "pad_token_id": END}
    sizes = {"vocab_size": VOCABULARY, "d_model": 48, "max_source_positions": TICKS, "max_target_positions": CONTEXT}
    sizes |= {"encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 80}
    sizes |= {"decoder_layers": 3, "decoder_attention_heads": 4, "decoder_ffn_dim": 64}
    config = transformers.WhisperConfig(**ids | sizes | settings)
    model = randomize(transformers.WhisperForConditionalGeneration(config))
    rules = {"no_timestamps_token_id": NO_TIMESTAMPS, "max_initial_timestamp_index": 50, "max_length": CONTEXT}
    rules |= {"suppress_tokens": [*range(6, 40), START, NO_SPEECH], "begin_suppress_tokens": [END, ZERO + 3]}
    if multilingual:
        rules["lang_to_id"] = {"<|en|>": EN, "<|de|>": DE, "<|fr|>": FR}
        rules["task_to_id"] = {"translate": TRANSLATE, "transcribe": TRANSCRIBE}
    model.generation_config = transformers.GenerationConfig(**ids, **rules, is_multilingual=multilingual)
    model.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(tokenizer_object=TOKENIZER).save_pretrained(folder)
    transformers.WhisperFeatureExtractor(config.num_mel_bins, chunk_length=WINDOW_S).save_pretrained(folder)
    return folder


def sound(seconds, seed=0):
    """A rising tone that pulses like syllables, over noise faint enough for the spectrogram's floor to matter."""
    time = np.arange(round(seconds * RATE)) / RATE
    noise = np.random.default_rng(seed).normal(0, 1e-3, len(time))
    tone = np.sin(2 * np.pi * (200 + 150 * seed + 300 * (time % 8)) * (time % 8))
    return (0.5 * np.cos(np.pi * 2.5 * time) ** 8 * tone + noise).astype(np.float32)


def clip(*parts):
    return edge.Audio(np.concatenate(parts), sample_rate=RATE)


def reference(folder, waveform):
    features = transformers.WhisperFeatureExtractor.from_pretrained(folder)(waveform, sampling_rate=RATE)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder).eval()
    return model, torch.tensor(np.array(features.input_features))


def says(*parts):
    """The ids of strings, of times in seconds, and of ids."""
    spelled = (f"<|{part:.2f}|>" if isinstance(part, float) else part for part in parts)
    return [token for part in spelled for token in ([part] if isinstance(part, int) else TOKENIZER.encode(part).ids)]
