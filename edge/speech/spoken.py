"""The results of speech synthesis: `Speech`, its timings, and the kind of file that it is saved as."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray

from edge.decoding.results import FinishReason, Stats
from edge.media import recording
from edge.storage.files import FileKind, replacing, user_path


@dataclass(frozen=True)
class SpeechStats:
    """Where the time of a synthesis went, in seconds. No two overlap, and a graph's first use includes loading."""

    cached_tokens: int  # how much of the voice's conditioning was already in the prefix cache
    prefix_s: float
    prefill_tokens: int
    prefill_s: float
    decode_tokens: int
    decode_s: float
    sampling_s: float
    encoder_s: float = 0.0
    flow_s: float = 0.0
    vocoder_s: float = 0.0
    watermark_s: float = 0.0


def token_stats(stats: Stats, cached_tokens: int, prefix_s: float) -> SpeechStats:
    """The timings of the first stage, which generates speech tokens, from those of the decode loop."""
    prefill_s = stats.prefill_tokens / stats.prefill_tok_s if stats.prefill_tokens else 0.0
    steps_s = stats.decode_tokens / stats.decode_tok_s if stats.decode_tokens else 0.0
    decode_s = max(0.0, stats.first_token_s - prefill_s + steps_s - stats.sampling_s)
    return SpeechStats(
        cached_tokens, prefix_s, stats.prefill_tokens, prefill_s, stats.decode_tokens, decode_s, stats.sampling_s
    )


@dataclass(frozen=True, eq=False)
class Speech:
    """Synthesized speech, as mono samples from -1 to 1.

    `token_ids` are its speech tokens. `watermarked` says whether it carries the watermark of the model's makers.
    """

    samples: NDArray[np.float32] = field(repr=False)
    sample_rate: int
    text: str
    token_ids: list[int] = field(repr=False)
    finish_reason: FinishReason
    watermarked: bool
    stats: SpeechStats

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.sample_rate

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a WAV, FLAC, MP3 or Opus file, by the suffix. It may replace earlier speech, but no other file."""
        file = user_path("path", path)
        data = recording.encode_samples(self.samples, self.sample_rate, recording.format_of(file))
        with replacing(file, speech_file(self.sample_rate)) as draft:
            draft.write_bytes(data)


def speech_file(sample_rate: int) -> FileKind:
    """The kind of file that `Speech.save` writes."""
    matches = functools.partial(_is_speech, sample_rate=sample_rate)
    return FileKind("speech as edge-lm writes it", matches, private=True)


def _is_speech(path: Path, sample_rate: int) -> bool:
    """Whether a file looks like ours: mono, untagged, and in our rate and one of our encodings.

    A recorder's files differ in at least one of these.
    """
    encodings = {(container, encoding) for container, encoding, _ in recording.FORMATS.values()}
    try:
        with path.open("rb") as file, soundfile.SoundFile(file.fileno(), closefd=False) as sound:
            tags = sound.copy_metadata().keys() - {"software"}  # an encoder names itself
            same_encoding = (sound.format, sound.subtype) in encodings
            return same_encoding and sound.channels == 1 and sound.samplerate == sample_rate and not tags
    except soundfile.LibsndfileError:
        return path.suffix.lower() == ".pcm"  # bare samples have no header to tell them by


def join_speech(parts: Sequence[Speech]) -> Speech:
    """Join passages into one `Speech`, and add up their stats. If any part was cut off, so is the whole."""
    values_by_field = zip(*(dataclasses.astuple(part.stats) for part in parts), strict=True)
    return Speech(
        samples=np.concatenate([part.samples for part in parts]),
        sample_rate=parts[0].sample_rate,
        text=" ".join(part.text for part in parts),
        token_ids=[token for part in parts for token in part.token_ids],
        finish_reason=next((part.finish_reason for part in parts if part.finish_reason != "stop"), "stop"),
        watermarked=all(part.watermarked for part in parts),
        stats=SpeechStats(*map(sum, values_by_field)),
    )
