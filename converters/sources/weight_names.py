"""Tells which weight a stored name means, however the model was wrapped or laid out when it was saved."""

import re
from collections.abc import Collection, Iterable, Mapping

from converters.sources.repository import StoredTensor
from edge.errors import CheckpointError

# Levels of a name that older versions of transformers have, and newer ones do not.
_OLDER_LEVELS = {"vision_tower.vision_model": "vision_tower", "language_model.lm_head": "lm_head"}
# Older versions also stored these, which the settings determine.
_BUFFER = re.compile(r"(.+\.)?(rotary_emb\w*\.\w*(inv_freq|_cached)|position_ids)")
# A head that training put beside the model's own, for a value, a reward or later tokens. A classifier's `score` is not
# one: it takes the place of the model's head, so that model writes no text.
_OTHER_HEAD = re.compile(r"(?!lm_head\.)\w+_heads?\..+")
# What torch.compile, DDP, FSDP, activation checkpointing, TRL and PEFT call the module that they wrap.
_WRAPPER = re.compile(r"(?:^|(?<=\.))(_orig_mod|module|_\w+_wrapped_module|pretrained_model|base_model)\.")


def canonical(name: str) -> str:
    """The one spelling of the name of a weight or a module.

    It has no level called `model`. Each class of transformers that wraps another adds one, and transformers adds or
    drops it as it loads.
    """
    name = ".".join(level for level in name.split(".") if level != "model")
    for older, newer in _OLDER_LEVELS.items():
        name = name.replace(older, newer)
    return name


def by_canonical_name(tensors: Iterable[StoredTensor]) -> dict[str, StoredTensor]:
    found: dict[str, StoredTensor] = {}
    for stored in tensors:
        first = found.setdefault(canonical(stored.name), stored)
        if first is not stored:
            problem = f"{first.name} and {stored.name} are two names for one weight"
            raise CheckpointError(f"{problem}: check that all the files in {stored.file.parent} come from one release")
    return found


def wrapper_of(wanted: str, names: Iterable[str]) -> str | None:
    """The level that a training wrapper has left in the name of the `wanted` weight, if any. Names are canonical."""
    for name in names:
        match = _WRAPPER.search(name)
        if match and _WRAPPER.sub("", name) == wanted:
            return match[1]
    return None


def unaccounted(tensors: Mapping[str, StoredTensor], read: Collection[str]) -> list[str]:
    """The stored names of the tensors that were not `read`, and that might change the logits."""
    modules_in_use = {name.partition(".")[0] for name in read}

    def is_harmless(name: str) -> bool:
        is_other_head = bool(_OTHER_HEAD.fullmatch(name)) and name.partition(".")[0] not in modules_in_use
        return is_other_head or bool(_BUFFER.fullmatch(name))

    return sorted(stored.name for name, stored in tensors.items() if not (name in read or is_harmless(name)))
