"""A reply as it is generated: an iterator of pieces, which can also be folded into a whole or fed to a callback."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from time import monotonic
from typing import NamedTuple, Protocol

from edge.decoding.options import integer, real
from edge.decoding.results import FinishReason, Piece, Reply, Stats, ToolCall, joined
from edge.decoding.scheduler import Request
from edge.errors import UsageError
from edge.executor import ids_of

OnPiece = Callable[[Piece], object]


class ReplySource(Protocol):
    """A reply in the making: one `Generation`, or several with tools run between them."""

    request: Request
    cancelled: threading.Event
    finish_reason: FinishReason
    tool_calls: Sequence[ToolCall]

    @property
    def pieces(self) -> Iterator[Piece]: ...

    def stats(self, load_s: float) -> Stats: ...

    def close(self) -> None: ...


class Recorder(NamedTuple):
    """Keeps a history in step with a reply. It must not refer to the stream's owner, or they form a cycle."""

    add: OnPiece  # gets each generated piece
    undo: Callable[[], object]  # takes the prompt out again, if the reply fails before the first


class Stream:
    """Yields a `Piece` for each token. The model works only while the next piece is being asked for."""

    def __init__(self, generation: ReplySource, recorder: Recorder, load_s: float) -> None:
        self._generation = generation
        self._recorder = recorder
        self._begun = False
        self._load_s = load_s
        self._pieces: list[Piece] = []
        self._reply: Reply | None = None
        self._lock = threading.RLock()

    def __del__(self) -> None:
        self._generation.close()  # while unfinished, it and its pieces hold each other, and the KV cache

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Piece:
        with self._lock:
            if (echo := self._generation.request.echo) and not self._pieces and self._reply is None:
                piece = Piece(echo)
            else:
                try:
                    piece = next(self._generation.pieces)
                except StopIteration:
                    self.close()
                    raise
                except Exception:
                    if not self._begun:
                        self._recorder.undo()
                    raise
                self._begun = True
                self._recorder.add(piece)
            self._pieces.append(piece)
            return piece

    def cancel(self) -> None:
        """End the reply within one step. Any thread, or a signal handler, may call this."""
        self._generation.cancelled.set()

    def close(self) -> None:
        """End the reply with the pieces that it has given, and wait for a step that another thread is running."""
        self.cancel()
        with self._lock:
            if self._reply is None:
                generation, whole = self._generation, joined(self._pieces)
                generation.close()
                self._reply = Reply(
                    text=whole.text,
                    prompt_ids=ids_of(generation.request.prompt),
                    token_ids=whole.token_ids,
                    finish_reason=generation.finish_reason,
                    logprobs=whole.logprobs,
                    stats=generation.stats(self._load_s),
                    reasoning=whole.reasoning,
                    tool_calls=list(generation.tool_calls),
                )

    @property
    def reply(self) -> Reply:
        """The whole reply. Reading it generates whatever is still to come."""
        for _ in self:
            pass
        assert self._reply is not None
        return self._reply


class PieceBuffer:
    """Calls `on_piece` when enough tokens or enough time have gathered; with neither limit, for every piece."""

    def __init__(self, on_piece: OnPiece | None, tokens: int | None, seconds: float | None) -> None:
        if on_piece is not None and not callable(on_piece):
            raise UsageError(f"on_piece must be a function, not {on_piece!r}")
        self._on_piece = on_piece
        self._tokens = math.inf if tokens is None else integer(1)("batch_tokens", tokens)
        if seconds is None:
            self._seconds = 0.0 if tokens is None else math.inf
        else:
            self._seconds = real("0 or more", lambda value: value >= 0)("batch_seconds", seconds)

    def drain(self, stream: Stream) -> Reply:
        if self._on_piece is None:
            return stream.reply
        batch, count, since = [], 0, monotonic()
        for piece in stream:
            batch.append(piece)
            count += len(piece.token_ids)
            if count >= self._tokens or monotonic() - since >= self._seconds:
                self._on_piece(joined(batch))
                batch, count, since = [], 0, monotonic()
        if batch:
            self._on_piece(joined(batch))
        return stream.reply
