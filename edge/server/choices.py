"""Generates the choices of a completion of either kind, and answers with them whole or as a stream."""

import dataclasses
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from starlette.responses import Response

from edge.chat.conversation import Conversation
from edge.decoding.results import Piece, Reply
from edge.server.errors import interrupted
from edge.server.fields import Body, checked
from edge.server.queue import Job
from edge.server.served import Served
from edge.server.wire import DONE, event, json_response
from edge.session import Session

Json = dict[str, Any]

_BATCH = 8  # each row has a KV cache of its own
_LEAST_LOGPROB = -9999.0  # OpenAI's figure for a token that cannot come, as JSON has no infinity


class Form(Protocol):
    """How one kind of completion asks for a choice and spells it. `opening` comes first for each streamed one."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    speaker: Conversation | Session
    prompts: Sequence[Any]

    def rewind(self) -> None:
        """Take the last prompt and its reply back."""

    def opening(self, prompt: Any) -> Json | None: ...

    def delta(self, piece: Piece) -> Json | None: ...

    def closing(self, reply: Reply) -> list[Json]: ...

    def whole(self, prompt: Any, reply: Reply) -> Json: ...


def finish_reason(reply: Reply) -> str:
    return "stop" if reply.finish_reason == "stop" else "length"


def finite(logprob: float) -> float:
    return max(logprob, _LEAST_LOGPROB)


class Choices:
    """`n` for each prompt, of which the one at index i is drawn with seed + i."""

    def __init__(self, job: Job, served: Served, body: Body, options: Json, form: Form) -> None:
        self._job, self._served, self._body, self._given, self._form = job, served, body, options, form
        self._options = checked(served.options, options)
        self._head = {"id": form.id_prefix + secrets.token_hex(12), "created": int(time.time()), "model": served.name}
        self._replies: list[Reply] = []

    def answer(self) -> Response | None:
        speaker = self._form.speaker
        self._job.interrupt = speaker.cancel
        try:
            if self._body.stream:
                self._stream()
                return None
            return self._whole()
        finally:
            if speaker.position:  # a refused request has nothing worth keeping
                self._served.latest = speaker

    def _whole(self) -> Response:
        choices: list[Json] = []
        for prompt in self._form.prompts:
            for reply in self._replies_to(prompt):
                self._add(reply)
                choices.append({"index": len(choices), **self._form.whole(prompt, reply)})
        return json_response({**self._head, "object": self._form.whole_object, "choices": choices, **self._totals()})

    def _replies_to(self, prompt: Any) -> Iterator[Reply]:
        speaker, n = self._form.speaker, self._body.n
        batch = 1 if self._options.guided else _BATCH
        for start in range(0, n, batch):
            options, count = self._begin(start), min(batch, n - start)
            if count > 1:
                yield from speaker.candidates(prompt, count, **options)
            else:
                yield speaker.stream(prompt, **options).reply

    def _stream(self) -> None:
        form, wanted = self._form, self._body.stream_options
        for prompt in form.prompts:
            for draw in range(self._body.n):
                stream = form.speaker.stream(prompt, **self._begin(draw))
                length = form.speaker.position
                self._send(form.opening(prompt), length)
                for piece in stream:
                    self._send(form.delta(piece), length)
                if stream.reply.finish_reason != "cancelled":
                    for choice in form.closing(stream.reply):
                        self._send(choice, length)
                self._add(stream.reply)
        if wanted.include_usage:
            self._job.send(event({**self._head, "object": form.chunk_object, "choices": [], **self._totals()}))
        self._job.send(DONE)

    def _send(self, choice: Json | None, prompt_length: int) -> None:
        if choice is None:
            return
        choice = {"index": len(self._replies), "logprobs": None, "finish_reason": None, **choice}
        chunk: Json = {**self._head, "object": self._form.chunk_object, "choices": [choice]}
        if self._body.stream_options.continuous_usage_stats:
            chunk["usage"] = _usage(prompt_length, self._form.speaker.position - prompt_length)
        elif self._body.stream_options.include_usage:
            chunk["usage"] = None
        self._job.send(event(chunk))

    def _begin(self, draw: int) -> Json:
        """Makes ready for that choice of a prompt, and gives its options."""
        self._job.check()
        self._form.rewind()
        return self._given if self._options.seed is None else self._given | {"seed": self._options.seed + draw}

    def _add(self, reply: Reply) -> None:
        if reply.finish_reason == "cancelled":
            raise interrupted()
        self._replies.append(reply)

    def _totals(self) -> Json:
        """A prompt counts once, however many choices it has."""
        replies, firsts = self._replies, self._replies[:: self._body.n]
        usage = _usage(sum(len(reply.prompt_ids) for reply in firsts), sum(len(reply.token_ids) for reply in replies))
        thought = sum(min(len(self._served.engine.tokenize(r.reasoning)), len(r.token_ids)) for r in replies)
        usage["prompt_tokens_details"] = {"cached_tokens": sum(reply.stats.cached_tokens for reply in firsts)}
        usage["completion_tokens_details"] = {"reasoning_tokens": thought}
        return {"usage": usage, "stats": dataclasses.asdict(replies[0].stats)}


def _usage(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
