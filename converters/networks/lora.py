"""Inputs through which a signature takes a LoRA adapter at run time."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from converters.graph import DType, Signature, Tensor, constant, ops
from converters.graph.tensor import Op
from converters.layers.activations import scale_by
from converters.networks.inputs import SignatureInputs
from converters.weights import Origin
from edge.bundle import adapter_inputs, names

_ModuleDelta = Callable[[str, int, Tensor], Tensor]  # from a module's name, its number of outputs, and its input


class LoraInputs:
    """Declares the two factors of each checkpoint module as PEFT has them, however the graph fuses or scales it.

    With `rows_apart`, each token has products of its own, for the reason that `layers.linear.float_product` gives.
    """

    def __init__(self, rank: int, inputs: SignatureInputs, *, rows_apart: bool) -> None:
        self._rank = rank
        self._rows_apart = rows_apart
        self._inputs = inputs
        self._scale = inputs.declare(names.LORA_SCALE, [1])
        self._module_delta = functools.cache(self._make_module_delta)

    def adapt(self, origins: Sequence[Origin], x: Tensor, y: Tensor) -> Tensor:
        """Apply the adapter to the linear layer that took `x` to `y`, and whose rows come from `origins`."""
        return ops.add(y, _layer_delta(self._module_delta, origins, x))

    def _make_module_delta(self, module: str, outputs: int, x: Tensor) -> Tensor:
        down = self._inputs.declare(names.LORA_DOWN + module, [1, x.shape[2], self._rank])
        up = self._inputs.declare(names.LORA_UP + module, [1, self._rank, outputs])
        if self._rows_apart:
            x = ops.reshape(x, [-1, 1, x.shape[2]])
        inner = ops.mul(ops.matmul(x, down), self._scale)
        delta = ops.matmul(inner, up)
        return ops.reshape(delta, [1, -1, outputs]) if self._rows_apart else delta


class LiteRtLmLoraInputs:
    """Declares the factors that LiteRT-LM has names for. It passes no scale, so that is part of the first factor."""

    def __init__(self, rank: int, inputs: SignatureInputs) -> None:
        self._rank = adapter_inputs.padded_rank(rank)
        self._inputs = inputs
        self._is_loaded = _holds_mark(inputs.declare(adapter_inputs.MARK_INPUT, [1, 1, len(adapter_inputs.MARK)]))
        self._module_delta = functools.cache(self._make_module_delta)

    def adapt(self, origins: Sequence[Origin], x: Tensor, y: Tensor) -> Tensor:
        """As `LoraInputs.adapt`. With no adapter loaded this gives `y`, whatever the inputs hold."""
        if not all(adapter_inputs.has_names(_module_of(origin)) for origin in origins):
            return y
        adapted = ops.add(y, _layer_delta(self._module_delta, origins, x))
        return ops.select(self._is_loaded, adapted, y)

    def _make_module_delta(self, module: str, outputs: int, x: Tensor) -> Tensor:
        down_name, up_name = adapter_inputs.input_names(module)
        down = self._inputs.declare(down_name, [1, x.shape[2], self._rank])
        up = self._inputs.declare(up_name, [1, self._rank, outputs])
        return ops.matmul(ops.matmul(x, down), up)


def without_unread_factors(signature: Signature) -> Signature:
    """A prefill ends with its last write to the cache. On a GPU, LiteRT-LM fails to fill a factor that no op reads."""
    calls = (tensor.source for tensor in signature.tensors() if isinstance(tensor.source, Op))
    read = {operand for call in calls for operand in call.inputs}
    inputs = {
        name: tensor
        for name, tensor in signature.inputs.items()
        if tensor in read or not name.startswith(adapter_inputs.FACTOR_PREFIX)
    }
    return replace(signature, inputs=inputs)


def _layer_delta(module_delta: _ModuleDelta, origins: Sequence[Origin], x: Tensor) -> Tensor:
    """Compute what the adapter adds to the output of the linear layer whose rows come from `origins`."""
    parts = []
    for origin in origins:
        delta = module_delta(_module_of(origin), origin.total, x)
        if len(origin.rows) != origin.total:
            delta = ops.narrow(delta, 2, origin.rows[0], len(origin.rows))
        parts.append(scale_by(delta, origin.scale))
    return ops.concat(parts, 2)


def _module_of(origin: Origin) -> str:
    return origin.name.removesuffix(".weight")


def _holds_mark(mark: Tensor) -> Tensor:
    """A condition of [1]. A comparison comes first, as that is false for NaN on every processor."""
    is_right = ops.equal(mark, constant([[adapter_inputs.MARK]]))
    right_count = ops.total(ops.cast(is_right, DType.FLOAT32))
    return ops.greater(ops.reshape(right_count, [1]), len(adapter_inputs.MARK) - 0.5)
