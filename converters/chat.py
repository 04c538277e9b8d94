"""What a checkpoint says about text: its tokenizer, its chat template and the tokens that end a reply."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from converters.sources.checkpoint import Checkpoint
from converters.sources.lora import Lora
from converters.sources.repository import LEGACY_TEMPLATE_FILE, TEMPLATE_FILE, TOOL_TEMPLATE_FILE
from converters.sources.tokenizer import SourceTokenizer, TextFiles, read_tokenizer, token_spellings
from converters.templates import make_portable
from edge.bundle.metadata import Metadata
from edge.errors import CheckpointError, TemplateError
from edge.templates.chat_template import ChatTemplate
from edge.templates.markup import Markup, Thought

_LOG = logging.getLogger("edge")
_MARKER = re.compile(r"<[^\s<>]+>")


@dataclass(frozen=True)
class Chat:
    """What a bundle needs to turn a chat into tokens, and to tell where a reply ends."""

    tokenizer: bytes
    template: ChatTemplate | None
    portable_template: str | None
    start_token: int | None
    stop_tokens: list[int | str]
    thought: Thought | None
    tool_kinds: tuple[str, ...]  # the model types under which LiteRT-LM reads its tool calls

    def kind(self, usual: str, *, text_only: bool) -> str:
        """The model type to declare to LiteRT-LM.

        Its generic type reads no tool calls, so a model without media takes a type that reads the model's calls.
        """
        if self.tool_kinds and text_only and usual == "generic_model":
            return self.tool_kinds[0]
        return usual


def read_chat(checkpoint: Checkpoint) -> Chat:
    config = checkpoint.json("config.json")
    tokenizer = read_tokenizer(checkpoint, config)
    source = _template_source(checkpoint, has_processor="vision_config" in config or "audio_config" in config)
    if source is None:
        template = None
        markup = None
        portable = None
        adds_start_token = tokenizer.adds_start_token()
    else:
        template = ChatTemplate(source, tokenizer.named_tokens)
        markup = Markup(template, ())
        portable, adds_start_token = _portable(template)
    return Chat(
        tokenizer=tokenizer.serialized(),
        template=template,
        portable_template=portable,
        start_token=tokenizer.named_id("bos_token") if adds_start_token else None,
        stop_tokens=_stop_tokens(_declared_end_tokens(checkpoint), tokenizer, markup),
        thought=markup.thought if markup else None,
        tool_kinds=markup.calls.kinds if markup and markup.calls else (),
    )


def adapt_chat(lora: Lora, metadata: Metadata, definition: str) -> tuple[Metadata, str]:
    """A bundle's metadata and tokenizer.json, as they would be if the adapter had been merged into it."""
    if not (lora.has_tokenizer or lora.has_template or lora.tokenizer_overrides):
        return metadata, definition
    extras = metadata.extras
    overridden_tokens = token_spellings(lora.tokenizer_overrides)
    tokenizer = SourceTokenizer(json.loads(definition), {**extras.template_tokens, **overridden_tokens})
    if lora.has_tokenizer:
        tokenizer = read_tokenizer(lora.files, {"model_type": extras.family})
        definition = tokenizer.serialized().decode()
    source = extras.source_template
    if lora.has_template:
        source = _template_source(lora.files, has_processor=bool(extras.vision or extras.hearing))
    markup = None if source is None else Markup(ChatTemplate(source, tokenizer.named_tokens), ())
    extras = replace(extras, source_template=source, template_tokens=tokenizer.named_tokens if markup else {})
    thought = markup.thought if markup else None
    ends = _stop_tokens(metadata.stop_tokens, tokenizer, markup)
    return replace(metadata, extras=extras, thought=thought, stop_tokens=ends), definition


def _template_source(files: TextFiles, *, has_processor: bool) -> str | None:
    """The template that transformers would render. A processor and a tokenizer look for it in different orders."""
    in_file = _template_file(files, TEMPLATE_FILE)
    in_tokenizer = files.json("tokenizer_config.json").get("chat_template")
    in_legacy_file = None
    if has_processor or files.is_known_to_have(LEGACY_TEMPLATE_FILE):
        in_legacy_file = files.json(LEGACY_TEMPLATE_FILE).get("chat_template")
    saved = in_file or in_tokenizer or in_legacy_file
    if has_processor and in_legacy_file:
        saved = in_legacy_file
    if isinstance(saved, list):
        by_name = {entry.get("name"): entry.get("template") for entry in saved if isinstance(entry, dict)}
    else:
        by_name = {"default": saved}
    if files.is_known_to_have(TOOL_TEMPLATE_FILE):
        by_name["tool_use"] = _template_file(files, TOOL_TEMPLATE_FILE)
    default = by_name.get("default")
    for_tools = by_name.get("tool_use")
    if not isinstance(default, str) or not default:
        return None
    return _join_templates(for_tools, default) if isinstance(for_tools, str) else default


def _template_file(files: TextFiles, name: str) -> str | None:
    text = files.text(name)
    if text is not None and not text.strip():
        cure = "download it again or, for a model that does not chat, remove it"
        raise CheckpointError(f"{files.path(name)} is empty: {cure}")
    return text


def _join_templates(for_tools: str, default: str) -> str:
    """One template that is the first in a chat with tools, and the second otherwise.

    Jinja drops a template's last line break, and the one after a tag. A `+` keeps the spaces before a tag.
    """
    branches = [source.removesuffix("\n") for source in (for_tools, default)]
    return "{% if tools %}\n" + "{%+ else %}\n".join(branches) + "{%+ endif %}"


def _portable(template: ChatTemplate) -> tuple[str, bool]:
    """The template for LiteRT-LM, and whether a chat begins with the start token. It falls back on the original."""
    try:
        portable = make_portable(template)
    except TemplateError as error:
        _LOG.warning("%s. The bundle chats in edge-lm, but may not in LiteRT-LM", error)
        return template.source, "bos_token" in template.source
    return portable.source, portable.start_token


def _declared_end_tokens(checkpoint: Checkpoint) -> list[int]:
    """The ids that `eos_token_id` gives in config.json and generation_config.json."""
    config = checkpoint.json("config.json")
    generation = checkpoint.json("generation_config.json")
    values: list[Any] = [config.get("eos_token_id"), generation.get("eos_token_id")]
    text_config = config.get("text_config")
    if "eos_token_id" not in generation and isinstance(text_config, dict):
        values.append(text_config.get("eos_token_id"))
    ids = []
    for value in values:
        listed = value if isinstance(value, list) else [value]
        ids += [token for token in listed if token is not None]
    if invalid := [token for token in ids if type(token) is not int]:
        raise CheckpointError(f"{checkpoint.name} has eos_token_id = {invalid[0]!r}, but it should be a token id")
    return [token for token in ids if token >= 0]


def _stop_tokens(declared: Sequence[int | str], tokenizer: SourceTokenizer, markup: Markup | None) -> list[int | str]:
    """The tokens that end a reply: the `declared` ones, the `eos_token`, and the template's closing marker.

    A model is trained to write that marker, but a fine-tune often keeps its base model's `eos_token_id`.
    """
    tokens = {*declared, tokenizer.named_id("eos_token")}
    if markup:
        tokens.add(_closing_marker(markup.after_reply, tokenizer.added_ids))
    ids = sorted(token for token in tokens if isinstance(token, int))
    texts = sorted(token for token in tokens if isinstance(token, str))
    return [*ids, *texts]


def _closing_marker(text: str, added_ids: dict[str, int]) -> int | str | None:
    """The first added token in `text`, unless it begins with a marker that the tokenizer spells in several tokens."""
    marker = _MARKER.match(text.lstrip())
    if marker and marker[0] not in added_ids:
        return marker[0]
    found = [token for token in added_ids if token.strip() and token in text]
    if not found:
        return None
    first = min(found, key=lambda token: (text.index(token), -len(token)))
    return added_ids[first]
