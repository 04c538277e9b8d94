"""What a checkpoint says about text: its tokenizer, its chat template and the tokens that end a reply."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from converters import specs
from converters.sources.checkpoint import Checkpoint
from converters.sources.lora import Lora
from converters.sources.repository import LEGACY_TEMPLATE_FILE, TEMPLATE_FILE, TOOL_TEMPLATE_FILE
from converters.sources.tokenizer import (
    SourceTokenizer,
    TextFiles,
    load_tokenizer,
    read_tokenizer,
    read_vocabulary,
    token_spellings,
)
from converters.templates import turns
from edge.bundle.metadata import Metadata
from edge.errors import CheckpointError, TemplateError, UsageError
from edge.templates.chat_template import ChatTemplate, Message, with_default_system
from edge.templates.markup import Markup

_LOG = logging.getLogger("edge")
_SYSTEM: Message = {"role": "system", "content": "1"}
_QUESTION: Message = {"role": "user", "content": "2"}
_REPLY: Message = {"role": "assistant", "content": "3"}
_SAMPLE_CHATS = ([_QUESTION], [_SYSTEM, _QUESTION], [_QUESTION, _REPLY, _QUESTION])
_TYPES_WITH_A_SYNTAX = ("function_gemma", "gemma4")  # of LiteRT-LM's model types
_RESIZE = "call resize_token_embeddings(len(tokenizer)) on the model, train the new rows and save it again"


@dataclass(frozen=True)
class Chat:
    """What a bundle needs to turn a chat into tokens, and to tell where a reply ends."""

    tokenizer: SourceTokenizer
    markup: Markup | None
    start_token: int | None
    stop_tokens: list[int | str]
    system: str | None = None  # the system message of a chat that has none

    @property
    def template(self) -> ChatTemplate | None:
        return self.markup.template if self.markup else None

    @property
    def tool_kinds(self) -> tuple[str, ...]:
        """The model types under which LiteRT-LM reads the model's tool calls."""
        return self.markup.calls.kinds if self.markup and self.markup.calls else ()

    def python_calls(self, kind: str) -> tuple[str, str] | None:
        """The markers around the model's calls, if those are in Python and LiteRT-LM must be told so for this type."""
        form = self.markup.calls if self.markup else None
        return (form.start, form.end) if form and form.syntax == "python" and kind in _TYPES_WITH_A_SYNTAX else None

    def kind(self, spec: specs.Model) -> str:
        """The model type to declare to LiteRT-LM.

        Its generic type reads no tool calls, so a model without media takes a type that reads the model's calls.
        """
        if self.tool_kinds and not (spec.vision or spec.audio) and spec.kind == "generic_model":
            return self.tool_kinds[0]
        return spec.kind


def read_chat(checkpoint: Checkpoint) -> Chat:
    config = checkpoint.json("config.json")
    tokenizer = read_tokenizer(checkpoint, config)
    source = _template_source(checkpoint, has_processor="vision_config" in config or "audio_config" in config)
    markup = None if source is None else Markup(ChatTemplate(source, tokenizer.named_tokens), ())
    adds_start_token = turns.opens_with_bos(markup.template) if markup else tokenizer.adds_start_token()
    return Chat(
        tokenizer=tokenizer,
        markup=markup,
        start_token=tokenizer.named_id("bos_token") if adds_start_token else None,
        stop_tokens=_stop_tokens(_declared_end_tokens(checkpoint), tokenizer, markup),
    )


def with_system(chat: Chat, system: str, context: int) -> Chat:
    """The same, with a default system message. Raises UsageError if no chat could begin with it."""
    if chat.template is None or not turns.shows_system(chat.template):
        lacking = "the chat template has no place for a system message" if chat.template else "the model does not chat"
        raise UsageError(f"{lacking}: leave out --system")
    chat = replace(chat, system=system)
    length = shortest_prompt(chat)
    if length >= context:
        cure = "shorten it, or give a larger --context"
        raise UsageError(f"with this system message a prompt takes {length:,} tokens or more, of {context:,}: {cure}")
    return chat


def shortest_prompt(chat: Chat) -> int:
    """How many tokens a short question takes with the default system message, or 0 if there is none."""
    if chat.template is None or chat.system is None:
        return 0
    prompt = chat.template.render(with_default_system([_QUESTION], chat.system))
    return len(load_tokenizer(chat.tokenizer.definition).encode(prompt, add_special_tokens=False).ids)


def require_usable(chat: Chat, spec: specs.Model, source: str) -> None:
    """Refuse a model that would fail at its first message. `source` names it in the error."""
    if spec.speech or spec.synthesis:
        return
    texts = _sample_prompts(chat.template, source)
    if chat.start_token is not None:
        texts.append(chat.tokenizer.named_tokens["bos_token"])
    for encoder in filter(None, (spec.vision, spec.audio)):
        markers = encoder.settings.markers
        texts += [markers.prefix, markers.suffix]
    vocabulary_size = spec.decoder.embedding.table.shape[0]
    _require_rows(texts, chat.tokenizer, vocabulary_size, source, _RESIZE)
    _warn_of_tokens_without_rows(chat, vocabulary_size)


def _warn_of_tokens_without_rows(chat: Chat, vocabulary_size: int) -> None:
    """Name those that a user or the template may write. Gemma 3's text models have a special one that nothing does."""
    template = chat.template.source if chat.template else ""
    special = chat.tokenizer.special_texts
    past = [text for text, token in chat.tokenizer.added_ids.items() if token >= vocabulary_size]
    if written := [text for text in past if text in template or text not in special]:
        _LOG.warning("the model has no embedding for %s, so a prompt with that will fail", ", ".join(written[:5]))


def _sample_prompts(template: ChatTemplate | None, source: str) -> list[str]:
    """The prompts of some plain chats. A template may refuse some of them, but not all."""
    if template is None:
        return []
    prompts = []
    errors = []
    for messages in _SAMPLE_CHATS:
        try:
            prompts.append(template.render(messages))
        except TemplateError as error:
            errors.append(error)
    if not prompts:
        cure = "correct the template or, for a model that does not chat, remove it"
        raise TemplateError(f"{source} could answer no message, as {errors[0]}: {cure}") from errors[0]
    return prompts


def _require_rows(
    texts: Sequence[str], tokenizer: SourceTokenizer, vocabulary_size: int, source: str, cure: str
) -> None:
    """Refuse texts that have a token past the end of the embedding table."""
    highest = max([*tokenizer.added_ids.values(), *read_vocabulary(tokenizer.definition).values()], default=0)
    if highest < vocabulary_size:  # loading a large tokenizer takes seconds
        return
    native = load_tokenizer(tokenizer.definition)
    ids = {token for text in texts for token in native.encode(text, add_special_tokens=False).ids}
    if past := sorted(token for token in ids if token >= vocabulary_size):
        listed = ", ".join(f"{native.id_to_token(token)!r} (id {token})" for token in past[:5])
        problem = f"its prompts have {listed}, but the embedding table has only {vocabulary_size} rows"
        raise CheckpointError(f"{source} could answer no message, as {problem}: {cure}")


def adapt_chat(lora: Lora, metadata: Metadata, definition: str, vocabulary_size: int) -> tuple[Metadata, str]:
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
    prompts = _sample_prompts(markup.template if markup else None, lora.files.name)
    cure = f"{_RESIZE}, then merge it with `edge convert --lora {lora.files.name}`"
    _require_rows(prompts, tokenizer, vocabulary_size, lora.files.name, cure)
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
    if invalid := [token for token in ids if type(token) is not int or token >= 1 << 31]:
        raise CheckpointError(f"{checkpoint.name} has eos_token_id = {invalid[0]!r}, but it should be a token id")
    return [token for token in ids if token >= 0]


def _stop_tokens(declared: Sequence[int | str], tokenizer: SourceTokenizer, markup: Markup | None) -> list[int | str]:
    """The tokens that end a reply: the `declared` ones, the `eos_token`, and those that the template shows.

    A model is trained to write the marker that closes its turn, but a fine-tune often keeps its base model's
    `eos_token_id`. And the token after which it awaits a tool's result is often not listed.
    """
    tokens = {*declared, tokenizer.named_id("eos_token")}
    if markup:
        added = tokenizer.added_ids
        closing = turns.reply_seam(markup, tokenizer).stop
        tokens.add(added.get(closing, closing or None))
        if markup.calls:
            tokens.add(added.get(markup.calls.handover))
    ids = sorted(token for token in tokens if isinstance(token, int))
    texts = sorted(token for token in tokens if isinstance(token, str))
    return [*ids, *texts]
