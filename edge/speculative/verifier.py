"""The verifier: a source of logits that computes those of several likely next tokens in one call.

The loop chooses each token as it always does. If that token was drafted, the logits after it are there already. So
stops, penalties, grammars and seeds need no knowledge of drafts, and the cache holds only what was chosen.
"""

import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from edge.decoding.logits import Around
from edge.decoding.options import Options
from edge.decoding.sampler import typical
from edge.executor import Executor, Logits, Token, Tree, ids_of
from edge.speculative.drafter import Drafter, Path
from edge.speculative.policy import WIDTHS, AcceptanceStats, CostModel

_DEEPEST = 15
_LOSSY_DRAFTS = 4
_GOOD_SPEEDUP = 1.5  # with which no further drafter is asked


class DrafterEntry(NamedTuple):
    drafter: Drafter
    record: AcceptanceStats
    optional: bool  # it is left out while it does not pay


@dataclass
class DraftStats:
    drafted: int = 0
    lengths: list[int] = field(default_factory=list)  # at index n, how many calls had n drafts accepted


@dataclass
class _Draft:
    """One drafter's guesses. Those that are not verified still show, by the next token, how good it is."""

    record: AcceptanceStats
    guesses: dict[Path, dict[int, float]] = field(default_factory=dict)  # after each path, confidences by token
    paths: Sequence[Path] = ()  # those to verify
    speedup: float = 0.0


class Verifier(Around):
    def __init__(self, executor: Executor, sources: Sequence[DrafterEntry], costs: CostModel, options: Options) -> None:
        super().__init__(executor)
        self._sources, self._costs, self._options = sources, costs, options
        self._fixed = fixed_drafts(options)
        self._begin()

    def _begin(self) -> None:
        self.tally = DraftStats()
        self._ids = array("i")
        self._end = 0  # the length at which the reply ends
        self._drafts: list[_Draft] = []
        self._chosen: _Draft | None = None
        self._tree, self._node, self._logits = Tree(0, ()), 0, np.empty((0, 0), np.float32)
        self._walked: Path = ()
        self._started: set[AcceptanceStats] = set()

    def reuse(self, sequence: Sequence[Token]) -> int:
        self._begin()
        for source in self._sources:
            source.record.settle()
        return super().reuse(sequence)

    def decode(self, token: Token) -> Logits:
        if not self._ids:
            return self._first(token)
        assert isinstance(token, int)
        self._ids.append(token)
        self._observe(token)
        if node := self._tree.children[self._node].get(token):
            return self._accept(node)
        return self._verify(token)

    def offered(self) -> list[int]:
        """For typical acceptance: the drafts of the next token, that with the longest typical path first."""
        tree, options = self._tree, self._options

        def longest(node: int) -> int:
            drafts = tree.children[node]
            passing = typical(self._logits[node], list(drafts), options)
            return max((1 + longest(drafts[token]) for token in passing), default=0)

        drafts = tree.children[self._node]
        return sorted(drafts, key=lambda token: -longest(drafts[token])) if len(drafts) > 1 else list(drafts)

    def _first(self, token: Token) -> Logits:
        """The first token is not kept waiting for drafts."""
        executor, most = self._executor, self._options.max_tokens
        size = executor.decoder.vocabulary
        ids = array("i", (each if 0 <= each < size else 0 for each in ids_of([*executor.tokens, token])))
        logits = executor.decode(token)
        self._ids, self._end = ids, min(executor.decoder.context, len(ids) + (most or executor.decoder.context))
        return logits

    def _observe(self, token: int) -> None:
        for draft in self._drafts:
            for guessed, confidence in draft.guesses.get(self._walked, {}).items():
                draft.record.observe(confidence, guessed == token)
        self._walked = (*self._walked, token)
        for source in self._sources:
            source.record.wait()

    def _accept(self, node: int) -> Logits:
        assert self._chosen
        self._executor.keep(self._tree, node)
        self._node, depth, lengths = node, self._tree.depths[node], self.tally.lengths
        lengths += [0] * (depth + 1 - len(lengths))
        lengths[depth - 1] -= 1
        lengths[depth] += 1
        self._chosen.record.earn(1)
        logits: Logits = self._logits[node]
        return logits

    def _verify(self, token: int) -> Logits:
        self._chosen = chosen = self._choose()
        self._tree, self._node, self._walked = Tree(token, chosen.paths if chosen else ()), 0, ()
        width, started = len(self._tree.tokens), time.perf_counter()
        self._logits = self._executor.verify(self._tree) if chosen else self._executor.decode(token)[None]
        self._costs.record(width, time.perf_counter() - started)
        if chosen:
            chosen.record.earn(1 - self._costs.of(width))
            self.tally.drafted += width - 1
            self.tally.lengths = self.tally.lengths or [0]
            self.tally.lengths[0] += 1
        logits: Logits = self._logits[0]
        return logits

    def _choose(self) -> _Draft | None:
        """The best that the drafters have, unless a plain step is faster."""
        self._drafts = []
        most = min(self._executor.room_for_drafts(), self._fixed or max(WIDTHS) - 1)
        deepest = min(most, self._end - len(self._ids) - 1, self._fixed or _DEEPEST)
        if deepest < 1 or not (self._fixed or self._costs.step_s):
            return None
        for source in self._sources:
            if source.record.pays or not source.optional:
                self._drafts.append(draft := self._ask(source, most, deepest))
                if draft.speedup > _GOOD_SPEEDUP:
                    break
        return max((draft for draft in self._drafts if draft.paths), key=lambda draft: draft.speedup, default=None)

    def _ask(self, source: DrafterEntry, most: int, deepest: int) -> _Draft:
        record, costs, draft = source.record, self._costs, _Draft(source.record)
        chances: dict[Path, float] = {(): 1.0}
        spent, started = 0.0, time.perf_counter()
        for depth, level in enumerate(source.drafter.guesses(self._executor, self._ids, self._options), 1):
            started, before = time.perf_counter(), started
            cost = (started - before) / costs.step_s if costs.step_s else 0.0
            if record not in self._started:
                self._started.add(record)
                record.owe(cost)
                cost = 0.0
            spent += cost
            onward = 0.0  # the chance that the next level has a right token, if it does as well as this one
            for path, confidence in level:
                draft.guesses.setdefault(path[:-1], {})[path[-1]] = confidence
                chance = confidence if self._fixed else record.chance(confidence)
                chances[path] = chances[path[:-1]] * chance
                onward += chances[path] * chance
            if depth == deepest or not (self._fixed or costs.worth_a_level(onward, cost)):
                break
        record.earn(-spent)
        ranked = sorted(chances, key=chances.__getitem__, reverse=True)[1 : most + 1]  # none comes before its parent
        if self._fixed:
            count, draft.speedup = len(ranked), np.inf
        else:
            count, draft.speedup = costs.best([chances[path] for path in ranked], spent)
        draft.paths = _likeliest_first(ranked[:count], self._executor.verifies_trees)
        return draft


def fixed_drafts(options: Options) -> int | None:
    """How many tokens to draft, unless timing decides. It must not where the drafts shape the reply."""
    lossy = _LOSSY_DRAFTS if options.posterior_threshold is not None and options.temperature else None
    return options.draft_tokens or (len(options.tree_paths) or lossy)


def _likeliest_first(ranked: Sequence[Path], trees: bool) -> list[Path]:
    """The chain of likeliest children goes first, so that its rows of the cache need no move."""
    chain: Path = ()
    for path in ranked:
        if path[:-1] == chain:
            chain = path
    return [chain, *(ranked if trees else ())] if chain else []
