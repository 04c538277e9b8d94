"""Generates the choices of a chat or text completion, and answers with one JSON body or with a stream."""

import dataclasses
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

from starlette.responses import Response

from edge.chat.conversation import Conversation
from edge.decoding.results import Piece, Reply
from edge.decoding.stream import Stream
from edge.server.errors import server_stopping
from edge.server.fields import GenerationRequest, resolve_options
from edge.server.queue import Job
from edge.server.served import ServedModel
from edge.server.wire import DONE, event, json_response
from edge.session import Session

Json = dict[str, Any]

_BATCH = 8  # the most choices that are generated together; each has a KV cache of its own
_LEAST_LOGPROB = -9999.0  # OpenAI's figure for a token that cannot come, as JSON has no infinity


class ChoiceFormat(Protocol):
    """Writes one choice, as chunks or as a whole."""

    def first_chunk(self) -> Json | None:
        """The chunk that opens a streamed choice."""

    def chunk(self, piece: Piece) -> Json | None:
        """The chunk for a piece of the reply, or None if the piece has nothing to show."""

    def last_chunks(self, reply: Reply) -> list[Json]:
        """The chunks that close a streamed choice. The last has the finish reason."""

    def full_choice(self, reply: Reply) -> Json:
        """A choice of a response that is not streamed."""


class ObjectNames(NamedTuple):
    """What a route calls its responses."""

    id_prefix: str
    response: str  # the `object` field of a whole response
    chunk: str  # the `object` field of a streamed chunk


class PromptHandler(Protocol):
    """One prompt of a chat or a text completion, and the format of its choices."""

    session: Conversation | Session  # generates the replies
    prompt: Any

    def rewind(self) -> None:
        """Take the prompt and its reply back."""

    def choice_format(self) -> ChoiceFormat:
        """For one more choice. Several are in use at once."""


@dataclasses.dataclass
class _StreamedChoice:
    index: int
    stream: Stream
    format: ChoiceFormat
    prompt_length: int
    tokens: int = 0  # that have been sent


def finish_reason(reply: Reply) -> str:
    return "stop" if reply.finish_reason == "stop" else "length"


def clamp_logprob(logprob: float) -> float:
    return max(logprob, _LEAST_LOGPROB)


class ChoiceGenerator:
    """Generates `n` choices for each prompt of a request. Given a seed, choice i is sampled with seed + i.

    Each of `prompts` makes its handler when its turn comes, so that only those in progress hold a KV cache.
    """

    def __init__(
        self,
        job: Job,
        served: ServedModel,
        body: GenerationRequest,
        options: Json,
        names: ObjectNames,
        prompts: Sequence[Callable[[], PromptHandler]],
    ) -> None:
        self._job = job
        self._served = served
        self._body = body
        self._names = names
        self._prompts = prompts
        self._request_options = options
        self._options = resolve_options(served.options, options)
        completion_id = names.id_prefix + secrets.token_hex(12)
        self._envelope = {"id": completion_id, "created": int(time.time()), "model": served.name}
        self._replies: dict[int, Reply] = {}  # by the index of their choice
        self._choices: dict[int, Json] = {}  # of a response that is not streamed
        self._running: set[Conversation | Session] = set()
        self._given_up = False
        self._on_chunk: Callable[[Json], None] | None = None

    def respond(self, on_chunk: Callable[[Json], None] | None = None) -> Response | None:
        """Return the whole response, or send it as events and return None.

        `on_chunk` takes a stream's chunks in place of the client, for a route that answers in another format.
        """
        self._on_chunk = on_chunk
        self._job.interrupt = self._cancel
        self._answer_all()
        if not self._body.stream:
            choices = [{"index": index, **self._choices[index]} for index in sorted(self._choices)]
            return json_response(
                {**self._envelope, "object": self._names.response, "choices": choices} | self._totals()
            )
        if self._body.stream_options.include_usage:
            self._send_chunk({**self._envelope, "object": self._names.chunk, "choices": [], **self._totals()})
        if self._on_chunk is None:
            self._job.send(DONE)
        return None

    def _answer_all(self) -> None:
        """Give several prompts a reader each, so that the scheduler runs them as one batch."""
        numbers = range(len(self._prompts))
        at_once = min(len(numbers), self._served.model.scheduler.batch_size, _BATCH // self._body.n)
        is_prefill_only = self._options.max_tokens in (0, 1)  # which no batch speeds up
        if at_once <= 1 or is_prefill_only:
            for number in numbers:
                self._answer(number)
            return
        with ThreadPoolExecutor(at_once, "edge-prompt") as readers:
            try:
                list(readers.map(self._answer, numbers))
            finally:  # after an error, the others end within a step
                self._cancel()

    def _cancel(self) -> None:
        self._given_up = True
        for session in self._running.copy():
            session.cancel()

    def _answer(self, number: int) -> None:
        """Generate the choices of the prompt with this number."""
        handler = self._prompts[number]()
        session = handler.session
        self._running.add(session)
        try:
            for streams in self._batches(handler, number * self._body.n):
                if self._given_up:  # these had not begun when the others were cancelled
                    session.cancel()
                if self._body.stream:
                    self._stream_batch(handler, streams)
                for index, stream in streams.items():
                    self._record(index, stream.reply)
                    if not self._body.stream:
                        self._choices[index] = handler.choice_format().full_choice(stream.reply)
        finally:
            self._running.discard(session)
            if session.position:  # a refused request has nothing worth keeping
                self._served.latest = session

    def _batches(self, handler: PromptHandler, first_index: int) -> Iterator[dict[int, Stream]]:
        """Begin the `n` replies to a prompt, a batch at a time. Each must be read to its end before the next."""
        n = self._body.n
        batch_size = 1 if self._options.guided else _BATCH
        for start in range(0, n, batch_size):
            self._job.raise_if_cancelled()
            handler.rewind()
            options = self._options_of_choice(start)
            count = min(batch_size, n - start)
            if count > 1:
                streams = handler.session.stream_candidates(handler.prompt, count, **options)
            else:
                streams = [handler.session.stream(handler.prompt, **options)]
            yield dict(enumerate(streams, first_index + start))

    def _stream_batch(self, handler: PromptHandler, streams: dict[int, Stream]) -> None:
        """Send a piece of each choice in turn."""
        running = [
            _StreamedChoice(index, stream, handler.choice_format(), handler.session.position)
            for index, stream in streams.items()
        ]
        for choice in running:
            self._send(choice, choice.format.first_chunk())
        while running:
            running = [choice for choice in running if self._send_next(choice)]

    def _send_next(self, choice: _StreamedChoice) -> bool:
        """Send a choice's next piece, or else its end. Returns whether there was a piece."""
        if piece := next(choice.stream, None):
            choice.tokens += len(piece.token_ids)
            self._send(choice, choice.format.chunk(piece))
            return True
        reply = choice.stream.reply
        if reply.finish_reason != "cancelled":
            for fields in choice.format.last_chunks(reply):
                self._send(choice, fields)
        return False

    def _send(self, choice: _StreamedChoice, fields: Json | None) -> None:
        if fields is None:
            return
        fields = {"index": choice.index, "logprobs": None, "finish_reason": None, **fields}
        chunk: Json = {**self._envelope, "object": self._names.chunk, "choices": [fields]}
        if self._body.stream_options.continuous_usage_stats:
            chunk["usage"] = _usage(choice.prompt_length, choice.tokens)
        elif self._body.stream_options.include_usage:
            chunk["usage"] = None
        self._send_chunk(chunk)

    def _send_chunk(self, chunk: Json) -> None:
        if self._on_chunk:
            self._on_chunk(chunk)
        else:
            self._job.send(event(chunk))

    def _options_of_choice(self, index: int) -> Json:
        """The options for the choice with this index among its prompt's."""
        if self._options.seed is None:
            return self._request_options
        return self._request_options | {"seed": self._options.seed + index}

    def _record(self, index: int, reply: Reply) -> None:
        if reply.finish_reason == "cancelled":
            raise server_stopping()
        self._replies[index] = reply

    def _totals(self) -> Json:
        """The response's `usage` and `stats`. A prompt counts once, however many choices it has."""
        replies = [self._replies[index] for index in sorted(self._replies)]
        first_replies = replies[:: self._body.n]
        prompt_tokens = sum(len(reply.prompt_ids) for reply in first_replies)
        cached_tokens = sum(reply.stats.cached_tokens for reply in first_replies)
        completion_tokens = sum(len(reply.token_ids) for reply in replies)
        reasoning_tokens = sum(self._count_reasoning_tokens(reply) for reply in replies)

        usage = _usage(prompt_tokens, completion_tokens)
        usage["prompt_tokens_details"] = {"cached_tokens": cached_tokens}
        usage["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
        return {"usage": usage, "stats": dataclasses.asdict(replies[0].stats)}

    def _count_reasoning_tokens(self, reply: Reply) -> int:
        reasoning_ids = self._served.model.tokenize(reply.reasoning)
        return min(len(reasoning_ids), len(reply.token_ids))


def _usage(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
