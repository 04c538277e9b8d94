"""Plain text completion, with no chat template."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from edge.arguments import integer
from edge.decoding.group import SequenceGroup
from edge.decoding.options import Options
from edge.decoding.results import Reply, Score
from edge.decoding.stream import OnPiece, PieceBuffer, Recorder, ReplySource, Stream
from edge.errors import UsageError
from edge.executor import Logits, Slot, Token, ids_of
from edge.lora import AdapterSource
from edge.prompt.content import Content as Prompt
from edge.prompt.content import items_of
from edge.runtime import Core, in_turn
from edge.session_core import own_core


class Session:
    """A sequence of tokens that grows with each call. Get one from `Engine.session`.

    A prompt is text, or a list of texts, token ids, pictures and clips. Control tokens that the text spells out become
    their ids. Any call first ends an unfinished stream, and a call that fails before its first token adds nothing.
    """

    def __init__(self, core: Core) -> None:
        self._core = core
        self._turn = threading.RLock()
        self._tokens: list[Token] = []
        self._outcomes: list[list[Token]] = []

    @property
    def position(self) -> int:
        """How many tokens the session holds."""
        return len(self._tokens)

    @property
    def token_ids(self) -> list[int]:
        return ids_of(self._tokens)

    @in_turn
    def prefill(self, prompt: Prompt) -> None:
        """Append the prompt and compute its cache now. After `cancel`, the next call computes what is left."""
        core = own_core(self._core, "Session.prefill")
        sequence = self._extended(prompt)
        core.prefill(sequence)
        self._tokens = sequence

    @in_turn
    def logits(self, prompt: Prompt) -> Logits:
        """Append the prompt, and return the float32 logits that follow each of its tokens: [tokens, vocabulary]."""
        core = own_core(self._core, "Session.logits")
        sequence = self._extended(prompt)
        executor = core.executor
        executor.advance_to(self._tokens)
        result = np.empty((len(sequence) - self.position, core.model.vocabulary_size), np.float32)
        start = 0
        for rows in executor.logits(sequence[self.position :]):
            result[start : start + len(rows)] = rows
            start += len(rows)
        self._tokens = sequence
        return result

    @in_turn
    def stream(self, prompt: Prompt = (), **options: Any) -> Stream:
        """Append the prompt, and generate what follows piece by piece."""
        sequence = self._extended(prompt)
        tokens = list(sequence)
        recorder = _recorder(tokens, self.position)
        source = self._core.completion(_not_empty(sequence), self._options(options), self._echo(prompt, sequence))
        self._tokens = tokens
        return self._core.start_stream(source, recorder)

    @in_turn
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

    @in_turn
    def candidates(self, prompt: Prompt, n: int, **options: Any) -> list[Reply]:
        """Append the prompt, and generate `n` continuations at once. The session goes on from the first.

        With a seed, the one at index i is drawn with seed + i.
        """
        self._core.end_reply()
        before = self._tokens
        try:
            return [stream.reply for stream in self.stream_candidates(prompt, n, **options)]
        except BaseException:
            self._tokens = before
            raise

    @in_turn
    def stream_candidates(self, prompt: Prompt, n: int, **options: Any) -> list[Stream]:
        """Like `candidates`, but returns a stream for each. They advance together, whichever is read."""
        core = own_core(self._core, "candidates")
        sequence = self._extended(prompt)
        echo = self._echo(prompt, sequence)
        outcomes: list[list[Token]] = []

        def begin(group: SequenceGroup, chosen: Options) -> tuple[ReplySource, Recorder]:
            outcomes.append(list(sequence))
            source = core.completion(_not_empty(sequence), chosen, echo, group)
            return source, _recorder(outcomes[-1], self.position)

        streams = core.start_candidates(n, self._options(options), begin)
        self._outcomes = outcomes
        self._tokens = outcomes[0]
        return streams

    @in_turn
    def choose(self, index: int) -> None:
        """Go on from that one of the last `candidates` instead."""
        core = own_core(self._core, "candidates")
        self._tokens = self._outcomes[core.choose(index, self._outcomes, self._tokens)]

    @in_turn
    def score(self, continuation: Prompt) -> Score:
        """How likely the model finds it that this text, or these ids, come next. The session stays as it is."""
        core = own_core(self._core, "score")
        core.end_reply()
        return core.score(_not_empty(self._tokens or [*core.text.encode_start("")]), continuation)

    @in_turn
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

    @in_turn
    def fork(self) -> "Session":
        """A copy with its own cache. Neither affects the other from here on."""
        fork = Session(self._core.fork())
        fork._tokens = list(self._tokens)
        return fork

    @in_turn
    def set_lora(self, lora: AdapterSource | None, scale: float = 1.0) -> None:
        """Go on with another adapter or none. The next call prefills the tokens again."""
        self._core.set_lora(lora, scale)

    def cancel(self) -> None:
        """End the current reply or prefill within one step. Any thread may call this."""
        self._core.cancel()

    @in_turn
    def reset(self) -> None:
        """Forget every token, and give up the cache."""
        self._core.reset()
        self._tokens = []

    def _extended(self, prompt: Prompt) -> list[Token]:
        """The session's tokens with the prompt appended. The session itself does not change."""
        self._core.end_reply()
        text = self._core.text
        sequence = list(self._tokens)
        for part in items_of(prompt):
            if isinstance(part, str):
                sequence += text.encode_after(ids_of(sequence), part) if sequence else text.encode_start(part)
                continue
            model = own_core(self._core, "token ids, pictures and clips in a session").model
            if isinstance(part, int):
                sequence.append(part)
            else:
                sequence += [*([] if sequence else text.encode_start("")), *model.prompts.medium(part)]
        text.check_ids(ids_of(sequence[self.position :]), "the prompt")
        text.check_fits(len(sequence), replying=False)
        return sequence

    def _options(self, given: Mapping[str, Any]) -> Options:
        if names := [name for name in ("thinking", "thinking_budget") if given.get(name) is not None]:
            raise UsageError(f"{names[0]} needs the chat template: use a conversation")
        return self._core.defaults.options.overridden(given)

    def _echo(self, prompt: Prompt, sequence: list[Token]) -> str:
        """The text of `prompt`, with which `sequence` ends."""
        return (
            prompt if isinstance(prompt, str) else self._core.text.tokenizer.decode(ids_of(sequence[self.position :]))
        )


def _recorder(tokens: list[Token], position: int) -> Recorder:
    """Appends a reply to `tokens`, whose prompt begins at `position`."""

    def undo() -> None:
        del tokens[position:]

    return Recorder(lambda piece: tokens.extend(piece.token_ids), undo)


def _not_empty(sequence: list[Token]) -> list[Token]:
    if not sequence:
        raise UsageError("the prompt is empty, and this model has no start token to begin from")
    return sequence
