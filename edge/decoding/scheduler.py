"""The one decode loop."""

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from edge.decoding.logits import Guided, LogitsSource
from edge.decoding.options import Options
from edge.decoding.results import FinishReason, Piece, Stats, ToolCall, peak_memory
from edge.decoding.sampler import Constraint, Sampler, log_probability
from edge.decoding.stops import Ending, StopSequences, StopStrings
from edge.executor import Executor, Token, ids_of
from edge.speculative.verifier import DraftStats, Verifier
from edge.text.detokenizer import Detokenizer

if TYPE_CHECKING:
    from edge.text.reply_parser import ReplyParser

_GUIDANCE = 1.5


@dataclass(frozen=True)
class Request:
    prompt: Sequence[Token]  # the whole context; what the cache already holds of it is reused
    options: Options
    end_tokens: Collection[int]
    room: int  # how many tokens the context has left
    echo: str = ""
    constraint: Constraint | None = None
    parser: "ReplyParser | None" = None  # takes reasoning and tool calls out of the text
    negative: Sequence[Token] = ()  # for guidance, a whole context in place of the prompt
    end_sequences: Collection[Ending] = ()
    hidden_tokens: frozenset[int] = frozenset()  # special tokens that have no text
    finished: Callable[[], bool] | None = None  # whether the constraint's text is complete and can grow no more


def closed(pieces: Generator[Piece, None, None]) -> Generator[Piece, None, None]:
    """An empty one to take its place: in Python 3.13.0, one that is closed unbegun goes on holding its owner."""
    pieces.close()
    return (piece for piece in list[Piece]())


class Generation:
    """One reply in the making. It works only while `pieces` is being advanced."""

    def __init__(self, feeder: LogitsSource, detokenizer: Detokenizer, request: Request) -> None:
        self.request = request
        self.cancelled = threading.Event()
        self.finish_reason: FinishReason = "cancelled"  # unless the loop gets to say otherwise
        self.tool_calls: Sequence[ToolCall] = ()  # only a chat has any
        self.stops = StopStrings(request.options.stop)
        self.pieces = (self._run_guided if request.negative else self._run)(feeder, detokenizer)
        self._cached = self._prefilled = self._steps = 0
        self._encoder_s = self._prefill_s = self._first_token_s = self._decode_s = self._sampling_s = 0.0
        self._constraint_s, self._tally = 0.0, DraftStats()

    def _run_guided(self, feeder: LogitsSource, detokenizer: Detokenizer) -> Generator[Piece, None, None]:
        assert isinstance(feeder, Executor)
        scale = self.request.options.guidance_scale
        guided = Guided(feeder, feeder.blank(), self.request.negative, _GUIDANCE if scale is None else scale)
        with contextlib.closing(guided):
            yield from self._run(guided, detokenizer)

    def _run(self, feeder: LogitsSource, detokenizer: Detokenizer) -> Generator[Piece, None, None]:
        request, options = self.request, self.request.options
        sampler = Sampler(options, ids_of(request.prompt), request.constraint, request.end_tokens)
        stops = self.stops
        limit = request.room if options.max_tokens is None else min(options.max_tokens, request.room)
        reason: FinishReason = "length" if limit == options.max_tokens else "context"
        last, endings = request.prompt[-1], StopSequences(request.end_sequences)

        def shown(token: int) -> str:
            return "" if token in request.hidden_tokens else detokenizer.push(token)

        def spelled(tokens: Ending) -> str:
            return "".join(map(shown, tokens))

        spell = (lambda token: spelled(endings.push(token))) if request.end_sequences else shown
        offered = feeder.offered if isinstance(feeder, Verifier) and options.posterior_threshold is not None else tuple
        for count in range(limit):
            started = time.perf_counter()
            if count == 0:
                self._prefill(feeder)
            if self.cancelled.is_set():
                reason = "cancelled"
                break
            logits = feeder.decode(last)
            decoded = time.perf_counter()
            last = token = sampler.choose(logits, offered())
            sampler.accept(token)
            wanted = options.logprobs or options.top_logprobs
            logprobs = [log_probability(logits, token, options.top_logprobs)] if wanted else []
            sampled, self._constraint_s = time.perf_counter(), sampler.constraint_s
            ended = token in request.end_tokens
            reasoning, text = ("", "") if ended else self._read(spell(token))
            self._count_step(count, started, decoded, sampled)
            if not ended:
                yield Piece(text, [token], logprobs, reasoning)
            if ended or stops.found or endings.found or (request.finished and request.finished()):
                reason = "stop"
                break
        reasoning, text = (
            ("", "") if stops.found else self._read(spelled(endings.held) + detokenizer.flush(), last=True)
        )
        stops.found |= endings.found  # as after a stop string, the ids go on past the text
        self.finish_reason = "stop" if stops.found else reason
        if reasoning or text:
            yield Piece(text, reasoning=reasoning)

    def close(self) -> None:
        self.pieces = closed(self.pieces)

    def _read(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that are now safe to show."""
        reasoning, answer = self.request.parser.push(text, last=last) if self.request.parser else ("", text)
        return reasoning, self.stops.push(answer, last=last)

    def _prefill(self, feeder: LogitsSource) -> None:
        """All but the prompt's last token, which goes through the first step to give the first logits."""
        started, head = time.perf_counter(), self.request.prompt[:-1]
        self._cached, encoding = feeder.reuse(head), feeder.encoder_s
        if isinstance(feeder, Verifier):
            self._tally = feeder.tally
        if not self.cancelled.is_set():
            feeder.prefill(head[self._cached :], self.cancelled.is_set)
        self._prefilled = len(feeder.tokens) - self._cached
        self._prefill_s, self._encoder_s = time.perf_counter() - started, feeder.encoder_s - encoding

    def _count_step(self, count: int, started: float, decoded: float, sampled: float) -> None:
        self._sampling_s += sampled - decoded
        if count == 0:
            self._prefilled += 1
            self._prefill_s, self._first_token_s = decoded - started, sampled - started
        else:
            self._steps += 1
            self._decode_s += time.perf_counter() - started

    def stats(self, load_s: float) -> Stats:
        return Stats(
            load_s=load_s,
            first_token_s=self._first_token_s,
            encoder_s=self._encoder_s,
            cached_tokens=self._cached,
            prefill_tokens=self._prefilled,
            prefill_tok_s=self._prefilled / (self._prefill_s - self._encoder_s) if self._prefilled else 0.0,
            decode_tokens=self._steps,
            decode_tok_s=self._steps / self._decode_s if self._steps else 0.0,
            sampling_s=self._sampling_s,
            peak_memory_bytes=peak_memory(),
            constraint_s=self._constraint_s,
            drafted_tokens=self._tally.drafted,
            accepted_tokens=sum(length * calls for length, calls in enumerate(self._tally.lengths)),
            accepted_lengths=list(self._tally.lengths),
        )
