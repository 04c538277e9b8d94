"""The verifier: a source of logits that computes those of several likely next tokens in one call.

The sampler chooses each token as it always does. If that token was drafted, the logits after it are there already. So
stops, penalties, grammars and seeds need no knowledge of drafts, and the cache holds only what was chosen.
"""

import functools
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from edge.decoding.logits import DraftStats, LogitsSource, Prefill
from edge.decoding.options import Options
from edge.decoding.request import Request
from edge.decoding.sampler import typical
from edge.executor import Executor, Feed, Logits, Token, Tree, ids_of
from edge.speculative.drafter import Drafter, DraftPath
from edge.speculative.policy import WIDTHS, AcceptanceStats, CostModels

_DEEPEST = 15
_LOSSY_DRAFTS = 4
_GOOD_SPEEDUP = 1.5  # with which no further drafter is asked


class DrafterEntry(NamedTuple):
    drafter: Drafter
    stats: AcceptanceStats
    optional: bool  # it is left out while it does not pay
    reads_prompt: bool  # it has a KV cache to fill before its first guess

    @property
    def is_asked(self) -> bool:
        return self.stats.pays or not self.optional


@dataclass
class _Proposal:
    """One drafter's guesses. Those that are not verified still show, by the next token, how good it is."""

    stats: AcceptanceStats
    guesses: dict[DraftPath, dict[int, float]] = field(default_factory=dict)  # after each path, confidences by token
    paths: Sequence[DraftPath] = ()  # those to verify
    speedup: float = 0.0


class Verifier(LogitsSource):
    """Prefills as the plain source does. At each step it then answers from the last call, or drafts for a new one."""

    def __init__(
        self, executor: Executor, entries: Sequence[DrafterEntry], costs: CostModels, options: Options
    ) -> None:
        super().__init__(executor)
        self._entries = entries
        self._all_costs = costs
        self._costs = costs.of_batch(1)  # for the batch that the next call is planned in
        self._is_alone = True
        self._options = options
        self._fixed = fixed_drafts(options)
        self._reset()

    def _reset(self) -> None:
        self.draft_stats = DraftStats()
        self._ids = array("i")  # the whole context
        self._end = 0  # the length at which the reply ends
        self._have_read_prompt: set[AcceptanceStats] = set()
        # These describe the last call of the model.
        self._proposals: list[_Proposal] = []
        self._verified: _Proposal | None = None
        self._tree = Tree(0, ())
        self._logits: Logits = np.empty((0, 0), np.float32)  # a row for each node of the tree
        self._node = 0  # the one that the reply has reached
        self._walked: DraftPath = ()  # the tokens that were chosen since

    def prefill(self, request: Request, cancelled: Callable[[], bool]) -> Prefill:
        self._reset()
        for entry in self._entries:
            entry.stats.charge_debt()
        return super().prefill(request, cancelled)

    def has_logits(self, tokens: Sequence[Token | None]) -> bool:
        return tokens[0] in self._tree.children[self._node]

    def plan(self, tokens: Sequence[Token | None], batch_size: int) -> Feed | None:
        (token,) = tokens
        assert token is not None
        if not self._ids:
            self._feed = self._first_feed(token)
            return self._feed
        assert isinstance(token, int)
        self._ids.append(token)
        self._score_guesses(token)
        if node := self._tree.children[self._node].get(token):
            self._accept(node)
            self._feed = None
        else:
            self._costs = self._all_costs.of_batch(batch_size)
            self._is_alone = batch_size == 1
            self._feed = self._drafted_feed(token)
        return self._feed

    def decode(self, tokens: Sequence[Token | None]) -> Sequence[Logits]:
        if feed := self._feed:
            self._logits = feed.logits
            self._record(feed)
        return [self._logits[self._node]]

    def side_work(self, token: Token) -> Callable[[], None] | None:
        """A drafter's reading of the prompt, before the first step in which it will be asked."""
        if self.has_logits([token]) or not self._depth_for(len(self._ids) + 1):
            return None
        entries = (entry for entry in self._entries if entry.reads_prompt and entry.is_asked)
        unread = [entry for entry in entries if entry.stats not in self._have_read_prompt]
        return functools.partial(self._read_prompt, unread, token) if unread else None

    def _read_prompt(self, entries: Sequence[DrafterEntry], token: Token) -> None:
        """A drafter reads it as it makes its first guess."""
        ids = self._ids + array("i", ids_of([token]))
        for entry in entries:
            started = time.perf_counter()
            next(entry.drafter.guesses(self.executor, ids, self._options), None)
            self._book_reading(entry.stats, self._in_steps(time.perf_counter() - started))

    def _book_reading(self, stats: AcceptanceStats, cost: float) -> None:
        self._have_read_prompt.add(stats)
        stats.add_debt(cost)

    def _in_steps(self, seconds: float) -> float:
        return seconds / self._costs.step_s if self._costs.step_s else 0.0

    def offered_drafts(self) -> Sequence[int]:
        """For typical acceptance: the drafts of the next token, that with the longest typical path first."""
        if self._options.posterior_threshold is None:
            return ()
        drafts = self._tree.children[self._node]
        if len(drafts) < 2:
            return list(drafts)
        return sorted(drafts, key=lambda token: -self._typical_depth(drafts[token]))

    def _typical_depth(self, node: int) -> int:
        children = self._tree.children[node]
        passing = typical(self._logits[node], list(children), self._options)
        return max((1 + self._typical_depth(children[token]) for token in passing), default=0)

    def _first_feed(self, token: Token) -> Feed:
        """A plain step, so that the reply's first token does not wait for drafts."""
        decoder = self.executor.decoder
        context = ids_of([*self.executor.tokens, token])
        self._ids = array("i", (each if 0 <= each < decoder.vocabulary_size else 0 for each in context))
        limit = min(decoder.context, self._options.max_context or decoder.context)
        self._end = min(limit, len(context) + (self._options.max_tokens or limit))
        return Feed(self.executor, token)

    def _score_guesses(self, token: int) -> None:
        """Tell each drafter's stats whether its guesses at this token were right."""
        for proposal in self._proposals:
            for guessed, confidence in proposal.guesses.get(self._walked, {}).items():
                proposal.stats.observe(confidence, guessed == token)
        self._walked = (*self._walked, token)
        for entry in self._entries:
            entry.stats.add_allowance()

    def _accept(self, node: int) -> None:
        """The chosen token was drafted, so the model need not run."""
        assert self._verified
        self.executor.keep(self._tree, node)
        self._node = node
        depth = self._tree.depths[node]
        lengths = self.draft_stats.accepted_lengths
        lengths += [0] * (depth + 1 - len(lengths))
        lengths[depth - 1] -= 1
        lengths[depth] += 1
        self._verified.stats.add_savings(1)

    def _drafted_feed(self, token: int) -> Feed:
        """The token, with the best drafts if any are worth it."""
        best = self._verified = self._best_proposal()
        self._tree = Tree(token, best.paths if best else ())
        self._node = 0
        self._walked = ()
        return Feed(self.executor, token, self._tree if best else None)

    def _record(self, feed: Feed) -> None:
        """Count what a call has cost."""
        width = len(feed.tokens)
        self._all_costs.record(width, feed.timing)
        if best := self._verified:
            best.stats.add_savings(1 - self._costs.of(width))
            self.draft_stats.drafted += width - 1
            self.draft_stats.accepted_lengths = self.draft_stats.accepted_lengths or [0]
            self.draft_stats.accepted_lengths[0] += 1

    def _best_proposal(self) -> _Proposal | None:
        """None if a plain step is expected to be faster."""
        self._proposals = []
        deepest = self._depth_for(len(self._ids))
        if not deepest:
            return None
        for entry in self._entries:
            if entry.is_asked:
                proposal = self._ask(entry, self._most_drafts(), deepest)
                self._proposals.append(proposal)
                if proposal.speedup > _GOOD_SPEEDUP:
                    break
        worthwhile = (proposal for proposal in self._proposals if proposal.paths)
        return max(worthwhile, key=lambda proposal: proposal.speedup, default=None)

    def _most_drafts(self) -> int:
        return min(self.executor.room_for_drafts(), self._fixed or max(WIDTHS) - 1)

    def _depth_for(self, length: int) -> int:
        """How far to draft after a context of that length. Unless the number is fixed, a step must have been timed."""
        if not (self._fixed or self._costs.step_s):
            return 0
        return max(0, min(self._most_drafts(), self._end - length - 1, self._fixed or _DEEPEST))

    def _ask(self, entry: DrafterEntry, most: int, deepest: int) -> _Proposal:
        """Take the drafter's guesses level by level while they are worth their time, and pick at most `most`."""
        stats = entry.stats
        proposal = _Proposal(stats)
        chances: dict[DraftPath, float] = {(): 1.0}
        spent = 0.0
        started = time.perf_counter()
        for depth, level in enumerate(entry.drafter.guesses(self.executor, self._ids, self._options), 1):
            now = time.perf_counter()
            cost = self._in_steps(now - started)
            started = now
            if stats not in self._have_read_prompt:  # its first level took that long only because it read the prompt
                self._book_reading(stats, cost)
                cost = 0.0
            spent += cost
            next_level_chance = 0.0  # that it has a right token, if it does as well as this one
            for path, confidence in level:
                proposal.guesses.setdefault(path[:-1], {})[path[-1]] = confidence
                chance = confidence if self._fixed else stats.chance(confidence)
                chances[path] = chances[path[:-1]] * chance
                next_level_chance += chances[path] * chance
            if depth == deepest or not (self._fixed or self._costs.worth_a_level(next_level_chance, cost)):
                break
        stats.add_savings(-spent)
        ranked = sorted(chances, key=chances.__getitem__, reverse=True)[1 : most + 1]  # none comes before its parent
        if self._fixed:
            count = len(ranked)
            proposal.speedup = np.inf
        else:
            count, proposal.speedup = self._costs.best([chances[path] for path in ranked], spent)
        # A tree that branches needs a call of its own, so in a batch it is cut to a chain unless it was asked for.
        may_branch = self.executor.can_verify_trees and (self._is_alone or bool(self._fixed))
        proposal.paths = _likeliest_first(ranked[:count], may_branch)
        return proposal


def fixed_drafts(options: Options) -> int | None:
    """How many tokens to draft, or None if timing decides.

    With typical acceptance the drafts shape the reply, so there timing must not decide.
    """
    lossy = _LOSSY_DRAFTS if options.posterior_threshold is not None and options.temperature else None
    return options.draft_tokens or len(options.tree_paths) or lossy


def _likeliest_first(ranked: Sequence[DraftPath], trees: bool) -> list[DraftPath]:
    """The chain of likeliest children goes first, so that its rows of the cache need no move."""
    chain: DraftPath = ()
    for path in ranked:
        if path[:-1] == chain:
            chain = path
    return [chain, *(ranked if trees else ())] if chain else []
