"""Single rows of a table that an adapter has trained, as PEFT's `trainable_token_indices` does for new tokens."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from converters.sources import weight_names
from converters.sources.config import Config
from converters.weights import Floats, Weight

VALUES = "trainable_tokens_delta"  # despite its name, this tensor holds the rows themselves


@dataclass(frozen=True)
class TrainedTokens:
    """Each of the `ids` has a row in `values`."""

    ids: list[int]
    values: Weight

    def placed_in(self, table: Weight) -> Weight:
        ids = np.array(self.ids)
        values = self.values.read()

        def rows(start: int, stop: int) -> Floats:
            found = table.rows(start, stop).copy()
            inside = (start <= ids) & (ids < stop)
            found[ids[inside] - start] = values[inside]
            return found

        return Weight(table.name, table.shape, rows, origins=table.origins)


class TokenIndices:
    """The ids that an adapter's config lists under `key`: one list, or one for each module by the end of its name."""

    def __init__(self, config: Config, key: str, given: object) -> None:
        config.ignore(key)
        lists: dict[str, Any] = given if isinstance(given, dict) else {"": given or []}
        for ids in lists.values():
            if not isinstance(ids, list) or not all(type(token) is int and token >= 0 for token in ids):
                raise config.refuse(key, "it should list token ids")
        self._lists: dict[str, list[int]] = {weight_names.canonical(ending): ids for ending, ids in lists.items()}

    def of(self, module: str) -> list[int]:
        return next((ids for ending, ids in self._lists.items() if module.endswith(ending)), [])
