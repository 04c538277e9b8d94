"""What sessions and conversations have in common: one KV cache, and one reply at a time."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from edge.decoding.candidates import in_step
from edge.decoding.logits import Branch, Branches, LogitsSource
from edge.decoding.options import Options, integer
from edge.decoding.results import Reply, Score
from edge.decoding.sampler import log_probability
from edge.decoding.stream import Recorder, ReplySource, Stream
from edge.errors import UsageError
from edge.executor import Executor, Token, ids_of
from edge.lora import AdapterSource
from edge.model import LoadedModel
from edge.prompt.content import items_of
from edge.speculative.drafter import Drafter

if TYPE_CHECKING:
    from edge.constraints.vocabulary import Vocabulary

_MOST_CANDIDATES = 64
_UNRECORDED = Recorder(lambda _: None, lambda: None)


class SessionCore:
    def __init__(self, model: LoadedModel, options: Options, cache_salt: str | None = None) -> None:
        if model.only_task:
            raise UsageError(f"{model.path} {model.only_task}")
        self._base_model = model
        self._cache_salt = cache_salt
        self.model = salted(model, cache_salt)
        self.executor = Executor(model.decoder, prefixes=self.model.prefixes)
        self.options = options
        self._drafters: dict[str, Drafter] = {}
        self._streams: Sequence[Stream] = ()
        self._branches: Branches | None = None
        self._chosen = 0
        self._cancelled = False

    def prefill(self, sequence: Sequence[Token]) -> None:
        """Make the cache hold `sequence`, or as much of it as is done when `cancel` is called."""
        self._cancelled = False
        if not self.model.decoder.rewinds:  # a reply begins by feeding the last token, which could not be taken back
            sequence = sequence[:-1]
        self.executor.prefill(sequence[self.executor.reuse(sequence) :], lambda: self._cancelled)

    def feeder(self, options: Options) -> LogitsSource:
        """The executor, with the drafters that the options call for."""
        return self.model.drafting.feeder(self.executor, options, self._drafters, self.model.prefixes.salt)

    def follow(self, source: ReplySource, recorder: Recorder) -> Stream:
        """Make `source` the current reply."""
        stream = Stream(source, recorder, self.model.load_s)
        self._streams = [stream]
        return stream

    def candidates(
        self, n: int, options: Options, begin: Callable[[LogitsSource, Options], ReplySource]
    ) -> list[Reply]:
        """`n` replies, each from a call of `begin`. The first is the chosen one, until `choose` names another."""
        integer(1, _MOST_CANDIDATES)("n", n)
        if options.guided:
            raise UsageError("candidates cannot be guided: leave out negative_prompt and guidance_scale")
        branches = Branches(self.executor, n)
        seeds = [None if options.seed is None else options.seed + row for row in range(n)]
        sources = [begin(Branch(branches, row), dataclasses.replace(options, seed=seeds[row])) for row in range(n)]
        self._streams = [Stream(source, _UNRECORDED, self.model.load_s) for source in sources]
        replies = in_step(branches, self._streams)
        self._branches, self._chosen = branches, 0
        return replies

    def choose(self, index: int, outcomes: Sequence[list[Any]], current: list[Any]) -> int:
        """Checks the index. Each candidate led to one of `outcomes`, and any change since has replaced `current`."""
        if not any(outcome is current for outcome in outcomes):
            raise UsageError("there is nothing to choose from: call choose right after candidates")
        if integer(0)("index", index) >= len(outcomes):
            raise UsageError(f"index must be below {len(outcomes)}, the number of candidates, not {index}")
        self._chosen = index
        return index

    def score(self, prompt: Sequence[Token], continuation: Any) -> Score:
        ids: list[int] = []
        for part in items_of(continuation):
            if not isinstance(part, str | int):
                raise UsageError("only text and token ids can be scored, not a picture or a clip")
            ids += [part] if isinstance(part, int) else self.model.continuing([*ids_of(prompt), *ids], part)
        self.model.check_ids([*ids_of(prompt), *ids], "the text to score")
        self.model.check_fits(len(prompt) + len(ids), replying=False)
        head, executor = prompt[:-1], self.executor
        executor.prefill(head[executor.reuse(head) :])
        executor, fed = executor if executor.decoder.rewinds else executor.fork(), [prompt[-1], *ids][:-1]
        short = sum(not executor.decoder.is_long(len(prompt) + index) for index in range(len(fed)))  # as in decoding
        rows = (row for part in (fed[:short], fed[short:]) for chunk in executor.logits(part) for row in chunk)
        logprobs = [log_probability(row, token, 0) for row, token in zip(rows, ids, strict=True)]
        return Score(sum((entry.logprob for entry in logprobs), 0.0), ids, logprobs)

    def fork(self) -> "SessionCore":
        self.settle()
        fork = copy.copy(self)
        fork.executor = self.executor.fork()
        fork._drafters = {}
        return fork

    def adapt(self, lora: AdapterSource | None, scale: float) -> None:
        """What was computed with another adapter is of no use, but the prefix cache may keep it for a return."""
        loaded = self.model.adapters.get(lora, scale)
        adapter = loaded.weights if loaded else None
        old = self.executor.adapter
        self.settle()
        self.model = salted(self._base_model.adapted(loaded) if loaded else self._base_model, self._cache_salt)
        if (adapter and adapter.key) != (old and old.key):
            self.executor = Executor(self.model.decoder, adapter=adapter, prefixes=self.model.prefixes)
            self._drafters = {}

    def cancel(self) -> None:
        self._cancelled = True
        for stream in self._streams:
            stream.cancel()

    def settle(self) -> None:
        """End a reply that the caller left unfinished, and reduce the cache of candidates to the chosen one's."""
        for stream in self._streams:
            stream.close()
        branches, self._branches, self._streams = self._branches, None, ()
        if branches:
            branches.keep(self._chosen)

    def reset(self) -> None:
        self.settle()
        self.executor, self._drafters = self.executor.blank(), {}


def salted(model: LoadedModel, cache_salt: str | None) -> LoadedModel:
    """The model as the callers with this salt see it: its caches give them only what they have put in.

    A cache hit shows in a reply's stats and in its timing, so it would confirm a guess at what someone else has sent.
    """
    if cache_salt is None:
        return model
    if not isinstance(cache_salt, str) or not cache_salt:
        raise UsageError("cache_salt must be a string that is not empty, or None")
    return cast(LoadedModel, _SaltedModel(model, cache_salt))


class _SaltedModel:
    """Replaces each part of the model that remembers input. All salts share the other parts, and the memory budgets."""

    def __init__(self, model: LoadedModel, salt: str) -> None:
        self._model = model
        self._salt = salt
        self.prefixes = model.prefixes.salted(salt)
        self.layout = model.layout.salted(salt)

    @cached_property
    def vocabulary(self) -> "Vocabulary":
        return self._model.vocabulary.salted(self._salt)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)
