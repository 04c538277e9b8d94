"""One reply in a chat. It takes several rounds of generation if the model calls functions on the way."""

import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from edge.decoding.feeders import Feeder
from edge.decoding.loop import Generation, closed
from edge.decoding.options import Options
from edge.decoding.results import FinishReason, Piece, Stats, ToolCall, summed
from edge.errors import ContextError, UsageError
from edge.executor import Token, ids_of
from edge.model import Model
from edge.prompt.content import text_of
from edge.prompt.messages import Entry, add_result, asking_instead, call_entry, latest_turns
from edge.text.detokenizer import Detokenizer
from edge.text.history import short_id

if TYPE_CHECKING:
    from edge.tools.toolbox import Toolbox


@dataclass
class History:
    messages: list[Entry]
    position: int = 0
    drops_oldest: bool = False


def thinking_of(options: Options) -> bool | None:
    return False if options.thinking_budget == 0 else options.thinking


def prompt_of(model: Model, toolbox: "Toolbox | None", options: Options, messages: Sequence[Entry]) -> list[Token]:
    model.check_length(sum(len(text_of(message["content"])) for message in messages), len(messages))
    return model.layout.chat(model.chat_encoder, messages, toolbox.schemas if toolbox else (), thinking_of(options))


class Exchange:
    """The `Source` of the reply to `messages`. If they are accepted, `history` becomes them and follows the reply."""

    def __init__(
        self,
        model: Model,
        feeder: Feeder,
        history: History,
        messages: list[Entry],
        options: Options,
        toolbox: "Toolbox | None",
        echo: str,
    ) -> None:
        if options.thinking and not model.markup.thinks:
            raise UsageError("this model has no thinking mode: leave out thinking and thinking_budget, or use another")
        self._model, self._feeder, self._history, self._toolbox = model, feeder, history, toolbox
        self._rounds: list[Generation] = []
        self.cancelled = threading.Event()
        self.finish_reason: FinishReason = "cancelled"
        self.tool_calls: Sequence[ToolCall] = ()
        self._begin(messages, options, echo)
        self.request = self._rounds[0].request
        self.pieces = self._run()

    def stats(self, load_s: float) -> Stats:
        return summed([generation.stats(load_s) for generation in self._rounds])

    def close(self) -> None:
        self.pieces = closed(self.pieces)
        self._rounds[-1].close()

    def _begin(self, messages: list[Entry], options: Options, echo: str = "") -> None:
        model, thinking = self._model, thinking_of(options)
        lay_out = functools.partial(prompt_of, model, self._toolbox, options)

        def prompts(kept: list[Entry]) -> tuple[list[Token], list[Token]]:
            return lay_out(kept), lay_out(asking_instead(kept, options.negative_prompt or "")) if options.guided else []

        def leaves_room(kept: list[Entry]) -> bool:
            context = model.decoder.context
            room = min(context // 4 if options.max_tokens is None else options.max_tokens, context // 2)
            with contextlib.suppress(ContextError):  # from a text too long to tokenize
                return max(map(len, prompts(kept))) + max(room, 1) <= context
            return False

        if self._history.drops_oldest and not leaves_room(messages):
            messages = latest_turns(messages, leaves_room)
        prompt, negative = prompts(messages)
        request = model.request(prompt, options, echo, negative)
        detokenizer = Detokenizer(model.tokenizer)
        if model.markup.thought or self._toolbox or options.answer_grammar or options.forces_call:
            from edge.steering import for_chat  # a model that only answers does not wait for this

            detokenizer, request = for_chat(model, request, self._toolbox, thinking is not False)
        self._rounds.append(Generation(self._feeder, detokenizer, request))
        self._rounds[-1].cancelled = self.cancelled
        self._history.messages = [*messages, {"role": "assistant", "content": ""}]
        self._history.position = len(prompt)

    def _run(self) -> Generator[Piece, None, None]:
        options, said, reasoned = self.request.options, False, False
        for done in itertools.count():
            generation, answer = self._rounds[-1], self._history.messages[-1]
            for piece in generation.pieces:
                # An empty line parts this round's words from those of the rounds before it.
                text = f"\n\n{piece.text}" if said and piece.text and not answer["content"] else piece.text
                parted = reasoned and piece.reasoning and "reasoning_content" not in answer
                self._record(answer, piece)
                yield Piece(text, piece.token_ids, piece.logprobs, "\n\n" * bool(parted) + piece.reasoning)
            said, reasoned = said or bool(answer["content"]), reasoned or "reasoning_content" in answer
            self.tool_calls = self._calls_of(generation, answer)
            if reason := self._answer_calls(generation, done):
                self.finish_reason = reason
                return
            if options.max_tokens is not None:
                used = self._history.position - len(generation.request.prompt)
                options = dataclasses.replace(options, max_tokens=options.max_tokens - used)
            if options.forces_call:
                options = dataclasses.replace(options, tool_choice="auto")
            try:
                self._begin(self._history.messages, options)
            except ContextError:
                self.finish_reason = "context"
                return

    def _record(self, answer: Entry, piece: Piece) -> None:
        answer["content"] += piece.text
        if piece.reasoning:
            answer["reasoning_content"] = answer.get("reasoning_content", "") + piece.reasoning
        self._history.position += len(piece.token_ids)

    def _calls_of(self, generation: Generation, answer: Entry) -> list[ToolCall]:
        """The round's calls, which this also adds to its message: a broken one as the text that it is."""
        parser, calls = generation.request.parser, []
        if parser and parser.calls:
            # Some templates show the ids to the model, so random ones would make a seeded reply unrepeatable.
            origin = short_id(str(ids_of(generation.request.prompt)))
            calls = [ToolCall(short_id(f"{origin}{index}{call[:2]}"), *call) for index, call in enumerate(parser.calls)]
        if entries := [call_entry(call.id, call.name, call.arguments) for call in calls if not call.error]:
            answer["tool_calls"] = entries
        if broken := [call.raw for call in calls if call.error]:
            answer["content"] = "\n".join(filter(None, [answer["content"], *broken]))
        return calls

    def _answer_calls(self, generation: Generation, rounds_done: int) -> FinishReason | None:
        """Run the calls that are ours to run. Returns why the reply ends here, or None if the model is to go on."""
        toolbox, ended_turn = self._toolbox, generation.finish_reason == "stop" and not generation.stops.found
        if not (toolbox and self.tool_calls and ended_turn and rounds_done < toolbox.rounds):
            return generation.finish_reason
        for call in filter(toolbox.answers, self.tool_calls):
            if self.cancelled.is_set():
                break
            result = {"role": "tool", "tool_call_id": call.id, "content": toolbox.result(call)}
            add_result(self._history.messages, result)
            self.tool_calls = [other for other in self.tool_calls if other is not call]
        if self.cancelled.is_set():
            return "cancelled"
        return "stop" if self.tool_calls else None
