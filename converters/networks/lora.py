"""Inputs through which a signature takes a LoRA adapter at run time."""

import functools
from collections.abc import Sequence

from converters.graph import Tensor, ops
from converters.layers.activations import scale_by
from converters.networks.inputs import SignatureInputs
from converters.weights import Origin
from edge.bundle import names


class LoraInputs:
    """Declares the two factors of each checkpoint module as PEFT has them, however the graph fuses or scales it."""

    def __init__(self, rank: int, inputs: SignatureInputs) -> None:
        self._rank = rank
        self._inputs = inputs
        self._scale = inputs.declare(names.LORA_SCALE, [1])
        self._module_delta = functools.cache(self._make_module_delta)

    def delta(self, origins: Sequence[Origin], x: Tensor) -> Tensor:
        """Compute what the adapter adds to the output of the linear layer whose rows come from `origins`."""
        parts = []
        for origin in origins:
            delta = self._module_delta(origin.name.removesuffix(".weight"), origin.total, x)
            if len(origin.rows) != origin.total:
                delta = ops.narrow(delta, 2, origin.rows[0], len(origin.rows))
            parts.append(scale_by(delta, origin.scale))
        return ops.concat(parts, 2)

    def _make_module_delta(self, module: str, outputs: int, x: Tensor) -> Tensor:
        down = self._inputs.declare(names.LORA_DOWN + module, [1, x.shape[2], self._rank])
        up = self._inputs.declare(names.LORA_UP + module, [1, self._rank, outputs])
        inner = ops.mul(ops.matmul(x, down), self._scale)
        return ops.matmul(inner, up)
