"""Whether stock LiteRT-LM runs a bundle, and what an app must tell it. Nothing here loads a graph."""

import importlib.util
import platform
from dataclasses import dataclass, field
from typing import Any

from edge import cpu
from edge.bundle import adapter_inputs, external, gpu, names
from edge.bundle.container import Bundle, Kind
from edge.bundle.metadata import FIRST_FORMAT_THAT_AGREES, Metadata
from edge.bundle.signatures import read_signatures
from edge.bundle.sizes import has_dynamic_input
from edge.bundle.tables import Flaw, Tables

INSTALL = "pip install 'edge-lm[litert-lm]'"
SUFFIX = ".litertlm"  # LiteRT-LM tells a file's format by its name

# As it loads on Linux, the library in litert-lm-api 0.18.1 ends the process with SIGILL if one of these is missing.
_NEEDED_EXTENSIONS = {
    "aarch64": {"aes", "asimddp", "asimdhp", "asimdrdm", "atomics", "crc32", "lrcpc", "sha2"},
    "x86_64": {"aes", "avx", "cx16", "pclmulqdq", "pni", "popcnt", "sse4_1", "sse4_2", "ssse3"},
}
_GPU_CONTEXT = 4096  # most GPUs get no more unless the app asks
_MEDIA_BACKENDS = {names.VISION_ENCODER: "vision_backend", names.AUDIO_ENCODER: "audio_backend"}
# The bundle's generation options that LiteRT-LM reads from it, and those that an app can pass under these names.
_STORED_OPTIONS = ("temperature", "top_k", "top_p", "seed", "stop", "suppress_tokens")
_APP_OPTIONS = {
    "repetition_penalty": "repetition_penalty",
    "no_repeat_ngram_size": "no_repeat_ngram_size",
    "max_tokens": "max_output_tokens",
}


@dataclass(frozen=True)
class LiteRtLmSupport:
    """What an app's developer must know of a bundle.

    `settings` are what the app must pass to get edge-lm's answers, under the names of LiteRT-LM's Python API.
    `lost_options` are the model's own generation options that LiteRT-LM has no counterpart of.
    """

    runs: bool
    problem: str | None = None  # why it does not run
    backends: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    lost_options: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def is_installed() -> bool:
    return importlib.util.find_spec("litert_lm") is not None


def cpu_problem() -> str | None:
    """Why Google's library cannot load on this processor, if it cannot."""
    present = cpu.extensions()
    missing = sorted(_NEEDED_EXTENSIONS.get(platform.machine(), set()) - present)
    if not (present and missing):
        return None
    return f"Google's library is built for newer processors than this one, which lacks {', '.join(missing)}"


def litert_lm_support(bundle: Bundle, metadata: Metadata) -> LiteRtLmSupport:
    if problem := metadata.extras.litert_lm_problem or task_problem(metadata.tasks):
        return LiteRtLmSupport(runs=False, problem=problem)
    if problem := _external_weights_problem(bundle):
        return LiteRtLmSupport(runs=False, problem=problem)
    section = bundle.find(Kind.GRAPH, names.DECODER)
    decode = read_signatures(bundle, section).get(names.DECODE) if section else None
    if section is None or decode is None:
        return LiteRtLmSupport(runs=False, problem="it has no decoder that a CPU or a GPU runs")
    if not metadata.states:
        return LiteRtLmSupport(runs=False, problem="its decoder has no KV cache")
    backends = gpu.allowed_backends(section)
    if any(map(decode.dynamic_axes, decode.inputs)):
        backends = [backend for backend in backends if backend == "cpu"]
    lost = [name for name in _options_in_effect(metadata) if name not in (*_STORED_OPTIONS, *_APP_OPTIONS)]
    settings = _settings(bundle, metadata, backends)
    if settings.get("repetition_penalty", 1) < 1:
        del settings["repetition_penalty"]
        lost.append("repetition_penalty")
    return LiteRtLmSupport(True, None, backends, settings, sorted(lost), _notes(bundle, metadata))


def _drafts_on_gpu(bundle: Bundle) -> bool:
    """Whether an assistant can read the decoder's cache on a GPU.

    LiteRT-LM compiles it for a cache in buffers, but a decoder without `param_tensor` may keep its cache in textures.
    """
    decode = read_signatures(bundle, bundle.require(Kind.GRAPH, names.DECODER))[names.DECODE]
    return names.PARAMETERS in decode.inputs


def _external_weights_problem(bundle: Bundle) -> str | None:
    """Why LiteRT-LM would not find a graph's external weights. Raises BundleError if the bundle does not hold them.

    In either case it would open a file outside the bundle. It reads a section's first model, which may not be ours.
    """
    for section in bundle.sections:
        data = bundle.stored(section)
        if section.kind != Kind.GRAPH or not external.has_external_weights(data):
            continue
        try:
            external.read_slices(data, bundle.weights_of(section))
            is_dynamic = has_dynamic_input(Tables.root(data))
        except Flaw as flaw:
            raise bundle.damaged(f"{section.label} section", str(flaw)) from None
        if section.name not in external.LITERT_LM_GRAPHS:
            return f"its {section.label} has external weights, which LiteRT-LM does not read for that graph"
        if section.name == names.DECODER and is_dynamic:
            return "its decoder has external weights, which LiteRT-LM does not read with dynamic shapes"
    return None


def task_problem(tasks: tuple[str, ...]) -> str | None:
    """Why LiteRT-LM cannot do a bundle's task, if it cannot."""
    if "transcription" in tasks:
        return "LiteRT-LM's released libraries have no interface for transcribing speech"
    return "LiteRT-LM's released libraries have no interface for speaking" if "speech" in tasks else None


def _options_in_effect(metadata: Metadata) -> dict[str, Any]:
    """The bundle's generation options, without those that are stored as off."""
    off = {"repetition_penalty": 1, "top_p": 1}
    return {name: value for name, value in metadata.extras.sampling.items() if value and value != off.get(name)}


def _settings(bundle: Bundle, metadata: Metadata, backends: list[str]) -> dict[str, Any]:
    sampling = _options_in_effect(metadata)
    settings: dict[str, Any] = {}
    if (metadata.litert_lm_context or 0) > _GPU_CONTEXT:
        settings["max_num_tokens"] = metadata.litert_lm_context
    settings |= {setting: "cpu or gpu" for graph, setting in _MEDIA_BACKENDS.items() if bundle.find(Kind.GRAPH, graph)}
    if bundle.find(Kind.GRAPH, names.MTP_DRAFTER):
        fails_on_gpu = "gpu" in backends and not _drafts_on_gpu(bundle)
        settings["enable_speculative_decoding"] = "True on the cpu, False on a gpu" if fails_on_gpu else True
    if metadata.thought:
        settings["filter_channel_content_from_kv_cache"] = metadata.drops_thoughts
    if sampling.get("temperature") and "seed" not in sampling:
        settings["seed"] = "a new one for each chat"
    return settings | {theirs: sampling[ours] for ours, theirs in _APP_OPTIONS.items() if ours in sampling}


def _notes(bundle: Bundle, metadata: Metadata) -> list[str]:
    notes = []
    if metadata.format_version is not None and metadata.format_version < FIRST_FORMAT_THAT_AGREES:
        notes.append("An earlier edge-lm made this bundle, and its replies can differ in LiteRT-LM. Convert it again.")
    if bundle.path.suffix != SUFFIX:
        notes.append(f"In an app, the file's name must end in {SUFFIX}.")
    if "chat" not in metadata.tasks:
        notes.append("It has no chat template, so only a session with apply_prompt_template off can use it.")
    if metadata.extras.context:
        switch = metadata.litert_lm_context
        notes.append(
            f"A chat holds {switch:,} tokens. For a longer one, load the bundle again with a max_num_tokens of up to "
            f"{metadata.context:,}, and give it the history: any limit above {switch:,} changes the rotary frequencies."
        )
    if metadata.has_rings:
        notes.append(
            "Its sliding layers keep a ring, so LiteRT-LM cannot go back more than about 128 tokens: to drop a "
            "thought, to a checkpoint, or for a clone. If an app does that, convert with --sliding-cache full."
        )
    if metadata.is_recurrent:
        thought = "" if metadata.has_bookmark else "to drop a thought, "
        notes.append(
            f"Its recurrent layers cannot go back in LiteRT-LM {thought}to a checkpoint or for a clone. "
            "Open a new conversation with the history instead."
        )
    if metadata.bidirectional_masks and (width := _only_prefill_width(bundle)):
        notes.append(
            f"Pictures must lie within a turn's first {width:,} tokens, and a turn needs that much of the context free."
        )
    return notes + adapter_notes(bundle)


def adapter_notes(bundle: Bundle) -> list[str]:
    """What an app must know of a bundle that was converted with `--lora-rank`."""
    rank = adapter_inputs.read_rank(bundle)
    if rank is None:
        if adapter_inputs.module_shapes(bundle):
            return ["LiteRT-LM ignores an adapter for this bundle. To use one there, convert the model again."]
        return []
    notes = [
        f"LiteRT-LM takes adapters of attention up to rank {rank}: give a file from `edge adapter` as the lora_path.",
        "Once one chat has an adapter, every chat must name a file, or it gets another chat's adapter or fails. "
        "`edge adapter --base` writes the base model's.",
        "Each chat that names a file holds an adapter's memory until the engine closes, so reload that now and then.",
    ]
    if bundle.find(Kind.GRAPH, names.MTP_DRAFTER):
        notes.append("Switch enable_speculative_decoding off in a chat with an adapter, or the base model verifies it.")
    return notes


def _only_prefill_width(bundle: Bundle) -> int | None:
    signatures = read_signatures(bundle, bundle.require(Kind.GRAPH, names.DECODER))
    prefills = [signature for name, signature in signatures.items() if name.startswith(f"{names.PREFILL}_")]
    positions = names.find_tensor(names.POSITIONS, prefills[0].inputs) if len(prefills) == 1 else None
    return prefills[0].inputs[positions].shape[-1] if positions else None
