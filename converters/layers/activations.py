"""Functions of each entry that have no weights."""

import functools
from collections.abc import Callable

from converters.graph import Tensor, ops

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": lambda x: ops.mul(x, ops.sigmoid(x)),
    "gelu": ops.gelu,
    "gelu_pytorch_tanh": functools.partial(ops.gelu, approximate=True),
}


def scale_by(x: Tensor, factor: float) -> Tensor:
    """Multiply by `factor`. A factor of 1 costs no op."""
    return x if factor == 1 else ops.mul(x, factor)


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    """Squash the entries into (-cap, cap) with a tanh, if there is a cap."""
    if cap is None:
        return x
    return ops.mul(ops.tanh(ops.mul(x, 1 / cap)), cap)
