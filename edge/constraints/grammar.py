"""All that constrains one reply: the thinking budget, the answer's grammar and the grammar of tool calls."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from edge.constraints.budget import ThinkingBudget
from edge.executor import Logits

if TYPE_CHECKING:
    from edge.constraints.vocabulary import Matcher, Vocabulary

Role = Literal["thought", "answer", "calls"]

_GAPS = 2  # tokens of white space that may part a thought from what follows it


@dataclass(frozen=True)
class GrammarPlan:
    """The grammars, in Lark. With `answer` or `calls`, all of the reply but its thought is held to one of them."""

    vocabulary: "Vocabulary"
    answer: str | None = None
    calls: str | None = None
    thought: str = ""  # the marker with which such a reply may open a thought
    opened_call: str | None = None  # for a reply in free text: what follows the marker that opens a call
    text_after_call: bool = False
    no_calls: bool = False
    gaps: tuple[int, ...] = ()

    @property
    def whole(self) -> bool:
        return self.answer is not None or self.calls is not None


class _MatchState(NamedTuple):
    reading: ThinkingBudget | None
    live: tuple[tuple[Role, "Matcher"], ...] = ()  # the grammars that the text may yet follow; none in free text
    begun: bool = False
    gaps: int = 0


class GrammarConstraint:
    """A `Constraint`. `ends` are the tokens that end the reply. If `endless`, they are a last resort."""

    def __init__(
        self, reading: ThinkingBudget | None, plan: GrammarPlan | None, ends: Collection[int], endless: bool = False
    ):
        self._plan, self._ends, self._endless = plan, list(ends), endless
        free = not (plan and plan.whole) or (reading and reading.parser.thinking)
        self._state = _MatchState(reading) if free else self._choice(reading, thought=True)

    def finished(self) -> bool:
        """Whether the text is complete, and nothing can be added to it."""
        state = self._state
        return state.begun and all(matcher.is_stopped() and matcher.is_accepting() for _, matcher in state.live)

    def answering(self) -> bool:
        """Whether the text is by now known to be the answer, in which nothing is a marker."""
        state = self._state
        return state.begun and [role for role, _ in state.live] == ["answer"]

    def restrict(self, scores: Logits) -> None:
        state = self._state
        if state.live:
            self._hold(scores, state)
        elif state.reading and (due := state.reading.due()):
            scores[:] = -np.inf
            scores[due[0]] = 0
        elif state.reading and self._plan:
            scores[self._missteps(state.reading, self._plan)] = -np.inf

    def accept(self, token: int) -> None:
        state = self._state
        self._state = self._after_held(state, token) if state.live else self._after_free(state, token)

    def _choice(self, reading: ThinkingBudget | None, *, thought: bool) -> _MatchState:
        plan = self._plan
        assert plan is not None
        opening = f"start: {plan.vocabulary.term(plan.thought)}" if thought and plan.thought else None
        grammars: dict[Role, str | None] = {"thought": opening, "answer": plan.answer, "calls": plan.calls}
        live = tuple((role, plan.vocabulary.matcher(lark)) for role, lark in grammars.items() if lark is not None)
        return _MatchState(reading, live, gaps=0 if thought else _GAPS)

    def _hold(self, scores: Logits, state: _MatchState) -> None:
        from edge.constraints.vocabulary import keep_allowed

        assert self._plan is not None
        gaps = list(self._plan.gaps) if state.gaps else []
        gap_scores, end_scores = scores[gaps], scores[self._ends]
        keep_allowed(scores, [matcher for _, matcher in state.live])
        scores[gaps], scores[self._ends] = gap_scores, -np.inf
        if any(matcher.is_accepting() for _, matcher in state.live) and not (self._endless and scores.max() > -np.inf):
            scores[self._ends] = end_scores

    def _missteps(self, reading: ThinkingBudget, plan: GrammarPlan) -> list[int]:
        """The tokens that would leave free text in a way that the grammar cannot go on from."""
        parser, vocabulary = reading.parser, plan.vocabulary
        if parser.thinking:
            if not plan.whole:
                return []
            closers = vocabulary.beginning(reading.end.removeprefix(parser.held))
            return [*self._ends, *(token for token, beyond in closers.items() if beyond.strip())]
        openers = vocabulary.beginning(awaited) if (awaited := parser.awaited()) else {}
        if plan.no_calls:
            return list(openers)
        if plan.opened_call is None or not any(openers.values()):
            return []
        matcher = vocabulary.matcher(plan.opened_call)
        beyond = {token: vocabulary.ids(text) for token, text in openers.items() if text}
        lead = vocabulary.ids((reading.after_text(awaited).parser.call_text() or "").encode())
        return [token for token, ids in beyond.items() if matcher.validate_tokens(lead + ids) < len(lead + ids)]

    def _after_free(self, state: _MatchState, token: int) -> _MatchState:
        assert state.reading is not None
        plan, reading = self._plan, state.reading.after(token)
        if plan and plan.whole and not reading.parser.thinking:
            return self._choice(reading, thought=False)
        if plan and plan.opened_call and (text := reading.parser.call_text()) is not None:
            matcher, ids = plan.vocabulary.matcher(plan.opened_call), plan.vocabulary.ids(text.encode())
            if matcher.try_consume_tokens(ids) == len(ids):
                return _MatchState(reading, (("calls", matcher),), begun=True)
            return _MatchState(reading.after_call())
        return _MatchState(reading)

    def _after_held(self, state: _MatchState, token: int) -> _MatchState:
        plan, reading = self._plan, state.reading
        assert plan is not None
        live = tuple(entry for entry in state.live if token not in self._ends and entry[1].try_consume_tokens([token]))
        if not live:  # white space after a thought, or an end token
            return state._replace(gaps=max(state.gaps - 1, 0))
        role, first = live[0]
        if reading and role == "thought" and first.is_accepting():
            return _MatchState(reading.after_text(plan.thought))
        if reading and plan.text_after_call and first.is_accepting():
            return _MatchState(reading.after_call())
        return _MatchState(reading, live, begun=True)
