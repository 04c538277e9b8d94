"""A reply as it is generated: an iterator of pieces, which can also be folded into a whole or fed to a callback."""

import math
import threading
from collections.abc import Callable, Sequence
from time import monotonic
from typing import NamedTuple, Protocol

from edge.arguments import integer, real
from edge.decoding.group import SequenceGroup
from edge.decoding.request import Request
from edge.decoding.results import FinishReason, Piece, Reply, Stats, ToolCall, join_pieces
from edge.errors import UsageError
from edge.executor import ids_of

OnPiece = Callable[[Piece], object]


class ReplySource(Protocol):
    """What a `Stream` reads: one generation, or several with tools run between them."""

    prompt_ids: list[int]
    echo: str  # the text to begin with, before the reply's own
    cancelled: threading.Event
    tool_calls: Sequence[ToolCall]

    @property
    def finish_reason(self) -> FinishReason: ...

    def next_piece(self) -> Piece | None: ...

    def stats(self, load_s: float) -> Stats: ...

    def close(self) -> None: ...


class SingleGeneration:
    """The `ReplySource` of a reply that calls no tools."""

    def __init__(self, group: SequenceGroup, request: Request) -> None:
        self.prompt_ids = ids_of(request.prompt)
        self.echo = request.echo
        self.cancelled = threading.Event()
        self.tool_calls: Sequence[ToolCall] = ()
        self._group = group
        self._generation = group.add(request, self.cancelled)

    @property
    def finish_reason(self) -> FinishReason:
        return self._generation.finish_reason

    def next_piece(self) -> Piece | None:
        return self._group.next_piece(self._generation)

    def stats(self, load_s: float) -> Stats:
        return self._generation.stats(load_s)

    def close(self) -> None:
        self._group.abort(self._generation)


class Recorder(NamedTuple):
    """Keeps a history in step with a reply. It must not refer to the stream's owner, or they form a cycle."""

    add: OnPiece = lambda _: None  # gets each generated piece
    undo: Callable[[], object] = lambda: None  # takes the prompt out again, if the reply fails before its first piece


class Stream:
    """Yields a `Piece` for each token. The model works only while a piece of some reply is being asked for."""

    def __init__(self, source: ReplySource, recorder: Recorder, load_s: float) -> None:
        self._source: ReplySource | None = source  # dropped at the end, so that a kept stream holds no KV cache
        self._cancelled = source.cancelled
        self._echo = source.echo
        self._recorder = recorder
        self._load_s = load_s
        self._pieces: list[Piece] = []
        self._has_generated = False
        self._is_reading = False
        self._reply: Reply | None = None
        self._lock = threading.RLock()

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Piece:
        with self._lock:
            if self._source is None:
                raise StopIteration
            piece = Piece(self._echo) if self._echo and not self._pieces else self._read(self._source)
            if piece is None:
                self.close()
                raise StopIteration
            self._pieces.append(piece)
            return piece

    def _read(self, source: ReplySource) -> Piece | None:
        """An error or Ctrl-C ends the reply with the pieces that it has given."""
        self._require_idle()
        try:
            self._is_reading = True
            try:
                piece = source.next_piece()
            finally:
                self._is_reading = False
        except BaseException as error:
            if isinstance(error, Exception) and not self._has_generated:
                self._recorder.undo()
            self.close()
            raise
        if piece is not None:
            self._has_generated = True
            self._recorder.add(piece)
        return piece

    def _require_idle(self) -> None:
        """Other threads wait for the lock, so only a tool that uses its own chat can get here during a read."""
        if self._is_reading:
            raise UsageError("a tool cannot use the conversation that is calling it: give it a fork, or another one")

    def cancel(self) -> None:
        """End the reply within one step. Any thread, or a signal handler, may call this."""
        self._cancelled.set()

    def close(self) -> None:
        """End the reply with the pieces that it has given, and wait for a step that another thread is running."""
        self.cancel()
        with self._lock:
            source = self._source
            if source is None:
                return
            self._require_idle()
            whole = join_pieces(self._pieces)
            self._reply = Reply(
                text=whole.text,
                prompt_ids=source.prompt_ids,
                token_ids=whole.token_ids,
                finish_reason=source.finish_reason,
                logprobs=whole.logprobs,
                stats=source.stats(self._load_s),
                reasoning=whole.reasoning,
                tool_calls=list(source.tool_calls),
            )
            self._source = None
            source.close()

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
        """Read the stream to its end."""
        if self._on_piece is None:
            return stream.reply
        batch: list[Piece] = []
        count = 0
        since = monotonic()
        for piece in stream:
            batch.append(piece)
            count += len(piece.token_ids)
            if count >= self._tokens or monotonic() - since >= self._seconds:
                self._on_piece(join_pieces(batch))
                batch = []
                count = 0
                since = monotonic()
        if batch:
            self._on_piece(join_pieces(batch))
        return stream.reply
