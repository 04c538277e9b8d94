"""What speech synthesis returns."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from edge.bundle.files import replacing, user_path
from edge.decoding.results import FinishReason, Stats
from edge.media import recording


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
        """As WAV, FLAC, MP3 or Opus, by the suffix."""
        file = user_path("path", path)
        data = recording.encoded(self.samples, self.sample_rate, recording.format_of(file))
        with replacing(file) as draft:
            draft.write_bytes(data)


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
