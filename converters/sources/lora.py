"""A PEFT LoRA adapter, merged into a checkpoint's weights as their rows are read."""

import functools
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from converters.sources import advice, trained_tokens
from converters.sources.adapter_weights import FROZEN, AdapterWeights
from converters.sources.config import Config
from converters.sources.repository import (
    LEGACY_TEMPLATE_FILE,
    TEMPLATE_FILE,
    TEMPLATE_FILES,
    TOKENIZER_FILES,
    Repository,
)
from converters.sources.trained_tokens import TokenIndices, TrainedTokens
from converters.sources.weight_names import canonical
from converters.weights import Floats, Weight, stack
from edge.errors import CheckpointError

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_SMALL_FILES = [CONFIG, *TOKENIZER_FILES, *TEMPLATE_FILES]
_IN_PEFT = "merge the adapter with PEFT's merge_and_unload(), and convert the result"
_TABLES = ("embed_tokens", "lm_head", "proj_out")  # the modules that have a row for each token
# The types of adapter, each with the key under which it lists the tokens whose rows it trains.
_TOKEN_KEYS = {"LORA": "trainable_token_indices", "TRAINABLE_TOKENS": "token_indices"}
# The other ways to start training, such as PiSSA, also change the base model's weights.
_PLAIN_INITS = (True, False, "gaussian", "eva", "mica", "nora", "orthogonal")
# These settings chose what was trained and how. The stored weights show the outcome, so they need not be read.
_INERT = frozenset(
    """
    auto_mapping bias ensure_weight_tying eva_config exclude_modules fan_in_fan_out inference_mode init_weights
    layers_pattern layers_to_transform lora_bias megatron_core qalora_group_size r rank_pattern runtime_config
    target_modules task_type
    """.split()  # noqa: SIM905
)


def download_adapter(hub_id: str, revision: str | None) -> Path:
    """Download an adapter at one commit, and return its folder in the Hub's cache."""
    files = Repository(hub_id, _SMALL_FILES, revision)
    files.fetch([WEIGHTS])
    return files.folder


class Lora:
    """An adapter in a folder or on the Hub. Like a checkpoint, it records which of its weights have been read."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        files = Repository(source, _SMALL_FILES)
        self.files = files
        if not files.has(CONFIG):
            cure = advice.for_subfolders(files, [CONFIG]) or "give a folder that PEFT's save_pretrained() wrote"
            raise CheckpointError(f"{files.name} has no {CONFIG}: {cure}")
        values = files.json(CONFIG)
        self.base = str(values.get("base_model_name_or_path") or "")  # as it was named in training
        config = Config({key: value for key, value in values.items() if key not in _INERT}, f"{files.name}/{CONFIG}")
        kind = config.choice("peft_type", _TOKEN_KEYS)
        self._token_indices = TokenIndices(config, _TOKEN_KEYS[kind], values.get(_TOKEN_KEYS[kind]))
        self._whole_modules = tuple(canonical(str(name)) for name in config.get("modules_to_save", list, []))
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

    def require_files(self) -> None:
        """Fails now, and not at their first use, if the Hub's cache lacks the weights or may lack another file."""
        for name in (WEIGHTS, TEMPLATE_FILE, "tokenizer.json", "tokenizer_config.json"):
            self.files.has(name)

    @functools.cached_property
    def _weights(self) -> AdapterWeights:
        cure = "edge-lm never reads pickles, so save the adapter again with a current PEFT"
        return AdapterWeights(self.files.name, self.files.tensors([WEIGHTS], cure).values())

    def merged(self, weight: Weight) -> Weight:
        """The weight with the adapter's change added."""
        module, _, kind = canonical(weight.name).rpartition(".")
        if kind == "weight":
            weight = self._copy_of(module, weight.shape, weight.name) or weight
        elif whole := self._weights.optional(f"{module}.{kind}", weight.shape):
            weight = replace(whole, name=weight.name)
        if kind == "bias":
            return self._with_bias_update(module, weight)
        if kind != "weight" or len(weight.shape) != 2:
            return weight
        tokens = self._trained_tokens(module, weight.shape[1])
        return self._with_update(module, self._with_tokens(weight, weight.shape[0], tokens))

    def vocabulary_size(self, stored: int) -> int:
        """The number of tokens that the adapter was trained with, given the number that the base model has.

        PEFT records no size. But it saves a table that was resized, or else the adapter lists the new tokens.
        """
        highest = stored - 1
        for name, tensor in self._weights.stored.items():
            module, _, kind = name.rpartition(".")
            if not module.endswith(_TABLES):
                continue
            if kind in ("weight", FROZEN) and tensor.shape:
                return tensor.shape[0]
            if kind == trained_tokens.VALUES:
                highest = max([highest, *self._token_indices.of(module)])
        return highest + 1

    def merged_tables(self, embedding: Weight, head: Weight, tied: bool) -> tuple[Weight, Weight]:
        """The embedding and the output head with the adapter's changes, at the size that they had in training."""
        count = self.vocabulary_size(embedding.shape[0])
        width = embedding.shape[1]
        embedding_module = _module_of(embedding)
        head_module = _module_of(head)
        embedding_tokens = self._trained_tokens(embedding_module, width)
        head_tokens = self._trained_tokens(head_module, width)
        if tied and not head_tokens and not head_module.endswith(self._whole_modules):
            head_tokens = embedding_tokens
            self._weights.ignore(f"{head_module}.{trained_tokens.VALUES}")  # a copy of the embedding's

        def merged(table: Weight, tokens: TrainedTokens | None, other_module: str) -> Weight:
            module = _module_of(table)
            copy = self._copy_of(module, (count, width), table.name)
            if tied and not copy:  # PEFT may save what the two share only once
                copy = self._weights.optional(f"{other_module}.{FROZEN}", (count, width))
            start = replace(copy or table, name=table.name)
            return self._with_update(module, self._with_tokens(start, count, tokens))

        return merged(embedding, embedding_tokens, head_module), merged(head, head_tokens, embedding_module)

    def _copy_of(self, module: str, shape: tuple[int, ...], name: str) -> Weight | None:
        """The module's whole weight, if the adapter holds it: as it was trained, or else as it was before."""
        frozen = self._weights.optional(f"{module}.{FROZEN}", shape)
        copy = self._weights.optional(f"{module}.weight", shape) or frozen
        return replace(copy, name=name) if copy else None

    def _trained_tokens(self, module: str, width: int) -> TrainedTokens | None:
        ids = self._token_indices.of(module)
        values = self._weights.optional(f"{module}.{trained_tokens.VALUES}", (len(ids), width)) if ids else None
        return TrainedTokens(ids, values) if values else None

    def _with_tokens(self, table: Weight, count: int, tokens: TrainedTokens | None) -> Weight:
        """The table with `count` rows, and with the trained ones in their places. Each new row must be among those."""
        stored, width = table.shape
        ids = tokens.ids if tokens else []
        if ids and max(ids) >= count:
            problem = f"trains the token {max(ids)}, but {table.name} has {count} rows"
            raise CheckpointError(f"{self.files.name} {problem}: use the model that it was trained on")
        if sum(token >= stored for token in set(ids)) < count - stored:
            raise CheckpointError(
                f"{self.files.name} was trained with {count:,} tokens or more, but holds no values for some rows of "
                f"{table.name} after the model's {stored:,}: save it with save_embedding_layers=True, or {_IN_PEFT}"
            )
        if count < stored:
            table = table.part(0, count)
        elif count > stored:
            shape = (count - stored, width)
            table = stack(table.name, [table, Weight.computed(table.name, shape, lambda: np.zeros(shape))])
        return tokens.placed_in(table) if tokens else table

    def _with_update(self, module: str, weight: Weight) -> Weight:
        """The matrix of a linear layer or of an embedding, plus the product of the module's two factors."""
        outputs, inputs = weight.shape
        if down := self._weights.optional(f"{module}.lora_A.weight", (None, inputs)):
            up = self._weights.required(f"{module}.lora_B.weight", (outputs, down.shape[0]))
            weight = _plus_product(weight, up, down.scaled(self._scale(down)))
            if self._use_dora:
                weight = _with_lengths(weight, self._weights.required(f"{module}.lora_magnitude_vector", (outputs,)))
        elif tokens := self._weights.optional(f"{module}.lora_embedding_A", (None, outputs)):
            features = self._weights.required(f"{module}.lora_embedding_B", (inputs, tokens.shape[0]))
            left = tokens.transposed(1, 0)
            right = features.transposed(1, 0).scaled(self._scale(tokens))
            weight = _plus_product(weight, left, right)
        return weight

    def _with_bias_update(self, module: str, bias: Weight) -> Weight:
        """A layer's bias, plus that of its second factor, which it has with `lora_bias`."""
        down = self._weights.stored.get(f"{module}.lora_A.weight")
        update = self._weights.optional(f"{module}.lora_B.bias", bias.shape) if down else None
        if not (down and update):
            return bias
        scaled = update.scaled(self._scale(down.weight()))
        return Weight.computed(bias.name, bias.shape, lambda: bias.read() + scaled.read())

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
        shapes = [stored.shape for name, stored in self._weights.stored.items() if name.endswith(".lora_A.weight")]
        return max((shape[0] for shape in shapes if shape), default=1)

    def factors(self, shapes: Mapping[str, tuple[int, int]]) -> dict[str, tuple[Floats, Floats]]:
        """The factors to apply at run time, for each module in `shapes` that the adapter changes.

        They are [inputs, rank] and [rank, outputs], and the first includes the scale.
        """
        found = {}
        for name, (outputs, inputs) in shapes.items():
            if down := self._weights.optional(f"{canonical(name)}.lora_A.weight", (None, inputs)):
                up = self._weights.required(f"{canonical(name)}.lora_B.weight", (outputs, down.shape[0]))
                found[name] = down.scaled(self._scale(down)).read().T, up.read().T
        self._ignore_untrained()
        self.require_all_read("the bundle", f"merge it with `edge convert --lora {self.files.name}`")
        return found

    def _ignore_untrained(self) -> None:
        """Count the factors of a module as read if the second is still zero, as in a tower that training never ran."""
        unread = set(self._weights.unread())
        for name, stored in self._weights.stored.items():
            module = name.removesuffix(".lora_B.weight")
            if module != name and stored.name in unread and stored.shape and not stored.weight().read().any():
                self._weights.ignore(f"{module}.lora_A.weight")
                self._weights.ignore(name)

    def ignore(self, weight_name: str) -> None:
        """Count the adapter's weights for a module as read, because the model does not use that module."""
        module = canonical(weight_name).rpartition(".")[0]
        self._weights.ignore(f"{module}.")

    def require_all_read(self, base: str, cure: str = _IN_PEFT) -> None:
        if not self._weights.stored:
            raise CheckpointError(f"{self.files.name}/{WEIGHTS} holds no weights: save the adapter again")
        if left := self._weights.unread():
            raise CheckpointError(
                f"{self.files.name} has {left[0]}, for which {base} has no place: if it was trained on this model, "
                f"{cure}"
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


def _module_of(weight: Weight) -> str:
    return canonical(weight.name).removesuffix(".weight")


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
