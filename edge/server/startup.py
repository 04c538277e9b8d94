"""Turns the models that a server is given into its offers and its pool.

Each model is loaded once, one at a time, so that every mistake shows at the start and not at a first request.
"""

import contextlib
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from edge.bundle.container import Bundle
from edge.bundle.footprint import PROCESS_BYTES
from edge.bundle.metadata import read_metadata
from edge.bundle.voice import Voice
from edge.engine import Engine
from edge.errors import BundleError, EdgeError, UsageError
from edge.model import LoadedModel
from edge.server import memory
from edge.server.lineup import Adapter, Entry
from edge.server.pool import EnginePool, PooledEngine
from edge.server.served import Offer
from edge.settings import BATCH_CACHE_MB, PREFIX_CACHE_MB, megabytes
from edge.speech.synthesizer import Synthesizer

_LOG = logging.getLogger("edge")


@dataclass
class _Loader:
    """Loads one model as it was when the server started, with the adapters that fit it."""

    entry: Entry
    engine_args: dict[str, Any]
    version: tuple[int, int]
    adapters: list[Adapter]

    def __call__(self) -> Engine:
        if _version(self.entry.path) != self.version:  # what the server says of it, and its size, may no longer hold
            raise BundleError(f"{self.entry.path} has changed since the server started: restart the server")
        with contextlib.ExitStack() as on_failure:
            engine = on_failure.enter_context(Engine(self.entry.path, **self.engine_args))
            engine.warm_up()
            for adapter in self.adapters:
                try:
                    engine._open().adapters.pin(adapter.source)
                except EdgeError as error:  # the model and its other adapters go on
                    _LOG.error("%s cannot be loaded: %s", adapter.name, error)
            on_failure.pop_all()
        return engine


def prepare(
    entries: Sequence[Entry], engine_args: Mapping[str, Any], voices: Sequence[str], max_bytes: int | None
) -> tuple[list[Offer], EnginePool]:
    """Return the offers, and a pool that holds the first model. Any `max_bytes` is for the whole process."""
    loaders = [
        _Loader(entry, _arguments_for(entry, entries, engine_args), _version(entry.path), []) for entry in entries
    ]
    if voices and not any("speech" in read_metadata(Bundle(entry.path)).tasks for entry in entries):
        raise UsageError("--voice is for a model that speaks: serve one, such as ResembleAI/chatterbox")
    bound = max_bytes or memory.default_bound()
    needs_estimates = len(entries) > 1 or max_bytes is not None
    engines = []
    for loader in loaders:
        peak_bytes = _budget(loader, bound, is_strict=max_bytes is not None) if needs_estimates else 0
        engines.append(PooledEngine(loader.entry.name, loader, peak_bytes))
    batch_bytes = megabytes("batch_cache_mb", engine_args.get("batch_cache_mb", BATCH_CACHE_MB))
    pool = EnginePool(engines, bound - PROCESS_BYTES, batch_bytes)

    offers: list[Offer] = []
    refusals: dict[Adapter, list[str]] = {adapter: [] for entry in entries for adapter in entry.adapters}
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(pool.close)
        for pooled, loader in reversed(list(zip(engines, loaders, strict=True))):
            offers[:0] = _try_out(pooled, loader, voices, refusals)
            if pooled is not engines[0]:
                pooled.drop()
                memory.return_freed_memory()
        for adapter, reasons in refusals.items():
            _require_one_base(adapter, loaders, reasons)
        pool.share_free_memory()
        on_failure.pop_all()
    return offers, pool


def read_voices(model: LoadedModel, files: Sequence[str]) -> dict[str, Voice]:
    """The voices by the names of their files."""
    voices = {Path(file).stem: Synthesizer(model, model.options, {}).voice(file) for file in files}
    if len(voices) < len(files):
        raise UsageError("two voices' files have the same name, by which requests choose: rename one")
    return voices


def _arguments_for(entry: Entry, entries: Sequence[Entry], engine_args: Mapping[str, Any]) -> dict[str, Any]:
    """Among several models, the draft model is the first one's, and `context` lowers only a context that is longer."""
    arguments = dict(engine_args)
    if entry is not entries[0]:
        arguments["draft_model"] = None
    if len(entries) > 1 and (wanted := arguments.get("context")):
        own = read_metadata(Bundle(entry.path)).context
        if own and own < wanted:
            arguments["context"] = None
    return arguments


def _budget(loader: _Loader, bound: int, *, is_strict: bool) -> int:
    """The bytes to set aside for a model. Under a strict bound, it is refused or its prefix cache is cut to fit."""
    entry = loader.entry
    arguments = loader.engine_args
    context = arguments.get("context")
    own_bytes = memory.model_bytes(entry.path, context, len(entry.adapters))
    if draft := arguments.get("draft_model"):
        own_bytes += memory.model_bytes(draft, context)
    spare_bytes = bound - PROCESS_BYTES - own_bytes
    if spare_bytes < 0:
        need = f"{entry.name} needs {math.ceil((PROCESS_BYTES + own_bytes) / 1e6)}MB at its full context"
        if is_strict:
            cure = "allow that, or give a smaller --context or a smaller model"
            raise UsageError(f"{need}, and --max-memory is {bound / 1e6:g}MB: {cure}")
        _LOG.warning("%s, which this machine may not have: a smaller --context takes less", need)
    if "completion" not in read_metadata(Bundle(entry.path)).tasks:
        return own_bytes

    cache_bytes: float = arguments.get("prefix_cache_mb", PREFIX_CACHE_MB) * 1e6
    if not 0 <= cache_bytes < math.inf:  # the engine refuses it
        return own_bytes
    if is_strict and cache_bytes > spare_bytes:
        _LOG.warning("--max-memory leaves %s only %d MB for its prefix cache", entry.name, spare_bytes // 1e6)
        cache_bytes = spare_bytes
        arguments["prefix_cache_mb"] = cache_bytes / 1e6
    return own_bytes + round(cache_bytes)


def _try_out(
    pooled: PooledEngine, loader: _Loader, voices: Sequence[str], refusals: Mapping[Adapter, list[str]]
) -> list[Offer]:
    """Load a model, and return its offer and those of the adapters that fit it. For any other, add to `refusals`."""
    engine = pooled.engine = pooled.load()
    model = engine._open()
    own_voices = read_voices(model, voices) if "speech" in model.tasks else {}
    base = Offer.of(pooled, model, engine._defaults.options, own_voices)
    offers = [base]
    for adapter in loader.entry.adapters:
        try:
            if "completion" not in model.tasks:
                raise UsageError(f"a model for {model.tasks[0]} takes no adapter at run time: merge it with --lora")
            loaded = model.adapters.pin(adapter.source)
        except EdgeError as error:
            refusals[adapter].append(f"For {pooled.name}, {error}")
            continue
        loader.adapters.append(adapter)
        # An adapter may bring the chat template that its base lacks.
        offers.append(replace(base, name=adapter.name, lora=adapter.source, tasks=loaded.text.metadata.tasks))
    return offers


def _require_one_base(adapter: Adapter, loaders: Sequence[_Loader], reasons: Sequence[str]) -> None:
    bases = [loader.entry.name for loader in loaders if adapter in loader.adapters]
    if not bases:
        raise UsageError(f"the adapter {adapter.name} fits no model. {'. '.join(reversed(reasons))}")
    if len(bases) > 1:
        raise adapter.in_doubt(bases)


def _version(path: Path) -> tuple[int, int]:
    """A value that differs once the file is written to or replaced."""
    try:
        status = path.stat()
    except OSError as error:
        raise BundleError(f"cannot read {path}: {error.strerror}") from error
    return status.st_size, status.st_mtime_ns
