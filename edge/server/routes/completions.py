"""The route /v1/completions, which continues plain text or token ids."""

import functools
from collections.abc import Collection, Sequence
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Request, Response

from edge.chat.conversation import Conversation
from edge.decoding.output import Detokenizer
from edge.decoding.results import Logprob, Piece, Reply
from edge.decoding.sampler import log_probability
from edge.model import LoadedModel
from edge.server import fields, spellings
from edge.server.callers import salt_of
from edge.server.choices import ChoiceGenerator, Json, ObjectNames, clamp_logprob, finish_reason
from edge.server.errors import APIError, unsupported
from edge.server.queue import Job
from edge.server.served import ServedModel
from edge.session import Session

router = APIRouter()

Prompt = str | list[int]

_NAMES = ObjectNames("cmpl-", "text_completion", "text_completion")
_MAX_TOKENS = 16  # OpenAI's default, as plain text has no turn to end
_SCORED_AT_ONCE = 64  # rows of logits


class CompletionRequest(fields.GenerationRequest):
    prompt: str | list[str | int | list[int]]
    logprobs: Annotated[int, msgspec.Meta(ge=0, le=fields.MOST_TOP_LOGPROBS)] | None = None
    echo: bool = False
    best_of: int | None = None


@router.post("/v1/completions")
async def create(request: Request) -> Response:
    served = await ServedModel.of(request, "completion")
    body, options = fields.parse_request(await request.body(), CompletionRequest, spellings.COMPLETION)
    prompts = _prompts(body)
    if body.best_of not in (None, 1, body.n):
        raise unsupported("best_of", "ask for n choices with logprobs")
    if served.options.max_tokens is None and "max_length" not in options:
        options.setdefault("max_tokens", _MAX_TOKENS)
    options |= {"echo": False, "logprobs": body.logprobs is not None, "top_logprobs": body.logprobs or 0}
    salt = salt_of(request, body)

    def work(job: Job) -> Response | None:
        skip_special_tokens = options.get("skip_special_tokens", served.options.skip_special_tokens)
        hidden = served.model.text.hidden_tokens(bool(skip_special_tokens))
        max_context = fields.resolve_options(served.options, options).max_context
        _check_prompts(served.model, prompts, max_context)
        handlers = [functools.partial(_TextHandler, job, served, body, salt, hidden, prompt) for prompt in prompts]
        return ChoiceGenerator(job, served, body, options, _NAMES, handlers).respond()

    return await served.run(request, work)


def _prompts(body: CompletionRequest) -> list[Prompt]:
    """The request's prompts as a list. A flat list of token ids is one prompt."""
    if isinstance(body.prompt, str):
        return [body.prompt]
    ids = [item for item in body.prompt if isinstance(item, int)]
    prompts: list[Prompt] = [ids] if ids else [item for item in body.prompt if not isinstance(item, int)]
    is_mixed = 0 < len(ids) < len(body.prompt)
    if not prompts or is_mixed:
        raise APIError("prompt must be a text, a list of token ids, or a list of either", param="prompt")
    if len(prompts) * body.n > fields.MOST_CHOICES:
        raise APIError(f"the prompts times n must be at most {fields.MOST_CHOICES}: send fewer", param="prompt")
    return prompts


def _check_prompts(model: LoadedModel, prompts: Sequence[Prompt], max_context: int | None) -> None:
    """Every prompt is checked first, since a stream can no longer be refused once it has begun."""
    model.text.check_length(max(len(prompt) for prompt in prompts))
    for prompt in prompts:
        ids = _encode(model, prompt)
        if not ids:
            raise APIError("a prompt is empty: give it at least one token", param="prompt")
        model.text.check_ids(ids, "the prompt")
        model.text.check_fits(len(ids), replying=True, max_context=max_context)


def _encode(model: LoadedModel, prompt: Prompt) -> list[int]:
    return model.text.encode_start(prompt) if isinstance(prompt, str) else prompt


class _TextHandler:
    """The `PromptHandler` of a text completion, which can also echo and score its prompt."""

    def __init__(
        self, job: Job, served: ServedModel, body: CompletionRequest, salt: str, hidden: Collection[int], prompt: Prompt
    ) -> None:
        self._hidden = hidden  # the tokens that have no text in a reply
        self._job = job
        self._served = served
        self._body = body
        self._salt = salt
        self._session = served.session(cache_salt=salt)
        self.session: Conversation | Session = self._session
        self.prompt: Any = prompt
        self._prompt_scores: list[Logprob] = []  # kept, as each choice echoes them

    def rewind(self) -> None:
        self._session.rewind(0)

    def choice_format(self) -> "_TextChoice":
        model = self._served.model
        ids = _encode(model, self.prompt)
        is_scored = self._body.echo and self._body.logprobs is not None
        if is_scored and not self._prompt_scores:
            self._prompt_scores = [Logprob(ids[0], 0.0, {}), *self._score_prompt(ids)]
        return _TextChoice(model, self._body, self.prompt, ids, self._prompt_scores, self._hidden)

    def _score_prompt(self, ids: list[int]) -> list[Logprob]:
        """The log-probability of each token after the first."""
        session = self._served.session(cache_salt=self._salt)
        scores: list[Logprob] = []
        for start in range(0, len(ids) - 1, _SCORED_AT_ONCE):
            self._job.raise_if_cancelled()
            following = ids[start + 1 : start + 1 + _SCORED_AT_ONCE]
            logits = session.logits(ids[start : start + len(following)])
            for row, token in zip(logits, following, strict=True):
                scores.append(log_probability(row, token, self._body.logprobs or 0))
        return scores


class _TextChoice:
    """The `ChoiceFormat` of a text completion. `prompt_scores` are empty unless they are to be echoed."""

    def __init__(
        self,
        model: LoadedModel,
        body: CompletionRequest,
        prompt: Prompt,
        prompt_ids: list[int],
        prompt_scores: Sequence[Logprob],
        hidden: Collection[int],
    ) -> None:
        self._model = model
        self._body = body
        self._prompt = prompt
        self._prompt_ids = prompt_ids
        self._prompt_scores = prompt_scores
        self._hidden = hidden
        # These two follow the choice's text, to give each token's `text_offset`.
        self._detokenizer = Detokenizer(model.tokenizer)
        self._offset = 0

    def first_chunk(self) -> Json:
        prompt = self._prompt
        tokenizer = self._model.tokenizer
        text = ""
        if self._body.echo:
            text = prompt if isinstance(prompt, str) else tokenizer.decode(prompt, keep_special=True)
        logprobs = self._prompt_logprobs() if self._prompt_scores else self._format_logprobs([])
        self._detokenizer = Detokenizer(tokenizer, self._prompt_ids)
        self._offset = len(text)
        return {"text": text, "logprobs": logprobs}

    def chunk(self, piece: Piece) -> Json | None:
        if not (piece.text or piece.logprobs):
            return None
        return {"text": piece.text, "logprobs": self._format_logprobs(piece.logprobs, self._hidden)}

    def last_chunks(self, reply: Reply) -> list[Json]:
        return [{"text": "", "finish_reason": finish_reason(reply)}]

    def full_choice(self, reply: Reply) -> Json:
        echoed = self.first_chunk()
        logprobs = self._format_logprobs(reply.logprobs, self._hidden)
        if logprobs is not None:
            logprobs = {key: echoed["logprobs"][key] + values for key, values in logprobs.items()}
        return {"text": echoed["text"] + reply.text, "logprobs": logprobs, "finish_reason": finish_reason(reply)}

    def _prompt_logprobs(self) -> Json | None:
        """The log-probabilities of the prompt's own tokens, without a start token that was added to it.

        A token with nothing before it has no probability, and gets a null.
        """
        prompt = self._prompt
        added = len(self._prompt_ids) - len(self._model.tokenizer.encode(prompt)) if isinstance(prompt, str) else 0
        logprobs = self._format_logprobs(self._prompt_scores[added:])
        if logprobs and not added:
            logprobs["token_logprobs"][0] = None
            logprobs["top_logprobs"][0] = None
        return logprobs

    def _format_logprobs(self, logprobs: Sequence[Logprob], hidden: Collection[int] = ()) -> Json | None:
        """Put log-probabilities in OpenAI's parallel lists, and move the text offset past their tokens."""
        if self._body.logprobs is None:
            return None
        offsets = []
        top_logprobs = []
        for entry in logprobs:
            offsets.append(self._offset)
            if entry.token_id not in hidden:
                self._offset += len(self._detokenizer.push(entry.token_id))
            top = {**entry.top, entry.token_id: entry.logprob}
            top_logprobs.append({self._token_text(token): clamp_logprob(value) for token, value in top.items()})
        return {
            "tokens": [self._token_text(entry.token_id) for entry in logprobs],
            "token_logprobs": [clamp_logprob(entry.logprob) for entry in logprobs],
            "top_logprobs": top_logprobs,
            "text_offset": offsets,
        }

    def _token_text(self, token: int) -> str:
        """A token as text. Part of a character is written as its bytes, or all such tokens would be the same key."""
        data = self._model.vocabulary.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
