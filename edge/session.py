"""Plain text completion, with no chat template."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from edge.decoding.options import Options, integer
from edge.decoding.results import Reply, Score
from edge.decoding.scheduler import Scheduler
from edge.decoding.stream import OnPiece, PieceBuffer, Recorder, ReplySource, SingleGeneration, Stream
from edge.errors import UsageError
from edge.executor import Logits, Slot, Token, ids_of
from edge.lora import AdapterSource
from edge.model import LoadedModel
from edge.prompt.content import Content as Prompt
from edge.prompt.content import items_of
from edge.request import build_request
from edge.session_core import SessionCore


class Session:
    """A sequence of tokens that grows with each call. Get one from `Engine.session`.

    A prompt is text, or a list of texts, token ids, pictures and clips. Control tokens that the text spells out become
    their ids. Any call first ends an unfinished stream, and a call that fails before its first token adds nothing.
    """

    def __init__(self, core: SessionCore) -> None:
        self._core = core
        self._tokens: list[Token] = []
        self._outcomes: list[list[Token]] = []

    @property
    def _model(self) -> LoadedModel:
        return self._core.model

    @property
    def position(self) -> int:
        """How many tokens the session holds."""
        return len(self._tokens)

    @property
    def token_ids(self) -> list[int]:
        return ids_of(self._tokens)

    def prefill(self, prompt: Prompt) -> None:
        """Append the prompt and compute its cache now. After `cancel`, the next call computes what is left."""
        sequence = self._extended(prompt)
        self._core.prefill(sequence)
        self._tokens = sequence

    def logits(self, prompt: Prompt) -> Logits:
        """Append the prompt, and return the float32 logits that follow each of its tokens: [tokens, vocabulary]."""
        sequence = self._extended(prompt)
        executor = self._core.executor
        executor.advance_to(self._tokens)
        result = np.empty((len(sequence) - self.position, self._model.decoder.vocabulary_size), np.float32)
        start = 0
        for rows in executor.logits(sequence[self.position :]):
            result[start : start + len(rows)] = rows
            start += len(rows)
        self._tokens = sequence
        return result

    def stream(self, prompt: Prompt = (), **options: Any) -> Stream:
        """Append the prompt, and generate what follows piece by piece."""
        sequence = self._extended(prompt)
        position = self.position
        tokens = list(sequence)

        def undo() -> None:
            del tokens[position:]

        chosen = self._options(options)
        source = self._begin(prompt, sequence, self._core.new_scheduler(chosen), chosen)
        self._tokens = tokens
        return self._core.start_stream(source, Recorder(lambda piece: tokens.extend(piece.token_ids), undo))

    def generate(
        self,
        prompt: Prompt = (),
        *,
        on_piece: OnPiece | None = None,
        batch_tokens: int | None = None,
        batch_seconds: float | None = None,
        **options: Any,
    ) -> Reply:
        """Like `stream`, but returns the whole reply. `on_piece` gets it meanwhile, in batches if asked."""
        return PieceBuffer(on_piece, batch_tokens, batch_seconds).drain(self.stream(prompt, **options))

    def candidates(self, prompt: Prompt, n: int, **options: Any) -> list[Reply]:
        """Append the prompt, and generate `n` continuations at once. The session goes on from the first.

        With a seed, the one at index i is drawn with seed + i.
        """
        sequence = self._extended(prompt)
        begin = functools.partial(self._begin, prompt, sequence)
        replies = self._core.candidates(n, self._options(options), begin)
        self._outcomes = [[*sequence, *reply.token_ids] for reply in replies]
        self._tokens = self._outcomes[0]
        return replies

    def choose(self, index: int) -> None:
        """Go on from that one of the last `candidates` instead."""
        self._tokens = self._outcomes[self._core.choose(index, self._outcomes, self._tokens)]

    def score(self, continuation: Prompt) -> Score:
        """How likely the model finds it that this text, or these ids, come next. The session stays as it is."""
        self._core.end_reply()
        return self._core.score(_not_empty(self._tokens or [*self._model.text.encode_start("")]), continuation)

    def rewind(self, position: int) -> None:
        """Keep that many tokens. As in a slice, a negative position takes that many off the end."""
        self._core.end_reply()
        if integer(-self.position)("position", position) > self.position:
            raise UsageError(f"position must be at most {self.position}, the number of tokens, not {position}")
        kept = self._tokens[:position]
        last = kept[-1] if kept else None
        if isinstance(last, Slot) and last.row + 1 < last.span.count:
            start = len(kept) - last.row - 1
            edges = f"{start} or {start + last.span.count}"
            raise UsageError(f"position {position} is inside a picture or a clip: rewind to {edges}")
        self._tokens = kept

    def fork(self) -> "Session":
        """A copy with its own cache. Neither affects the other from here on."""
        fork = Session(self._core.fork())
        fork._tokens = list(self._tokens)
        return fork

    def set_lora(self, lora: AdapterSource | None, scale: float = 1.0) -> None:
        """Go on with another adapter or none. The next call prefills the tokens again."""
        self._core.set_lora(lora, scale)

    def cancel(self) -> None:
        """End the current reply or prefill within one step. Any thread may call this."""
        self._core.cancel()

    def reset(self) -> None:
        """Forget every token, and give up the cache."""
        self._core.reset()
        self._tokens = []

    def _extended(self, prompt: Prompt) -> list[Token]:
        """The session's tokens with the prompt appended. The session itself does not change."""
        self._core.end_reply()
        model = self._model
        sequence = list(self._tokens)
        for part in items_of(prompt):
            if isinstance(part, str):
                sequence += (
                    model.text.encode_after(ids_of(sequence), part) if sequence else model.text.encode_start(part)
                )
            elif isinstance(part, int):
                sequence.append(part)
            else:
                sequence += [*([] if sequence else model.text.encode_start("")), *model.prompts.medium(part)]
        model.check_ids(ids_of(sequence[self.position :]), "the prompt")
        model.check_fits(len(sequence), replying=False)
        return sequence

    def _options(self, given: Mapping[str, Any]) -> Options:
        if names := [name for name in ("thinking", "thinking_budget") if given.get(name) is not None]:
            raise UsageError(f"{names[0]} needs the chat template: use a conversation")
        return self._core.options.overridden(given)

    def _begin(self, prompt: Prompt, sequence: list[Token], scheduler: Scheduler, options: Options) -> ReplySource:
        """Queue the reply to `sequence`, which is the session's tokens with `prompt` appended."""
        model = self._model
        ids = ids_of(_not_empty(sequence))
        echo = prompt if isinstance(prompt, str) else model.tokenizer.decode(ids[self.position :])
        negative: Sequence[Token] = ()
        if options.guided:  # with no negative prompt, transformers takes the prompt's last token
            negative = model.text.encode_start(options.negative_prompt) if options.negative_prompt else ()
            negative = negative or ids[-1:]
        request = build_request(model, sequence, options, is_chat=False, negative=negative, echo=echo)
        return SingleGeneration(scheduler, request)


def _not_empty(sequence: list[Token]) -> list[Token]:
    if not sequence:
        raise UsageError("the prompt is empty, and this model has no start token to begin from")
    return sequence
