"""A LoRA adapter, as further inputs of the decoder's `lora_` signatures."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from edge.backends import Arrays, allocate
from edge.bundle import names
from edge.errors import UsageError
from edge.executor.decoder import DecoderGraphs

Factors = Mapping[str, tuple[NDArray[Any], NDArray[Any]]]  # for each module, [inputs, rank] and [rank, outputs]
Reader = Callable[[Mapping[str, tuple[int, int]]], Factors]  # is given each module's outputs and inputs


@dataclass(frozen=True)
class LoraAdapter:
    """An adapter's factors, in the arrays that the decoder takes as inputs."""

    key: str  # equal for adapters that act alike
    inputs: Arrays

    @classmethod
    def load(cls, decoder: DecoderGraphs, name: str, read: Reader) -> "LoraAdapter":
        """Fill the decoder's adapter inputs with the factors that `read` gives. `name` is for error messages.

        A lower rank is padded with zeros, and so is a module that the adapter leaves alone.
        """
        signature = decoder.graph.signatures.get(names.ADAPTED + names.DECODE)
        if signature is None:
            advice = f"convert it with --lora-rank, or merge the adapter with `edge convert --lora {name}`"
            raise UsageError(f"this bundle has no inputs for an adapter: {advice}")
        inputs = {key: allocate(*info) for key, info in signature.inputs.items() if key.startswith(names.ADAPTED)}
        modules = [key.removeprefix(names.LORA_DOWN) for key in inputs if key.startswith(names.LORA_DOWN)]
        downs = {module: inputs[names.LORA_DOWN + module][0] for module in modules}
        ups = {module: inputs[names.LORA_UP + module][0] for module in modules}
        shapes = {module: (ups[module].shape[1], downs[module].shape[0]) for module in modules}
        digest = hashlib.sha256()
        for module, (down, up) in read(shapes).items():
            rank = len(up)
            limit = len(ups[module])
            if rank > limit:
                advice = f"convert it with --lora-rank {rank}"
                raise UsageError(f"{name} has rank {rank}, but this bundle takes up to {limit}: {advice}")
            downs[module][:, :rank] = down
            ups[module][:rank] = up
            digest.update(module.encode() + down.tobytes() + up.tobytes())
        return cls(digest.hexdigest(), inputs)

    def scaled(self, factor: float) -> "LoraAdapter":
        """The same adapter, with its effect multiplied by `factor`."""
        scale = allocate((1,), "float32")
        scale[0] = factor
        return LoraAdapter(f"{self.key}*{factor}", {**self.inputs, names.LORA_SCALE: scale})
