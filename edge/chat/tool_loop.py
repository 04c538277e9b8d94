"""One reply in a chat. It takes several rounds of generation if the model calls functions on the way."""

import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from edge.decoding.logits import LogitsSource
from edge.decoding.options import Options
from edge.decoding.results import FinishReason, Piece, Stats, ToolCall, summed
from edge.decoding.scheduler import Generation, closed
from edge.errors import ContextError, UsageError
from edge.executor import Token, ids_of
from edge.model import LoadedModel
from edge.prompt.content import text_of
from edge.prompt.messages import ChatMessage, add_result, asking_instead, call_entry, latest_turns
from edge.text.chat import PromptOptions
from edge.text.detokenizer import Detokenizer
from edge.text.history import short_id

if TYPE_CHECKING:
    from edge.tools.toolbox import Toolbox


@dataclass
class History:
    messages: list[ChatMessage]
    position: int = 0
    drops_oldest: bool = False


def thinking_of(options: Options) -> bool | None:
    return False if options.thinking_budget == 0 else options.thinking


def prompt_of(
    model: LoadedModel, toolbox: "Toolbox | None", options: Options, messages: Sequence[ChatMessage]
) -> list[Token]:
    model.check_length(sum(len(text_of(message["content"])) for message in messages), len(messages))
    prompt_options = PromptOptions(
        tools=toolbox.schemas if toolbox else (),
        thinking=thinking_of(options),
        variables=options.template_variables,
        parse_special_tokens=options.parse_special_tokens,
    )
    return model.layout.chat(model.chat_encoder, messages, prompt_options)


class ToolLoop:
    """The `Source` of the reply to `messages`. If they are accepted, `history` becomes them and follows the reply."""

    def __init__(
        self,
        model: LoadedModel,
        feeder: LogitsSource,
        history: History,
        messages: list[ChatMessage],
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

    def _begin(self, messages: list[ChatMessage], options: Options, echo: str = "") -> None:
        model, thinking = self._model, thinking_of(options)
        lay_out = functools.partial(prompt_of, model, self._toolbox, options)

        def prompts(kept: list[ChatMessage]) -> tuple[list[Token], list[Token]]:
            return lay_out(kept), lay_out(asking_instead(kept, options.negative_prompt or "")) if options.guided else []

        def leaves_room(kept: list[ChatMessage]) -> bool:
            context = model.decoder.context
            if options.max_tokens is None and options.max_length is not None:
                context = min(context, options.max_length)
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
            from edge.request import for_chat  # a model that only answers does not wait for this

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
            if reason := self._answer_calls(generation, answer, done):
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

    def _record(self, answer: ChatMessage, piece: Piece) -> None:
        answer["content"] += piece.text
        if piece.reasoning:
            answer["reasoning_content"] = answer.get("reasoning_content", "") + piece.reasoning
        self._history.position += len(piece.token_ids)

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

    def _record_calls(self, answer: ChatMessage, calls: list[ToolCall], *, automatic: bool) -> None:
        """Add the calls to their message, so that none with an error is left waiting for a result.

        If the model is to read results next, such a call gets its error as one. Otherwise it stays the text that it
        is, like a call that cannot be read, as some templates take no user's message after a result.
        """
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

    def _answer_calls(self, generation: Generation, answer: ChatMessage, rounds_done: int) -> FinishReason | None:
        """Run the calls that are ours to run. Returns why the reply ends here, or None if the model is to go on."""
        toolbox = self._toolbox
        calls = self._calls_of(generation)
        if not (toolbox and calls):
            return generation.finish_reason
        ended_turn = generation.finish_reason == "stop" and not generation.stops.found
        automatic = ended_turn and rounds_done < toolbox.rounds
        self.tool_calls = [*self.tool_calls, *calls]
        self._record_calls(answer, calls, automatic=automatic)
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
