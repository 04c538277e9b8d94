"""Rotary frequencies, from either spelling: `rope_parameters`, or `rope_theta` with `rope_scaling`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from converters.sources.config import Config
from converters.specs import Rotary
from converters.weights import Floats
from edge.errors import CheckpointError

_ORIGINAL_CONTEXT = "original_max_position_embeddings"  # what the model was trained on before its positions were scaled
_ROPE_TYPES = {name: name for name in ("default", "factors", "linear", "llama3", "longrope", "proportional", "yarn")}


def read_rotary(
    config: Config, head_size: int, *, partial: bool = False, aliases: Mapping[str, str] | None = None
) -> Rotary:
    """A decoder's rotary positions, from its config.

    `partial` is for a family that can rotate a part of each head. `aliases` are its own names for rope types.
    """
    rope = _rope_settings(config)
    if partial:
        fraction = rope.positive("partial_rotary_factor", config.positive("partial_rotary_factor", 1.0))
        head_size = int(head_size * min(fraction, 1))
    else:
        config.expect(partial_rotary_factor=1)
    longest = config.size("max_position_embeddings", 2048)
    original_context = config.size(_ORIGINAL_CONTEXT, rope.size(_ORIGINAL_CONTEXT, longest))
    return rotary_from(rope, head_size, config.positive("rope_theta", 10_000.0), (original_context, longest), aliases)


def with_picture_axes(config: Config, rotary: Rotary, usual_sections: Sequence[int]) -> Rotary:
    """Interleaved M-RoPE: the frequencies follow time, the row and the column in turn.

    `mrope_section` says how many each axis has. Once the row or the column has had its share, time takes its turns.
    """
    sections = _rope_settings(config).numbers("mrope_section", 3, usual_sections)
    turns = (divmod(index, 3) for index in range(len(rotary.frequencies)))
    return replace(rotary, picture_axes=tuple(axis if turn < sections[axis] else 0 for turn, axis in turns))


def read_axial_rotary(config: Config, head_size: int, usual_theta: float) -> Rotary:
    """A vision tower's rotary positions: half of each head turns with a patch's column, and half with its row."""
    rope = config.child("rope_parameters")
    rope.choice("rope_type", ["axial", "default"], "axial")  # the released files say "default" for the same thing
    return replace(_rotary(frequencies(rope.positive("rope_theta", usual_theta), head_size // 2)), axes=2)


def _rope_settings(config: Config) -> Config:
    config.ignore("rope_parameters")  # where both are present, transformers takes rope_scaling
    return config.child("rope_scaling" if config.get("rope_scaling", dict, {}) else "rope_parameters")


def rotary_from(
    rope: Config,
    size: int,
    theta: float | None = None,
    contexts: tuple[int, int] | None = None,
    aliases: Mapping[str, str] | None = None,
) -> Rotary:
    """The rotary positions for `size` entries of a head, from one `rope_parameters` object.

    `contexts` are the original and the longest context length, which some rope types need.
    """
    if size % 2:
        raise CheckpointError(f"config.json rotates {size} entries of each head, but that needs an even head_dim")
    theta = rope.positive("rope_theta", theta)
    inv_freq = frequencies(theta, size)
    rope_types = _ROPE_TYPES | dict(aliases or {})
    rope.ignore("type")
    type_key = "rope_type" if "rope_type" in rope else "type"
    rope_type = rope_types[rope.choice(type_key, rope_types, "default")]
    if rope_type == "proportional":  # the lowest frequencies become 0, so their entries do not rotate
        rotating = int(rope.positive("partial_rotary_factor", 1.0) * size // 2)
        inv_freq[rotating:] = 0
        return _rotary(inv_freq / rope.positive("factor", 1.0))
    if not rope.was_read("partial_rotary_factor"):
        rope.expect(partial_rotary_factor=1)
    if rope_type == "default":
        return _rotary(inv_freq)
    if rope_type == "linear":
        return _rotary(inv_freq / rope.positive("factor"))
    if rope_type == "factors":  # not one of transformers' types: GGUF stores a divisor for each frequency
        return _rotary(inv_freq / np.asarray(rope.numbers("factors", len(inv_freq)), np.float32))
    original_context = contexts[0] if contexts else rope.size(_ORIGINAL_CONTEXT)
    if rope_type == "llama3":
        return _llama3(inv_freq, rope, original_context, rope.positive("factor"))
    default_factor = contexts[1] / original_context if contexts else None
    factor = rope.positive("factor", default_factor)
    if rope_type == "longrope":
        return _longrope(inv_freq, rope, original_context, factor)
    return _yarn(inv_freq, rope, original_context, factor, theta)


def frequencies(theta: float, size: int) -> Floats:
    """The unscaled frequencies, which transformers calls `inv_freq`."""
    return np.reciprocal(np.power(theta, np.arange(0, size, 2, dtype=np.float32) / size, dtype=np.float32))


def _rotary(inv_freq: np.typing.ArrayLike, scale: float = 1.0) -> Rotary:
    return Rotary(tuple(np.asarray(inv_freq, np.float32).tolist()), scale=scale)


def _llama3(inv_freq: Floats, rope: Config, original_context: int, factor: float) -> Rotary:
    """Divide the frequencies that turn few times in the original context by `factor`, and blend the middle ones."""
    bounds = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    kept = np.interp(inv_freq * (original_context / (2 * math.pi)), bounds, [0, 1])
    return _rotary(inv_freq * (kept + (1 - kept) / factor))


def _yarn(inv_freq: Floats, rope: Config, original_context: int, factor: float, theta: float) -> Rotary:
    """YaRN: like `_llama3`, but the blend is linear in the frequencies' indices, and the scores are sharpened."""

    def index_of(rotations: float) -> float:
        """The index of the frequency that turns this many times within the original context."""
        return len(inv_freq) * math.log(original_context / (2 * math.pi * rotations), theta)

    beta_fast = rope.positive("beta_fast", 32)
    beta_slow = rope.positive("beta_slow", 1)
    low = index_of(beta_fast)
    high = index_of(beta_slow)
    if rope.get("truncate", bool, True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, 2 * len(inv_freq) - 1)
    slowed = np.clip((np.arange(len(inv_freq)) - low) / (high - low or 1e-3), 0, 1)
    scale = rope.positive("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return _rotary(inv_freq * (1 - slowed + slowed / factor), scale)


def _longrope(inv_freq: Floats, rope: Config, original_context: int, factor: float) -> Rotary:
    """LongRoPE: each frequency has one divisor while a sequence fits the original context, and another after that."""

    def divided(key: str) -> tuple[float, ...]:
        divisors = rope.numbers(key, len(inv_freq))
        if min(divisors) <= 0:
            raise rope.refuse(key, "each should be above 0")
        return _rotary(inv_freq / np.asarray(divisors, np.float32)).frequencies

    scale = rope.positive("attention_factor", math.sqrt(1 + math.log(max(factor, 1), max(original_context, 2))))
    return Rotary(
        divided("short_factor"), scale=scale, switch=original_context, long_frequencies=divided("long_factor")
    )
