"""Spells Gemma's spaces as spaces, since LiteRT-LM matches a grammar against each token's spelling.

With `▁` for a space, a grammar could neither demand one nor forbid one. Every token keeps its id, and so does every
text. docs/reference/bundle-format.md says why other tokenizers stay as they are.
"""

import collections
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from converters.sources.tokenizer import read_vocabulary
from edge.bundle.tokenizing import SPACE_MARK, unmarked

Json = dict[str, Any]
Merge = tuple[str, str]

_SPACE_TO_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
_MARK_TO_SPACE = {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "}
_AT_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
_AT_LINE_BREAKS = {"type": "Split", "pattern": {"Regex": r"\n+"}, "behavior": "Isolated", "invert": False}


def with_plain_spaces(definition: Json) -> Json:
    """A tokenizer.json that marks no spaces, if that is sure to give the same ids. Any other comes back as it is."""
    if not _can_respell(definition):
        return definition
    model = definition["model"]
    used = _used_merges(list(_merges(model)))
    respelled = {
        "vocab": {unmarked(piece): token for piece, token in model["vocab"].items()},
        "merges": [(unmarked(left), unmarked(right)) for left, right in used],
    }
    *earlier, _ = _steps(definition["normalizer"], "normalizers")
    pre_tokenizer = definition.get("pre_tokenizer")
    return definition | {
        "normalizer": {"type": "Sequence", "normalizers": [*earlier, _MARK_TO_SPACE]},
        "pre_tokenizer": None if pre_tokenizer == _AT_SPACES else pre_tokenizer,  # it found no space until now
        "model": model | respelled,
    }


def plain_spellings(definition: Mapping[str, Any]) -> dict[int, str]:
    """Each id's piece in a tokenizer.json, which is the same before and after `with_plain_spaces`."""
    return {token: unmarked(piece) for piece, token in read_vocabulary(definition).items()}


def _can_respell(definition: Json) -> bool:
    model = definition["model"]
    normalizers = _steps(definition.get("normalizer"), "normalizers")
    has_gemmas_steps = (
        "merges" in model
        and SPACE_MARK in model["vocab"]  # or a space would fall back to other bytes
        and not any(map(model.get, ("continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")))
        and normalizers[-1:] == [_SPACE_TO_MARK]
        and all(step["type"] != "Prepend" for step in normalizers)
        and definition.get("pre_tokenizer") in (None, _AT_SPACES, _AT_LINE_BREAKS)
        and _steps(definition.get("decoder"), "decoders")[:1] == [_MARK_TO_SPACE]
    )
    if not has_gemmas_steps or any(map(_depends_on_marks, definition["added_tokens"])):
        return False
    spellings = {*model["vocab"], *(token["content"] for token in definition["added_tokens"])}
    return len(set(map(unmarked, spellings))) == len(spellings)


def _depends_on_marks(added_token: Json) -> bool:
    """Whether an added token could lose its id, or be found in other places."""
    takes_spaces = added_token["normalized"] and (added_token["lstrip"] or added_token["rstrip"])
    return bool(takes_spaces or SPACE_MARK in added_token["content"])


def _merges(model: Json) -> Iterator[Merge]:
    """The merges as pairs. Among strings, `tokenizers` passes over the heading of a merges.txt."""
    for merge in model["merges"]:
        if isinstance(merge, str) and merge.startswith("#version"):
            continue
        left, right = merge.split(" ") if isinstance(merge, str) else merge
        yield left, right


def _used_merges(merges: Sequence[Merge]) -> list[Merge]:
    """Leave out the merges that no text leads to, which are over half of Gemma's.

    Those with spaces must be stored as pairs, and each pair takes far more memory to load than a string does. Within
    any text a token's characters merge as they do alone, so only one of its merges ever makes it.
    """
    ranks = {merge: rank for rank, merge in enumerate(merges)}
    ways = collections.Counter(left + right for left, right in merges)
    last_merges = {piece: _last_merge(piece, ranks) for piece, count in ways.items() if count > 1}
    return [merge for merge in merges if last_merges.get("".join(merge)) in (merge, None)]


def _last_merge(piece: str, ranks: Mapping[Merge, int]) -> Merge | None:
    """The merge with which BPE makes the piece of its characters, if it does."""
    never = sys.maxsize
    parts = list(piece)
    next_ranks = [ranks.get(pair, never) for pair in itertools.pairwise(parts)]
    while (lowest := min(next_ranks)) != never:
        if len(next_ranks) == 1:
            return parts[0], parts[1]
        index = next_ranks.index(lowest)
        parts[index] += parts.pop(index + 1)
        del next_ranks[index]
        if index > 0:
            next_ranks[index - 1] = ranks.get((parts[index - 1], parts[index]), never)
        if index < len(next_ranks):
            next_ranks[index] = ranks.get((parts[index], parts[index + 1]), never)
    return None


def _steps(stage: Json | None, key: str) -> list[Json]:
    """The steps of a normalizer or a decoder, in order. A Sequence lists its own under `key`."""
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    return [step for part in stage[key] for step in _steps(part, key)]
