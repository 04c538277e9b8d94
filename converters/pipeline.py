"""Read a checkpoint, build its graphs, and pack them into a bundle."""

import dataclasses
import logging
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from converters import budget, options, portability, provenance, specs
from converters.added_error import AddedError
from converters.chat import Chat, read_chat, require_usable, with_system
from converters.families import FAMILIES, gemma4_assistant
from converters.families.drafters import with_drafter
from converters.families.pictures import warn_of_large_pictures, with_image_tokens
from converters.families.whisper_generation import apply_generation_config
from converters.packing import Layout, Package, Progress
from converters.quantize import RECIPES, Int4, Recipe
from converters.rotation import rotate_model, with_int8_cache
from converters.smoothing import smooth_model
from converters.sources.checkpoint import Checkpoint
from converters.sources.generation import GenerationConfig, default_options
from converters.sources.opening import open_checkpoint
from edge.bundle.container import BUNDLE_FILE
from edge.errors import CheckpointError, StorageError, UsageError
from edge.storage.files import require_writable, user_path
from edge.storage.sizes import parse_size

_LOG = logging.getLogger("edge")
_DEFAULT_CONTEXT = 4096
_CALIBRATION_SHARE = 980  # thousandths of a calibrated conversion's progress; the rest is the writing


class _Default(str):
    """A text that can be told from an equal one that a caller gives."""


_UNCHOSEN = _Default("int8")


def convert(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    revision: str | None = None,
    system: str | None = None,
    max_memory: int | str | None = None,
    quantize: str = _UNCHOSEN,
    calibration: bool | str | os.PathLike[str] = True,
    context: int | None = None,
    image_tokens: int | None = None,
    lora: str | os.PathLike[str] | None = None,
    lora_rank: int | None = None,
    drafter: str | os.PathLike[str] | None = None,
    separate_embedder: bool = False,
    external_weights: bool = False,
    dynamic: bool = False,
    kv_cache_type: str = "fp32",
    sliding_cache: str = "auto",
    activation_data_type: str = "fp32",
    edge_only: bool = False,
    ignore_settings: Collection[str] = (),
    progress: Progress | None = None,
) -> Path:
    """Convert a checkpoint to a .litertlm bundle, and return the bundle's path.

    Args:
        source: A folder, a Hub id, a GGUF file, or one on the Hub as in "OWNER/NAME:Q4_K_M". It may be quantised.
        revision: The branch, tag or commit of a Hub id.
        system: The system message of every chat that has none of its own, in every runtime.
        max_memory: The most that a full chat may take in either runtime, in bytes or as in "3GB". Of `quantize` and
            `context`, those that are not given are chosen to fit.
        quantize: "int8", "int4", "int4-fast" or "none". By default int8, or int4 to keep a source's 4-bit blocks.
        calibration: For 4 bits: a text file to calibrate on, True for text that the model writes, or False for none.
        context: The most tokens that the bundle holds. By default 4,096, or the model's own limit if that is less.
        image_tokens: The most tokens that a picture's rows take, in every runtime. Fewer is faster, with less detail.
        lora: A PEFT adapter's folder or Hub id, to merge into the weights.
        lora_rank: Add inputs through which both runtimes take adapters of up to this rank.
        drafter: A Gemma 4 assistant's or an EAGLE head's folder or Hub id, for speculative decoding.
        separate_embedder: Look tokens up in a graph of their own, and give the decoder embeddings.
        external_weights: Keep each graph's matrices in a section of their own. It cannot go with `dynamic`.
        dynamic: Declare dynamic shapes, so that LiteRT-LM's cache too grows with the chat. No GPU runs such a bundle.
        kv_cache_type: "fp32", or "int8" for a cache of about a quarter the size, which no GPU runs.
        sliding_cache: What LiteRT-LM keeps for a sliding layer: a "ring" of its window, or the "full" context, in which
            it can rewind any distance. "auto" is a ring, unless the model thinks: LiteRT-LM rewinds to drop a thought.
        activation_data_type: What the decoder asks of a GPU: "fp32", or "fp16", which some models outgrow.
        edge_only: Convert a model that LiteRT-LM would run wrongly. It then refuses to load the bundle.
        ignore_settings: Keys of config.json or generation_config.json that edge-lm would refuse, to convert without.
        progress: Called with the work done so far, and its total: bytes of weights or, with calibration, thousandths.
    """
    options.require_among("quantize", quantize, RECIPES)
    options.require_among("kv_cache_type", kv_cache_type, ["fp32", "int8"])
    options.require_among("sliding_cache", sliding_cache, ["auto", "ring", "full"])
    options.require_among("activation_data_type", activation_data_type, ["fp32", "fp16"])
    memory_limit = None if max_memory is None else parse_size(max_memory)
    quantizations = ["int8", "int4"] if memory_limit and quantize is _UNCHOSEN else [str(quantize)]
    options.check_ranges(quantizations[-1], calibration, context, lora_rank)
    options.check_types(image_tokens, ignore_settings, progress)
    if external_weights and dynamic:
        raise UsageError("LiteRT-LM reads no external weights for a dynamic decoder: choose one of the two options")
    options.check_texts(revision=revision, system=system)
    user_path("source", source)
    for name, value in {"lora": lora, "drafter": drafter}.items():
        if value is not None:
            user_path(name, value)
    path = _output_path(output)
    checkpoint = open_checkpoint(source, lora, revision)
    drafter_checkpoint = None if drafter is None else Checkpoint(drafter)
    family = _family(checkpoint)
    chat = read_chat(checkpoint)
    spec = FAMILIES[family](checkpoint)
    checkpoint.require_all_read(ignore_settings)
    require_usable(chat, spec, checkpoint.name)
    if drafter_checkpoint:
        spec = with_drafter(spec, drafter_checkpoint)
        drafter_checkpoint.require_all_read(ignore_settings, as_drafter=True)
    if spec.synthesis and lora_rank:
        raise UsageError("a model that speaks takes no adapter at run time: merge it with --lora")
    if spec.decoder.widest_call:
        options.require_fit_for_scans(family, dynamic, activation_data_type)
    if spec.decoder.mixtures:
        options.require_fit_for_experts(quantize, dynamic)
    most_context = _context(spec.decoder, context)
    if system is not None:
        chat = with_system(chat, system, most_context)
    if image_tokens is not None:
        spec = with_image_tokens(spec, image_tokens)
    portable = portability.prepare(
        spec, chat, most_context, dynamic=dynamic, separate_embedder=separate_embedder, edge_only=edge_only
    )
    spec = portable.spec
    sampling: Mapping[str, Any]
    if spec.speech:
        spec, sampling = apply_generation_config(spec, checkpoint, ignore_settings)
    else:
        sampling = _default_options(GenerationConfig(checkpoint, ignore_settings), spec, chat)
    if quantize == "int4-fast":
        options.require_int4_fast(spec, family, calibration, lora_rank)

    precision = checkpoint.precision
    if quantize is _UNCHOSEN and precision.grid_bits == 4:
        quantizations = ["int4"]
    layout = Layout(
        quantize=quantizations[0],
        context=most_context,
        lora_rank=lora_rank,
        separate_embedder=separate_embedder,
        dynamic=dynamic,
        kv_cache_type=kv_cache_type,
        sliding_cache=sliding_cache,
        activation_data_type=activation_data_type,
        external_weights=external_weights,
    )
    unrounded = Package(spec, family, chat, portable, sampling, layout, has_grids=precision.grid_bits == 4)
    packages = [_prepared_for_rounding(unrounded, name, precision.grid_bits) for name in quantizations]
    package = packages[0]
    if memory_limit is not None:
        choices = budget.with_shorter_contexts(packages) if context is None else packages
        package = budget.first_that_fits(choices, memory_limit, is_calibrated=calibration is not False)
    layout = package.layout
    warn_of_large_pictures(spec, layout.context)

    recipe = package.recipe
    if recipe.keeps_grids:
        options.refuse_calibration_file(calibration, checkpoint.name, precision.is_quantized)
        calibration = False
    if isinstance(recipe.linear, Int4) and calibration is not False:
        calibration_file = None if calibration is True else calibration
        recipe, progress = _calibrate(package.spec, recipe, chat, calibration_file, progress)
    chosen = dataclasses.asdict(layout) | {
        "calibration": _recorded_calibration(package, calibration),
        "image_tokens": image_tokens,
        "ignore_settings": sorted(set(ignore_settings)),
    }
    origin = provenance.describe(checkpoint, drafter_checkpoint, chosen)
    added_error = AddedError(recipe.keeps_grids)
    if (precision.is_quantized or precision.grid_bits) and layout.quantize != "none":
        recipe = replace(recipe, watch=added_error.watch)
    replace(package, source=origin).write(path, recipe, progress)
    if recipe.watch:
        history = "is quantised already" if precision.is_quantized else "lies on a 4-bit grid"
        _LOG.warning("%s %s. %s", checkpoint.name, history, added_error.summary())
    return path


def _prepared_for_rounding(package: Package, quantize: str, grid_bits: int | None) -> Package:
    """Change the model in ways that keep its logits in float, and lessen the error of this quantisation."""
    layout = replace(package.layout, quantize=quantize)
    spec = package.spec
    if layout.quantize == "int4-fast":
        spec = rotate_model(spec)
    # A run-time adapter was trained on unrotated weights, and weights that are in int8 already would be rounded again.
    elif layout.quantize == "int8" and not layout.lora_rank and grid_bits != 8:
        spec = rotate_model(smooth_model(spec))
    if layout.kv_cache_type == "int8":
        spec = with_int8_cache(spec)
    return replace(package, spec=spec, layout=layout)


def _recorded_calibration(package: Package, calibration: bool | str | os.PathLike[str]) -> bool | str:
    """A file is known by its digest, since its path means nothing elsewhere."""
    is_int4 = isinstance(RECIPES[package.layout.quantize].linear, Int4)
    if not is_int4 or package.spec.speech or package.spec.synthesis:
        return False
    if isinstance(calibration, bool):
        return calibration
    return f"sha256:{provenance.file_digest(calibration)}"


def _output_path(output: str | os.PathLike[str]) -> Path:
    path = user_path("output", output)
    if os.path.split(output)[1] in ("", ".", ".."):  # `Path` would drop the ending that marks a folder
        raise StorageError(f"cannot write {output}: it is a folder, so name a file in it")
    require_writable(path, BUNDLE_FILE)  # before any download
    return path


def _family(checkpoint: Checkpoint) -> str:
    """The checkpoint's `model_type`, once it is known to be one that can be converted."""
    checkpoint.require_known_format()
    family = checkpoint.config.get("model_type", str)
    if family == gemma4_assistant.MODEL_TYPE:
        cure = f"use `edge convert MODEL --drafter {checkpoint.name}`"
        raise CheckpointError(f"{checkpoint.name} is an assistant, which only drafts for another model: {cure}")
    if family not in FAMILIES:
        cure = f"edge-lm supports {', '.join(sorted(FAMILIES))}: choose a model of one of those types"
        raise checkpoint.config.refuse("model_type", cure)
    return family


def _default_options(generation: GenerationConfig, spec: specs.Model, chat: Chat) -> Mapping[str, Any]:
    if spec.synthesis:
        return spec.synthesis.sampling
    return default_options(generation, spec.decoder.head.shape[0], chat.stop_tokens)


def _calibrate(
    spec: specs.Model, recipe: Recipe, chat: Chat, file: str | os.PathLike[str] | None, progress: Progress | None
) -> tuple[Recipe, Progress]:
    """Calibrate, and return the recipe with a callback that reports the writing as the rest of the progress."""
    from converters.calibration import calibrate  # it loads the runtime, which no other conversion needs

    def report(thousandths: int) -> None:
        if progress:
            progress(thousandths, 1000)

    def report_calibration(fraction: float) -> None:
        report(round(_CALIBRATION_SHARE * fraction))

    def report_writing(done: int, total: int) -> None:
        report(_CALIBRATION_SHARE + (1000 - _CALIBRATION_SHARE) * done // total)

    return calibrate(spec, recipe, chat, file, report_calibration), report_writing


def _context(spec: specs.Decoder, wanted: int | None) -> int:
    """The bundle's context length: the `wanted` one if the model allows it, or else the default."""
    context = wanted or max(options.CONTEXTS[0], min(_DEFAULT_CONTEXT, spec.trained_context))
    if context > spec.trained_context:
        if spec.positions:
            raise UsageError(
                f"the model has positions for {spec.trained_context} tokens, so context cannot be {context}"
            )
        _LOG.warning("the model was trained on %d tokens, so expect poor replies past that", spec.trained_context)
    return context
