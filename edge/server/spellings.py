"""The request fields of other servers: vLLM, SGLang, llama.cpp, Ollama, OpenRouter, DashScope, DeepSeek and Anthropic.

A field that would change the answer there has a rule here, which respells it as fields of ours or refuses it. One that
changes nothing needs no rule. A name with a dot is a member of an object.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from edge.server.errors import Failure, unsupported

Fields = dict[str, Any]
FieldRule = Callable[[str, Any], Fields]  # from a field's name and value to our fields
FieldRules = Mapping[str, FieldRule]

_NO_LIMIT = 2**31  # tokens; the context ends first
_THINKING_TYPES = {"enabled": True, "adaptive": True, "disabled": False}


def respelled(given: Mapping[str, Any], rules: FieldRules) -> Fields:
    """The request in our own fields. Two that say different things are refused. A null is as good as nothing."""
    fields: Fields = {}
    sources: dict[str, str] = {}
    for source, value in _flattened(given, rules):
        rule = rules.get(source, _named(source.removeprefix("options.")))
        for name, meaning in rule(source, value).items():
            if fields.setdefault(name, meaning) != meaning:
                raise Failure(f"{sources[name]} and {source} contradict each other: give one of them", param=source)
            sources.setdefault(name, source)
    if variables := {name: fields.pop(name) for name in list(fields) if name.startswith("chat_template_kwargs.")}:
        fields["chat_template_kwargs"] = {name.partition(".")[2]: value for name, value in variables.items()}
    return fields


def _flattened(given: Mapping[str, Any], rules: FieldRules) -> Iterator[tuple[str, Any]]:
    """Each field, or in its place each of its members, if there are rules for some of those."""
    objects = {name.partition(".")[0] for name in rules if "." in name}
    for name, value in given.items():
        if name in objects and isinstance(value, dict):
            yield from ((f"{name}.{key}", member) for key, member in value.items() if member is not None)
        elif name in objects and name not in rules and value is not None:
            raise _invalid(name, "an object", value)
        elif value is not None:
            yield name, value


def _invalid(name: str, wanted: str, value: Any) -> Failure:
    return Failure(f"{name} must be {wanted}, not {value!r:.80}", param=name)


def _named(ours: str) -> FieldRule:
    return lambda _, value: {ours: value}


def _refused(cure: str, *neutral: Any) -> FieldRule:
    """For what we cannot do. With a `neutral` value, the field asks for nothing."""

    def rule(name: str, value: Any) -> Fields:
        if value not in neutral:
            raise unsupported(name, cure)
        return {}

    return rule


def _token_limit(_: str, value: Any) -> Fields:
    return {"max_tokens": _NO_LIMIT if value in (-1, -2) else value}


def _seed(_: str, value: Any) -> Fields:
    """-1 asks for a random one."""
    if value == -1:
        return {}
    return {"seed": value % 2**64 if isinstance(value, int) and value < 0 else value}


def _logit_bias(name: str, value: Any) -> Fields:
    if not isinstance(value, dict):
        return {"logit_bias": value}
    try:
        return {"logit_bias": {int(token): bias for token, bias in value.items()}}
    except ValueError:
        raise Failure(f"the keys of {name} must be token ids", param=name) from None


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
    """The switch has the last word, as clients send their effort whether it is on or off."""
    return {"reasoning_effort": value}


def _thinking_or_effort(name: str, value: Any) -> Fields:
    return _effort(name, value) if isinstance(value, str) else _thinking(name, value)


def _their_budget(_: str, value: Any) -> Fields:
    """Their -1 is the default, where ours turns thinking on."""
    return {} if value == -1 else {"thinking_budget": value}


def _exclude_reasoning(name: str, value: Any) -> Fields:
    return {"include_reasoning": not _boolean(name, value)}


_SAMPLER = "sample with temperature, top_k, top_p and min_p"
_PENALTY = "use repetition_penalty, which covers the whole context"
_BEAMS = "there is no beam search, so leave it out"
_BAN = "ban tokens with logit_bias, or give a grammar"
_SHORTEN = "a prompt that does not fit is refused, so shorten it first"
_TEMPLATE = "the bundle's template is used, so send a prompt of your own to /v1/completions"
_ADAPTER = "merge the adapter with `edge convert --lora`"
_LOGPROBS = "use logprobs, and for a prompt's, echo in /v1/completions"
_PARTS = "send pictures as image_url parts of a chat message"
_NOTHING: tuple[Any, ...] = (False, "", [], {})

# Ollama has these in `options`, and the others at the top.
_SAMPLING: FieldRules = {
    "seed": _seed,
    "logit_bias": _logit_bias,
    "n_predict": _token_limit,
    "num_predict": _token_limit,
    "max_new_tokens": _named("max_tokens"),
    "max_output_tokens": _named("max_tokens"),
    "min_new_tokens": _named("min_tokens"),
    "repeat_penalty": _named("repetition_penalty"),
    "dry_multiplier": _refused(_PENALTY, 0),
    "repetition_detection": _refused(_PENALTY, {}),
    "mirostat": _refused(_SAMPLER, 0),
    "mirostat_mode": _refused(_SAMPLER, 0),
    "dynatemp_range": _refused(_SAMPLER, 0),
    "xtc_probability": _refused(_SAMPLER, 0),
    "top_n_sigma": _refused(_SAMPLER, -1, 0),
    "top_a": _refused(_SAMPLER, 0),
    "tfs_z": _refused(_SAMPLER, 1),
    "typical_p": _refused(_SAMPLER, 1),
    "adaptive_target": _refused(_SAMPLER, -1),
    "logits_processors": _refused(_SAMPLER, []),
    "custom_logit_processor": _refused(_SAMPLER, ""),
    "use_beam_search": _refused(_BEAMS, False),
    "length_penalty": _refused(_BEAMS, 1),
    "bad_words": _refused(_BAN, []),
    "allowed_token_ids": _refused(_BAN),
}

_TEXT: FieldRules = {
    **_SAMPLING,
    **{f"options.{name}": rule for name, rule in _SAMPLING.items()},
    "n_cmpl": _named("n"),
    # The form of the answer
    "format": _format,
    "guided_json": _named("json_schema"),
    "guided_regex": _named("regex"),
    "guided_choice": _choice,
    "guided_grammar": _named("grammar"),
    "structured_outputs.json": _named("json_schema"),
    "structured_outputs.json_object": _any_object,
    "structured_outputs.regex": _named("regex"),
    "structured_outputs.choice": _choice,
    "structured_outputs.grammar": _named("grammar"),
    "structured_outputs.structural_tag": _refused("give a Lark grammar"),
    "structured_outputs.whitespace_pattern": _refused("JSON stays on one line"),
    "structured_outputs.disable_additional_properties": _refused("say so in the schema", False),
    "guided_whitespace_pattern": _refused("JSON stays on one line"),
    "structural_tag": _refused("give a Lark grammar"),
    "ebnf": _refused("give a Lark grammar", ""),
    "grammar_lazy": _refused("a grammar holds the whole answer", False),
    # Its end
    "include_stop_str_in_output": _refused("a reply ends before its stop string", False),
    "no_stop_trim": _refused("a reply ends before its stop string", False),
    "stop_regex": _refused("use stop", "", []),
    "n_indent": _refused("use stop", 0),
    "t_max_predict_ms": _refused("use max_tokens", 0, -1),
    # The prompt and the model
    "truncate_prompt_tokens": _refused(_SHORTEN),
    "chat_template": _refused(_TEMPLATE, ""),
    "template": _refused(_TEMPLATE, ""),
    "system": _refused("send a chat message with the role system", *_NOTHING),
    "context": _refused("send the whole prompt or all the messages", []),
    "suffix": _refused("a prompt can only be continued", *_NOTHING),
    "prompt_embeds": _refused("send text or token ids"),
    "images": _refused(_PARTS, []),
    "image_data": _refused(_PARTS, []),
    "mm_processor_kwargs": _refused("media are prepared as the bundle says", {}),
    "lora": _refused(_ADAPTER, []),
    "lora_path": _refused(_ADAPTER, ""),
    # Further figures
    "n_probs": _refused(_LOGPROBS, 0),
    "prompt_logprobs": _refused(_LOGPROBS),
    "logprob_token_ids": _refused(_LOGPROBS, []),
    "post_sampling_probs": _refused(_LOGPROBS, False),
    "return_tokens_as_token_ids": _refused("tokens are given as text", False),
    # OpenAI's own
    "audio": _refused("a reply is text", *_NOTHING),
    "function_call": _refused("use tool_choice", *_NOTHING),
    "functions": _refused("use tools", *_NOTHING),
    "moderation": _refused("leave it out", *_NOTHING),
    "web_search_options": _refused("the server opens no URL", False, "", []),
}

COMPLETION: FieldRules = {
    **_TEXT,
    "add_special_tokens": _refused("send token ids to leave the start token out", True),
}

CHAT: FieldRules = {
    **_TEXT,
    "enable_thinking": _thinking,
    "chat_template_kwargs.enable_thinking": _thinking,
    "chat_template_kwargs.thinking": _thinking,
    "think": _thinking_or_effort,
    "thinking": _thinking,
    "thinking.type": _thinking_type,
    "thinking.budget_tokens": _their_budget,
    "reasoning": _thinking_or_effort,
    "reasoning.enabled": _thinking,
    "reasoning.effort": _effort,
    "reasoning.max_tokens": _their_budget,
    "reasoning.exclude": _exclude_reasoning,
    "thinking_budget_tokens": _their_budget,
    "thinking_token_budget": _their_budget,
    "reasoning_budget": _their_budget,
    "reasoning_budget_tokens": _their_budget,
    "reasoning_format": _refused("a thought is in reasoning_content", "auto", "deepseek", "parsed"),
    "separate_reasoning": _refused("a thought is in reasoning_content", True),
    "documents": _named("chat_template_kwargs.documents"),
    "add_generation_prompt": _refused(_TEMPLATE, True),
    "continue_final_message": _refused(_TEMPLATE, False),
    "add_special_tokens": _refused(_TEMPLATE, False),
    "raw": _refused(_TEMPLATE, False),
    "best_of": _refused("ask for n choices with logprobs", 1),
}

SPEECH: FieldRules = {
    **_SAMPLING,
    "cfg_weight": _named("guidance_weight"),
    "ref_audio": _refused("serve a voice with --voice", ""),
}

_OWN_SAMPLING = "a transcript is decoded greedily, and sampled only where that fails, so leave it out"

# OpenAI's `prompt`, `keywords` and `temperature` are hints that a transcript need not follow, so they have no rule.
_LISTENING: FieldRules = {
    "repetition_penalty": _refused(_OWN_SAMPLING, 1),
    "frequency_penalty": _refused(_OWN_SAMPLING, 0),
    "presence_penalty": _refused(_OWN_SAMPLING, 0),
    "max_completion_tokens": _refused("the whole clip is transcribed, so cut it first"),
    "use_beam_search": _refused(_BEAMS, False),
    "beam_size": _refused(_BEAMS, 1, -1),
    "include": _refused("a transcript has no logprobs"),
    "known_speaker_names": _refused("speakers are not told apart"),
    "known_speaker_references": _refused("speakers are not told apart"),
    "timestamp_granularities": _refused("there are times for segments, but not for words", "segment"),
}

TRANSCRIPTION: FieldRules = {
    **_LISTENING,
    "to_language": _refused("use /v1/audio/translations, which gives English"),
    "translate": _refused("use /v1/audio/translations", False),
}

TRANSLATION: FieldRules = {**_LISTENING, "to_language": _refused("a translation is English", "en")}
