"""Finds what may make a checkpoint differ from the stock model that its `model_type` and its weights describe."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from converters.sources import lora
from converters.sources.config import Config
from converters.sources.repository import Repository

ConfigFiles = Mapping[str, Mapping[str, Any]]  # the JSON files that a conversion has read, by name

_CUSTOM_GENERATE = "custom_generate/generate.py"
# The `auto_map` entries for heads that write no text, which a conversion leaves out anyway.
_OTHER_TASK = re.compile(r"AutoModelFor\w*(Classification|QuestionAnswering|MultipleChoice)")
# Microsoft's Phi-3 and Phi-4 still name the code that transformers has since taken in.
_PHI_CLASSES = ("configuration_phi3.Phi3Config", "modeling_phi3.Phi3ForCausalLM")
_PHI_REPOSITORIES = "microsoft/phi-"


@dataclass(frozen=True)
class Difference:
    """One reason to refuse a checkpoint. Giving its `keys` to `--ignore-setting` converts it all the same."""

    keys: list[str]
    cause: str


def unknown_settings(config: Config, name: str, ignored: Collection[str]) -> list[Difference]:
    keys = [key for key in config.unread() if key not in ignored]
    if not keys:
        return []
    return [Difference(keys, f"{name}/config.json has settings that edge-lm does not know: {', '.join(keys)}")]


def custom_code(files: Repository, configs: ConfigFiles) -> list[Difference]:
    """Find the checkpoint's own code, which transformers runs in place of its own with `trust_remote_code`."""
    found = []
    family = configs.get("config.json", {}).get("model_type")
    classes = [name for name in _mapped_classes(configs) if not _is_stock(name, family, files)]
    if classes:
        names = ", ".join(map(repr, dict.fromkeys(classes)))
        cause = f"{files.name} has code of its own, which edge-lm never runs: its auto_map names {names}"
        found.append(Difference(["auto_map"], cause))
    if files.is_known_to_have(_CUSTOM_GENERATE):
        cause = f"{files.name} generates with code of its own, which edge-lm never runs: {_CUSTOM_GENERATE}"
        found.append(Difference(["custom_generate"], cause))
    return found


def other_tokenizer(configs: ConfigFiles) -> list[Difference]:
    """Find whether transformers may load another file than tokenizer.json."""
    key = "fast_tokenizer_files"
    if not configs.get("tokenizer_config.json", {}).get(key):
        return []
    return [Difference([key], f"tokenizer_config.json has {key}, but edge-lm reads only tokenizer.json")]


def adapter_beside(files: Repository, given: lora.Lora | None) -> list[Difference]:
    """Find an adapter that lies in the model's folder, and was not given as `--lora`.

    transformers applies it only where PEFT is installed, and nothing tells whether it was merged already.
    """
    has_weights = files.is_known_to_have(lora.WEIGHTS) or files.is_known_to_have("adapter_model.bin")
    if not (has_weights and files.is_known_to_have(lora.CONFIG)):
        return []
    if given and given.files.folder.samefile(files.folder):
        return []
    cause = (
        f"{files.name} holds both a whole model and an adapter, which may be merged into it already "
        f"(if it is not, give `edge convert` --lora {files.name})"
    )
    return [Difference([lora.CONFIG], cause)]


def _mapped_classes(configs: ConfigFiles) -> Iterator[str]:
    """The classes that `auto_map` gives for the model, its configuration, its tokenizer and its processors."""
    for file, values in configs.items():
        mapped = values.get("auto_map") or {}
        if not isinstance(mapped, dict):  # the older spelling of a tokenizer's classes
            mapped = {"": mapped}
        for role, classes in mapped.items():
            is_unused = file == "config.json" and role == "AutoTokenizer"  # transformers never looks for it there
            if is_unused or _OTHER_TASK.fullmatch(role):
                continue
            alternatives = classes if isinstance(classes, list) else [classes]
            yield from (str(name) for name in alternatives if name)


def _is_stock(reference: str, family: object, files: Repository) -> bool:
    """Whether an `auto_map` entry names code that transformers has taken in.

    A reference is `module.Class`, after `owner/name--` if the module lies in another repository.

    Names prove nothing, since people edit a copy of the module in place. So it must be the publisher's own copy, or
    there must be none, as after saving a model that the stock class loaded.
    """
    repository, _, name = reference.rpartition("--")
    if family != "phi3" or name not in _PHI_CLASSES:
        return False
    publisher = repository or files.hub_id or ""
    if publisher.lower().startswith(_PHI_REPOSITORIES):
        return True
    module = name.partition(".")[0]
    return not repository and not files.has(f"{module}.py")
