"""The tensors of a PEFT adapter, by the names of the model's own modules, with a record of which have been read."""

from collections.abc import Iterable

from converters.sources import weight_names
from converters.sources.repository import StoredTensor
from converters.weights import Weight
from edge.errors import CheckpointError

# Stands for `weight` in the name of a copy of the base model's weight, which was not trained.
FROZEN = "frozen"

_WRAPPERS = ("base_model", "token_adapter", "modules_to_save")
_FROZEN_WRAPPERS = ("base_layer", "original_module")


class AdapterWeights:
    """`source` names the adapter in error messages. Every other name here is canonical."""

    def __init__(self, source: str, tensors: Iterable[StoredTensor]) -> None:
        self._source = source
        # PEFT may store a tensor twice, and loads the one with the shorter name.
        longest_first = sorted(tensors, key=lambda stored: -len(stored.name))
        self.stored = {_unwrapped(stored.name): stored for stored in longest_first}
        self._read: set[str] = set()

    def optional(self, name: str, shape: tuple[int | None, ...]) -> Weight | None:
        """Read a weight, or return None if the adapter lacks it. A None in `shape` stands for the rank."""
        stored = self.stored.get(name)
        if stored is None:
            return None
        sizes = zip(shape, stored.shape, strict=False)
        if len(shape) != len(stored.shape) or not all(found and wanted in (None, found) for wanted, found in sizes):
            needed = ", ".join(str(size or "rank") for size in shape)
            raise CheckpointError(
                f"{stored.name} in {self._source} has shape {list(stored.shape)}, but the model calls for "
                f"[{needed}]: use the model that it was trained on or, if its tables were resized, save it with "
                "save_embedding_layers=True"
            )
        self._read.add(name)
        return stored.weight()

    def required(self, name: str, shape: tuple[int, ...]) -> Weight:
        weight = self.optional(name, shape)
        if weight is None:
            raise CheckpointError(f"{self._source} lacks the weight {name}: save the adapter again")
        return weight

    def ignore(self, prefix: str) -> None:
        """Count the weights whose names begin with `prefix` as read."""
        self._read.update(name for name in self.stored if name.startswith(prefix))

    def unread(self) -> list[str]:
        """The stored names of the weights that nothing has read, and that might change the model."""
        return weight_names.unaccounted(self.stored, self._read)


def _unwrapped(name: str) -> str:
    """A tensor's canonical name, without the levels that PEFT adds."""
    levels = name.split(".")
    if levels[-1] == "weight" and any(level in _FROZEN_WRAPPERS for level in levels):
        levels[-1] = FROZEN
    name = ".".join(level for level in levels if level not in _WRAPPERS + _FROZEN_WRAPPERS)
    return weight_names.canonical(name).replace("_vector.weight", "_vector")
