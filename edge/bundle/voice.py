"""A voice for speech synthesis, as Chatterbox's own package saves it and as a bundle holds it."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from edge.bundle.container import Bundle, Kind, Part
from edge.bundle.media import SynthesisConfig
from edge.errors import CheckpointError, EdgeError
from edge.storage.pickles import read_pickle

_SECTION = "edge-lm voice"
_TOKENS_A_SECOND = 25
_MOST_TOKENS = 1500  # Chatterbox itself keeps ten seconds


@dataclass(frozen=True, eq=False)
class Voice:
    """What Chatterbox derives from a recording of a speaker.

    The first two fields steer the speech-token model, and the others the flow that turns its tokens into a spectrogram.
    """

    speaker: NDArray[np.float32]  # [width]
    tokens: NDArray[np.int32]  # [count]
    flow_speaker: NDArray[np.float32]  # [width]
    flow_tokens: NDArray[np.int32]  # [count]
    flow_mel: NDArray[np.float32]  # [frames, bins], two frames for each of those tokens


# Each field's place in Chatterbox's file, its number of axes, and its type.
_FIELDS = {
    "speaker": ("t3", "speaker_emb", 1, np.float32),
    "tokens": ("t3", "cond_prompt_speech_tokens", 1, np.int32),
    "flow_speaker": ("gen", "embedding", 1, np.float32),
    "flow_tokens": ("gen", "prompt_token", 1, np.int32),
    "flow_mel": ("gen", "prompt_feat", 2, np.float32),
}


def read_voice(path: Path, model: SynthesisConfig) -> Voice:
    """Read a voice from a file such as conds.pt."""
    found = read_pickle(path)
    arrays = {}
    for name, (group, key, _, _) in _FIELDS.items():
        part = found.get(group) if isinstance(found, dict) else None
        arrays[name] = part.get(key) if isinstance(part, dict) else None
    cure = "save one with chatterbox's `model.prepare_conditionals(recording)` and `model.conds.save(path)`"
    return _build_voice(arrays, model, lambda problem: CheckpointError(f"{path} is not a voice, as {problem}: {cure}"))


def voice_part(voice: Voice) -> Part:
    return Part(Kind.DATA, safetensors.numpy.save(dataclasses.asdict(voice)), {"name": _SECTION})


def built_in_voice(bundle: Bundle, model: SynthesisConfig) -> Voice:
    damaged = bundle.damaged("voice section")
    try:
        arrays = safetensors.numpy.load(bytes(bundle.view(bundle.require(Kind.DATA, _SECTION))))
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise damaged from error
    return _build_voice(arrays, model, lambda _: damaged)


def _build_voice(arrays: Mapping[str, Any], model: SynthesisConfig, refusal: Callable[[str], EdgeError]) -> Voice:
    """Check that the arrays suit the model, and copy them into a Voice."""
    fields: dict[str, Any] = {}
    widths = {"speaker": model.speaker_width, "flow_speaker": model.flow_speaker_width, "flow_mel": model.mel_bins}
    for name, (group, key, axes, dtype) in _FIELDS.items():
        array = arrays.get(name)
        label = f"{group}.{key}"
        if not isinstance(array, np.ndarray):
            raise refusal(f"it has no tensor {label}")
        shape = array.shape[-axes:]
        width = widths.get(name)
        if len(shape) != axes or not 0 < array.size == math.prod(shape) or width not in (None, shape[-1]):
            raise refusal(f"its {label} has the shape {list(array.shape)}")
        most_tokens = min(_MOST_TOKENS, model.speech_positions)
        longest = width if axes == 1 and width else axes * most_tokens  # the spectrogram has two frames for each token
        if shape[0] > longest:
            raise refusal(f"its {label} is from more than {_MOST_TOKENS // _TOKENS_A_SECOND} s of sound")
        with np.errstate(over="ignore", invalid="ignore"):
            values = np.array(array.reshape(shape), dtype, order="C")
        valid = np.isfinite(values) if width else (values == array) & (values >= 0) & (values < model.codes)
        if not valid.all():
            raise refusal(f"its {label} holds values that the model cannot take")
        fields[name] = values
    if abs(len(fields["flow_mel"]) - 2 * len(fields["flow_tokens"])) > 1:
        raise refusal("its gen.prompt_feat does not have two frames for each of gen.prompt_token")
    return Voice(**fields)
