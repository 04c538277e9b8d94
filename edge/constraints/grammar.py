"""All that constrains one reply: the thinking budget, the answer's grammar and the grammar of tool calls.

At each token, a reply is in one of two modes:

- In free text, any token may come, except one that would leave free text in a way that no grammar can go on from. A
  `ThinkingBudget` follows the text, and may force the end of a thought.
- In matched text, only those tokens may come that one of the live grammars takes. A grammar that does not take the
  chosen token drops out.

The `GrammarPlan` decides how a reply moves between them:

- If the plan holds the whole reply, only the thought is free. The reply begins matched against the thought's opening
  marker, the answer and the calls at once, unless the prompt has already opened the thought. A complete opening marker
  leads to free text, and the thought's end leads back to the answer and the calls.
- Otherwise the reply begins free. A call's opening marker leads to the grammar `opened_call`, and with
  `text_after_call` the call's end leads back to free text.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from edge.constraints.budget import ThinkingBudget
from edge.executor import Logits

if TYPE_CHECKING:
    from edge.constraints.matcher import Matcher
    from edge.constraints.vocabulary import Vocabulary

_GrammarKind = Literal["thought", "answer", "calls"]

_MOST_GAPS = 2  # tokens of white space that may part a thought from what follows it


@dataclass(frozen=True)
class GrammarPlan:
    """The grammars of one reply, in Lark."""

    vocabulary: "Vocabulary"
    # With `answer` or `calls`, all of the reply but its thought must follow one of them.
    answer: str | None = None
    calls: str | None = None
    thought: str = ""  # the marker with which such a reply may open a thought
    # The next three are for a reply in free text.
    opened_call: str | None = None  # the grammar of what follows the marker that opens a call
    text_after_call: bool = False  # whether free text may follow a call
    no_calls: bool = False  # whether the marker that opens a call is forbidden
    gaps: tuple[int, ...] = ()  # the tokens of white space that may follow a thought

    def __post_init__(self) -> None:
        """Compile the grammars of a whole reply now, so that a refusal does not wait for the end of a thought."""
        for lark in (self.answer, self.calls):
            if lark is not None:
                self.vocabulary.compiled(lark)

    @property
    def whole(self) -> bool:
        """Whether the whole reply, apart from its thought, is held to a grammar."""
        return self.answer is not None or self.calls is not None


class _LiveGrammar(NamedTuple):
    """A grammar that the text has followed so far."""

    kind: _GrammarKind
    matcher: "Matcher"


class _MatchState(NamedTuple):
    budget: ThinkingBudget | None  # None if the reply can have neither a thought nor calls
    live: tuple[_LiveGrammar, ...] = ()  # empty in free text
    begun: bool = False  # whether the reply has entered the live grammars, so that it is past any gap
    gaps_left: int = 0  # tokens of white space that may still come before they begin


class GrammarConstraint:
    """The sampler's `Constraint` for a plan, a thinking budget or both.

    With `ignore_eos`, matched text may have one of the `end_tokens` only where the grammar allows nothing else.
    """

    def __init__(
        self,
        budget: ThinkingBudget | None,
        plan: GrammarPlan | None,
        end_tokens: Collection[int],
        ignore_eos: bool = False,
    ) -> None:
        self._plan = plan
        self._end_tokens = list(end_tokens)
        self._ignore_eos = ignore_eos
        in_thought = budget is not None and budget.parser.thinking
        if plan and plan.whole and not in_thought:
            self._state = _start_matching(plan, budget, after_thought=False)
        else:
            self._state = _MatchState(budget)

    def finished(self) -> bool:
        """Whether the text is complete, and nothing can be added to it."""
        state = self._state
        return state.begun and all(matcher.is_stopped() and matcher.is_accepting() for _, matcher in state.live)

    def answering(self) -> bool:
        """Whether the text is by now known to be the answer, in which nothing is a marker."""
        state = self._state
        return state.begun and [grammar.kind for grammar in state.live] == ["answer"]

    def restrict(self, scores: Logits) -> None:
        """Set the scores of the tokens that may not come next to -inf."""
        state = self._state
        if state.live:
            self._restrict_matched(scores, state)
        elif state.budget:
            self._restrict_free(scores, state.budget)

    def accept(self, token: int) -> None:
        """Move to the state after the chosen token."""
        state = self._state
        self._state = self._advance_matched(state, token) if state.live else self._advance_free(state, token)

    def _restrict_matched(self, scores: Logits, state: _MatchState) -> None:
        from edge.constraints.vocabulary import keep_allowed

        assert self._plan is not None
        matchers = [grammar.matcher for grammar in state.live]
        # The grammars know neither gaps nor end tokens, so those scores are set aside and put back.
        gaps = list(self._plan.gaps) if state.gaps_left else []
        gap_scores = scores[gaps]
        end_scores = scores[self._end_tokens]
        keep_allowed(scores, matchers)
        scores[gaps] = gap_scores
        scores[self._end_tokens] = -np.inf
        if any(matcher.is_accepting() for matcher in matchers):
            must_go_on = self._ignore_eos and scores.max() > -np.inf
            if not must_go_on:
                scores[self._end_tokens] = end_scores

    def _restrict_free(self, scores: Logits, budget: ThinkingBudget) -> None:
        plan = self._plan
        if forced := budget.forced_tokens():
            scores[:] = -np.inf
            scores[forced[0]] = 0
        elif plan and not budget.parser.thinking:
            scores[_bad_call_openers(plan, budget)] = -np.inf
        elif plan and plan.whole:  # the reply may not end in its thought, as the answer is still to come
            scores[self._end_tokens + _bad_thought_closers(plan, budget)] = -np.inf

    def _advance_matched(self, state: _MatchState, token: int) -> _MatchState:
        plan = self._plan
        assert plan is not None
        live: tuple[_LiveGrammar, ...] = ()
        if token not in self._end_tokens:
            live = tuple(grammar for grammar in state.live if grammar.matcher.consume([token]))
        if not live:  # it was white space after a thought, or an end token
            return state._replace(gaps_left=max(state.gaps_left - 1, 0))

        budget = state.budget
        first = live[0]
        if budget and first.kind == "thought" and first.matcher.is_accepting():
            return _MatchState(budget.after_text(plan.thought))
        if budget and plan.text_after_call and first.matcher.is_accepting():
            return _MatchState(budget.after_call())
        return _MatchState(budget, live, begun=True)

    def _advance_free(self, state: _MatchState, token: int) -> _MatchState:
        assert state.budget is not None
        plan = self._plan
        budget = state.budget.after_token(token)
        if plan and plan.whole and not budget.parser.thinking:
            return _start_matching(plan, budget, after_thought=True)
        if not (plan and plan.opened_call):
            return _MatchState(budget)
        call_text = budget.parser.call_text()
        if call_text is None:
            return _MatchState(budget)

        # A call has been opened. Its grammar first catches up with the text that the call already has.
        matcher = plan.vocabulary.matcher(plan.opened_call)
        ids = plan.vocabulary.ids(call_text.encode())
        if matcher.consume(ids):
            return _MatchState(budget, (_LiveGrammar("calls", matcher),), begun=True)
        return _MatchState(budget.after_call())


def _start_matching(plan: GrammarPlan, budget: ThinkingBudget | None, *, after_thought: bool) -> _MatchState:
    """The state in which each of the plan's grammars for a whole reply is at its start."""
    opening = None
    if plan.thought and not after_thought:
        opening = f"start: {plan.vocabulary.term(plan.thought)}"
    grammars: dict[_GrammarKind, str | None] = {"thought": opening, "answer": plan.answer, "calls": plan.calls}
    live = [_LiveGrammar(kind, plan.vocabulary.matcher(lark)) for kind, lark in grammars.items() if lark is not None]
    return _MatchState(budget, tuple(live), gaps_left=_MOST_GAPS if after_thought else 0)


def _bad_thought_closers(plan: GrammarPlan, budget: ThinkingBudget) -> list[int]:
    """The tokens that would close the thought and go on with text, which no grammar would have checked."""
    rest_of_marker = budget.end_marker.removeprefix(budget.parser.held)
    closers = plan.vocabulary.tokens_starting_with(rest_of_marker)
    return [token for token, overhang in closers.items() if overhang.strip()]


def _bad_call_openers(plan: GrammarPlan, budget: ThinkingBudget) -> list[int]:
    """The tokens that would open a call where none is allowed, or open one with text that its grammar refuses."""
    vocabulary = plan.vocabulary
    opening = budget.parser.rest_of_call_opening()
    openers = vocabulary.tokens_starting_with(opening) if opening else {}
    if plan.no_calls:
        return list(openers)
    if plan.opened_call is None or not any(openers.values()):
        return []

    matcher = vocabulary.matcher(plan.opened_call)
    call_text = budget.after_text(opening).parser.call_text() or ""
    call_ids = vocabulary.ids(call_text.encode())
    refused = []
    for token, overhang in openers.items():
        if overhang:
            ids = call_ids + vocabulary.ids(overhang)
            if not matcher.can_take(ids):
                refused.append(token)
    return refused
