"""What sessions and conversations have in common in edge-lm's own runtime: one KV cache, and one reply at a time."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from edge.arguments import integer
from edge.bundle.metadata import why_no_text
from edge.decoding.group import SequenceGroup
from edge.decoding.logits import CandidateSource, GuidedSource, LogitsSource
from edge.decoding.options import Options
from edge.decoding.results import Score
from edge.decoding.sampler import log_probability
from edge.decoding.stream import Recorder, ReplySource, SingleGeneration, Stream
from edge.errors import UsageError
from edge.executor import Executor, Token, ids_of
from edge.lora import AdapterSource
from edge.model import LoadedModel
from edge.prompt.content import items_of
from edge.prompt.text_processor import TextProcessor
from edge.request import build_request
from edge.rounds import ScheduledRound
from edge.runtime import Core, Defaults, Responder, lacking
from edge.speculative.drafter import Drafter

if TYPE_CHECKING:
    from edge.tools.toolbox import Toolbox

_MOST_CANDIDATES = 64


class SessionCore:
    """The `Core` of the runtime edge. It owns the executor, and makes the sequence group for each reply."""

    def __init__(self, model: LoadedModel, defaults: Defaults, cache_salt: str | None = None) -> None:
        if reason := why_no_text(model.tasks):
            raise UsageError(f"{model.path} {reason}")
        if cache_salt is not None and not (isinstance(cache_salt, str) and cache_salt):
            raise UsageError("cache_salt must be a string that is not empty, or None")
        self.defaults = defaults
        self._base_model = model
        self.model = model.view(cache_salt)
        self.executor = Executor(model.decoder, prefix_cache=self.model.prefix_cache)
        self._drafters: dict[str, Drafter] = {}  # some keep a cache of their own from one reply to the next
        self._streams: Sequence[Stream] = ()
        self._candidates: CandidateSource | None = None
        self._chosen = 0
        self._prefill_cancelled = False

    @property
    def text(self) -> TextProcessor:
        return self.model.text

    def responder(
        self, options: Options, toolbox: "Toolbox | None", *, drops_oldest: bool, group: SequenceGroup | None = None
    ) -> Responder:
        """Candidates share a `group`."""
        group = group or self._new_group(options)
        return functools.partial(ScheduledRound, self.model, group, toolbox, drops_oldest)

    def completion(
        self, sequence: list[Token], options: Options, echo: str, group: SequenceGroup | None = None
    ) -> ReplySource:
        """Candidates share a `group`."""
        group = group or self._new_group(options)
        negative: Sequence[Token] = ()
        if options.guided:  # with no negative prompt, transformers takes the prompt's last token
            negative = self.text.encode_start(options.negative_prompt) if options.negative_prompt else ()
            negative = negative or ids_of(sequence[-1:])
        request = build_request(self.model, sequence, options, is_chat=False, negative=negative, echo=echo)
        return SingleGeneration(group, request)

    def prefill(self, sequence: Sequence[Token]) -> None:
        """Make the cache hold `sequence`, or as much of it as is done when `cancel` is called."""
        self._prefill_cancelled = False
        if not self.executor.can_rewind:  # a reply begins by feeding the last token, which could not be taken back
            sequence = sequence[:-1]
        self.executor.advance_to(sequence, lambda: self._prefill_cancelled)

    def _new_group(self, options: Options) -> SequenceGroup:
        """For one reply, with the guidance or the speculation that the options call for."""
        executor = self.executor
        verifier = self.model.drafters.verifier(executor, options, self._drafters, self.model.cache_salt)
        if options.guided:
            return SequenceGroup(self.model.scheduler, GuidedSource(executor, executor.blank, options.guidance_scale))
        return SequenceGroup(self.model.scheduler, verifier or LogitsSource(executor))

    def start_stream(self, source: ReplySource, recorder: Recorder) -> Stream:
        """Make `source` the current reply."""
        stream = Stream(source, recorder, self.model.load_s)
        self._streams = [stream]
        return stream

    def start_candidates(
        self, n: int, options: Options, begin: Callable[[SequenceGroup, Options], tuple[ReplySource, Recorder]]
    ) -> list[Stream]:
        """`n` replies, each from a call of `begin`. The first is the chosen one, until `choose` names another.

        Reading any one of them steps them all.
        """
        integer(1, _MOST_CANDIDATES)("n", n)
        if options.guided:
            raise UsageError("candidates cannot be guided: leave out negative_prompt and guidance_scale")
        candidates = CandidateSource(self.executor)
        group = SequenceGroup(self.model.scheduler, candidates)
        seeds = [None if options.seed is None else options.seed + row for row in range(n)]
        begun = [begin(group, dataclasses.replace(options, seed=seed)) for seed in seeds]
        self._streams = [Stream(source, recorder, self.model.load_s) for source, recorder in begun]
        self._candidates = candidates
        self._chosen = 0
        return list(self._streams)

    def choose(self, index: int, outcomes: Sequence[list[Any]], current: list[Any]) -> int:
        """Choose a candidate, and return the checked index.

        Each candidate led to one of the histories in `outcomes`. If `current` is none of them, it is too late.
        """
        if not any(outcome is current for outcome in outcomes):
            raise UsageError("there is nothing to choose from: call choose right after candidates")
        if integer(0)("index", index) >= len(outcomes):
            raise UsageError(f"index must be below {len(outcomes)}, the number of candidates, not {index}")
        self._chosen = index
        return index

    def score(self, prompt: Sequence[Token], continuation: Any) -> Score:
        """The log-probability of each token of `continuation`, after the prompt."""
        ids = self._continuation_ids(ids_of(prompt), continuation)
        self.model.text.check_ids([*ids_of(prompt), *ids], "the text to score")
        self.model.text.check_fits(len(prompt) + len(ids), replying=False)
        executor = self.executor
        executor.advance_to(prompt[:-1])
        if not executor.can_rewind:
            executor = executor.fork()
        inputs = [prompt[-1], *ids][:-1]
        # As in decoding, the tokens before the model's rotary switch are computed without those after it.
        before_switch = sum(not executor.decoder.uses_long_rope(len(prompt) + index) for index in range(len(inputs)))
        parts = (inputs[:before_switch], inputs[before_switch:])
        rows = (row for part in parts for chunk in executor.logits(part) for row in chunk)
        logprobs = [log_probability(row, token, 0) for row, token in zip(rows, ids, strict=True)]
        return Score(sum((entry.logprob for entry in logprobs), 0.0), ids, logprobs)

    def _continuation_ids(self, prompt: list[int], continuation: Any) -> list[int]:
        ids: list[int] = []
        for part in items_of(continuation):
            if not isinstance(part, str | int):
                raise UsageError("only text and token ids can be scored, not a picture or a clip")
            ids += [part] if isinstance(part, int) else self.model.text.encode_after([*prompt, *ids], part)
        return ids

    def fork(self) -> "SessionCore":
        self.end_reply()
        fork = copy.copy(self)
        fork.executor = self.executor.fork()
        fork._drafters = {}
        return fork

    def set_lora(self, lora: AdapterSource | None, scale: float) -> None:
        """What was computed with another adapter is of no use, but the prefix cache may keep it for a return."""
        loaded = self.model.adapters.get(lora, scale)
        self.end_reply()
        self.model = self._base_model.view(self.model.cache_salt, loaded.text if loaded else None)
        new = loaded.weights if loaded else None
        old = self.executor.adapter
        if (new and new.key) != (old and old.key):
            self.executor = Executor(self.model.decoder, adapter=new, prefix_cache=self.model.prefix_cache)
            self._drafters = {}

    def cancel(self) -> None:
        self._prefill_cancelled = True
        for stream in self._streams:
            stream.cancel()

    def end_reply(self) -> None:
        """End a reply that the caller left unfinished, and reduce the cache of candidates to the chosen one's."""
        for stream in self._streams:
            stream.close()
        self._streams = ()
        candidates = self._candidates
        self._candidates = None
        if candidates:
            candidates.keep(self._chosen)

    def reset(self) -> None:
        self.end_reply()
        self.executor = self.executor.blank()
        self._drafters = {}


def own_core(core: Core, feature: str) -> SessionCore:
    """The core as edge-lm's own, for a `feature` that no other runtime has."""
    if not isinstance(core, SessionCore):
        raise lacking(feature)
    return core
