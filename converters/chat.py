"""What a checkpoint says about text: its tokenizer, chat template, end tokens and sampling defaults."""

import itertools
import json
import logging
from dataclasses import dataclass
from typing import Any

from converters.checkpoint import Checkpoint
from converters.settings import Settings
from converters.templates import make_portable
from edge.bundle.markup import Markup, Thought
from edge.bundle.template import ChatTemplate
from edge.bundle.tokenizing import native_tokenizer, tokenizer_faults
from edge.errors import CheckpointError, TemplateError

_LOG = logging.getLogger("edge")
# Classes with which transformers loads tokenizer.json whole. The others take only its vocabulary and merges.
_GENERIC_CLASSES = ("", "PreTrainedTokenizer", "TokenizersBackend")
# For other model types, such as phi3 and smolvlm, transformers passes over a tokenizer_class of LlamaTokenizer.
_HEED_LLAMA_CLASS = ("llama", "idefics3")
# Settings of transformers' `generate` that change a reply and that a bundle does not carry, with the value that is off.
_UNAPPLIED: dict[str, Any] = {
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "suppress_tokens", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "dola_layers")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config")),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), 1),
    "penalty_alpha": 0,
}
_UNAPPLIED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


@dataclass(frozen=True)
class Chat:
    tokenizer: bytes
    template: ChatTemplate | None
    portable_template: str | None
    start_token: int | None
    stop_tokens: list[int]
    sampling: dict[str, float]
    thought: Thought | None
    tool_kinds: tuple[str, ...]  # the model types under which LiteRT-LM reads its tool calls

    def kind(self, usual: str, *, text_only: bool) -> str:
        """LiteRT-LM's generic type reads no tool calls, so a model without media takes a type that reads its own."""
        return self.tool_kinds[0] if self.tool_kinds and text_only and usual == "generic_model" else usual


def read_chat(checkpoint: Checkpoint) -> Chat:
    settings = checkpoint.json("special_tokens_map.json") | checkpoint.json("tokenizer_config.json")
    definition = _tokenizer(checkpoint, settings)
    tokens = _named_tokens(settings)
    ids = {name: _id_of(definition, text) for name, text in tokens.items()}
    source = _template_source(checkpoint, settings)
    template = None if source is None else ChatTemplate(source, tokens)
    portable, starts = (
        (None, _adds_start(definition, ids.get("bos_token"))) if template is None else _portable(template)
    )
    config, generation = checkpoint.json("config.json"), checkpoint.json("generation_config.json")
    ends = [config.get("eos_token_id"), generation.get("eos_token_id"), ids.get("eos_token")]
    if "eos_token_id" not in generation and isinstance(text_config := config.get("text_config"), dict):
        ends.append(text_config.get("eos_token_id"))
    markup = None if template is None else Markup(template, ())
    return Chat(
        tokenizer=json.dumps(definition, ensure_ascii=False, separators=(",", ":")).encode(),
        template=template,
        portable_template=portable,
        start_token=ids.get("bos_token") if starts else None,
        stop_tokens=_stop_tokens(checkpoint, ends),
        sampling=_sampling(Settings(generation or config, f"{checkpoint.name}/generation_config.json")),
        thought=markup.thought if markup else None,
        tool_kinds=markup.calls.kinds if markup and markup.calls else (),
    )


def unapplied_settings(checkpoint: Checkpoint) -> list[str]:
    """The generation settings with which transformers would give other replies than the bundle does."""
    generation = checkpoint.json("generation_config.json") or checkpoint.json("config.json")
    known = _UNAPPLIED | (_UNAPPLIED_IN_SAMPLING if generation.get("do_sample") else {})
    return sorted(key for key, off in known.items() if generation.get(key) not in (off, None, [], {}))


def _tokenizer(checkpoint: Checkpoint, settings: dict[str, Any]) -> dict[str, Any]:
    definition = checkpoint.json("tokenizer.json")
    if not definition:
        advice = "make one with transformers' AutoTokenizer.from_pretrained(...).save_pretrained(...)"
        raise CheckpointError(f"{checkpoint.name} has no tokenizer.json: {advice}")
    name = checkpoint.path("tokenizer.json")
    if (version := definition.get("version", "1.0")) != "1.0":  # tokenizers 1 reads and saves a 2.0
        cure = "use the original model's file, or one that tokenizers 0.x saved"
        raise CheckpointError(f"{name} has format {version}, but a bundle needs 1.0, which all runtimes read: {cure}")
    # Left over from training, these would cut prompts short, or into random pieces.
    definition |= {"padding": None, "truncation": None}
    if isinstance(model := definition.get("model"), dict) and model.get("dropout") is not None:
        model["dropout"] = None
    with tokenizer_faults(lambda reason: CheckpointError(f"{name} cannot be loaded: {reason}")):
        native_tokenizer(json.dumps(definition)).encode("a")
    config = checkpoint.json("config.json")
    kind = str(settings.get("tokenizer_class") or config.get("tokenizer_class") or "").removesuffix("Fast")
    if kind == "LlamaTokenizer" and config.get("model_type") in _HEED_LLAMA_CLASS and _is_sentencepiece(definition):
        definition |= _llama_steps(settings)
    declared = _declared_tokens(checkpoint, settings)
    return definition | {"added_tokens": _added_tokens(definition, declared, renames=kind not in _GENERIC_CLASSES)}


def _is_sentencepiece(definition: dict[str, Any]) -> bool:
    steps = [definition.get("pre_tokenizer"), definition.get("decoder")]
    return "merges" in definition["model"] and '"ByteLevel"' not in json.dumps(steps)


def _llama_steps(settings: dict[str, Any]) -> dict[str, Any]:
    """transformers' LlamaTokenizer marks spaces as tokenizer_config.json says, whatever tokenizer.json has.

    Its Gemma, Qwen2 and GPT-2 classes also put fixed steps in place of the file's. There we keep the file, as the
    fixed steps can lose one that the model was trained with, such as SmolLM2's splitting of digits.
    """
    prefixed = settings.get("add_prefix_space") is not False
    scheme = ("always" if settings.get("legacy") else "first") if prefixed else "never"
    spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if prefixed else []
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False},
        "decoder": {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}, *strip]},
    }


def _declared_tokens(checkpoint: Checkpoint, settings: dict[str, Any]) -> dict[int, dict[str, Any]]:
    declared = {}
    try:
        for key, token in (settings.get("added_tokens_decoder") or {}).items():
            flags = {name: bool(token.get(name)) for name in ("single_word", "lstrip", "rstrip", "special")}
            flags["normalized"] = bool(token.get("normalized", not flags["special"]))
            declared[int(key)] = {"content": str(token["content"]), **flags}
    except (AttributeError, KeyError, ValueError) as error:
        problem = "added_tokens_decoder should map each id to an object with the token's content"
        raise CheckpointError(f"{checkpoint.name}/tokenizer_config.json cannot be used: {problem}") from error
    return declared


def _added_tokens(definition: dict[str, Any], declared: dict[int, dict[str, Any]], *, renames: bool) -> list[Any]:
    """The file's added tokens under the declared ones, of which a new one takes the next free id, as in transformers.

    tokenizers too numbers them so, whatever ids the file gives. With `renames`, a declared token takes the place of the
    file's token with that id.
    """
    tokens = {token["id"]: token for token in definition.get("added_tokens", ())} | (declared if renames else {})
    in_order = [tokens[key] for key in sorted(tokens)] + [declared[key] for key in sorted(declared)]
    vocabulary, added = _vocabulary(definition), []
    free = itertools.count(len(definition["model"]["vocab"]))
    for text, token in {token["content"]: token for token in in_order}.items():
        added.append(token | {"id": vocabulary[text] if text in vocabulary else next(free)})
    return added


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    extra = settings.get("extra_special_tokens")
    named = settings | (extra if isinstance(extra, dict) else {})
    values = {name: value.get("content") if isinstance(value, dict) else value for name, value in named.items()}
    return {name: text for name, text in values.items() if name.endswith("_token") and isinstance(text, str)}


def _id_of(definition: dict[str, Any], text: str) -> int | None:
    added = {token["content"]: token["id"] for token in definition["added_tokens"]}
    token_id: int | None = added.get(text, _vocabulary(definition).get(text))
    return token_id


def _vocabulary(definition: dict[str, Any]) -> dict[str, int]:
    pieces: dict[str, int] | list[Any] = definition["model"]["vocab"]  # a unigram model lists them, with their scores
    return {piece: index for index, (piece, _) in enumerate(pieces)} if isinstance(pieces, list) else pieces


def _adds_start(definition: dict[str, Any], start: int | None) -> bool:
    processor = definition.get("post_processor") or {}
    for step in processor.get("processors", [processor]):
        if step.get("type") == "TemplateProcessing" and (first := step["single"][0].get("SpecialToken")):
            return bool(step["special_tokens"][first["id"]]["ids"] == [start])
    return False


def _template_source(checkpoint: Checkpoint, settings: dict[str, Any]) -> str | None:
    if (text := checkpoint.text("chat_template.jinja")) is not None:
        if not text.strip():
            cure = "download it again or, for a model that does not chat, remove it"
            raise CheckpointError(f"{checkpoint.path('chat_template.jinja')} is empty: {cure}")
        return text
    source = checkpoint.json("chat_template.json").get("chat_template") or settings.get("chat_template")
    if isinstance(source, list):
        entries = (entry for entry in source if isinstance(entry, dict))
        source = next((entry.get("template") for entry in entries if entry.get("name") == "default"), None)
    return source if isinstance(source, str) and source else None


def _portable(template: ChatTemplate) -> tuple[str, bool]:
    try:
        portable = make_portable(template)
    except TemplateError as error:
        _LOG.warning("%s. The bundle chats in edge-lm, but may not in LiteRT-LM", error)
        return template.source, "bos_token" in template.source
    return portable.source, portable.start_token


def _stop_tokens(checkpoint: Checkpoint, declared: list[Any]) -> list[int]:
    ids = [
        token for value in declared for token in (value if isinstance(value, list) else [value]) if token is not None
    ]
    if odd := [token for token in ids if type(token) is not int]:
        raise CheckpointError(f"{checkpoint.name} has eos_token_id = {odd[0]!r}, but it should be a token id")
    return sorted({token for token in ids if token >= 0})


def _sampling(settings: Settings) -> dict[str, float]:
    """The defaults of transformers' `generate`: greedy unless `do_sample` is set, and then with a top-k of 50."""
    sampling = {"temperature": 0.0, "repetition_penalty": settings.positive("repetition_penalty", 1.0)}
    if settings.get("do_sample", bool, False):
        sampling |= {"temperature": settings.get("temperature", float, 1.0), "top_k": settings.get("top_k", int, 50)}
        sampling |= {"top_p": settings.get("top_p", float, 1.0), "min_p": settings.get("min_p", float, 0.0)}
    if sampling.get("top_k") == -1:  # how vLLM spells "off"
        sampling["top_k"] = 0
    for name, value in sampling.items():
        if value < 0 or (name.endswith("_p") and value > 1):
            raise settings.refuse(name, "that is out of range")
    return sampling
