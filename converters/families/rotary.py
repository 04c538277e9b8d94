"""Rotary frequencies, from either spelling: `rope_parameters`, or `rope_theta` with `rope_scaling`."""

import math
from collections.abc import Mapping

import numpy as np

from converters.sources.config import Config
from converters.specs import Rotary
from converters.weights import Floats
from edge.errors import CheckpointError

_FIRST_CONTEXT = "original_max_position_embeddings"  # what the model was trained on before its positions were scaled
_KINDS = {kind: kind for kind in ("default", "linear", "llama3", "longrope", "proportional", "yarn")}


def read_rotary(
    config: Config, head_size: int, *, partial: bool = False, aliases: Mapping[str, str] | None = None
) -> Rotary:
    """`partial` is for a family that can rotate a part of each head. `aliases` are its own names for the kinds."""
    config.ignore("rope_parameters")  # where both are present, transformers takes rope_scaling
    rope = config.child("rope_scaling" if config.get("rope_scaling", dict, {}) else "rope_parameters")
    if partial:
        fraction = rope.positive("partial_rotary_factor", config.positive("partial_rotary_factor", 1.0))
        head_size = int(head_size * min(fraction, 1))
    else:
        config.expect(partial_rotary_factor=1)
    longest = config.size("max_position_embeddings", 2048)
    first = config.size(_FIRST_CONTEXT, rope.size(_FIRST_CONTEXT, longest))
    return rotary_from(rope, head_size, config.positive("rope_theta", 10_000.0), (first, longest), aliases)


def rotary_from(
    rope: Config,
    size: int,
    theta: float | None = None,
    contexts: tuple[int, int] | None = None,
    aliases: Mapping[str, str] | None = None,
) -> Rotary:
    """For `size` entries of a head. `contexts` are the first and the longest, which some kinds need."""
    if size % 2:
        raise CheckpointError(f"config.json rotates {size} entries of each head, but that needs an even head_dim")
    theta = rope.positive("rope_theta", theta)
    waves, kinds = frequencies(theta, size), _KINDS | dict(aliases or {})
    rope.ignore("type")
    kind = kinds[rope.choice("rope_type" if "rope_type" in rope else "type", kinds, "default")]
    if kind == "proportional":  # the slowest waves stand still
        waves[int(rope.positive("partial_rotary_factor", 1.0) * size // 2) :] = 0
        return _rotary(waves / rope.positive("factor", 1.0))
    if not rope.was_read("partial_rotary_factor"):
        rope.expect(partial_rotary_factor=1)
    if kind in ("default", "linear"):
        return _rotary(waves / (rope.positive("factor") if kind == "linear" else 1))
    first = contexts[0] if contexts else rope.size(_FIRST_CONTEXT)
    factor = rope.positive("factor", contexts[1] / first if contexts and kind != "llama3" else None)
    if kind == "longrope":
        return _longrope(waves, rope, first, factor)
    return _yarn(waves, rope, first, factor, theta) if kind == "yarn" else _llama3(waves, rope, first, factor)


def frequencies(theta: float, size: int) -> Floats:
    return np.reciprocal(np.power(theta, np.arange(0, size, 2, dtype=np.float32) / size, dtype=np.float32))


def _rotary(waves: np.typing.ArrayLike, scale: float = 1.0) -> Rotary:
    return Rotary(tuple(np.asarray(waves, np.float32).tolist()), scale=scale)


def _llama3(waves: Floats, rope: Config, first: int, factor: float) -> Rotary:
    """Slows the waves that turn few times within the first context, and blends those in between."""
    bounds = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    kept = np.interp(waves * (first / (2 * math.pi)), bounds, [0, 1])
    return _rotary(waves * (kept + (1 - kept) / factor))


def _yarn(waves: Floats, rope: Config, first: int, factor: float, theta: float) -> Rotary:
    """The same idea, with a blend that is linear in the waves' indices, and sharper scores."""
    turns = rope.positive("beta_fast", 32), rope.positive("beta_slow", 1)
    low, high = (len(waves) * math.log(first / (2 * math.pi * count), theta) for count in turns)
    if rope.get("truncate", bool, True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(waves) - 1)
    slowed = np.clip((np.arange(len(waves)) - low) / (high - low or 1e-3), 0, 1)
    scale = rope.positive("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return _rotary(waves * (1 - slowed + slowed / factor), scale)


def _longrope(waves: Floats, rope: Config, first: int, factor: float) -> Rotary:
    """One divisor for each wave while a sequence fits the first context, and another once it does not."""

    def divided(key: str) -> tuple[float, ...]:
        if min(divisors := rope.numbers(key, len(waves))) <= 0:
            raise rope.refuse(key, "each should be above 0")
        return _rotary(waves / np.asarray(divisors, np.float32)).frequencies

    scale = rope.positive("attention_factor", math.sqrt(1 + math.log(max(factor, 1), max(first, 2))))
    return Rotary(divided("short_factor"), scale=scale, switch=first, long_frequencies=divided("long_factor"))
