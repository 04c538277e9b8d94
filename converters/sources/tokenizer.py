"""A checkpoint's tokenizer as transformers would load it, from tokenizer.json and the files that amend it."""

import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from edge.bundle.tokenizing import SPACE_MARK, native_tokenizer, tokenizer_faults
from edge.errors import CheckpointError

# Classes with which transformers loads tokenizer.json whole. The others take only its vocabulary and merges.
_GENERIC_CLASSES = ("", "PreTrainedTokenizer", "TokenizersBackend")
# For other model types, such as phi3 and smolvlm, transformers passes over a tokenizer_class of LlamaTokenizer.
_HEED_LLAMA_CLASS = ("llama", "idefics3")
_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")


class TextFiles(Protocol):
    """The text files of a checkpoint or an adapter. Each is optional."""

    name: str

    def path(self, name: str) -> Path: ...

    def is_known_to_have(self, name: str) -> bool: ...

    def text(self, name: str) -> str | None: ...

    def json(self, name: str) -> dict[str, Any]: ...


@dataclass(frozen=True)
class SourceTokenizer:
    """A checkpoint's tokenizer, with every amendment from its other files applied."""

    definition: dict[str, Any]  # a tokenizer.json that needs no other file
    named_tokens: dict[str, str]  # the spellings of `bos_token` and its like

    def serialized(self) -> bytes:
        """As a bundle holds it. Merges load faster as strings than as pairs, but only pairs can have any spelling."""
        model = self.definition["model"]
        merges = model.get("merges", [])
        joined = [" ".join(pair) for pair in merges if not isinstance(pair, str)]
        if joined and all(merge.count(" ") == 1 and not merge.startswith("#version") for merge in joined):
            model = model | {"merges": joined}
        return json.dumps(self.definition | {"model": model}, ensure_ascii=False, separators=(",", ":")).encode()

    @property
    def added_ids(self) -> dict[str, int]:
        return {token["content"]: token["id"] for token in self.definition["added_tokens"]}

    @property
    def special_texts(self) -> set[str]:
        return {token["content"] for token in self.definition["added_tokens"] if token["special"]}

    def named_id(self, name: str) -> int | None:
        return self.added_ids.get(self.named_tokens.get(name, ""))

    def adds_start_token(self) -> bool:
        """Whether it puts the `bos_token` before every text."""
        processor = self.definition.get("post_processor") or {}
        for step in processor.get("processors", [processor]):
            if step.get("type") != "TemplateProcessing":
                continue
            first = step["single"][0].get("SpecialToken")
            if first:
                return bool(step["special_tokens"][first["id"]]["ids"] == [self.named_id("bos_token")])
        return False


def read_tokenizer(files: TextFiles, config: dict[str, Any]) -> SourceTokenizer:
    """Read the tokenizer. `config` is the model's config.json, by which transformers chooses its class."""
    tokenizer_config = files.json("tokenizer_config.json")
    if "added_tokens_decoder" not in tokenizer_config:  # the older layout, in which this file has the last word
        tokenizer_config |= files.json("special_tokens_map.json")
    if tokenizer_config.get("split_special_tokens"):
        problem = "has split_special_tokens, with which a template's own markers would be plain text"
        raise CheckpointError(f"{files.path('tokenizer_config.json')} {problem}: remove it, if the model needs none")
    definition = _checked_definition(files)
    kind = str(tokenizer_config.get("tokenizer_class") or config.get("tokenizer_class") or "").removesuffix("Fast")
    if kind == "LlamaTokenizer" and config.get("model_type") in _HEED_LLAMA_CLASS and _is_sentencepiece(definition):
        definition |= _llama_steps(tokenizer_config)
    special = [*_named_tokens(tokenizer_config).values(), *_further_special_tokens(tokenizer_config)]
    declared = _declared_tokens(files, tokenizer_config)
    if "added_tokens_decoder" not in tokenizer_config:
        declared = _legacy_added_tokens(files, definition, special)
    definition["added_tokens"] = _added_tokens(definition, declared, special, renames=kind not in _GENERIC_CLASSES)
    return SourceTokenizer(definition, token_spellings(tokenizer_config))


def token_spellings(tokenizer_config: dict[str, Any]) -> dict[str, str]:
    """The spellings of `bos_token` and its like, from the contents of a tokenizer_config.json."""
    return {name: token["content"] for name, token in _named_tokens(tokenizer_config).items()}


def _checked_definition(files: TextFiles) -> dict[str, Any]:
    """The contents of tokenizer.json, without its training settings, once it is known to load."""
    definition = files.json("tokenizer.json")
    if not definition:
        advice = "make one with transformers' AutoTokenizer.from_pretrained(...).save_pretrained(...)"
        raise CheckpointError(f"{files.name} has no tokenizer.json: {advice}")
    name = files.path("tokenizer.json")
    version = definition.get("version", "1.0")
    if version != "1.0":  # tokenizers 1 reads and saves a 2.0
        cure = "use the original model's file, or one that tokenizers 0.x saved"
        raise CheckpointError(f"{name} has format {version}, but a bundle needs 1.0, which all runtimes read: {cure}")
    # Left over from training, these would cut prompts short, or into random pieces.
    definition |= {"padding": None, "truncation": None}
    model = definition.get("model")
    if isinstance(model, dict) and model.get("dropout") is not None:
        model["dropout"] = None
    with tokenizer_faults(lambda reason: CheckpointError(f"{name} cannot be loaded: {reason}")):
        native_tokenizer(json.dumps(definition)).encode("a")
    return definition


def _is_sentencepiece(definition: dict[str, Any]) -> bool:
    steps = [definition.get("pre_tokenizer"), definition.get("decoder")]
    return "merges" in definition["model"] and '"ByteLevel"' not in json.dumps(steps)


def _llama_steps(tokenizer_config: dict[str, Any]) -> dict[str, Any]:
    """The steps with which LlamaTokenizer marks spaces: as tokenizer_config.json says, whatever tokenizer.json has.

    transformers' Gemma, Qwen2 and GPT-2 classes also put fixed steps in place of the file's. There we keep the file, as
    the fixed steps can lose one that the model was trained with, such as SmolLM2's splitting of digits.
    """
    prefixed = tokenizer_config.get("add_prefix_space") is not False
    if not prefixed:
        scheme = "never"
    elif tokenizer_config.get("legacy"):
        scheme = "always"
    else:
        scheme = "first"
    spaces = {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "}
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if prefixed else []
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": scheme, "split": False},
        "decoder": {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}, *strip]},
    }


def _declared_tokens(files: TextFiles, tokenizer_config: dict[str, Any]) -> dict[int, dict[str, Any]]:
    """The added tokens that tokenizer_config.json declares, by id."""
    declared = {}
    try:
        for key, token in (tokenizer_config.get("added_tokens_decoder") or {}).items():
            flags = {name: bool(token.get(name)) for name in ("single_word", "lstrip", "rstrip", "special")}
            flags["normalized"] = bool(token.get("normalized", not flags["special"]))
            declared[int(key)] = {"content": str(token["content"]), **flags}
    except (AttributeError, KeyError, ValueError) as error:
        problem = "added_tokens_decoder should map each id to an object with the token's content"
        raise CheckpointError(f"{files.name}/tokenizer_config.json cannot be used: {problem}") from error
    return declared


def _legacy_added_tokens(
    files: TextFiles, definition: dict[str, Any], special: list[dict[str, Any]]
) -> dict[int, dict[str, Any]]:
    """The tokens of added_tokens.json whose ids tokenizer.json has not given to added tokens of its own."""
    taken = {token["id"] for token in definition.get("added_tokens", ())}
    special_texts = {token["content"] for token in special}
    tokens = {}
    for text, token_id in files.json("added_tokens.json").items():
        if type(token_id) is not int:
            raise CheckpointError(f"{files.path('added_tokens.json')} should map each token to its id")
        if token_id not in taken:
            is_special = text in special_texts
            flags = dict.fromkeys(_TOKEN_FLAGS, False) | {"normalized": not is_special, "special": is_special}
            tokens[token_id] = {"content": text, **flags}
    return tokens


def _added_tokens(
    definition: dict[str, Any], declared: dict[int, dict[str, Any]], special: list[dict[str, Any]], *, renames: bool
) -> list[dict[str, Any]]:
    """Merge the added tokens: tokenizer.json's, overridden by the `declared` ones, then any new `special` ones.

    A new one takes the next free id, as in transformers. tokenizers too numbers them so, whatever ids the file gives.
    With `renames`, a declared token takes the place of the file's token with that id.
    """
    tokens = {token["id"]: token for token in definition.get("added_tokens", ())}
    if renames:
        tokens |= declared
    in_order = [tokens[key] for key in sorted(tokens)] + [declared[key] for key in sorted(declared)]
    by_text = {token["content"]: token for token in in_order}
    for token in special:
        by_text.setdefault(token["content"], token)
    vocabulary = read_vocabulary(definition)
    free = itertools.count(len(definition["model"]["vocab"]))
    return [token | {"id": vocabulary[text] if text in vocabulary else next(free)} for text, token in by_text.items()]


def _named_tokens(tokenizer_config: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """`bos_token` and its like, in the order in which transformers adds those that the tokenizer lacks."""
    extra = tokenizer_config.get("extra_special_tokens")
    values = dict.fromkeys(_STANDARD_NAMES) | tokenizer_config
    if isinstance(extra, dict):
        values |= extra
    tokens = {name: _special_token(value) for name, value in values.items() if name.endswith("_token")}
    return {name: token for name, token in tokens.items() if token}


def _further_special_tokens(tokenizer_config: dict[str, Any]) -> list[dict[str, Any]]:
    values = tokenizer_config.get("extra_special_tokens") or tokenizer_config.get("additional_special_tokens")
    if not isinstance(values, list):
        return []
    return [token for token in map(_special_token, values) if token]


def _special_token(value: object) -> dict[str, Any] | None:
    """An entry for `added_tokens`, from a token's spelling or from an object with its content and flags."""
    fields = value if isinstance(value, dict) else {"content": value}
    text = fields.get("content")
    if not isinstance(text, str) or not text:
        return None
    return {"content": text, **{name: bool(fields.get(name)) for name in _TOKEN_FLAGS}, "special": True}


def read_vocabulary(definition: Mapping[str, Any]) -> dict[str, int]:
    """The id of each piece in a tokenizer.json, without the added tokens."""
    pieces: dict[str, int] | list[Any] = definition["model"]["vocab"]  # a unigram model lists them, with their scores
    return {piece: index for index, (piece, _) in enumerate(pieces)} if isinstance(pieces, list) else pieces


def load_tokenizer(definition: dict[str, Any]) -> Any:
    """Load a tokenizer.json without its dropout, which would make the ids random."""
    model = {key: value for key, value in definition["model"].items() if key != "dropout"}
    return native_tokenizer(json.dumps(definition | {"model": model}))
