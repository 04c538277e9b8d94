"""Loads engines when requests need them, and drops them to stay within a bound on memory."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from edge.chat.conversation import Conversation
from edge.engine import Engine
from edge.errors import EdgeError
from edge.server.errors import model_unavailable
from edge.server.memory import return_freed_memory
from edge.session import Session

_LOG = logging.getLogger("edge")

Turn = asyncio.Future[None]  # one request's claim on an engine, which is done once the request may use it


class PooledEngine:
    """One model's place in the pool. `engine` is None while it is not loaded, and may take `peak_bytes` once it is."""

    def __init__(self, name: str, load: Callable[[], Engine], peak_bytes: int) -> None:
        self.name = name
        self.load = load
        self.peak_bytes = peak_bytes
        self.engine: Engine | None = None
        # The prefix cache borrows from what is alive, so the latest chat can go on even if it is over the budget.
        self.latest: Conversation | Session | None = None
        self.users: set[Turn] = set()
        self.last_used = 0.0

    def drop(self) -> None:
        engine = self.engine
        self.engine = None
        self.latest = None
        if engine:
            engine.close()
            _LOG.debug("dropped %s", self.name)


class EnginePool:
    """Keeps the peaks of the loaded engines within `max_bytes`, or else one engine that is larger, by itself.

    What they leave is shared among them for batches, up to `batch_bytes` each.

    Models load one at a time, on a thread, in the order in which they were asked for. All else is on the event loop.
    """

    def __init__(self, engines: Sequence[PooledEngine], max_bytes: int, batch_bytes: int) -> None:
        self.engines = engines
        self.max_bytes = max_bytes
        self._batch_bytes = batch_bytes
        self._waiting: dict[Turn, PooledEngine] = {}  # in the order in which the requests came
        self._wanted: PooledEngine | None = None  # the next to load
        self._leaving: list[PooledEngine] = []  # these make room for it, and take no more requests
        self._loading: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, "edge-load")

    @contextlib.asynccontextmanager
    async def use(self, pooled: PooledEngine) -> AsyncIterator[None]:
        """Wait until the engine is loaded, and keep it so."""
        turn: Turn = asyncio.get_running_loop().create_future()
        self._waiting[turn] = pooled
        try:
            self._advance()
            await turn
            yield
        finally:
            self._waiting.pop(turn, None)
            if turn in pooled.users:
                pooled.users.remove(turn)
                pooled.last_used = time.monotonic()
            self._advance()

    def close(self) -> None:
        """Close every engine, once the event loop has ended. A load cannot be interrupted, so this waits for it."""
        self._thread.shutdown()
        for pooled in self.engines:
            pooled.drop()

    def share_free_memory(self) -> None:
        """Give each loaded engine its budget for the caches of a batch."""
        loaded = [pooled for pooled in self.engines if pooled.engine]
        free_bytes = max(0, self.max_bytes - sum(pooled.peak_bytes for pooled in loaded))
        for pooled in loaded:
            assert pooled.engine
            pooled.engine.update(batch_cache_mb=min(self._batch_bytes, free_bytes / len(loaded)) / 1e6)

    def _advance(self) -> None:
        """Let in each request whose engine is there to stay, and begin the next load if there is room for it."""
        if not self._loading:
            self._plan_next_load()
        for pooled in self.engines:
            if pooled.engine and pooled not in self._leaving:
                self._admit(pooled)
        if self._wanted and not self._loading and not any(pooled.users for pooled in self._leaving):
            self._loading = asyncio.create_task(self._swap(self._wanted, self._leaving))

    def _plan_next_load(self) -> None:
        """Choose the engines that are to make room. Busy ones stay chosen, or each could in turn be kept busy."""
        unloaded = (pooled for turn, pooled in self._waiting.items() if not pooled.engine and not turn.done())
        wanted = next(unloaded, None)
        loaded = [pooled for pooled in self.engines if pooled.engine]
        loaded.sort(key=lambda pooled: (bool(pooled.users), pooled.last_used))
        leaving = self._room_for(wanted, loaded) if wanted else []
        if wanted is not self._wanted or not any(pooled.users for pooled in leaving):
            self._leaving = leaving
        self._wanted = wanted

    def _room_for(self, wanted: PooledEngine, loaded: Sequence[PooledEngine]) -> list[PooledEngine]:
        """Those of the `loaded` engines that cannot stay beside `wanted`. The last has the first claim to stay."""
        free_bytes = self.max_bytes - wanted.peak_bytes
        leaving = []
        for pooled in reversed(loaded):
            if pooled.peak_bytes <= free_bytes:
                free_bytes -= pooled.peak_bytes
            else:
                leaving.append(pooled)
        return leaving

    def _admit(self, pooled: PooledEngine) -> None:
        for turn in self._take_turns(pooled):
            pooled.users.add(turn)
            pooled.last_used = time.monotonic()
            turn.set_result(None)

    def _take_turns(self, pooled: PooledEngine) -> list[Turn]:
        """Take the requests for an engine out of the line. One that is done already has lost its client."""
        turns = [turn for turn, wanted in self._waiting.items() if wanted is pooled and not turn.done()]
        for turn in turns:
            del self._waiting[turn]
        return turns

    async def _swap(self, wanted: PooledEngine, leaving: Sequence[PooledEngine]) -> None:
        """Drop some engines and load another. All that wait for it then get it, before it can be asked to leave."""
        loop = asyncio.get_running_loop()
        await loop.run_in_executor(self._thread, self._replace, leaving, wanted)
        if wanted.engine:
            self._admit(wanted)
        else:
            for turn in self._take_turns(wanted):
                turn.set_exception(model_unavailable(wanted.name))
        self._loading = None
        self._wanted = None
        self._leaving = []
        self._advance()

    def _replace(self, leaving: Sequence[PooledEngine], wanted: PooledEngine) -> None:
        """A failure is only logged, as the line of requests must go on. A later one tries the model again."""
        with _logged(f"{wanted.name} cannot be loaded"):
            for pooled in leaving:
                pooled.drop()
            if leaving:
                return_freed_memory()
            started = time.perf_counter()
            wanted.engine = wanted.load()
            _LOG.debug("loaded %s in %.1f s", wanted.name, time.perf_counter() - started)
        with _logged("the memory for batches cannot be shared out"):
            self.share_free_memory()


@contextlib.contextmanager
def _logged(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        exc_info = None if isinstance(error, EdgeError) else error  # our own errors need no traceback
        _LOG.error("%s: %s", problem, error, exc_info=exc_info)
