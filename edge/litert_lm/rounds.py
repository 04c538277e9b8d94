"""One generation in LiteRT-LM, read from the worker's events."""

import json
import queue
import re
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, Literal

from edge.decoding.options import Options
from edge.decoding.results import FinishReason, Piece, Stats, ToolCall
from edge.errors import BackendError, ContextError, EdgeError
from edge.litert_lm.grammars import broken_grammar, check_answer, crashed_grammar
from edge.litert_lm.model import LiteRtLmModel
from edge.litert_lm.process import Json, PendingRequest, WorkerProcess
from edge.prompt.messages import ChatMessage
from edge.templates.markup import CallFormat
from edge.text.python_calls import unescape
from edge.text.reply_parser import TextChannel
from edge.text.tool_parser import ParsedCall

_POLL_S = 0.02  # how soon a cancel is noticed
_NO_ROOM = re.compile("too long|available state entries|Exceeding the maximum number of tokens")
_REFUSED_TOKEN = "Failed to commit token"
_PANIC = "non-unwinding panic"


class LiteRtLmRound:
    """A `Round`, and the `ReplySource` of a completion. `start` is a method of the worker, with its arguments.

    LiteRT-LM gives text and no ids, so a piece's ids are those of its text. It begins when the first piece is asked
    for, and from then on generates whether or not the pieces are read.
    """

    def __init__(
        self,
        model: LiteRtLmModel,
        process: WorkerProcess,
        start: tuple[str, Json],
        prompt_ids: list[int],
        earlier_tokens: int,
        options: Options,
        cancelled: threading.Event,
    ) -> None:
        model.text.check_fits(earlier_tokens + len(prompt_ids), replying=True, max_context=options.max_context)
        self.messages: list[ChatMessage] = []
        self.options = options
        self.prompt_ids = prompt_ids
        self.prompt_length = earlier_tokens + len(prompt_ids)  # until LiteRT-LM has counted the rows of any media
        self.generated = 0
        self.cancelled = cancelled
        self.finish_reason: FinishReason = "cancelled"  # unless it is read to its end
        self.calls: list[ParsedCall] = []
        self.tool_calls: Sequence[ToolCall] = ()
        self.echo = ""
        self.answer = ""
        self.first_channel: Literal["text", "reasoning"] | None = None
        self._model = model
        self._process = process
        self._start = start
        self._request: PendingRequest | None = None
        self._cancel: weakref.finalize[..., LiteRtLmRound] | None = None
        self._earlier_tokens = earlier_tokens
        self._last_token = prompt_ids[-1]
        self._text = TextChannel()
        self._reasoning = TextChannel()
        self._reasoning.note_marker()
        self._pieces: deque[Piece] = deque()
        self._started = 0.0
        self._first_token_s = 0.0
        self._measures: Json = {}
        self._finished = options.max_tokens == 0
        if self._finished:
            self.finish_reason = "length"

    @property
    def ended_turn(self) -> bool:
        return self.finish_reason == "stop"

    @property
    def can_drop_thought(self) -> bool:
        """Whether LiteRT-LM can surely go back to a thought of this reply.

        A ring may have overwritten that place, and recurrent layers keep a copy only from the reply's start.
        """
        metadata = self._model.metadata
        return not (metadata.has_rings or (metadata.is_recurrent and self.first_channel == "text"))

    def next_piece(self) -> Piece | None:
        while not (self._pieces or self._finished):
            if self.cancelled.is_set():
                self.abort()
                break
            try:
                self._read_event()
            except queue.Empty:
                continue
            except BackendError as error:
                self._finished = True
                if explained := self._explain(str(error)):
                    raise explained from error
                raise
        if not self._pieces:
            return None
        piece = self._pieces.popleft()
        self.answer += piece.text
        return piece

    def _explain(self, failure: str) -> EdgeError | None:
        """The error for a failure whose own words do not tell its cause."""
        if _NO_ROOM.search(failure):
            return self._no_room()
        if grammar := self.options.answer_grammar:
            option, _ = grammar
            if _REFUSED_TOKEN in failure:
                return broken_grammar(option)
            if _PANIC in failure:
                return crashed_grammar(option)
        return None

    def _no_room(self) -> ContextError:
        limit = self._model.context
        problem = f"LiteRT-LM finds no room for this turn in a context of {limit:,} tokens"
        return ContextError(f"{problem}: shorten it, start afresh, or use a larger context", limit + 1, limit)

    def _read_event(self) -> None:
        if self._request is None:
            method, arguments = self._start
            self._started = time.perf_counter()
            self._request = self._process.request(method, **arguments)
            self._cancel = weakref.finalize(self, self._process.notify, "cancel", request=self._request.id)
        event = self._request.next_event(_POLL_S)
        assert event is not None  # only a cancelled request ends with no measures
        self._first_token_s = self._first_token_s or time.perf_counter() - self._started
        if "measures" in event:
            self._finish(event["measures"], event["position"])
        else:
            self._add_chunk(event["text"], event["reasoning"], event["calls"])

    def _add_chunk(self, text: str, reasoning: str, calls: list[Json]) -> None:
        """The white space around a thought and around a call is left out, as in edge-lm's own runtime."""
        if self.first_channel is None and (text or reasoning):
            self.first_channel = "text" if text else "reasoning"
        self._text.add(text)
        self._reasoning.add(reasoning)
        if reasoning or calls:
            self._text.note_marker()
        self.calls += [_parsed(call, self._model.text.markup.calls) for call in calls]
        ids = self._model.text.tokenizer.encode_after(self._last_token, reasoning + text)
        if not ids:
            return
        self._last_token = ids[-1]
        self.generated += len(ids)
        self._pieces.append(Piece(self._text.take(with_space=False), ids, [], self._reasoning.take(with_space=False)))

    def _finish(self, measures: Json, position: int | None) -> None:
        """LiteRT-LM does not say why it stopped, so the counts must tell."""
        assert self._cancel
        self._cancel.detach()
        self._finished = True
        self._measures = measures
        held_back = self._text.take(with_space=True)
        steps = measures["last_decode_token_count"]
        if position is not None:
            self.prompt_length = position - steps
        if self.options.max_tokens is not None and steps >= self.options.max_tokens:  # its drafts can pass the limit
            self.finish_reason = "length"
        elif self.prompt_length + steps >= self._model.text.token_limit(self.options.max_context):
            self.finish_reason = "context"
        else:
            if (grammar := self.options.answer_grammar) and not self.calls:
                check_answer(self.answer + held_back, *grammar)
            self.finish_reason = "stop"
        self.generated = steps - self.ended_turn
        if held_back:
            self._pieces.append(Piece(held_back))

    def stats(self, load_s: float) -> Stats:
        """A reply that was cancelled has only the figures that were measured here."""
        measures = self._measures
        prefill_tokens = measures.get("last_prefill_token_count", 0)
        return Stats(
            load_s=load_s,
            first_token_s=self._first_token_s,
            encoder_s=0.0,
            cached_tokens=self.prompt_length - prefill_tokens if measures else self._earlier_tokens,
            prefill_tokens=prefill_tokens,
            prefill_tok_s=measures.get("last_prefill_tokens_per_second", 0.0),
            decode_tokens=max(measures.get("last_decode_token_count", self.generated) - 1, 0),
            decode_tok_s=measures.get("last_decode_tokens_per_second", 0.0),
            sampling_s=0.0,
            peak_memory_bytes=measures.get("peak_memory_bytes"),
        )

    def abort(self) -> None:
        self._finished = True
        if self._cancel:
            self._cancel()

    def close(self) -> None:
        self.abort()


def _parsed(call: Json, form: CallFormat | None) -> ParsedCall:
    """LiteRT-LM keeps the model's own text of a call to itself, so its JSON stands in."""
    if form and form.syntax == "python":
        call = {**call, "arguments": _unescaped(call["arguments"])}
    return ParsedCall(call["name"], call["arguments"], json.dumps(call, ensure_ascii=False))


def _unescaped(value: Any) -> Any:
    """LiteRT-LM's parser of Python only takes the quotes off a string."""
    if isinstance(value, dict):
        return {unescape(key): _unescaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_unescaped, value))
    return unescape(value) if isinstance(value, str) else value
