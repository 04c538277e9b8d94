"""/v1/completions"""

from collections.abc import Collection, Sequence
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Request, Response

from edge.chat.conversation import Conversation
from edge.decoding.output import Detokenizer
from edge.decoding.results import Logprob, Piece, Reply
from edge.decoding.sampler import log_probability
from edge.server import fields, spellings
from edge.server.callers import salt_of
from edge.server.choices import Choices, Json, finish_reason, finite
from edge.server.errors import Failure, unsupported
from edge.server.queue import Job
from edge.server.served import Served
from edge.session import Session

router = APIRouter()

Prompt = str | list[int]

_MAX_TOKENS = 16  # OpenAI's default, as plain text has no turn to end
_SCORED_AT_ONCE = 64  # rows of logits


class _Body(fields.Body):
    prompt: str | list[str | int | list[int]]
    logprobs: Annotated[int, msgspec.Meta(ge=0, le=fields.MOST_TOP_LOGPROBS)] | None = None
    echo: bool = False
    best_of: int | None = None


@router.post("/v1/completions")
async def create(request: Request) -> Response:
    served = Served.of(request, "completion")
    body, options = fields.read(await request.body(), _Body, spellings.COMPLETION)
    prompts = _prompts(body)
    if body.best_of not in (None, 1, body.n):
        raise unsupported("best_of", "ask for n choices with logprobs")
    if served.options.max_tokens is None and "max_length" not in options:
        options.setdefault("max_tokens", _MAX_TOKENS)
    options |= {"echo": False, "logprobs": body.logprobs is not None, "top_logprobs": body.logprobs or 0}
    salt = salt_of(request, body)

    def work(job: Job) -> Response | None:
        skips = options.get("skip_special_tokens", served.options.skip_special_tokens)
        form = _Completion(job, served, body, prompts, salt, served.model.text.hidden_tokens(bool(skips)))
        return Choices(job, served, body, options, form).answer()

    return await served.jobs.run(request, work)


def _prompts(body: _Body) -> list[Prompt]:
    if isinstance(body.prompt, str):
        return [body.prompt]
    ids = [item for item in body.prompt if isinstance(item, int)]
    prompts: list[Prompt] = [ids] if ids else [item for item in body.prompt if not isinstance(item, int)]
    if not prompts or 0 < len(ids) < len(body.prompt):
        raise Failure("prompt must be a text, a list of token ids, or a list of either", param="prompt")
    if len(prompts) * body.n > fields.MOST_CHOICES:
        raise Failure(f"the prompts times n must be at most {fields.MOST_CHOICES}: send fewer", param="prompt")
    return prompts


class _Completion:
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(
        self, job: Job, served: Served, body: _Body, prompts: Sequence[Prompt], salt: str, hidden: Collection[int]
    ) -> None:
        self._hidden = hidden  # the tokens that have no text in a reply
        self._job, self._served, self._body, self._model = job, served, body, served.model
        served.model.text.check_length(max(map(len, prompts)))
        for ids in map(self._ids, prompts):  # a stream can no longer be refused once it has begun
            if not ids:
                raise Failure("a prompt is empty: give it at least one token", param="prompt")
            self._model.check_ids(ids, "the prompt")
            self._model.check_fits(len(ids), replying=True)
        self._salt = salt
        self._session = served.engine.session(cache_salt=salt)
        self.speaker: Conversation | Session = self._session
        self.prompts: Sequence[Any] = prompts
        self._scored: tuple[Prompt | None, list[Logprob]] = None, []
        self._detokenizer, self._offset = Detokenizer(self._model.tokenizer), 0

    def rewind(self) -> None:
        self._session.rewind(0)

    def opening(self, prompt: Prompt) -> Json:
        tokenizer, ids = self._model.tokenizer, self._ids(prompt)
        text = "" if not self._body.echo else prompt if isinstance(prompt, str) else self._served.engine.detokenize(ids)
        logprobs = self._echoed(prompt) if self._body.echo and self._body.logprobs is not None else self._listed([])
        self._detokenizer, self._offset = Detokenizer(tokenizer, ids), len(text)
        return {"text": text, "logprobs": logprobs}

    def delta(self, piece: Piece) -> Json | None:
        if not (piece.text or piece.logprobs):
            return None
        return {"text": piece.text, "logprobs": self._listed(piece.logprobs, self._hidden)}

    def closing(self, reply: Reply) -> list[Json]:
        return [{"text": "", "finish_reason": finish_reason(reply)}]

    def whole(self, prompt: Prompt, reply: Reply) -> Json:
        head, tail = self.opening(prompt), self._listed(reply.logprobs, self._hidden)
        logprobs = tail and {key: head["logprobs"][key] + values for key, values in tail.items()}
        return {"text": head["text"] + reply.text, "logprobs": logprobs, "finish_reason": finish_reason(reply)}

    def _ids(self, prompt: Prompt) -> list[int]:
        return self._model.text.encode_start(prompt) if isinstance(prompt, str) else prompt

    def _echoed(self, prompt: Prompt) -> Json | None:
        """The prompt's own tokens, without a start token that was added to it. The very first has no probability."""
        tokenizer, ids = self._model.tokenizer, self._ids(prompt)
        if self._scored[0] is not prompt:
            self._scored = prompt, [Logprob(ids[0], 0.0, {}), *self._scores(ids)]
        added = len(ids) - len(tokenizer.encode(prompt)) if isinstance(prompt, str) else 0
        self._detokenizer, self._offset = Detokenizer(tokenizer), 0
        listed = self._listed(self._scored[1][added:])
        if listed and not added:
            listed["token_logprobs"][0] = listed["top_logprobs"][0] = None
        return listed

    def _scores(self, ids: list[int]) -> list[Logprob]:
        session = self._served.engine.session(cache_salt=self._salt)
        scores: list[Logprob] = []
        for start in range(0, len(ids) - 1, _SCORED_AT_ONCE):
            self._job.check()
            following = ids[start + 1 : start + 1 + _SCORED_AT_ONCE]
            rows = zip(session.logits(ids[start : start + len(following)]), following, strict=True)
            scores += [log_probability(row, token, self._body.logprobs or 0) for row, token in rows]
        return scores

    def _listed(self, logprobs: Sequence[Logprob], hidden: Collection[int] = ()) -> Json | None:
        if self._body.logprobs is None:
            return None
        offsets = []
        for entry in logprobs:
            offsets.append(self._offset)
            if entry.token_id not in hidden:
                self._offset += len(self._detokenizer.push(entry.token_id))
        tops = ({**entry.top, entry.token_id: entry.logprob} for entry in logprobs)
        return {
            "tokens": [self._spelled(entry.token_id) for entry in logprobs],
            "token_logprobs": [finite(entry.logprob) for entry in logprobs],
            "top_logprobs": [{self._spelled(token): finite(value) for token, value in top.items()} for top in tops],
            "text_offset": offsets,
        }

    def _spelled(self, token: int) -> str:
        """Parts of characters are written out, or they would all be the same key."""
        data = self._model.vocabulary.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
