"""Builds the request for a reply in text, from its prompt, its options and the model's own markers.

The parser and the constraints are imported only when a request needs them, so that a plain reply starts sooner.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from edge.decoding.options import Options
from edge.decoding.request import Request
from edge.errors import ContextError, UsageError
from edge.executor import Token, ids_of
from edge.model import LoadedModel
from edge.templates.markup import CallFormat, Thought

if TYPE_CHECKING:
    from edge.constraints.grammar import GrammarConstraint, GrammarPlan
    from edge.text.reply_parser import ReplyParser
    from edge.tools.toolbox import Toolbox

_LONGEST_OPENING = 32  # tokens of a thought's opening marker and the space after it


@dataclass(frozen=True)
class _ReplyMarkers:
    """How this reply may mark its thought and its tool calls. A session's reply marks neither."""

    thought: Thought | None = None
    calls: CallFormat | None = None
    in_thought: bool = False  # the prompt has already opened the thought
    in_answer: bool = False  # the prompt has the answer's first words
    thought_opening: str = ""  # the marker with which the reply itself may open one


def build_request(
    model: LoadedModel,
    prompt: Sequence[Token],
    options: Options,
    *,
    is_chat: bool,
    continues: bool = False,
    toolbox: "Toolbox | None" = None,
    negative: Sequence[Token] = (),
    echo: str = "",
) -> Request:
    """Raises unless the model can take the prompt and the options. Only a chat's reply is parsed.

    With `continues`, the chat's prompt ends within the answer.
    """
    model.text.check_ids(ids_of([*prompt, *negative]), "the prompt")
    model.text.check_ids(options.logit_bias, "logit_bias")
    model.text.check_ids(options.stop_token_ids, "stop_token_ids")
    length = max(len(prompt), len(negative))
    model.text.check_fits(length, replying=True, max_context=options.max_context)
    options = _resolved(options, model.options, len(prompt))

    markers = _chat_markers(model, prompt, options, toolbox) if is_chat else _ReplyMarkers()
    if continues:
        _require_free_answer(options)
        markers = replace(markers, in_thought=False, thought_opening="", in_answer=True)
    parser = _parser(model, markers, reads_calls=options.tool_choice != "none")
    plan = _grammar_plan(model, options, toolbox, markers)
    holds_whole_reply = plan is not None and plan.whole
    end_tokens = _end_tokens(model, options, markers.calls, holds_whole_reply)
    constraint = _constraint(model, prompt[-1], options, markers, plan, end_tokens)
    if constraint and parser and plan and plan.answer:
        parser.verbatim = constraint.answering
    ends_itself = holds_whole_reply or (plan is not None and options.ignore_eos)

    preceding = [] if is_chat and not continues else ids_of(prompt)
    if holds_whole_reply:  # with nothing before it, a decoder may drop a space that the grammar saw
        preceding = model.tokenizer.encode("a")
    hidden_tokens = model.text.hidden_tokens(options.skip_special_tokens)
    if parser:
        hidden_tokens = hidden_tokens.difference(map(model.tokenizer.id_of, parser.spelled))
    return Request(
        prompt=prompt,
        options=options,
        end_tokens=end_tokens,
        room=model.text.token_limit(options.max_context) - length,
        negative=negative,
        constraint=constraint,
        is_complete=constraint.finished if constraint and ends_itself else None,
        tokenizer=model.tokenizer,
        preceding=preceding,
        hidden_tokens=hidden_tokens,
        stop_sequences=() if options.ignore_eos or holds_whole_reply else model.text.stop_sequences,
        parser=parser,
        echo=echo if options.echo else "",
    )


def _resolved(options: Options, bundled: Options, prompt_length: int) -> Options:
    """With the checkpoint's own bans and biases beside the caller's, and with `max_length` as a number of tokens."""
    max_tokens = options.max_tokens
    if max_tokens is None and options.max_length is not None:
        max_tokens = options.max_length - prompt_length
        if max_tokens < 1:
            message = f"the prompt comes to {prompt_length:,} tokens, but max_length is {options.max_length:,}"
            raise ContextError(f"{message}: shorten it, or give max_tokens", prompt_length + 1, options.max_length)
    suppressed = (*bundled.suppress_tokens, *options.suppress_tokens)
    biases = {**bundled.logit_bias, **options.logit_bias}
    return replace(options, max_tokens=max_tokens, suppress_tokens=suppressed, logit_bias=biases)


def _require_free_answer(options: Options) -> None:
    """A grammar describes a whole answer, so it cannot hold the rest of one."""
    if options.answer_grammar or options.forces_call:
        option = options.answer_grammar[0] if options.answer_grammar else "tool_choice"
        raise UsageError(f"{option} decides how the reply begins, so it cannot go with the start of one: leave one out")


def _chat_markers(
    model: LoadedModel, prompt: Sequence[Token], options: Options, toolbox: "Toolbox | None"
) -> _ReplyMarkers:
    markup = model.text.markup
    calls = markup.calls if toolbox else None
    thought = markup.thought
    if thought is None:
        return _ReplyMarkers(calls=calls)
    tail = model.tokenizer.decode(ids_of(prompt[-_LONGEST_OPENING:]), keep_special=True).rstrip()
    may_open = options.thinking_switch is not False and markup.thinks and not tail.endswith(thought.end)
    return _ReplyMarkers(
        thought, calls, tail.endswith(thought.start), thought_opening=thought.start if may_open else ""
    )


def _parser(model: LoadedModel, markers: _ReplyMarkers, *, reads_calls: bool) -> "ReplyParser | None":
    calls = markers.calls if reads_calls else None
    if not (markers.thought or calls):
        return None
    from edge.text.reply_parser import ReplyParser

    return ReplyParser(
        markers.thought, calls, model.tokenizer.special_texts, opened=markers.in_thought, answering=markers.in_answer
    )


def _end_tokens(model: LoadedModel, options: Options, calls: CallFormat | None, holds_whole_reply: bool) -> set[int]:
    tokens = set(options.stop_token_ids)
    if holds_whole_reply or not options.ignore_eos:  # a grammar allows them only where its text is complete
        tokens |= model.text.end_tokens
    if calls and not options.ignore_eos and (handover := model.tokenizer.id_of(calls.handover)) is not None:
        tokens.add(handover)
    return tokens


def _grammar_plan(
    model: LoadedModel, options: Options, toolbox: "Toolbox | None", markers: _ReplyMarkers
) -> "GrammarPlan | None":
    """The grammars for the answer and for tool calls, if either is held to one."""
    choice = options.tool_choice
    if toolbox:
        toolbox.check_choice(choice)
    elif options.forces_call:
        cure = "give a conversation some, or leave it out"
        raise UsageError(f"tool_choice is {choice!r}, but there are no tools: {cure}")
    form = markers.calls
    if not (options.answer_grammar or form):
        return None
    from edge.constraints.grammar import GrammarPlan
    from edge.grammars.lark import lark_of

    answer = lark_of(*options.answer_grammar) if options.answer_grammar and not options.forces_call else None
    calls = None
    if toolbox and form and choice != "none":
        toolbox.check_schemas()
        strict = toolbox.strict_names(all_strict=options.strict_tools is True)
        if answer or options.forces_call:
            grammar = toolbox.grammar(form, model.vocabulary.term, strict)
            calls = grammar.whole(None if choice in ("auto", "required") else choice, forced=options.forces_call)
        # Where a call needs no marker, what begins like one may be an answer in JSON, which must stay one.
        elif strict or (options.strict_tools is None and not form.bare):
            grammar = toolbox.grammar(form, model.vocabulary.term, strict)
            return GrammarPlan(model.vocabulary, opened_call=grammar.opened(), text_after_call=bool(form.end))
    if not (answer or calls):
        return GrammarPlan(model.vocabulary, no_calls=True) if form and choice == "none" else None
    vocabulary = model.vocabulary
    spaces = (vocabulary.ids(space) for space in (b" ", b"\n", b"\n\n"))
    gaps = tuple(ids[0] for ids in spaces if ids)
    return GrammarPlan(vocabulary, answer, calls, markers.thought_opening, gaps=gaps)


def _constraint(
    model: LoadedModel,
    last_of_prompt: Token,
    options: Options,
    markers: _ReplyMarkers,
    plan: "GrammarPlan | None",
    end_tokens: set[int],
) -> "GrammarConstraint | None":
    """Enforces the plan and the thinking budget, if there is either."""
    limit = 0 if options.thinking_switch is False else options.thinking_budget
    if markers.thought is None or limit == -1:
        limit = None
    if plan is None and limit is None:
        return None
    from edge.constraints.budget import ThinkingBudget
    from edge.constraints.grammar import GrammarConstraint

    budget = None
    if parser := _parser(model, markers, reads_calls=True):  # one of its own, as it looks ahead of the reply
        closing = markers.thought.end if markers.thought else ""
        budget = ThinkingBudget(parser, model.tokenizer, ids_of([last_of_prompt])[0], limit, closing)
    return GrammarConstraint(budget, plan, end_tokens, options.ignore_eos)
