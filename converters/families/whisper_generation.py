"""What Whisper's `generate` takes from generation_config.json, besides the control tokens.

Each setting that changes transformers' transcript is carried over or refused.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

from converters import specs
from converters.sources.checkpoint import Checkpoint
from converters.sources.generation import GenerationConfig, default_options
from edge.bundle import languages
from edge.bundle.media import Transcription

_FORCED = "forced_decoder_ids"
# Whisper's `generate` samples only if its caller gives a temperature, whatever the file says.
_SAMPLING = (
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "top_h",
    "typical_p",
    "epsilon_cutoff",
    "eta_cutoff",
)
_IN_TIMESTAMP_RULES = ("suppress_tokens", "begin_suppress_tokens")
# Settings that edge-lm does not implement, each with the value at which it does nothing.
_UNSUPPORTED = {
    "condition_on_prev_tokens": False,
    "force_unique_generate_call": False,
    "stop_strings": [],
    "_detect_timestamp_from_logprob": True,
}


def apply_generation_config(
    spec: specs.Model, checkpoint: Checkpoint, ignored: Collection[str]
) -> tuple[specs.Model, dict[str, Any]]:
    """The spec with its saved language, task and thresholds, and the generation options for each window."""
    assert spec.speech
    generation = GenerationConfig(checkpoint, [*ignored, *_SAMPLING, *_IN_TIMESTAMP_RULES])
    for key, neutral in _UNSUPPORTED.items():
        if generation.values.get(key) not in (neutral, None):
            raise generation.unsupported(key, "edge-lm does not implement that for Whisper")

    transcription = spec.speech.settings
    if "language" in generation or "task" in generation:
        language = _language(generation, transcription)
        transcription = dataclasses.replace(transcription, language=language, task=_task(generation, transcription))
    elif _FORCED not in ignored:
        transcription = _with_forced_ids(transcription, generation, checkpoint)
    if "no_speech_threshold" in generation:
        no_speech = generation.get("no_speech_threshold", float)
        logprob = generation.get("logprob_threshold", float, -1.0)
        transcription = dataclasses.replace(transcription, silence_thresholds=(no_speech, logprob))

    options = default_options(generation, checkpoint.config.size("vocab_size"), transcription.end_tokens)
    if "max_length" in options:  # Whisper does not count the prompt in it
        options.setdefault("max_tokens", options.pop("max_length"))
    speech = dataclasses.replace(spec.speech, settings=transcription)
    return dataclasses.replace(spec, speech=speech), options


def _language(generation: GenerationConfig, transcription: Transcription) -> str | None:
    """The code of the saved language, which may be a name, a code or a token, alone or in a list of one."""
    saved = generation.values.get("language")
    if saved is None:
        return None
    if isinstance(saved, list) and len(saved) == 1:
        saved = saved[0]
    spelling = str(saved).lower()
    code = languages.CODES.get(spelling, spelling.removeprefix("<|").removesuffix("|>"))
    if code not in (transcription.languages or ["en"]):
        raise generation.unsupported("language", "that is not one of the model's languages")
    return code


def _task(generation: GenerationConfig, transcription: Transcription) -> str:
    task = generation.get("task", str, "transcribe")
    if task not in (transcription.tasks or ["transcribe"]):
        raise generation.unsupported("task", "that is not one of the model's tasks")
    return task


def _with_forced_ids(
    transcription: Transcription, generation: GenerationConfig, checkpoint: Checkpoint
) -> Transcription:
    """Apply `forced_decoder_ids`, the older way to save a language and a task: pairs of a position and a token id."""
    source = generation if _FORCED in generation else checkpoint.config
    pairs = source.get(_FORCED, list, [])
    cure = f"to do without it, use `edge convert --ignore-setting {_FORCED}`"
    refusal = source.refuse(_FORCED, f"edge-lm can force only a language and then a task: {cure}")
    if not all(isinstance(pair, list) and len(pair) == 2 and isinstance(pair[1], int | None) for pair in pairs):
        raise refusal
    if not pairs or pairs[0][0] != 1:  # transformers passes over a list that starts later
        return transcription
    if [position for position, _ in pairs] != list(range(1, len(pairs) + 1)):
        raise refusal
    ids = [token for _, token in pairs]
    if ids[-1] == transcription.no_timestamps:  # transformers drops it too, when it is asked for timestamps
        ids.pop()
    if not ids:  # the prompt of a model that knows only English
        return dataclasses.replace(transcription, languages={}, tasks={})
    codes = {None: None} | {token: code for code, token in transcription.languages.items()}
    tasks = {None: "transcribe"} | {token: task for task, token in transcription.tasks.items()}
    language_id = ids[0]
    task_id = ids[1] if len(ids) > 1 else None
    if len(ids) > 2 or language_id not in codes or task_id not in tasks:
        raise refusal
    return dataclasses.replace(transcription, language=codes[language_id], task=tasks[task_id], forced=True)
