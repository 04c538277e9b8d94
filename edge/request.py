"""Gives a request the parser and the rules that its options, its tools and the model's markup call for."""

from dataclasses import replace
from typing import TYPE_CHECKING

from edge.constraints.budget import ThinkingBudget
from edge.constraints.grammar import GrammarConstraint, GrammarPlan
from edge.decoding.options import Options
from edge.decoding.scheduler import Request
from edge.errors import UsageError
from edge.executor import ids_of
from edge.model import LoadedModel
from edge.templates.markup import CallFormat
from edge.text.detokenizer import Detokenizer
from edge.text.reply_parser import ReplyParser

if TYPE_CHECKING:
    from edge.tools.toolbox import Toolbox

_LONGEST_OPENING = 32  # tokens of a thought's opening marker and the space after it


def for_text(model: LoadedModel, request: Request) -> tuple[Detokenizer, Request]:
    """For a session, whose text is never parsed."""
    return _ruled(model, request, None, _plan(model, request.options, None, None, ""))


def for_chat(
    model: LoadedModel, request: Request, toolbox: "Toolbox | None", may_think: bool
) -> tuple[Detokenizer, Request]:
    tokenizer, thought, options = model.tokenizer, model.markup.thought, request.options
    form = model.markup.calls if toolbox else None
    if not (thought or form):
        return for_text(model, request)
    ending = ids_of(request.prompt[-_LONGEST_OPENING:])
    tail = tokenizer.decode(ending, keep_special=True).rstrip()
    opened = thought is not None and tail.endswith(thought.start)
    parser = ReplyParser(thought, form, tokenizer.special_texts, opened=opened)
    if form and (handover := tokenizer.id_of(form.handover)) is not None and not options.ignore_eos:
        request = replace(request, end_tokens={*request.end_tokens, handover})
    budget = options.thinking_budget if may_think else 0
    budget = None if thought is None or budget == -1 else budget
    opening = thought.start if thought and may_think and model.markup.thinks and not tail.endswith(thought.end) else ""
    plan = _plan(model, options, toolbox, form, opening)
    reading = ThinkingBudget(parser.fork(), tokenizer, ending[-1], budget, thought.end if thought else "")
    if options.tool_choice != "none":
        request = replace(request, parser=parser)
    elif thought:
        request = replace(request, parser=ReplyParser(thought, None, tokenizer.special_texts, opened=opened))
    return _ruled(model, request, reading if plan or budget is not None else None, plan)


def _plan(
    model: LoadedModel, options: Options, toolbox: "Toolbox | None", form: CallFormat | None, thought: str
) -> GrammarPlan | None:
    choice, answer, calls = options.tool_choice, None, None
    if toolbox:
        toolbox.check_choice(choice)
    elif options.forces_call:
        raise UsageError(
            f"tool_choice is {choice!r}, but there are no tools: give a conversation some, or leave it out"
        )
    if options.answer_grammar and not options.forces_call:
        from edge.grammars.lark import lark_of

        answer = lark_of(*options.answer_grammar)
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
    spaces = (model.vocabulary.ids(space) for space in (b" ", b"\n", b"\n\n"))
    return GrammarPlan(model.vocabulary, answer, calls, thought, gaps=tuple(ids[0] for ids in spaces if ids))


def _ruled(
    model: LoadedModel, request: Request, reading: ThinkingBudget | None, plan: GrammarPlan | None
) -> tuple[Detokenizer, Request]:
    parser, before = request.parser, []
    if plan and plan.whole:
        request = replace(request, end_tokens={*request.end_tokens, *model.end_tokens}, end_sequences=())
        before = model.tokenizer.encode("a")  # with nothing before it, a decoder may drop a space that the grammar saw
    if reading or plan:
        rules = GrammarConstraint(reading, plan, request.end_tokens, request.options.ignore_eos)
        ends_itself = plan and (plan.whole or request.options.ignore_eos)
        request = replace(request, constraint=rules, finished=rules.finished if ends_itself else None)
        if parser and plan and plan.answer:
            parser.verbatim = rules.answering
    if parser:
        markers = map(model.tokenizer.id_of, parser.spelled)
        request = replace(request, hidden_tokens=request.hidden_tokens.difference(markers))
    return Detokenizer(model.tokenizer, before), request
