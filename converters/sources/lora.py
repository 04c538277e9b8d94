"""A PEFT LoRA adapter, merged into a checkpoint's weights as their rows are read."""

import functools
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from converters.sources.config import Config
from converters.sources.repository import (
    LEGACY_TEMPLATE_FILE,
    TEMPLATE_FILE,
    TEMPLATE_FILES,
    TOKENIZER_FILES,
    Repository,
    StoredTensor,
)
from converters.weights import Floats, Weight
from edge.errors import CheckpointError

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_IN_PEFT = "merge the adapter with PEFT's merge_and_unload(), and convert the result"
# The other ways to start training, such as PiSSA, also change the base model's weights.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
# These settings chose what was trained and how. The stored weights show the outcome, so they need not be read.
_INERT = frozenset(
    """
    auto_mapping base_model_name_or_path bias ensure_weight_tying eva_config exclude_modules inference_mode
    layers_pattern layers_to_transform lora_dropout megatron_core modules_to_save peft_version qalora_group_size r
    rank_pattern revision target_modules task_type
    """.split()  # noqa: SIM905
)


class Lora:
    """An adapter in a folder or on the Hub. Like a checkpoint, it records which of its weights have been read."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        files = Repository(source, [CONFIG, *TOKENIZER_FILES, *TEMPLATE_FILES])
        self.files = files
        if not files.has(CONFIG):
            raise CheckpointError(f"{files.name} has no {CONFIG}: give a folder that PEFT's save_pretrained() wrote")
        values = files.json(CONFIG)
        config = Config({key: value for key, value in values.items() if key not in _INERT}, f"{files.name}/{CONFIG}")
        config.choice("peft_type", ["LORA"])
        self._alpha = config.get("lora_alpha", float, 8)
        self._alphas = config.child("alpha_pattern")
        self._patterns = config.get("alpha_pattern", dict, {})
        self._use_rslora = config.get("use_rslora", bool, False)
        self._use_dora = config.get("use_dora", bool, False)
        config.ignore("init_lora_weights")
        if values.get("init_lora_weights", True) not in _PLAIN_INITS:
            raise config.refuse("init_lora_weights", f"that needs a changed base model: {_IN_PEFT}")
        for key in config.unread():
            if values.get(key):
                raise config.refuse(key, f"edge-lm does not implement that: {_IN_PEFT}")
        self._read: set[str] = set()

    def require_files(self) -> None:
        """Fails now, and not at their first use, if the Hub's cache lacks the weights or may lack another file."""
        for name in (WEIGHTS, TEMPLATE_FILE, "tokenizer.json", "tokenizer_config.json"):
            self.files.has(name)

    @functools.cached_property
    def _tensors(self) -> dict[str, StoredTensor]:
        advice = "edge-lm never reads pickles, so save the adapter again with a current PEFT"
        return {_canonical_name(name): stored for name, stored in self.files.tensors([WEIGHTS], advice).items()}

    def merged(self, weight: Weight) -> Weight:
        """The weight with the adapter's change added. It is the same object if the adapter leaves it alone."""
        module, _, kind = _canonical_name(weight.name).rpartition(".")
        if whole := self._optional_weight(f"{module}.{kind}", weight.shape):
            weight = replace(whole, name=weight.name)
        if kind != "weight" or len(weight.shape) != 2:
            return weight
        outputs, inputs = weight.shape
        if down := self._optional_weight(f"{module}.lora_A.weight", (None, inputs)):
            up = self._required_weight(f"{module}.lora_B.weight", (outputs, down.shape[0]))
            weight = _plus_product(weight, up, down.scaled(self._scale(down)))
            if self._use_dora:
                weight = _with_lengths(weight, self._required_weight(f"{module}.lora_magnitude_vector", (outputs,)))
        elif tokens := self._optional_weight(f"{module}.lora_embedding_A", (None, outputs)):
            features = self._required_weight(f"{module}.lora_embedding_B", (inputs, tokens.shape[0]))
            left = tokens.transposed(1, 0)
            right = features.transposed(1, 0).scaled(self._scale(tokens))
            weight = _plus_product(weight, left, right)
        return weight

    @property
    def has_tokenizer(self) -> bool:
        """Whether a tokenizer was saved with the adapter. It then takes the place of the base model's."""
        return self.files.has("tokenizer.json")

    @property
    def has_template(self) -> bool:
        """Whether a chat template was saved with the adapter. It then takes the place of the base model's."""
        if self.files.has(TEMPLATE_FILE) or self.files.is_known_to_have(LEGACY_TEMPLATE_FILE):
            return True
        return bool(self.files.json("tokenizer_config.json").get("chat_template"))

    @property
    def tokenizer_overrides(self) -> dict[str, Any]:
        """The template and the named tokens of its tokenizer_config.json. They count even without a tokenizer.json."""
        config = self.files.json("tokenizer_config.json")
        return {key: value for key, value in config.items() if key == "chat_template" or key.endswith("_token")}

    @property
    def rank(self) -> int:
        """The highest rank among the adapter's modules."""
        shapes = [stored.shape for name, stored in self._tensors.items() if name.endswith(".lora_A.weight")]
        return max((shape[0] for shape in shapes if shape), default=1)

    def factors(self, shapes: Mapping[str, tuple[int, int]]) -> dict[str, tuple[Floats, Floats]]:
        """The factors to apply at run time, for each module in `shapes` that the adapter changes.

        They are [inputs, rank] and [rank, outputs], and the first includes the scale.
        """
        found = {}
        for name, (outputs, inputs) in shapes.items():
            if down := self._optional_weight(f"{_canonical_name(name)}.lora_A.weight", (None, inputs)):
                up = self._required_weight(f"{_canonical_name(name)}.lora_B.weight", (outputs, down.shape[0]))
                found[name] = down.scaled(self._scale(down)).read().T, up.read().T
        self.require_all_read("the bundle", f"merge it with `edge convert --lora {self.files.name}`")
        return found

    def ignore(self, weight_name: str) -> None:
        """Count the adapter's weights for a module as read, because the model does not use that module."""
        module = _canonical_name(weight_name).rpartition(".")[0]
        self._read.update(name for name in self._tensors if name.startswith(f"{module}."))

    def require_all_read(self, base: str, cure: str = _IN_PEFT) -> None:
        if not self._tensors:
            raise CheckpointError(f"{self.files.name}/{WEIGHTS} holds no weights: save the adapter again")
        if left := sorted(self._tensors.keys() - self._read):
            raise CheckpointError(
                f"{self.files.name} has {self._tensors[left[0]].name}, for which {base} has no place: if it was "
                f"trained on this model, {cure}"
            )

    def _scale(self, factor: Weight) -> float:
        """The scale of a module's update, given its first factor, which has a row for each rank."""
        module = factor.name.removeprefix("base_model.model.").rpartition(".lora_")[0]
        rank = factor.shape[0]
        try:
            key = next((key for key in self._patterns if re.fullmatch(rf"(.*\.)?({key})", module)), None)
        except re.error as error:
            raise CheckpointError(f"{self.files.name}/{CONFIG} has an invalid alpha_pattern: {error}") from error
        alpha = self._alpha if key is None else self._alphas.get(key, float)
        return float(alpha / (rank**0.5 if self._use_rslora else rank))

    def _optional_weight(self, name: str, shape: tuple[int | None, ...]) -> Weight | None:
        """Read a weight, or return None if the adapter lacks it. A None in `shape` stands for the rank."""
        stored = self._tensors.get(name)
        if stored is None:
            return None
        sizes = zip(shape, stored.shape, strict=False)
        if len(shape) != len(stored.shape) or not all(found and wanted in (None, found) for wanted, found in sizes):
            needed = ", ".join(str(size or "rank") for size in shape)
            raise CheckpointError(
                f"{stored.name} in {self.files.name} has shape {list(stored.shape)}, but the model calls for "
                f"[{needed}]: use the model that it was trained on or, if it adds tokens, {_IN_PEFT}"
            )
        self._read.add(name)
        return stored.weight()

    def _required_weight(self, name: str, shape: tuple[int, ...]) -> Weight:
        weight = self._optional_weight(name, shape)
        if weight is None:
            raise CheckpointError(f"{self.files.name} lacks the weight {name}: save the adapter again")
        return weight


def _canonical_name(name: str) -> str:
    """A weight's name without the levels that PEFT adds, or that differ between a saved and a loaded model."""
    parts = [part for part in name.split(".") if part not in ("base_model", "base_layer", "model", "vision_model")]
    return ".".join(parts).replace("language_model.lm_head", "lm_head").replace("_vector.weight", "_vector")


def _plus_product(weight: Weight, left: Weight, right: Weight) -> Weight:
    def rows(start: int, stop: int) -> Floats:
        return weight.rows(start, stop) + _read_cached(left)[start:stop] @ _read_cached(right)

    return replace(weight, rows=rows)


@functools.lru_cache(maxsize=2)
def _read_cached(factor: Weight) -> Floats:
    """Read a factor through a cache: a weight's pieces are read in a row, and all need the same two factors."""
    return factor.read()


def _with_lengths(weight: Weight, lengths: Weight) -> Weight:
    """Rescale each row to the given length, since DoRA learns a row's length apart from its direction."""

    def rows(start: int, stop: int) -> Floats:
        directions = weight.rows(start, stop)
        norms = np.linalg.norm(directions, axis=1).clip(1e-30)
        factors = lengths.rows(start, stop) / norms
        scaled: Floats = directions * factors[:, None]
        return scaled

    return replace(weight, rows=rows)
