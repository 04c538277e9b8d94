"""What speech synthesis returns."""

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
    """Times are in seconds. No two overlap, and the first use of a graph includes its loading."""

    cached_tokens: int  # of the voice's conditioning, already in the prefix cache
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
    prefill_s = stats.prefill_tokens / stats.prefill_tok_s if stats.prefill_tokens else 0.0
    steps_s = stats.decode_tokens / stats.decode_tok_s if stats.decode_tokens else 0.0
    decode_s = max(0.0, stats.first_token_s - prefill_s + steps_s - stats.sampling_s)
    return SpeechStats(
        cached_tokens, prefix_s, stats.prefill_tokens, prefill_s, stats.decode_tokens, decode_s, stats.sampling_s
    )


@dataclass(frozen=True, eq=False)
class Speech:
    """Mono sound, from -1 to 1. `token_ids` are its speech tokens, and `watermarked` is for the makers' mark."""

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
        """As WAV, FLAC, MP3 or Opus, by the suffix. It may replace earlier speech, but no recording or other file."""
        file = user_path("path", path)
        data = recording.encoded(self.samples, self.sample_rate, recording.format_of(file))
        with replacing(file, speech_file(self.sample_rate)) as draft:
            draft.write_bytes(data)


def speech_file(sample_rate: int) -> FileKind:
    """The kind of file that `Speech.save` writes."""
    matches = functools.partial(_is_speech, sample_rate=sample_rate)
    return FileKind("speech as edge-lm writes it", matches, private=True)


def _is_speech(path: Path, sample_rate: int) -> bool:
    """Mono, untagged, and in a rate and an encoding of ours. A recorder's files differ in at least one of these."""
    encodings = {(container, encoding) for container, encoding, _ in recording.FORMATS.values()}
    try:
        with path.open("rb") as file, soundfile.SoundFile(file.fileno(), closefd=False) as sound:
            tags = sound.copy_metadata().keys() - {"software"}  # an encoder names itself
            same_encoding = (sound.format, sound.subtype) in encodings
            return same_encoding and sound.channels == 1 and sound.samplerate == sample_rate and not tags
    except soundfile.LibsndfileError:
        return path.suffix.lower() == ".pcm"  # bare samples have no header to tell them by


def joined(parts: Sequence[Speech]) -> Speech:
    """If any part was cut off, so is the whole."""
    return Speech(
        np.concatenate([part.samples for part in parts]),
        parts[0].sample_rate,
        " ".join(part.text for part in parts),
        [token for part in parts for token in part.token_ids],
        next((part.finish_reason for part in parts if part.finish_reason != "stop"), "stop"),
        all(part.watermarked for part in parts),
        SpeechStats(*map(sum, zip(*(dataclasses.astuple(part.stats) for part in parts), strict=True))),
    )
