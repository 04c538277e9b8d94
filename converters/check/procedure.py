"""The steps of a check: choose a reference, compare the prompts, compare the logits, and list the failures."""

import contextlib
import importlib.util
import math
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np

import edge
from converters.check import prompts
from converters.check.litert_lm import compare_runtimes
from converters.check.original import Transformers
from converters.check.passages import Logits, Medium, Passage, engine_logits, read_text, reply_about, windows
from converters.check.reference import FloatGraph, Reference
from converters.check.report import Agreement, Report, Scores
from converters.check.rotary import compare_rotary
from converters.check.scoring import ScoreTotals, default_limit
from converters.check.source import SourceCheckpoint
from converters.families.gemma4_vision import USUAL_TOKENS
from converters.sources.lora import download_adapter
from edge.bundle import names
from edge.bundle.container import Bundle, Kind
from edge.bundle.contents import quantization, read_contents
from edge.bundle.litert_lm import litert_lm_support
from edge.bundle.media import Patches
from edge.bundle.metadata import Extras, modalities, read_metadata, read_tokenizer, why_no_text
from edge.bundle.patching import choose_grid, pooled_grid
from edge.bundle.tiling import Size
from edge.errors import StorageError, UsageError

_MOST_SPOOLED = 1 << 30  # bytes of logits that may wait on disk, so that one model is loaded at a time
_TEXT_GRAPHS = (names.DECODER, names.EMBEDDER, names.PER_LAYER_EMBEDDER)
_GRAPHS = {
    "text": _TEXT_GRAPHS,
    "image": (*_TEXT_GRAPHS, names.VISION_ENCODER, names.VISION_ADAPTER),
    "audio": (*_TEXT_GRAPHS, names.AUDIO_ENCODER, names.AUDIO_ADAPTER),
}
_INSTALL = "pip install 'edge-lm[check]'"


class _OtherModelError(Exception):
    """The bundle is so unlike the source that their logits cannot be compared."""


def check(
    path: Path,
    against: str,
    *,
    text: str | None = None,
    image: str | None = None,
    audio: str | None = None,
    lora: str | None = None,
    reference: str = "auto",
    max_kl: float | None = None,
    ignore_settings: Collection[str] = (),
    threads: int | None = None,
) -> Report:
    """Compare the bundle at `path` with the checkpoint `against`. The arguments are the flags of `edge check`."""
    if max_kl is not None and not 0 <= max_kl < math.inf:
        raise UsageError(f"--max-kl must be a number of 0 or more, not {max_kl}")
    bundle = Bundle(path)
    notes: list[str] = []
    metadata = read_metadata(bundle)
    if reason := why_no_text(metadata.tasks):
        raise UsageError(f"the logits of {path} cannot be checked, as it {reason}")
    prose = read_text(text)
    media = _read_media(modalities(bundle, metadata), image, audio, notes)
    lora = _recorded_adapter(metadata.extras, lora)
    source = SourceCheckpoint(against, lora, _recorded_revision(metadata.extras, against), metadata.extras.system)
    for code in source.checkpoint.custom_code():
        notes.append(f"{code.cause}. So the reference is the stock model, and may differ from that code too.")
    baseline = _choose_reference(reference, source, metadata.extras, lora, ignore_settings, notes)

    with edge.Engine(path, threads=threads) as engine:
        passages = windows(source, prose, engine.context)
        definition = None if bundle.find(Kind.SENTENCEPIECE) else read_tokenizer(bundle)
        tokenizer = prompts.compare_tokenizers(engine, definition, source, baseline, prose, notes)
        has_template = bool(metadata.extras.source_template or metadata.template)
        template = prompts.compare_templates(engine, baseline, has_template, notes)
        rotary = compare_rotary(bundle, source.checkpoint, engine.context)
        support = litert_lm_support(bundle, metadata)
        in_litert_lm = compare_runtimes(engine, metadata, support, source, media, notes)
        for kind, given in media.items():
            medium = _in_full_detail(given, metadata.extras, source, notes)
            difference = prompts.media_difference(engine, baseline, kind, medium)
            if difference and template.agrees is not False:  # only the first difference is reported
                template = Agreement(False, difference)
            if difference or not tokenizer.agrees:
                notes.append(f"The logits for the {kind} were not compared, because the prompts differ.")
            else:
                passages.append(reply_about(engine, source, kind, medium))
        try:
            totals = _compare_logits(engine, baseline, passages)
            failures = []
        except _OtherModelError as error:
            totals = {}
            failures = [str(error)]

    scores = _scores(bundle, source, totals, passages, max_kl, metadata.extras)
    failures += _failures(scores, {"tokenizer": tokenizer, "chat template": template, "rotary table": rotary})
    if in_litert_lm.agrees is False:
        failures.append("it does not run in LiteRT-LM as it does in edge-lm")
    return Report(baseline.name, scores, tokenizer, template, rotary, in_litert_lm, failures, notes)


def _recorded_revision(extras: Extras, against: str) -> str | None:
    """The commit that the bundle was converted from, if it is compared with that repository."""
    is_same_repository = against.partition(":")[0] == extras.source.id and not Path(against).exists()
    return extras.source.revision if is_same_repository else None


def _recorded_adapter(extras: Extras, lora: str | None) -> str | None:
    """The folder of the commit that was merged into the bundle, if `lora` is that repository. Otherwise `lora`."""
    merged = extras.source.adapter
    if not (lora and merged and merged.id == lora) or Path(lora).exists():
        return lora
    return str(download_adapter(lora, merged.revision))


def _in_full_detail(medium: Medium, extras: Extras, source: SourceCheckpoint, notes: list[str]) -> Medium:
    """A picture with the source's own budget of tokens, if the bundle was converted with another."""
    vision = extras.vision
    if not (isinstance(medium, edge.Image) and vision and extras.family):
        return medium
    if vision.tiling and vision.tiling.most_views:
        budget = sys.maxsize
    elif vision.patches and vision.patches.own_size:
        return _within_budget(medium, vision.patches, notes)
    elif vision.patches:
        budget = source.checkpoint.processor("image_processor").size("max_soft_tokens", USUAL_TOKENS)
        if budget == vision.patches.tokens:
            return medium
    else:
        return medium
    notes.append(
        "The picture's logits were compared in the source's own detail, so they say nothing of --image-tokens."
    )
    return edge.Image(medium.pixels, token_budget=budget)


def _within_budget(picture: edge.Image, patches: Patches, notes: list[str]) -> edge.Image:
    """For a model that keeps a picture's size, scale one that the bundle's budget cuts down to what the bundle sees.

    In the source's own detail, it might not fit the context.
    """

    def plan(budget: int) -> tuple[Size, Size]:
        return pooled_grid(picture.size, patches, budget), choose_grid(picture.size, patches, budget)

    if plan(patches.tokens) == plan(patches.most_tokens):
        return picture
    width, height = (squares * patches.square_side for squares in pooled_grid(picture.size, patches, patches.tokens))
    notes.append(f"The picture was scaled to {width}x{height} for both sides, to fit the budget of tokens.")
    return edge.Image(picture.pixels.resize((width, height)), token_budget=patches.most_tokens)


def _read_media(
    supported: Collection[str], image: str | None, audio: str | None, notes: list[str]
) -> dict[str, Medium]:
    media: dict[str, Medium] = {}
    for kind, file, read in (("image", image, edge.Image), ("audio", audio, edge.Audio)):
        if file is None:
            if kind in supported:
                notes.append(f"The {kind} encoder was not checked: give --{kind} FILE.")
        elif kind in supported:
            media[kind] = read(file)
        else:
            raise UsageError(f"the bundle takes no {kind}: leave out --{kind}")
    return media


def _choose_reference(
    wanted: str,
    source: SourceCheckpoint,
    extras: Extras,
    lora: str | None,
    ignore_settings: Collection[str],
    notes: list[str],
) -> Reference:
    """transformers, if it is wanted and installed, and otherwise edge-lm's own float conversion."""
    needed = {"torch": _INSTALL, "transformers": _INSTALL}
    if lora:
        needed["peft"] = "pip install peft"
    is_gguf = source.checkpoint.file_name is not None
    if is_gguf or "quantization_config" in source.checkpoint.config:
        if wanted == "transformers":
            gguf = "a GGUF file, of which it reads only a part"
            quantized = "a quantised checkpoint, which it does not run in plain float32"
            cure = "leave out --reference, or check against the original checkpoint"
            raise UsageError(f"transformers is no reference for {gguf if is_gguf else quantized}: {cure}")
        needed = {}
        wanted = "graph"
    missing = next((name for name in needed if importlib.util.find_spec(name) is None), None)
    if wanted == "transformers" and missing:
        raise UsageError(f"--reference transformers needs {missing}: run `{needed[missing]}`")
    if wanted != "graph" and not missing:
        return Transformers(source, _placeholders(extras))
    cure = f" To compare with transformers, run `{needed[missing]}`." if missing else ""
    notes.append(
        "The float graph is edge-lm's own conversion of the source. It shows rounding, damage and a wrong source, but "
        "cannot prove that edge-lm reads the model rightly. The tokenizer and the template were compared with the "
        f"source's own files.{cure}"
    )
    return FloatGraph(source, {"ignore_settings": ignore_settings, "lora": lora, "revision": source.revision})


def _placeholders(extras: Extras) -> dict[str, str]:
    encoders = {"image": extras.vision, "audio": extras.hearing}
    return {kind: config.markers.placeholder for kind, config in encoders.items() if config}


def _compare_logits(engine: edge.Engine, reference: Reference, passages: Sequence[Passage]) -> dict[str, ScoreTotals]:
    """Compare the logits of every passage, and total them by kind. It may close the engine, to save memory."""
    width = engine.vocabulary_size
    totals = {passage.kind: ScoreTotals() for passage in passages}
    highest = max(max(passage.ids) for passage in passages)
    if highest >= width:
        raise _OtherModelError(f"the text has the token id {highest:,}, but the bundle has only {width:,} tokens")
    pieces = [(passage, piece) for passage in passages for piece in passage.pieces()]
    with contextlib.ExitStack() as stack:
        theirs = stack.enter_context(contextlib.closing(reference.logits(passages, engine.context, engine.threads)))
        ours = engine_logits(engine, passages)
        logits_bytes = 4 * width * sum(piece.stop - piece.start for _, piece in pieces)
        if logits_bytes <= _MOST_SPOOLED:
            ours = _spool(ours, stack.enter_context(tempfile.TemporaryFile(buffering=0)))
            engine.close()
        for (passage, piece), actual, expected in zip(pieces, ours, theirs, strict=True):
            if expected.shape[1] != width:
                raise _OtherModelError(f"the bundle has {width:,} tokens, and the source {expected.shape[1]:,}")
            totals[passage.kind].add(expected, actual, passage.ids, piece.start)
    return totals


def _spool(pieces: Iterable[Logits], file: IO[bytes]) -> Iterator[Logits]:
    """Compute all the logits now and write them to `file`. The result reads them back one piece at a time."""
    count = 0
    try:
        for piece in pieces:
            np.save(file, piece)
            count += 1
    except OSError as error:
        advice = "free some space, or set TMPDIR"
        raise StorageError(f"cannot write to {tempfile.gettempdir()} ({error.strerror or error}): {advice}") from error
    file.seek(0)
    return (np.load(file) for _ in range(count))


def _scores(
    bundle: Bundle,
    source: SourceCheckpoint,
    totals: Mapping[str, ScoreTotals],
    passages: Sequence[Passage],
    max_kl: float | None,
    extras: Extras,
) -> dict[str, Scores]:
    graphs = read_contents(bundle)
    scores = {}
    for kind, total in totals.items():
        weights = quantization(graphs, _GRAPHS[kind])
        narrowest = "int8" if weights == "none" and extras.kv_cache_type == "int8" else weights
        limit = default_limit(narrowest, ours=extras.family is not None) if max_kl is None else max_kl
        count = sum(passage.kind == kind for passage in passages)
        scores[kind] = total.scores(count, weights, limit, source.decode)
    return scores


def _failures(scores: Mapping[str, Scores], agreements: Mapping[str, Agreement]) -> Iterator[str]:
    for kind, found in scores.items():
        if found.mean_kl is None:
            yield f"the logits for the {kind} are not all finite"
        elif not found.passed:
            yield f"the mean KL on the {kind} is {found.mean_kl:.3g}, above the limit of {found.max_kl:g}"
    yield from (f"the {name} differs" for name, agreement in agreements.items() if agreement.agrees is False)
