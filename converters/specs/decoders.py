"""Models that predict tokens: a decoder, and the drafters for one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from converters.specs.parts import Attention, Block, Experts, Linear, Norm
from converters.specs.scans import SEGMENT, Scan
from converters.weights import Floats, Weight


@dataclass(frozen=True)
class Embedding:
    """A table with a row for each token, and a factor for the rows that are looked up."""

    table: Weight
    scale: float = 1.0
    # The rows of the last tokens, if they are not the table's, which a tied head still reads.
    tail: Weight | None = None

    @property
    def tail_start(self) -> int:
        """The first token that has its row in `tail`, or else the number of tokens."""
        return self.table.shape[0] - (self.tail.shape[0] if self.tail else 0)

    def row(self, token: int) -> Floats:
        """Read a token's row, as [1, width], without the scale."""
        if self.tail and token >= self.tail_start:
            return self.tail.rows(token - self.tail_start, token - self.tail_start + 1)
        return self.table.rows(token, token + 1)


@dataclass(frozen=True)
class PerLayerEmbedding:
    """Each layer's extra input: its part of a row of the table, blended with a projection of the token's embedding."""

    embedding: Embedding
    width: int
    projection: Linear
    norm: Norm


@dataclass(frozen=True)
class Decoder:
    """A causal language model, from token ids to logits."""

    embedding: Embedding
    blocks: Sequence[Block]
    norm: Norm
    head: Weight  # the embedding's table, when the two are tied
    trained_context: int
    positions: Weight | None = None  # a learned row for each position, so the context cannot be longer
    per_layer: PerLayerEmbedding | None = None
    before_head: Weight | None = None  # a square matrix, kept in float
    logit_cap: float | None = None
    norm_scale: float = 1.0  # a factor of the logits that has been folded into `norm`
    bidirectional_images: Literal["sliding", "all"] | None = None  # the layers in which a picture's rows see each other

    @property
    def attentions(self) -> dict[int, Attention]:
        """The mixers that attend, by their layers. There is at least one."""
        return {layer: block.mixer for layer, block in enumerate(self.blocks) if isinstance(block.mixer, Attention)}

    @property
    def is_hybrid(self) -> bool:
        """Whether some of its mixers are recurrent."""
        return len(self.attentions) < len(self.blocks)

    @property
    def has_picture_positions(self) -> bool:
        """Whether a picture's rows have rotary positions on several axes (M-RoPE). Only a hybrid's can."""
        return any(attention.rotary and attention.rotary.picture_axes for attention in self.attentions.values())

    @property
    def int8_cache(self) -> bool:
        return any(attention.int8_cache for attention in self.attentions.values())

    @property
    def widest_call(self) -> int | None:
        """The most tokens to which a signature can be resized, if there is a limit. A scan then has one segment."""
        return SEGMENT if any(isinstance(block.mixer, Scan) for block in self.blocks) else None

    @property
    def mixtures(self) -> list[Experts]:
        """The layers of experts, which only a CPU runs."""
        return [block.mlp for block in self.blocks if isinstance(block.mlp, Experts)]

    def rotary_switch(self, context: int) -> int | None:
        """Return the length past which the rotary frequencies change, if the context reaches it."""
        for attention in self.attentions.values():
            rotary = attention.rotary
            if rotary and rotary.switch and rotary.switch < context:
                return rotary.switch
        return None


OPENER_REACH = 3


@dataclass(frozen=True)
class Thoughts:
    """The tokens by which a hybrid finds the place that LiteRT-LM goes back to, when it drops a turn's thoughts."""

    in_prompt: int | None  # opens a thought, if a prompt can end with one, be it empty
    call: int | None  # opens a tool call, after which the same turn goes on
    model_opens: bool  # whether a thought may be left to the model to open


@dataclass(frozen=True)
class StrayEnd:
    """A stop token with which the model may end a turn, where the template writes another."""

    opening: tuple[int, ...]  # that token, and the first of those that the template writes between the two turns
    replacement: int


@dataclass(frozen=True)
class TurnEnds:
    """The token that ends a reply. If another ends a tool call, it is known by the token that always follows it."""

    reply: int
    call: int | None = None
    after_call: int | None = None
    strays: tuple[StrayEnd, ...] = ()
    before_thought: int | None = None  # the token that LiteRT-LM feeds again as it drops a thought
    openers: tuple[int, ...] = ()  # with that: one of these is among the first OPENER_REACH tokens of each turn
    before_picture: int | None = None  # with that too: what it feeds again instead, if the turn has a picture
    before_clip: int | None = None

    @property
    def marks_media(self) -> bool:
        """Whether LiteRT-LM's adapters mark their rows, so that the decoder can tell which token is missing."""
        return self.before_picture is not None or self.before_clip is not None


@dataclass(frozen=True, eq=False)
class Clusters:
    """A vocabulary in equal parts, of which only those with the best centroids get logits."""

    centroids: Weight
    tokens: NDArray[np.int64]  # a row for each cluster
    chosen: int  # how many clusters get logits


@dataclass(frozen=True)
class Assistant:
    """Drafts a token from the one before it and a hidden state. Each block reads a decoder layer's cache."""

    inward: Linear  # from the token's embedding beside that state
    blocks: Sequence[Block]
    norm: Norm
    outward: Linear  # to the state for the next draft
    head: Weight
    clusters: Clusters | None


@dataclass(frozen=True)
class Eagle:
    """Predicts a token from the one before it and the decoder's hidden state before that. It has its own cache.

    Without `norm` it is EAGLE's head: `fuse` takes the embedding beside the state, and the first attention has no norm.
    With it, EAGLE-3's: `fuse` takes only the decoder's states, and the first attention the embedding beside the result,
    each half normalised on its own.
    """

    taps: Sequence[int]  # the layers whose inputs are those states; one past the last is the head's input
    embedding: Embedding
    fuse: Linear
    blocks: Sequence[Block]
    head: Weight
    norm: Norm | None = None
    token_ids: Weight | None = None  # [rows of the head, 1], if it has only some of the vocabulary
