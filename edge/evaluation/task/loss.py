"""The log-probability that a model gives to each token of a right answer, in either runtime."""

from collections.abc import Sequence

from edge.decoding.options import Options
from edge.evaluation.task.cases import Case
from edge.litert_lm.model import LiteRtLmModel
from edge.litert_lm.scoring import Unscorable, litert_lm_logprobs
from edge.model import LoadedModel
from edge.prompt.content import text_of
from edge.prompt.messages import ChatMessage, history_of
from edge.prompt.text_processor import TextProcessor
from edge.rounds import ChatRenderer
from edge.runtime import Defaults
from edge.session_core import SessionCore
from edge.templates.chat_template import with_default_system
from edge.text.chat import PromptOptions
from edge.text.history import adapt_history
from edge.text.turns import fit_turns
from edge.tools.toolbox import Toolbox


def chat_logprobs(model: LoadedModel | LiteRtLmModel, case: Case, options: Options, lora: str | None) -> list[float]:
    """Score the answer as the chat template writes it, up to and with the token that ends the turn."""
    text = _text_processor(model, lora)
    toolbox = Toolbox(case.tools, rounds=0) if case.tools else None
    tools = toolbox.schemas if toolbox else ()
    prompt_options = PromptOptions(tools, options.thinking_switch, options.template_variables)
    answer = _answer_ids(text, case, prompt_options)
    if isinstance(model, LoadedModel):
        core = _core(model, options, lora)
        prompt = ChatRenderer(core.model, toolbox, options).prompt(history_of(case.prompt))
        return [entry.logprob for entry in core.score(prompt, answer).logprobs]
    if case.has_pictures:
        raise Unscorable("LiteRT-LM's Python interface scores only text, and no prompt with a picture")
    messages = with_default_system(history_of(case.prompt), text.metadata.extras.system)
    return litert_lm_logprobs(model, text.chat_encoder.encode(messages, {}, prompt_options), answer, lora)


def raw_logprobs(model: LoadedModel | LiteRtLmModel, case: Case, options: Options, lora: str | None) -> list[float]:
    """Score the answer straight after the prompt, with the end token that trainers add to it."""
    text = _text_processor(model, lora)
    prompt = text.encode_start(case.question)
    answer = text.encode_after(prompt, case.answer["content"])
    named_end = text.tokenizer.id_of(text.metadata.extras.template_tokens.get("eos_token", ""))
    answer += sorted(text.end_tokens)[:1] if named_end is None else [named_end]
    if isinstance(model, LoadedModel):
        return [entry.logprob for entry in _core(model, options, lora).score(prompt, answer).logprobs]
    return litert_lm_logprobs(model, prompt, answer, lora)


def _core(model: LoadedModel, options: Options, lora: str | None) -> SessionCore:
    core = SessionCore(model, Defaults(options))
    core.set_lora(lora, 1)
    return core


def _text_processor(model: LoadedModel | LiteRtLmModel, lora: str | None) -> TextProcessor:
    """In edge-lm's runtime, an adapter may bring a template and a tokenizer of its own."""
    return _core(model, Options(), lora).text if isinstance(model, LoadedModel) else model.text


def _answer_ids(text: TextProcessor, case: Case, options: PromptOptions) -> list[int]:
    """The tokens by which the whole chat is longer than its prompt."""
    messages = history_of({**each, "content": text_of(each["content"])} for each in [*case.prompt, case.answer])
    prompt = _render(text, messages[:-1], options, add_generation_prompt=True)
    whole = _render(text, messages, options, add_generation_prompt=False)
    if not whole.startswith(prompt) or whole == prompt:
        raise Unscorable("the chat template does not write a finished answer after the opening that it gives a new one")
    ids = text.encode_after(text.tokenizer.encode(prompt), whole.removeprefix(prompt))
    last = next((index for index, token in enumerate(ids) if token in text.end_tokens), len(ids))
    return ids[: last + 1]


def _render(
    text: TextProcessor, messages: Sequence[ChatMessage], options: PromptOptions, *, add_generation_prompt: bool
) -> str:
    fitted = fit_turns(text.markup, messages, options.tools, options.variables)
    return text.markup.template.render(
        adapt_history(text.markup, fitted, options.tools),
        add_generation_prompt=add_generation_prompt,
        tools=options.tools,
        thinking=options.thinking,
        variables=options.variables,
    )
