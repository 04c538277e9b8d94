"""How an engine is asked to run its bundle: the arguments of `Engine`, their checks, and which of them may change."""

import dataclasses
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from edge.arguments import Check, integer, one_of, real
from edge.backends import choice
from edge.errors import UsageError
from edge.executor import EngineConfig

PREFIX_CACHE_MB = 128
BATCH_CACHE_MB = 1024

_LIVE = ("threads", "prefill_chunk_size", "cache_increment", "prefix_cache_mb", "batch_cache_mb")
# These decide what is compiled, and what each open chat's cache is like.
_FIXED = ("model", "runtime", "backend", "vision_backend", "audio_backend", "activation_data_type", "draft_model")
_check_megabytes = real("0 or more", lambda value: 0 <= value < math.inf)


@dataclass(frozen=True)
class EngineSettings:
    """As the caller gave them. None leaves a choice to edge-lm."""

    backend: str
    vision_backend: str | None
    audio_backend: str | None
    activation_data_type: str | None
    threads: int | None
    context: int | None
    prefill_chunk_size: int | None
    cache_increment: int | None
    prefix_cache_mb: float | None
    batch_cache_mb: float | None

    def checked(self) -> EngineConfig:
        """Raises UsageError for a value that is not allowed."""
        return EngineConfig(
            threads=self._optional(integer(1), "threads") or _default_threads(),
            context=self._optional(integer(2), "context"),
            chunk_size=self._optional(integer(1), "prefill_chunk_size"),
            cache_increment=self._optional(integer(1), "cache_increment"),
            backend=one_of(choice.KINDS)("backend", self.backend),
            vision_backend=self._optional(one_of(choice.KINDS), "vision_backend"),
            audio_backend=self._optional(one_of(choice.KINDS), "audio_backend"),
            activations=self._optional(one_of(choice.ACTIVATIONS), "activation_data_type"),
            prefix_cache_bytes=self._bytes("prefix_cache_mb", PREFIX_CACHE_MB),
            batch_cache_bytes=self._bytes("batch_cache_mb", BATCH_CACHE_MB),
        )

    def updated(self, changes: Mapping[str, Any]) -> tuple["EngineSettings", dict[str, Any]]:
        """These settings with those of `changes` that are settings, and the rest, which are generation options."""
        if "context" in changes:
            raise UsageError("context is fixed when the engine loads: set max_context for a lower limit")
        if fixed := [name for name in _FIXED if name in changes]:
            raise UsageError(f"{fixed[0]} is fixed when the engine loads: save the chats, and restore them in another")
        live = {name: value for name, value in changes.items() if name in _LIVE}
        options = {name: value for name, value in changes.items() if name not in _LIVE}
        return dataclasses.replace(self, **live), options

    def _bytes(self, name: str, default_mb: float) -> int:
        value = getattr(self, name)
        return megabytes(name, default_mb if value is None else value)

    def _optional(self, check: Check, name: str) -> Any:
        value = getattr(self, name)
        return None if value is None else check(name, value)


def megabytes(name: str, value: Any) -> int:
    """Check a setting that is given in MB, and return it in bytes."""
    return int(_check_megabytes(name, value) * 1e6)


def _default_threads() -> int:
    """Every usable core up to 4, and half of any more up to 8: the others tend to be hyperthreads or slow cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, max(4, cores // 2), 8)
