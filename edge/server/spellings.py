"""The request fields of other servers: vLLM, SGLang, llama.cpp, Ollama, OpenRouter, DashScope, DeepSeek and Anthropic.

A field that would change the answer there has a rule here, which translates it into our fields or refuses it. A field
that changes nothing needs no rule. A name with a dot is a member of an object.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from edge.server.errors import APIError, unsupported

Fields = dict[str, Any]
FieldRule = Callable[[str, Any], Fields]  # from a field's name and value to our fields
FieldRules = Mapping[str, FieldRule]

_NO_LIMIT = 2**31  # tokens; the context ends first
_THINKING_TYPES = {"enabled": True, "adaptive": True, "disabled": False}


def translate_fields(given: Mapping[str, Any], rules: FieldRules) -> Fields:
    """Rewrite a request in our own fields. Two that contradict each other are refused, and a null is left out."""
    fields: Fields = {}
    sources: dict[str, str] = {}  # for each of our fields, the request's field that first set it
    for source, value in _flatten(given, rules):
        rule = rules.get(source, _rename(source.removeprefix("options.")))
        for name, meaning in rule(source, value).items():
            if fields.setdefault(name, meaning) != meaning:
                raise APIError(f"{sources[name]} and {source} contradict each other: give one of them", param=source)
            sources.setdefault(name, source)

    variable_names = [name for name in fields if name.startswith("chat_template_kwargs.")]
    variables = {name: fields.pop(name) for name in variable_names}
    if variables:
        fields["chat_template_kwargs"] = {name.partition(".")[2]: value for name, value in variables.items()}
    return fields


def _flatten(given: Mapping[str, Any], rules: FieldRules) -> Iterator[tuple[str, Any]]:
    """Yield each field's name and value. An object whose members have rules is replaced by its members."""
    objects = {name.partition(".")[0] for name in rules if "." in name}
    for name, value in given.items():
        if name in objects and isinstance(value, dict):
            yield from ((f"{name}.{key}", member) for key, member in value.items() if member is not None)
        elif name in objects and name not in rules and value is not None:
            raise _invalid(name, "an object", value)
        elif value is not None:
            yield name, value


def _invalid(name: str, wanted: str, value: Any) -> APIError:
    return APIError(f"{name} must be {wanted}, not {value!r:.80}", param=name)


def _rename(ours: str) -> FieldRule:
    """A rule for a field that we have under another name."""
    return lambda _, value: {ours: value}


def _refuse(advice: str, *neutral: Any) -> FieldRule:
    """A rule for a field that we cannot honour. It passes only with a `neutral` value, which asks for nothing."""

    def rule(name: str, value: Any) -> Fields:
        if value not in neutral:
            raise unsupported(name, advice)
        return {}

    return rule


def _ignore(_name: str, _value: Any) -> Fields:
    """A rule for a field that changes nothing here, and needs no warning."""
    return {}


def _token_limit(ours: str) -> FieldRule:
    """A rule for a limit on the reply's tokens. Other servers write -1 or -2 for no limit."""
    return lambda _, value: {ours: _NO_LIMIT if value in (-1, -2) else value}


def _top_k(_: str, value: Any) -> Fields:
    """Other servers write -1 for all tokens."""
    return {"top_k": 0 if value == -1 else value}


def _stop(_: str, value: Any) -> Fields:
    """An app whose box for stop strings is blank sends an empty one."""
    texts = value if isinstance(value, list) else [value]
    return {"stop": [text for text in texts if text != ""]}


def _unless_blank(name: str, value: Any) -> Fields:
    return {} if value in ("", {}) else {name: value}


def _seed(_: str, value: Any) -> Fields:
    """A seed of -1 asks for a random one. Other negative seeds wrap around to unsigned 64-bit numbers."""
    if value == -1:
        return {}
    if isinstance(value, int) and value < 0:
        return {"seed": value % 2**64}
    return {"seed": value}


def _logit_bias(name: str, value: Any) -> Fields:
    """llama.cpp also takes a list of pairs, and false for a token that must not come."""
    if not isinstance(value, dict | list):
        return {"logit_bias": value}
    try:
        biases = {int(token): bias for token, bias in dict(value).items()}
    except (TypeError, ValueError):
        raise APIError(f"the keys of {name} must be token ids", param=name) from None
    return {"logit_bias": {token: -math.inf if bias is False else bias for token, bias in biases.items()}}


def _any_object(name: str, value: Any) -> Fields:
    return {"json_schema": {"type": "object"}} if _boolean(name, value) else {}


def _format(name: str, value: Any) -> Fields:
    if isinstance(value, dict):
        return {"json_schema": value}
    if value not in ("json", ""):
        raise _invalid(name, "json or a schema", value)
    return _any_object(name, value == "json")


def _choice(name: str, value: Any) -> Fields:
    if not (isinstance(value, list) and value and all(isinstance(text, str) for text in value)):
        raise _invalid(name, "a list of strings", value)
    return {"grammar": "start: " + " | ".join(json.dumps(text, ensure_ascii=False) for text in value)}


def _boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise _invalid(name, "true or false", value)
    return value


def _thinking(name: str, value: Any) -> Fields:
    return {"thinking": _boolean(name, value)}


def _thinking_type(name: str, value: Any) -> Fields:
    if not (isinstance(value, str) and value in _THINKING_TYPES):
        raise _invalid(name, f"one of {', '.join(_THINKING_TYPES)}", value)
    return {"thinking": _THINKING_TYPES[value]}


def _effort(_: str, value: Any) -> Fields:
    """An effort does not override the thinking switch, as clients send one whether thinking is on or off."""
    return {"reasoning_effort": value}


def _thinking_or_effort(name: str, value: Any) -> Fields:
    return _effort(name, value) if isinstance(value, str) else _thinking(name, value)


def _thinking_budget(_: str, value: Any) -> Fields:
    """For other servers -1 means the default. Ours would turn thinking on, so it is left out."""
    return {} if value == -1 else {"thinking_budget": value}


def _exclude_reasoning(name: str, value: Any) -> Fields:
    return {"include_reasoning": not _boolean(name, value)}


# The advice that goes with a refusal
_SAMPLER = "sample with temperature, top_k, top_p and min_p"
_PENALTY = "use repetition_penalty, which covers the whole context"
_BEAMS = "there is no beam search, so leave it out"
_BAN = "ban tokens with logit_bias, or give a grammar"
_SHORTEN = "a prompt that does not fit is refused, so shorten it first"
_TEMPLATE = "the bundle's template is used, so send a prompt of your own to /v1/completions"
_ADAPTER = "serve the adapter with --lora NAME=DIR, and give its name as the model"
_SPACING = "the model chooses the white space in JSON, so leave it out"
_LOGPROBS = "use logprobs, and for a prompt's, echo in /v1/completions"
_PARTS = "send pictures as image_url parts of a chat message"
_NOTHING: tuple[Any, ...] = (False, "", [], {})

# Ollama has these fields inside `options`. Other servers have them at the top level.
_SAMPLING: FieldRules = {
    "seed": _seed,
    "logit_bias": _logit_bias,
    "top_k": _top_k,
    "max_tokens": _token_limit("max_tokens"),
    "n_predict": _token_limit("max_tokens"),
    "num_predict": _token_limit("max_tokens"),
    "max_new_tokens": _rename("max_tokens"),
    "max_output_tokens": _rename("max_tokens"),
    "min_new_tokens": _rename("min_tokens"),
    "repeat_penalty": _rename("repetition_penalty"),
    "dry_multiplier": _refuse(_PENALTY, 0),
    "repetition_detection": _refuse(_PENALTY, {}),
    "mirostat": _refuse(_SAMPLER, 0),
    "mirostat_mode": _refuse(_SAMPLER, 0),
    "dynatemp_range": _refuse(_SAMPLER, 0),
    "xtc_probability": _refuse(_SAMPLER, 0),
    "top_n_sigma": _refuse(_SAMPLER, -1, 0),
    "top_a": _refuse(_SAMPLER, 0),
    "tfs_z": _refuse(_SAMPLER, 1),
    "typical_p": _refuse(_SAMPLER, 1),
    "adaptive_target": _refuse(_SAMPLER, -1),
    "logits_processors": _refuse(_SAMPLER, []),
    "custom_logit_processor": _refuse(_SAMPLER, ""),
    "use_beam_search": _refuse(_BEAMS, False),
    "length_penalty": _refuse(_BEAMS, 1),
    "bad_words": _refuse(_BAN, []),
    "allowed_token_ids": _refuse(_BAN),
}

_TEXT: FieldRules = {
    **_SAMPLING,
    **{f"options.{name}": rule for name, rule in _SAMPLING.items()},
    "n_cmpl": _rename("n"),
    "max_completion_tokens": _token_limit("max_completion_tokens"),
    # The form of the answer
    "response_format": _unless_blank,
    "grammar": _unless_blank,
    "format": _format,
    "guided_json": _rename("json_schema"),
    "guided_regex": _rename("regex"),
    "guided_choice": _choice,
    "guided_grammar": _rename("grammar"),
    "structured_outputs.json": _rename("json_schema"),
    "structured_outputs.json_object": _any_object,
    "structured_outputs.regex": _rename("regex"),
    "structured_outputs.choice": _choice,
    "structured_outputs.grammar": _rename("grammar"),
    "structured_outputs.structural_tag": _refuse("give a Lark grammar"),
    "structured_outputs.whitespace_pattern": _refuse(_SPACING),
    "structured_outputs.disable_additional_properties": _refuse("say so in the schema", False),
    "guided_whitespace_pattern": _refuse(_SPACING),
    "structural_tag": _refuse("give a Lark grammar"),
    "ebnf": _refuse("give a Lark grammar", ""),
    "grammar_lazy": _refuse("a grammar holds the whole answer", False),
    # The end of the answer
    "stop": _stop,
    "options.stop": _stop,
    "stop_sequences": _stop,
    "include_stop_str_in_output": _refuse("a reply ends before its stop string", False),
    "no_stop_trim": _refuse("a reply ends before its stop string", False),
    "stop_regex": _refuse("use stop", "", []),
    "n_indent": _refuse("use stop", 0),
    "t_max_predict_ms": _refuse("use max_tokens", 0, -1),
    # The prompt and the model
    "truncate_prompt_tokens": _refuse(_SHORTEN),
    "chat_template": _refuse(_TEMPLATE, ""),
    "template": _refuse(_TEMPLATE, ""),
    "system": _refuse("send a chat message with the role system", *_NOTHING),
    "context": _refuse("send the whole prompt or all the messages", []),
    "suffix": _refuse("a prompt can only be continued", *_NOTHING),
    "prompt_embeds": _refuse("send text or token ids"),
    "images": _refuse(_PARTS, []),
    "image_data": _refuse(_PARTS, []),
    "mm_processor_kwargs": _refuse("media are prepared as the bundle says", {}),
    "lora": _refuse(_ADAPTER, []),
    "lora_path": _refuse(_ADAPTER, ""),
    # Log-probabilities and token ids
    "n_probs": _refuse(_LOGPROBS, 0),
    "prompt_logprobs": _refuse(_LOGPROBS),
    "logprob_token_ids": _refuse(_LOGPROBS, []),
    "post_sampling_probs": _refuse(_LOGPROBS, False),
    "return_tokens_as_token_ids": _refuse("tokens are given as text", False),
    # OpenAI's own
    "audio": _refuse("a reply is text", *_NOTHING),
    "function_call": _refuse("use tool_choice", "auto", "none", *_NOTHING),
    "functions": _refuse("use tools", *_NOTHING),
    "moderation": _refuse("leave it out", *_NOTHING),
    "web_search_options": _refuse("the server opens no URL", False, "", []),
}

COMPLETION: FieldRules = {
    **_TEXT,
    "add_special_tokens": _refuse("send token ids to leave the start token out", True),
}

CHAT: FieldRules = {
    **_TEXT,
    "enable_thinking": _thinking,
    "chat_template_kwargs.enable_thinking": _thinking,
    "chat_template_kwargs.thinking": _thinking,
    "think": _thinking_or_effort,
    "thinking": _thinking,
    "thinking.type": _thinking_type,
    "thinking.budget_tokens": _thinking_budget,
    "reasoning": _thinking_or_effort,
    "reasoning.enabled": _thinking,
    "reasoning.effort": _effort,
    "reasoning.max_tokens": _thinking_budget,
    "reasoning.exclude": _exclude_reasoning,
    "thinking_budget_tokens": _thinking_budget,
    "thinking_token_budget": _thinking_budget,
    "reasoning_budget": _thinking_budget,
    "reasoning_budget_tokens": _thinking_budget,
    "reasoning_format": _refuse("a thought is in reasoning_content", "auto", "deepseek", "parsed"),
    "separate_reasoning": _refuse("a thought is in reasoning_content", True),
    "documents": _rename("chat_template_kwargs.documents"),
    "add_special_tokens": _refuse(_TEMPLATE, False),
    "raw": _refuse(_TEMPLATE, False),
    "best_of": _refuse("ask for n choices with logprobs", 1),
}

_STATE = "use previous_response_id, or send all the items"
_ONE_RESPONSE = "a response has one reply, so ask again or use /v1/chat/completions"

RESPONSES: FieldRules = {
    **CHAT,
    "background": _refuse("a response is generated while its request waits, so stream it instead", False),
    "conversation": _refuse(_STATE),
    "context_management": _refuse(_SHORTEN, []),
    "truncation": _refuse(_SHORTEN, "disabled"),
    "prompt": _refuse("there are no stored prompts, so send instructions and input"),
    "reasoning.context": _refuse("the chat template decides which earlier thoughts the model sees", "auto"),
    "reasoning.mode": _refuse("use reasoning.effort", "standard"),
    "reasoning.summary": _ignore,  # the thought is given whole
    "reasoning.generate_summary": _ignore,
    "max_tool_calls": _ignore,  # it limits hosted tools only
    "stream_options": _ignore,
    # Those of a chat completion
    "messages": _refuse("use input"),
    "response_format": _refuse("use text.format"),
    "max_completion_tokens": _token_limit("max_tokens"),
    "n": _refuse(_ONE_RESPONSE, 1),
    "n_cmpl": _refuse(_ONE_RESPONSE, 1),
}

SPEECH: FieldRules = {
    **_SAMPLING,
    "cfg_weight": _rename("guidance_weight"),
    "ref_audio": _refuse("serve a voice with --voice", ""),
}

_OWN_SAMPLING = "a transcript is decoded greedily, and sampled only where that fails, so leave it out"

# OpenAI's `prompt`, `keywords` and `temperature` are hints that a transcript need not follow, so they have no rule.
_AUDIO_INPUT: FieldRules = {
    "repetition_penalty": _refuse(_OWN_SAMPLING, 1),
    "frequency_penalty": _refuse(_OWN_SAMPLING, 0),
    "presence_penalty": _refuse(_OWN_SAMPLING, 0),
    "max_completion_tokens": _refuse("the whole clip is transcribed, so cut it first"),
    "use_beam_search": _refuse(_BEAMS, False),
    "beam_size": _refuse(_BEAMS, 1, -1),
    "include": _refuse("a transcript has no logprobs"),
    "known_speaker_names": _refuse("speakers are not told apart"),
    "known_speaker_references": _refuse("speakers are not told apart"),
    "timestamp_granularities": _refuse("there are times for segments, but not for words", "segment"),
}

TRANSCRIPTION: FieldRules = {
    **_AUDIO_INPUT,
    "to_language": _refuse("use /v1/audio/translations, which gives English"),
    "translate": _refuse("use /v1/audio/translations", False),
}

TRANSLATION: FieldRules = {**_AUDIO_INPUT, "to_language": _refuse("a translation is English", "en")}
