"""Drafts a tree with the bundle's EAGLE head: a fixed one, or one that grows where the head is confident."""

import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from edge.decoding.options import Options
from edge.executor import Executor, Logits, Token
from edge.executor.tokens import common_prefix_length
from edge.speculative.drafter import DraftPath, Guess, Ids
from edge.speculative.eagle_head import EagleCache, EagleHead, Prediction

_BRANCHES = 4  # EAGLE-2's k. Its authors take 10, but on a CPU each row has its cost.


class _Node(NamedTuple):
    path: DraftPath = ()
    ranks: tuple[int, ...] = ()
    confidence: float = 1.0
    chance: float = 1.0  # the product of the confidences on its path
    parent: int = 0  # the row of the prediction that it comes from
    rows: tuple[int, ...] = ()  # the numbers of its ancestors in the head's cache and, once it is there, its own


class EagleDrafter:
    """The head sees a picture or a clip as the model's hidden states there, beside the placeholder's embedding."""

    def __init__(self, head: EagleHead) -> None:
        head.load()
        self._head = head
        self._cache = EagleCache(head)
        self._tokens: list[Token] = []  # row n of the cache comes from the first n + 2
        self._long_rope = False

    def guesses(self, executor: Executor, ids: Ids, options: Options) -> Iterator[Sequence[Guess]]:
        fixed: dict[tuple[int, ...], list[int]] = {}  # the ranks of each node's children
        for *ranks, rank in options.tree_paths:
            fixed.setdefault(tuple(ranks), []).append(rank)
        if not self._cache.can_follow(len(executor.tokens)):
            return
        width = _BRANCHES if executor.can_verify_trees else 1  # a chain's other branches would be drafted in vain
        if not executor.can_verify_trees:
            fixed = {path: ranks[:1] for path, ranks in fixed.items()}
        prediction = self._catch_up(executor, ids)
        parents = [_Node()]
        drafted = 0
        chances: list[float] = []
        while True:
            level = [
                child
                for row, node in enumerate(parents)
                for child in self._children(node, row, prediction.logits[row], fixed.get(node.ranks, range(width)))
            ]
            yield [Guess(node.path, node.confidence) for node in level]
            chances += [node.chance for node in level]
            parents = [node for node in level if node.ranks in fixed] if fixed else _promising(level, chances, options)
            if not 0 < len(parents) <= self._cache.room:
                return
            hidden = prediction.hidden[[node.parent for node in parents]]
            prediction = self._cache.draft(hidden, [node.path[-1] for node in parents], [node.rows for node in parents])
            parents = [node._replace(rows=(*node.rows, number)) for number, node in enumerate(parents, drafted)]
            drafted += len(parents)

    def _catch_up(self, executor: Executor, ids: Ids) -> Prediction:
        """Give the head the part of the context that it has not seen, and at least the last row, to predict from."""
        tokens = [*executor.tokens, ids[-1]]
        long_rope = executor.decoder.uses_long_rope(len(executor.tokens))
        # Past the rotary switch, all the hidden states change.
        shared = common_prefix_length(self._tokens, tokens) if long_rope == self._long_rope else 0
        start = max(0, min(shared - 1, self._cache.context_rows, len(tokens) - 2))
        self._tokens = self._tokens[:shared]
        self._long_rope = long_rope
        prediction = self._cache.follow(start, executor.activations[start:], ids[start + 1 :])
        self._tokens = tokens
        return prediction

    def _children(self, node: _Node, row: int, logits: Logits, ranks: Sequence[int]) -> Iterator[_Node]:
        weights = np.exp(logits - logits.max())
        total = float(weights.sum())
        for rank in range(min(max(ranks) + 1, len(weights))):  # for so few, far faster than a partition
            index = int(weights.argmax())
            confidence = float(weights[index]) / total if total >= 1 else 0.0  # the total may be NaN
            weights[index] = -1
            if rank in ranks:
                path = (*node.path, int(self._head.token_ids[index]))
                yield _Node(path, (*node.ranks, rank), confidence, node.chance * confidence, row, node.rows)


def _promising(level: Sequence[_Node], chances: Sequence[float], options: Options) -> list[_Node]:
    """The likeliest nodes, unless the drafts that were asked for are all there and no child could displace one."""
    best = heapq.nlargest(_BRANCHES, level, key=lambda node: node.chance)
    settled = options.draft_tokens and sum(chance >= best[0].chance for chance in chances) >= options.draft_tokens
    return [] if settled else best
