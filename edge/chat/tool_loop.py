"""One reply in a chat. It takes several rounds of generation if the model calls functions on the way."""

import dataclasses
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from edge.chat.history import ChatRenderer, History
from edge.decoding.options import Options
from edge.decoding.results import FinishReason, Piece, Stats, ToolCall, sum_stats
from edge.decoding.scheduler import Generation, Scheduler
from edge.errors import ContextError, UsageError
from edge.executor import ids_of
from edge.model import LoadedModel
from edge.prompt.content import text_of
from edge.prompt.messages import ChatMessage, add_result, call_entry
from edge.request import build_request
from edge.text.history import short_id

if TYPE_CHECKING:
    from edge.tools.toolbox import Toolbox


class ToolLoop:
    """The `ReplySource` of a chat. Each round is one generation, and the tools that it calls run before the next.

    If the model can take `messages`, `history` becomes them, and then follows the reply piece by piece.
    """

    def __init__(
        self,
        model: LoadedModel,
        scheduler: Scheduler,
        history: History,
        messages: list[ChatMessage],
        options: Options,
        toolbox: "Toolbox | None",
    ) -> None:
        if options.thinking and not model.text.markup.thinks:
            raise UsageError("this model has no thinking mode: leave out thinking and thinking_budget, or use another")
        self.cancelled = threading.Event()
        self.finish_reason: FinishReason = "cancelled"  # unless it is read to its end
        self.tool_calls: Sequence[ToolCall] = ()  # those that were not run
        self._model = model
        self._scheduler = scheduler
        self._history = history
        self._toolbox = toolbox
        self._rounds: list[Generation] = []
        self._answer: ChatMessage = {}  # the current round's message in the history
        self._earlier_text = False
        self._earlier_reasoning = False
        self._finished = False
        self._begin_round(messages, options, echo=text_of(messages[-1]["content"]))
        self.request = self._rounds[0].request

    def next_piece(self) -> Piece | None:
        while not self._finished:
            if piece := self._scheduler.next_piece(self._rounds[-1]):
                return self._record(piece)
            if reason := self._end_round():
                self.finish_reason = reason
                self._finished = True
        return None

    def stats(self, load_s: float) -> Stats:
        return sum_stats([generation.stats(load_s) for generation in self._rounds])

    def close(self) -> None:
        self._scheduler.abort(self._rounds[-1])

    def _begin_round(self, messages: list[ChatMessage], options: Options, echo: str = "") -> None:
        renderer = ChatRenderer(self._model, self._toolbox, options)
        if self._history.drops_oldest:
            messages = renderer.without_oldest(messages)
        prompt = renderer.prompt(messages)
        negative = renderer.negative_prompt(messages)
        request = build_request(
            self._model, prompt, options, is_chat=True, toolbox=self._toolbox, negative=negative, echo=echo
        )
        self._rounds.append(self._scheduler.add(request, self.cancelled))
        self._answer = {"role": "assistant", "content": ""}
        self._history.messages = [*messages, self._answer]
        self._history.position = len(prompt)

    def _record(self, piece: Piece) -> Piece:
        """Add the piece to the history. In what is returned, an empty line parts this round from the earlier ones."""
        answer = self._answer
        text = piece.text
        reasoning = piece.reasoning
        if text and self._earlier_text and not answer["content"]:
            text = f"\n\n{text}"
        if reasoning and self._earlier_reasoning and "reasoning_content" not in answer:
            reasoning = f"\n\n{reasoning}"
        answer["content"] += piece.text
        if piece.reasoning:
            answer["reasoning_content"] = answer.get("reasoning_content", "") + piece.reasoning
        self._history.position += len(piece.token_ids)
        return Piece(text, piece.token_ids, piece.logprobs, reasoning)

    def _end_round(self) -> FinishReason | None:
        """Run the round's calls, and begin the next round. If there is to be none, return why."""
        generation = self._rounds[-1]
        self._earlier_text |= bool(self._answer["content"])
        self._earlier_reasoning |= "reasoning_content" in self._answer
        if reason := self._answer_calls(generation):
            return reason
        options = generation.request.options
        if options.max_tokens is not None:
            used = self._history.position - len(generation.request.prompt)
            options = dataclasses.replace(options, max_tokens=options.max_tokens - used)
        if options.forces_call:
            options = dataclasses.replace(options, tool_choice="auto")
        try:
            self._begin_round(self._history.messages, options)
        except ContextError:
            return "context"
        return None

    def _calls_of(self, generation: Generation) -> list[ToolCall]:
        """The round's calls, each checked against its tool."""
        parser = generation.request.parser
        if not (self._toolbox and parser and parser.calls):
            return []
        # Some templates show the ids to the model, so random ones would make a seeded reply unrepeatable.
        origin = short_id(str(ids_of(generation.request.prompt)))
        calls = []
        for index, call in enumerate(parser.calls):
            error = call.error or self._toolbox.problem(call.name, call.arguments)
            calls.append(ToolCall(short_id(f"{origin}{index}{call[:2]}"), call.name, call.arguments, call.raw, error))
        return calls

    def _record_calls(self, calls: list[ToolCall], *, automatic: bool) -> None:
        """Add the calls to their message, so that none with an error is left waiting for a result.

        If the model is to read results next, such a call gets its error as one. Otherwise it stays the text that it
        is, like a call that cannot be read, as some templates take no user's message after a result.
        """
        answer = self._answer
        readable = [call for call in calls if call.name]
        results_follow = any(not call.error for call in calls) or (automatic and readable == calls)
        entered = readable if results_follow else []
        if entered:
            answer["tool_calls"] = [call_entry(call.id, call.name, call.arguments) for call in entered]
        if texts := dict.fromkeys(call.raw for call in calls if call not in entered):  # calls in a list share a text
            answer["content"] = "\n".join(filter(None, [answer["content"], *texts]))
        for call in entered:
            if call.error:
                self._add_result(call, f"Error: {call.error}")

    def _add_result(self, call: ToolCall, content: str) -> None:
        add_result(self._history.messages, {"role": "tool", "tool_call_id": call.id, "content": content})

    def _answer_calls(self, generation: Generation) -> FinishReason | None:
        """Run the calls that are ours to run. Returns why the reply ends here, or None if the model is to go on."""
        toolbox = self._toolbox
        calls = self._calls_of(generation)
        if not (toolbox and calls):
            return generation.finish_reason
        ended_turn = generation.finish_reason == "stop" and not generation.output.stopped
        automatic = ended_turn and len(self._rounds) <= toolbox.rounds
        self.tool_calls = [*self.tool_calls, *calls]
        self._record_calls(calls, automatic=automatic)
        if not automatic:
            return generation.finish_reason
        for call in filter(toolbox.runs, calls):
            if self.cancelled.is_set():
                break
            self._add_result(call, toolbox.result(call))
            self.tool_calls = [other for other in self.tool_calls if other is not call]
        if self.cancelled.is_set():
            return "cancelled"
        all_answered = all(toolbox.runs(call) or (call.name and call.error) for call in calls)
        return None if all_answered else "stop"
