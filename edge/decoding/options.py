"""The generation options, declared once for the Python API, the command line and the server."""

import dataclasses
import difflib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from edge.arguments import Check, integer, one_of, real, switch
from edge.errors import UsageError

SPECULATION = ("off", "auto", "ngram", "mtp", "eagle", "draft")
SPEECH_OPTIONS = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "repetition_penalty", "ignore_eos")
EXAGGERATION = 0.5  # this and the next are the defaults of speech's own two settings
GUIDANCE_WEIGHT = 0.5
DEEPEST = 100  # levels of JSON in a schema or a message

_MOST_DRAFTS = 127
_LONGEST_NGRAM = 256
_LONGEST_GRAMMAR = 1_000_000
_GRAMMARS = ("json_schema", "regex", "grammar")
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")  # of a chat template; the conversation sets them


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{name} must be a string, not {value!r}")
    return value


def _grammar(name: str, value: Any) -> str:
    from edge.grammars.lark import lark_of  # a reply with no grammar does not wait for llguidance

    text = _text(name, value)
    if len(text) > _LONGEST_GRAMMAR:
        raise UsageError(f"{name} has more than the limit of {_LONGEST_GRAMMAR:,} characters: simplify it")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"{name} is not valid Unicode: it holds {text[error.start]!a}") from error
    lark_of(name, text)  # raises if it cannot be enforced
    return text


def too_deep(value: Any, levels: int = DEEPEST) -> bool:
    """Whether containers are nested more than `levels` deep. Templates, grammars and copies all recurse into them."""
    if not isinstance(value, Mapping | list | tuple):
        return False
    items = value.values() if isinstance(value, Mapping) else value
    return not levels or any(too_deep(item, levels - 1) for item in items)


def _json_object(name: str, value: Any, if_too_deep: str) -> str:
    """Turn a dict or JSON text into JSON text. `true` stands for the empty object, as it does in JSON Schema."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
        if parsed is not True and not isinstance(parsed, Mapping):
            raise UsageError(f"{name} must be a JSON object, as a dict or as text, not {value!r:.80}")
        if too_deep(parsed):
            raise RecursionError
        return json.dumps({} if parsed is True else dict(parsed), allow_nan=False)
    except RecursionError:
        raise UsageError(f"{name} has more than {DEEPEST} levels: {if_too_deep}") from None
    except UsageError:
        raise
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name} is not JSON, so correct it: {error}") from error


def _schema(name: str, value: Any) -> str:
    return _grammar(name, _json_object(name, value, "name its parts under $defs"))


def _variables(name: str, value: Any) -> str:
    text = _json_object(name, value, "flatten it")
    if own := [key for key in json.loads(text) if key in _OWN_VARIABLES]:
        raise UsageError(f"{name} cannot set {own[0]}, which the conversation gives to the template: leave it out")
    return text


def _move_thinking_switch(changes: dict[str, Any]) -> None:
    """Turn a template's variable that switches thinking into the option `thinking`, which the parser heeds too."""
    from edge.templates.chat_template import THINKING_SWITCHES  # `edge --help` does not wait for Jinja

    variables = json.loads(changes["chat_template_kwargs"])
    for key in THINKING_SWITCHES:
        value = variables.pop(key, None)
        if value is None:
            continue
        wanted = switch(f"{key} in chat_template_kwargs", value)
        if changes.setdefault("thinking", wanted) != wanted:
            raise UsageError(f"{key} in chat_template_kwargs contradicts thinking: give one of them")
    changes["chat_template_kwargs"] = json.dumps(variables)


def _tree(name: str, value: Any) -> str:
    """Check a draft tree. Return it as JSON, with every prefix of its paths as a path of its own."""
    check_rank = integer(0, _MOST_DRAFTS)
    try:
        given = json.loads(value) if isinstance(value, str) else value
        paths = [tuple(check_rank(f"each rank in {name}", rank) for rank in path) for path in given]
    except (TypeError, ValueError, RecursionError) as error:
        if isinstance(error, UsageError):
            raise
        raise UsageError(f"{name} must be a list of paths, such as [[0, 0], [1]], not {value!r:.80}") from error
    nodes = {path[:length] for path in paths for length in range(1, min(len(path), _MOST_DRAFTS + 1) + 1)}
    if not 0 < len(nodes) <= _MOST_DRAFTS:
        raise UsageError(f"{name} must have from 1 to {_MOST_DRAFTS} nodes")
    return json.dumps(sorted(nodes))


def _strings(name: str, value: Any) -> tuple[str, ...]:
    texts = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(text, str) and text for text in texts):
        raise UsageError(f"{name} must be a string or a list of strings, none of them empty, not {value!r}")
    return texts


def _ids(name: str, value: Any) -> tuple[int, ...]:
    values = value if isinstance(value, Iterable) else [value]
    return tuple(integer(0)(f"each id in {name}", token) for token in values)


def _biases(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise UsageError(f"{name} must map token ids to numbers, not {value!r}")
    check_bias = real("a number or -inf", lambda amount: amount < math.inf)
    ids = _ids(name, value)
    biases = [check_bias(f"each value in {name}", bias) for bias in value.values()]
    return dict(zip(ids, biases, strict=True))


_NOT_NEGATIVE = real("0 or more", lambda value: 0 <= value < math.inf)
_POSITIVE = real("above 0", lambda value: 0 < value < math.inf)
_FRACTION = real("from 0 to 1", lambda value: 0 <= value <= 1)
_NUMBER = real("a number")
STRENGTH = real("from -100 to 100", lambda value: abs(value) <= 100)


def _option(default: Any, check: Check, summary: str, *, file: bool = False) -> Any:
    """Declare an option, with its check and its help. With `file`, its flag names a file that holds the value."""
    return field(default_factory=lambda: default, metadata={"check": check, "help": summary, "file": file})


@dataclass(frozen=True)
class Options:
    """The defaults here apply where the call, the engine and the bundle are all silent."""

    max_tokens: int | None = _option(None, integer(0), "Most tokens to generate.")
    max_length: int | None = _option(None, integer(1), "Most tokens in prompt and reply, if max_tokens is not set.")
    max_context: int | None = _option(None, integer(2), "End the reply when the chat holds this many tokens.")
    min_tokens: int = _option(0, integer(0), "Allow no end token until this many tokens have been generated.")
    temperature: float = _option(0.0, _NOT_NEGATIVE, "Randomness. 0 always takes the likeliest token.")
    top_k: int = _option(0, integer(0), "Draw from this many likeliest tokens. 0 is off.")
    top_p: float = _option(1.0, _FRACTION, "Draw from the likeliest tokens that hold this much probability.")
    min_p: float = _option(0.0, _FRACTION, "Drop tokens below this fraction of the best one's probability.")
    seed: int | None = _option(None, integer(0), "Makes sampling repeatable.")
    repetition_penalty: float = _option(1.0, _POSITIVE, "Above 1, discourages tokens that are in the context.")
    presence_penalty: float = _option(0.0, _NUMBER, "Taken from the logit of each token that is in the reply.")
    frequency_penalty: float = _option(0.0, _NUMBER, "The same, once for each time that it is there.")
    logit_bias: Mapping[int, float] = _option({}, _biases, "Added to a token's logit. -inf bans it.")
    suppress_tokens: tuple[int, ...] = _option((), _ids, "Never generate this token.")
    begin_suppress_tokens: tuple[int, ...] = _option((), _ids, "Do not begin the reply with this token.")
    no_repeat_ngram_size: int = _option(0, integer(0, _LONGEST_NGRAM), "No run of this many tokens may come twice.")
    logprobs: bool = _option(False, switch, "Report each token's log-probability.")
    top_logprobs: int = _option(0, integer(0), "Also report this many likeliest tokens at each step.")
    stop: tuple[str, ...] = _option((), _strings, "End the reply before this text.")
    stop_token_ids: tuple[int, ...] = _option((), _ids, "End the reply at this token, as at the model's own.")
    ignore_eos: bool = _option(False, switch, "Go on past the model's end tokens.")
    echo: bool = _option(False, switch, "Begin the text with the prompt.")
    skip_special_tokens: bool = _option(
        False, switch, "Leave the special tokens that the model writes out of the text."
    )
    parse_special_tokens: bool = _option(False, switch, "Read special tokens in the user's text, but for turn markers.")
    chat_template_kwargs: str | None = _option(None, _variables, "Further variables for the chat template, as JSON.")
    thinking: bool | None = _option(None, switch, "Reason before the answer. By default the chat template decides.")
    thinking_budget: int | None = _option(None, integer(-1), "Most tokens of reasoning. 0 is none, and -1 no limit.")
    negative_prompt: str | None = _option(None, _text, "Steer the reply away from the one that this would get.")
    guidance_scale: float | None = _option(None, STRENGTH, "How far: 1 is not at all, and 1.5 the default.")
    json_schema: str | None = _option(None, _schema, "The answer is JSON that fits this schema.", file=True)
    regex: str | None = _option(None, _grammar, "The whole answer matches this regular expression.")
    grammar: str | None = _option(None, _grammar, "The answer follows this Lark grammar.", file=True)
    tool_choice: str = _option("auto", _text, "Whether to call a tool: auto, none, required or a tool's name.")
    strict_tools: bool | None = _option(None, switch, "Force each tool call to fit its schema, not just check it.")
    speculate: str = _option("auto", one_of(SPECULATION), f"Who drafts tokens: {', '.join(SPECULATION)}.")
    draft_tokens: int | None = _option(
        None, integer(1, _MOST_DRAFTS), "Always draft this many, whether or not it pays."
    )
    draft_tree: str | None = _option(None, _tree, "For eagle, a fixed tree: paths of ranks, as in [[0, 0], [1]].")
    posterior_threshold: float | None = _option(None, _FRACTION, "Lossy: when sampling, take any draft this likely.")

    @property
    def tree_paths(self) -> list[tuple[int, ...]]:
        return [tuple(path) for path in json.loads(self.draft_tree)] if self.draft_tree else []

    @property
    def thinking_switch(self) -> bool | None:
        """What the chat template is told. A budget of 0 turns thinking off."""
        return False if self.thinking_budget == 0 else self.thinking

    @property
    def template_variables(self) -> dict[str, Any]:
        return dict(json.loads(self.chat_template_kwargs)) if self.chat_template_kwargs else {}

    @property
    def answer_grammar(self) -> tuple[str, str] | None:
        """The name and the value of the option that holds the answer, if one does."""
        for name in _GRAMMARS:
            value = getattr(self, name)
            if value is not None:
                return name, value
        return None

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def guided(self) -> bool:
        """Whether the reply uses classifier-free guidance."""
        asked_for = self.negative_prompt is not None or self.guidance_scale is not None
        return asked_for and self.guidance_scale != 1

    def updated(self, values: Mapping[str, Any], defaults: "Options") -> "Options":
        """As `overridden`, but a value of None restores the one in `defaults`."""
        overridden = self.overridden(values)
        restored = {name: getattr(defaults, name) for name, value in values.items() if value is None}
        return dataclasses.replace(overridden, **restored)

    def overridden(self, values: Mapping[str, Any]) -> "Options":
        """These options, with `values` checked and put over them. A value of None changes nothing."""
        checks = {option.name: option.metadata["check"] for option in dataclasses.fields(self)}
        for name in sorted(values.keys() - checks.keys()):
            close = difflib.get_close_matches(name, checks, n=1)
            advice = f"did you mean {close[0]}?" if close else f"the options are {', '.join(checks)}"
            raise UsageError(f"{name} is not a generation option: {advice}")
        changes = {name: checks[name](name, value) for name, value in values.items() if value is not None}
        if given := [name for name in _GRAMMARS if name in changes]:
            if len(given) > 1:
                raise UsageError(f"{' and '.join(given)} cannot go together: give one of them")
            changes = dict.fromkeys(_GRAMMARS) | changes  # a new grammar replaces an old one of any kind
        if "chat_template_kwargs" in changes:
            _move_thinking_switch(changes)
        if "max_length" in changes:
            changes.setdefault("max_tokens", None)
        if "thinking_budget" in changes:
            changes.setdefault("thinking", changes["thinking_budget"] != 0)
        elif changes.get("thinking") and self.thinking_budget == 0:
            changes["thinking_budget"] = None
        return dataclasses.replace(self, **changes)
