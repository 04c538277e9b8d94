"""Tiny checkpoints of each kind, and the `jobs` to run on them in another environment."""

import functools

import converters
from tests.support.checkpoints import save_llama
from tests.support.families import save_published
from tests.support.multimodal import save_gemma3, save_gemma4, save_idefics3
from tests.support.whisper import save_whisper


def _family(name):
    return functools.partial(save_published, name=name)


# How to save the checkpoint, the conversion's options, and the jobs.
CASES = {
    "Llama with biases": (functools.partial(save_llama, attention_bias=True, mlp_bias=True), {}, ["text", "batch"]),
    "adapter inputs": (save_llama, {"lora_rank": 4}, ["adapted"]),
    "separate embedder": (save_llama, {"separate_embedder": True}, ["text"]),
    "int8 cache": (save_llama, {"kv_cache_type": "int8"}, ["text", "batch"]),
    "Mistral": (_family("Mistral 0.1"), {}, ["text"]),
    "Qwen2.5": (_family("Qwen2.5"), {}, ["text"]),
    "SmolLM3": (_family("SmolLM3"), {}, ["text"]),
    "Qwen3": (_family("Qwen3"), {}, ["text"]),
    "Gemma 3": (_family("Gemma 3, scaled"), {}, ["text", "batch"]),
    "Phi-4-mini": (_family("Phi-4-mini"), {}, ["text"]),
    "Granite": (_family("Granite 3"), {}, ["text"]),
    "Idefics 3": (save_idefics3, {}, ["picture"]),
    "Gemma 3 with vision": (save_gemma3, {}, ["picture"]),
    "Gemma 4": (save_gemma4, {}, ["text", "picture", "clip"]),
    "Whisper": (save_whisper, {}, ["speech"]),
}


def converted(case, folder, *kinds):
    """The case's jobs, and its bundle with each kind of weights."""
    save, options, jobs = CASES[case]
    source = save(folder / "source")
    options = options | {"calibration": False}
    return jobs, [converters.convert(source, folder / f"{q}.litertlm", quantize=q, **options) for q in kinds]
