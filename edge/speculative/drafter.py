"""What a drafter is.

To add one, implement `Drafter` in a file of its own, and list it in `registry` and in `decoding.options.SPECULATION`.
"""

from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from edge.decoding.options import Options
from edge.executor import Executor, Logits

Ids: TypeAlias = "array[int]"
DraftPath = tuple[int, ...]  # tokens that would follow the newest one


class Guess(NamedTuple):
    path: DraftPath
    confidence: float  # from 0 to 1, that the path's last token is right if the others are


class Drafter(Protocol):
    """Guesses the next few tokens. A wrong guess costs time, and never changes a reply."""

    def guesses(self, executor: Executor, ids: Ids, options: Options) -> Iterator[Sequence[Guess]]:
        """Yield the guesses of one token, then those of two, and so on for as long as the caller goes on.

        `ids` is the whole context. The executor holds all of it but the last token, and must stay as it is.
        """


def likeliest(logits: Logits) -> tuple[int, float]:
    """The token with the highest logit, and its probability."""
    token = int(logits.argmax())
    return token, float(np.nan_to_num(1 / np.exp(logits - logits[token]).sum()))
