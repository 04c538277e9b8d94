"""Turns generation options into LiteRT-LM's settings, and refuses those that it lacks."""

import dataclasses
import json
import secrets
from collections.abc import Sequence
from typing import Any

from edge.bundle.metadata import WIDE_K
from edge.decoding.options import Options
from edge.errors import UsageError
from edge.litert_lm.grammars import check_schema
from edge.litert_lm.process import Json
from edge.runtime import lacking

_SAMPLING = ("temperature", "top_k", "top_p", "seed")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_SENT_WITH_MESSAGES = ("repetition_penalty", "no_repeat_ngram_size")
_IN_SESSIONS = ("max_tokens", "max_context", "echo", "speculate", *_SAMPLING)
_IN_CHATS = (
    *_IN_SESSIONS,
    *_PENALTIES,
    *("no_repeat_ngram_size", "suppress_tokens", "json_schema", "regex"),
    *("thinking", "thinking_budget", "chat_template_kwargs"),
)
_SEEDS = 1 << 31


@dataclasses.dataclass(frozen=True)
class Translator:
    """Knows one bundle's own options, of which LiteRT-LM applies only some, and whether an assistant can draft."""

    bundled: Options
    has_assistant: bool
    vocabulary_size: int
    context: int

    def check(self, options: Options, *, in_chat: bool = True) -> None:
        """Raise UsageError if the caller has set an option that LiteRT-LM lacks."""
        known = _IN_CHATS if in_chat else _IN_SESSIONS
        plain = Options(strict_tools=False)  # LiteRT-LM holds no call to its schema
        for field in dataclasses.fields(options):
            value = getattr(options, field.name)
            is_off = value == getattr(plain, field.name) and field.name not in ("stop", "suppress_tokens")
            # The engine has warned of the bundle's options that no app can pass. A chat could pass the others.
            is_excused = value == getattr(self.bundled, field.name) and field.name not in _SENT_WITH_MESSAGES
            if not (field.name in known or is_off or is_excused):
                raise lacking(f"the option {field.name}{'' if field.name not in _IN_CHATS else ' outside a chat'}")
        if options.repetition_penalty < 1 and options.repetition_penalty != self.bundled.repetition_penalty:
            raise lacking("a repetition_penalty below 1")
        if options.speculate not in ("off", "auto", "mtp"):
            raise lacking(f"speculate={options.speculate!r}")
        if options.speculate == "mtp" and not self.has_assistant:
            raise UsageError("speculate='mtp' needs a bundle with an assistant: convert the model with --drafter")
        if options.json_schema is not None:
            check_schema(json.loads(str(options.json_schema)))

    def speculates(self, options: Options) -> bool:
        """LiteRT-LM fails if a draft runs past the end of a grammar."""
        if options.speculate == "auto":
            return self.has_assistant and options.answer_grammar is None
        return options.speculate == "mtp"

    def sampler(self, options: Options) -> Json | None:
        """None leaves it to the bundle. Without a seed of the caller's, `seeded` adds one."""
        is_bundled = all(getattr(options, name) == getattr(self.bundled, name) for name in _SAMPLING)
        if is_bundled and (options.seed is not None or not options.temperature):
            return None
        if not options.temperature:
            return {"top_k": 1, "top_p": 1.0, "temperature": 1.0, "seed": 0}
        is_stored_k = self.bundled.temperature and not self.bundled.top_k
        top_k = options.top_k or (WIDE_K if is_stored_k else self.vocabulary_size)
        seed = None if options.seed is None else options.seed % _SEEDS
        return {"top_k": top_k, "top_p": options.top_p, "temperature": options.temperature, "seed": seed}

    def for_conversation(self, options: Options, tools: Sequence[Any]) -> Json:
        """The settings that hold for a whole conversation. To change one, it must be opened again."""
        thinking = None
        if options.thinking_switch is not None:
            budget = -1 if options.thinking_budget is None else options.thinking_budget
            thinking = {"enable_thinking": options.thinking_switch, "thinking_token_budget": budget}
        return {
            "tools": list(tools),
            "sampler": self.sampler(options),
            "thinking": thinking,
            "variables": options.template_variables,
            "constrained": options.answer_grammar is not None,  # a grammar stays in force until another replaces it
        }

    def max_tokens(self, options: Options, prompt_length: int) -> int | None:
        """LiteRT-LM takes 32 bits, and its own limit on the context is the engine's."""
        limits = [] if options.max_tokens is None else [options.max_tokens]
        if options.max_context is not None:
            limits.append(options.max_context - prompt_length)
        return min(*limits, self.context) if limits else None

    def for_message(self, options: Options, prompt_length: int) -> Json:
        plain = Options()
        penalties = {
            name: getattr(options, name) for name in _PENALTIES if getattr(options, name) != getattr(plain, name)
        }
        if options.repetition_penalty < 1:
            del penalties["repetition_penalty"]
        has_further_bans = options.suppress_tokens != self.bundled.suppress_tokens
        banned = (*self.bundled.suppress_tokens, *options.suppress_tokens) if has_further_bans else ()
        return {
            "max_tokens": self.max_tokens(options, prompt_length),
            "penalties": penalties,
            "no_repeat_ngram_size": options.no_repeat_ngram_size,
            "suppress_tokens": [token for token in banned if token < self.vocabulary_size],
            "grammar": options.answer_grammar,
        }


def seeded(sampler: Json | None) -> Json | None:
    """The sampler with a random seed, if it has none. LiteRT-LM's is always 0, so every chat would draw alike."""
    if sampler is None or sampler["seed"] is not None:
        return sampler
    return {**sampler, "seed": secrets.randbelow(_SEEDS)}
