"""Turns a GGUF file's metadata into the JSON files of a checkpoint, and tells which of its keys were not read."""

import fnmatch
from typing import Any

from converters.sources.config import Config
from converters.sources.gguf.architectures import ARCHITECTURES
from converters.sources.gguf.files import GgufModel
from converters.sources.gguf.hyperparameters import Hyperparameters
from converters.sources.gguf.tokenizer import GgufTokenizer
from edge.errors import CheckpointError

_SAMPLING = "general.sampling."
_SAMPLING_NAMES = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}
_TEMPLATE = "tokenizer.chat_template"
# Keys that cannot change a reply: who made the file and how, tokens for other tasks, and templates that go by name.
_INERT = (
    "general.*", "quantize.*", "split.*", "mradermacher.*",
    "tokenizer.ggml.*_token_id", "tokenizer.huggingface.json", f"{_TEMPLATE}s", f"{_TEMPLATE}.*",
)  # fmt: skip


class Documents:
    """`files` has each JSON file by its name, and `tensors` the weights as transformers names them."""

    def __init__(self, model: GgufModel, source: str) -> None:
        self._metadata = model.metadata
        self._source = source
        self._groups: dict[str, Config] = {}
        general = self._group("general.")
        name = _architecture_name(general, source)
        architecture = ARCHITECTURES[name]
        hyperparameters = Hyperparameters(self._group(f"{name}."), model.tensors)
        settings = architecture.settings(hyperparameters)
        self.tensors = list(architecture.restore(hyperparameters.tensors.values(), settings))

        tokenizer = GgufTokenizer(self._group("tokenizer.ggml."), general.get("name", str, ""), source)
        self.license = _license(general)
        self.files: dict[str, dict[str, Any]] = {
            "config.json": {"model_type": architecture.model_type, **settings, "eos_token_id": tokenizer.end_ids()},
            "generation_config.json": self._generation_config(tokenizer),
            "tokenizer.json": tokenizer.definition(),
            "tokenizer_config.json": {**tokenizer.named_tokens, "chat_template": self._templates(tokenizer)},
        }

    def unread(self) -> list[str]:
        """The keys that nothing has read, and that might change the model."""
        return [key for key in self._metadata if not (self._was_read(key) or _is_inert(key))]

    def _was_read(self, key: str) -> bool:
        groups = self._groups.items()
        return any(key.startswith(prefix) and group.was_read(key.removeprefix(prefix)) for prefix, group in groups)

    def _group(self, prefix: str) -> Config:
        """The keys that have this prefix, without it."""
        values = {key.removeprefix(prefix): value for key, value in self._metadata.items() if key.startswith(prefix)}
        return self._groups.setdefault(prefix, Config(values, self._source, prefix))

    def _generation_config(self, tokenizer: GgufTokenizer) -> dict[str, Any]:
        """The file has no `do_sample`, and leaves out a temperature of 1. So a filter alone also asks for sampling."""
        keys = self._group(_SAMPLING)
        keys.ignore("sequence", "mirostat_eta", "mirostat_tau", "xtc_threshold")
        keys.ignore(*(key for key in ("mirostat", "xtc_probability") if self._metadata.get(_SAMPLING + key) == 0))
        values: dict[str, Any] = {name: keys.get(key, float) for key, name in _SAMPLING_NAMES.items() if key in keys}
        if "top_k" in keys:
            values["top_k"] = keys.get("top_k", int)
        if keys.get("penalty_last_n", int, -1) == 0:
            values.pop("repetition_penalty", None)
        if tokenizer.suppressed_ids:
            values["suppress_tokens"] = tokenizer.suppressed_ids
        has_filter = not values.keys().isdisjoint(["top_k", "top_p", "min_p"])
        return values | {"do_sample": values["temperature"] > 0 if "temperature" in values else has_filter}

    def _templates(self, tokenizer: GgufTokenizer) -> list[dict[str, str]]:
        """llama.cpp puts the start token before a prompt, so a template that never writes it is given it."""
        keys = self._group(_TEMPLATE)
        start = tokenizer.start_token
        templates = []
        for name, key in {"default": "", "tool_use": ".tool_use"}.items():
            if template := keys.get(key, str, ""):
                if start and "bos_token" not in template and start not in template:
                    template = "{{ bos_token }}" + template
                templates.append({"name": name, "template": template})
        return templates


def _architecture_name(general: Config, source: str) -> str:
    """The file's architecture, once it is known to be a model that can be converted."""
    kind = general.get("type", str, "model")
    if kind == "mmproj" or general.get("architecture", str, "") == "clip":
        cure = "give the model's own GGUF file for text, or the original checkpoint for pictures and clips too"
        raise CheckpointError(f"{source} is an mmproj file, which holds only a model's encoders: {cure}")
    if kind == "adapter":
        raise CheckpointError(f"{source} is an adapter: give the base model, and the PEFT adapter as --lora")
    if kind != "model":
        raise general.refuse("type", "only a model can be converted")
    name = general.get("architecture", str)
    if name not in ARCHITECTURES:
        cure = "convert the original checkpoint, if its type is supported"
        raise general.refuse("architecture", f"edge-lm reads only {', '.join(ARCHITECTURES)} from GGUF: {cure}")
    general.expect(quantization_version=2)
    return name


def _license(general: Config) -> str | None:
    name = general.get("license", str, "")
    if name == "other":
        name = general.get("license.name", str, name)
    return name or None


def _is_inert(key: str) -> bool:
    return not key.startswith(_SAMPLING) and any(fnmatch.fnmatchcase(key, pattern) for pattern in _INERT)
